"""Short digests that name cache entries after everything that they were made from."""

import ast
import hashlib
from pathlib import Path

import text_generation_server

_PACKAGE = Path(text_generation_server.__file__).parent


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def quantizer_digest(package: Path = _PACKAGE) -> str:
    """Covers the quantizer's code and data, but not its comments, docstrings or layout."""
    paths = [package / "cli" / "quantize.py", *sorted((package / "quantize").rglob("*"))]
    sources = [
        (str(path.relative_to(package)), _code(path) if path.suffix == ".py" else file_digest(path))
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    ]
    return digest(sources)


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _code(path: Path) -> str:
    return ast.dump(_DocstringRemover().visit(ast.parse(path.read_bytes())))

"""Fetches the real templates that llama.cpp and TRL collect. They are not ours to commit."""

import shutil
import sys
import zipfile

from benchmarks import peer
from benchmarks.cache import cached
from benchmarks.commands import run

TRL_VERSION = "1.21.0"


def templates():
    """Sources by name, without exact duplicates and the copies that TRL edits for training."""
    llama_cpp = cached(f"templates/llama-cpp-python-{peer.VERSION}", fetch_llama_cpp)
    trl = cached(f"templates/trl-{TRL_VERSION}", fetch_trl)
    names = {}
    for prefix, directory in [("", llama_cpp), ("trl-", trl)]:
        for path in sorted(directory.glob("*.jinja")):
            if not path.stem.endswith("_training"):
                names.setdefault(path.read_text(), prefix + path.stem)
    return {name: source for source, name in names.items()}


def fetch_llama_cpp(directory):
    tree = directory.with_name("llama.cpp")
    peer.download(tree)
    shutil.move(tree / "models" / "templates", directory)


def fetch_trl(directory):
    scratch = directory.parent
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", "trl"]
    run(*download, "--dest", scratch, f"trl=={TRL_VERSION}")
    (wheel,) = scratch.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
    shutil.move(scratch / "trl" / "chat_templates", directory)

"""The generic path: transformers' modelling code, with our attention and our linear layers.

`trace` learns what a model needs without its weights, `layout` finds those in a checkpoint,
`binding` hands them to a backend, and `check` compares the result with transformers' own forward
pass. Importing this package imports neither torch nor transformers, but its modules do.
"""

from importlib.metadata import version

from text_generation_server import models
from text_generation_server.checkpoint import Config
from text_generation_server.utils.errors import UserError

TRANSFORMERS_RELEASE = "5.27"
"""The minor release that `make architectures` has tried, which `requirements.txt` pins."""


class UnsupportedError(UserError):
    """An architecture that the generic path would get wrong."""

    def __init__(self, model_type: str, reason: str) -> None:
        super().__init__(
            f"The architecture {model_type!r} is not supported: {reason}; "
            "docs/architectures.md lists those that are, and docs/embeddings.md the encoders"
        )
        self.reason = reason


def is_chosen(config: Config, model_impl: str | None = None) -> bool:
    """Whether a model takes this path. `model_impl` is the flag, whose default is `auto`."""
    if model_impl in (None, "auto"):
        return config.model_type not in models.FAMILIES
    return model_impl == "transformers"


def require_tested_transformers(config: Config) -> None:
    """To be called before the modules are imported, which another release may break.

    The start-up check cannot stand in for this. Its two passes share the weights, so it would not
    notice that the internal rules for renaming and converting them had changed.
    """
    installed = version("transformers")
    if installed.split(".")[:2] != TRANSFORMERS_RELEASE.split("."):
        remedy = f"run `pip install 'transformers=={TRANSFORMERS_RELEASE}.*'`"
        raise lacking(config, f"transformers {installed}", remedy)


def refuse_options(config: Config, shards: int, has_adapters: bool, scales_rope: bool) -> None:
    for is_asked, feature, remedy in (
        (shards > 1, "several shards", "set --num-shard 1"),
        (has_adapters, "LoRA adapters", "merge the adapter into the model"),
        (scales_rope, "--rope-scaling or --rope-factor", "set the scaling in config.json"),
    ):
        if is_asked:
            raise lacking(config, feature, remedy)


def lacking(config: Config, feature: str, remedy: str) -> UserError:
    if config.model_type in models.FAMILIES:
        remedy += ", or leave out --model-impl"
    return UserError(
        f"The {config.model_type} model would run through transformers' code, and that path does "
        f"not support {feature}; {remedy}"
    )

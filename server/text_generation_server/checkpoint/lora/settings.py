"""PEFT's `adapter_config.json`: each module's rank and scale, and the variants that are refused."""

import math
import re
import shlex

from loguru import logger

from text_generation_server.checkpoint.config import Config
from text_generation_server.utils.errors import UserError

MERGE_REMEDY = "merge the adapter into its base with PEFT's merge_and_unload, and serve the result"

# Settings that change what an adapter computes, unless they are empty.
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "a full copy of some modules",
    "trainable_token_indices": "trained token embeddings",
    "lora_bias": "trained biases",
    "target_parameters": "LoRA on bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
}
# Each of these initializations alters the base's weights, and the adapter fits only those.
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These either choose the modules, which the tensors show too, or matter only in training.
_INERT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class AdapterSettings:
    """Refuses whatever is not `x @ A @ B` times a scale, added to the base's own output."""

    def __init__(self, config: Config) -> None:
        _require_plain_lora(config)
        self._config = config
        self.base_model = config.text("base_model_name_or_path", "") or None
        self._stabilized = config.flag("use_rslora", False)
        self._ranks = _overrides(config, "rank_pattern")
        self._alphas = _overrides(config, "alpha_pattern")

    def rank(self, module: str) -> int:
        settings, key = _override(self._ranks, module) or (self._config, "r")
        if (rank := settings.integer(key, _DEFAULT_RANK)) <= 0:
            raise settings.invalid(key, "positive")
        return rank

    def scale(self, module: str) -> float:
        settings, key = _override(self._alphas, module) or (self._config, "lora_alpha")
        alpha, rank = settings.number(key, _DEFAULT_ALPHA), self.rank(module)
        return alpha / (math.sqrt(rank) if self._stabilized else rank)


def not_a_model(model_id: str, revision: str | None, config: Config) -> UserError:
    """The error for an adapter in the place of a model, with the flags that serve it."""
    base = config.text("base_model_name_or_path", "") or "BASE_MODEL"
    entry = f"tuned={model_id}@{revision}" if revision else f"tuned={model_id}"
    flags = shlex.join(["--model-id", base, "--lora-adapters", entry])
    return UserError(
        f"{model_id} is a PEFT adapter, not a whole model; serve it with {flags}, "
        'and give "tuned" as a request\'s `model` or `adapter_id`'
    )


def _require_plain_lora(config: Config) -> None:
    if (kind := config.text("peft_type")).upper() != "LORA":
        raise UserError(
            f"{config.origin} describes a {kind} adapter, but only LORA is supported; "
            f"if PEFT can, {MERGE_REMEDY}"
        )
    for key, variant in _VARIANTS.items():
        if config.values.get(key):
            raise UserError(
                f"`{key}` in {config.origin} asks for {variant}, which is not supported; "
                f"{MERGE_REMEDY}"
            )
    start = str(config.values.get("init_lora_weights"))
    if start.lower().startswith(_BASE_ALTERING_INITS):
        raise UserError(
            f"`init_lora_weights` in {config.origin} is {start}, so the adapter was trained on an "
            f"altered base; have PEFT convert it to plain LoRA, or {MERGE_REMEDY}"
        )
    for key in sorted(config.values.keys() - _APPLIED - _INERT):
        if config.values[key]:
            logger.warning(f"`{key}` in {config.origin} is unknown, and has no effect")


def _overrides(config: Config, key: str) -> Config:
    """The section's keys are regular expressions for the last dotted parts of a module's name."""
    overrides = config.section(key) or Config({})
    for pattern in overrides.values:
        try:
            _ending(pattern)
        except re.error as error:
            raise config.invalid(key, f"keyed by regular expressions ({error})") from error
    return overrides


def _override(overrides: Config, module: str) -> tuple[Config, str] | None:
    """The first pattern that matches wins."""
    keys = (key for key in overrides.values if _ending(key).fullmatch(module))
    return next(((overrides, key) for key in keys), None)


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")

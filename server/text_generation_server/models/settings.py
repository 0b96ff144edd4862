"""Readers for the config keys that many families share."""

from text_generation_server.backends.specs import ActFn, RoutingSpec
from text_generation_server.checkpoint import Config

# Beyond these a config is nonsense, and building its tree could take all the memory.
_MOST_LAYERS = 1024
MOST_EXPERTS = 4096

# By their names in transformers. The three tanh forms differ only in rounding.
_ACT_FNS: dict[str, ActFn] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


def layers(config: Config, key: str = "num_hidden_layers") -> range:
    return range(config.size(key, most=_MOST_LAYERS))


def head_size(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def act_fn(config: Config, key: str = "hidden_act") -> ActFn:
    name = config.text(key)
    if name not in _ACT_FNS:
        raise config.invalid(key, f"one of {', '.join(_ACT_FNS)}")
    return _ACT_FNS[name]


def routing(config: Config, num_experts: int, renormalize: bool) -> RoutingSpec:
    return RoutingSpec(config.size("num_experts_per_tok", most=num_experts), renormalize)


def sliding_window(config: Config) -> int | None:
    is_limited = config.optional_integer("sliding_window") is not None
    return config.size("sliding_window") if is_limited else None


def is_sliding(config: Config, layer: int, default: bool) -> bool:
    """What `layer_types` says of a layer, in the configs that have that list."""
    types = config.texts("layer_types")
    if types is None:
        return default
    if layer >= len(types) or types[layer] not in _LAYER_TYPES:
        raise config.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each layer")
    return _LAYER_TYPES[types[layer]]


def window(config: Config, layer: int, default: bool) -> int | None:
    """The layer's sliding window. Without `layer_types`, `default` says whether it has one."""
    size = sliding_window(config)
    return size if size and is_sliding(config, layer, default) else None

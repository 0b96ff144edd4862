"""BERT, and RoBERTa with its offspring, whose positions begin after the padding token's id."""

import re
from functools import partial

from text_generation_server.backends.specs import AttentionSpec
from text_generation_server.checkpoint import Config
from text_generation_server.layers import Attention, Embedding, Linear, Mlp, Norm
from text_generation_server.layers.encoder import Classifier, Encoder, EncoderBlock
from text_generation_server.models import settings

# These are heads for pre-training, and buffers that older versions of transformers saved.
_UNUSED = re.compile(r"(cls|lm_head)\..*|embeddings\.(position|token_type)_ids")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


def bert(config: Config, classifies: bool) -> Encoder:
    head = ("pooler.dense", "classifier") if classifies else None
    return _encoder(config, head, first_position=0)


def roberta(config: Config, classifies: bool) -> Encoder:
    head = ("classifier.dense", "classifier.out_proj") if classifies else None
    return _encoder(config, head, first_position=config.integer("pad_token_id") + 1)


def _encoder(config: Config, head: tuple[str, str] | None, first_position: int) -> Encoder:
    hidden, intermediate = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", maximum=settings.MAX_HEADS)
    if hidden % heads:
        raise config.invalid("num_attention_heads", f"a divisor of {hidden}, the `hidden_size`")
    if config.text("position_embedding_type", "absolute") != "absolute":
        raise config.invalid("position_embedding_type", "absolute; use a model that has those")
    if "rope_parameters" in config:
        raise config.invalid("rope_parameters", "absent: BERT has no RoPE for --rope-* to scale")
    if not 0 <= first_position < config.size("max_position_embeddings"):
        raise config.invalid("pad_token_id", "below `max_position_embeddings`")
    size = hidden // heads
    spec = AttentionSpec(heads, heads, size, size**-0.5, allows_bidirectional=True)

    def norm(parent: str) -> Norm:
        epsilon = config.number("layer_norm_eps")
        return Norm(f"{parent}.LayerNorm", hidden, epsilon, is_layer_norm=True)

    def table(name: str, key: str) -> Embedding:
        return Embedding(f"embeddings.{name}_embeddings", config.size(key), hidden)

    def layer(index: int) -> EncoderBlock:
        name = f"encoder.layer.{index}"
        qkv = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
        attention = Attention(
            f"{name}.attention",
            spec,
            in_proj=tuple(Linear(part, hidden, hidden) for part in qkv),
            out_proj=Linear(f"{name}.attention.output.dense", hidden, hidden),
        )
        mlp = Mlp(
            in_proj=(Linear(f"{name}.intermediate.dense", hidden, intermediate),),
            act_fn=settings.act_fn(config),
            out_proj=Linear(f"{name}.output.dense", intermediate, hidden),
        )
        norms = norm(f"{name}.attention.output"), norm(f"{name}.output")
        return EncoderBlock(attention, norms[0], mlp, norms[1])

    classifier = None
    if head:
        widths = zip(head, (hidden, 1), strict=True)
        classifier = Classifier(*(Linear(it, hidden, n, stays_dense=True) for it, n in widths))
    return Encoder(
        words=table("word", "vocab_size"),
        positions=table("position", "max_position_embeddings"),
        token_types=table("token_type", "type_vocab_size"),
        norm=norm("embeddings"),
        blocks=tuple(map(layer, settings.layers(config))),
        classifier=classifier,
        first_position=first_position,
        rename=partial(_own_name, head or ()),
    )


def _own_name(head: tuple[str, ...], name: str) -> str | None:
    """A model with a head keeps the encoder under a prefix. `head` has the modules in use."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    module, _, part = name.rpartition(".")
    is_spare_head = name.startswith(("pooler.", "classifier.")) and module not in head
    if is_spare_head or _UNUSED.fullmatch(name):
        return None
    return f"{module}.{_OLD_NORM_NAMES[part]}" if part in _OLD_NORM_NAMES else name

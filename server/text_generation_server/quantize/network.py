"""A checkpoint of any format as float32 blocks, which are read when asked for and not kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from text_generation_server.backends.base import Batch, Span
from text_generation_server.backends.reference import NONLINEARITIES, ReferenceBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.errors import UserError
from text_generation_server.models import describe_model
from text_generation_server.quantize.blocks import (
    Activation,
    Attention,
    Block,
    Head,
    KvCache,
    Linear,
    Norm,
    Sublayer,
)
from text_generation_server.quantize.families import family_of
from text_generation_server.quantize.options import DEFAULT_LENGTH


class Network:
    """For windows of `length` tokens. The architecture is that of the model that is served."""

    def __init__(self, checkpoint: Checkpoint, length: int | None, device: str | None) -> None:
        self.checkpoint = checkpoint
        self.device = _choose_device(device)
        self._model = model = describe_model(checkpoint, ReferenceBackend())
        self._family = family_of(checkpoint.config)
        self.layer_count = model.size("num_hidden_layers")
        self.vocab_size = model.vocab_size
        self.length = length or min(DEFAULT_LENGTH, model.max_positions)
        if self.length > model.max_positions:
            raise UserError(
                f"--length is {length}, but the model has {model.max_positions} positions; lower it"
            )
        self._angles = model.rotary(Batch([], [Span(0, self.length, [])], [])).to(self.device)

    def embedding(self) -> Callable[[Tensor], Tensor]:
        table, scale = self._table(), self._model.embedding_scale()
        return lambda token_ids: table[token_ids.cpu()].to(self.device).float() * scale

    def block(self, layer: int, cache: KvCache | None = None) -> Block:
        model, family, prefix = self._model, self._family, f"{self._family.layers}.{layer}"
        spec, hidden = model.attention_spec(layer), model.hidden_size
        query, kv = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
        inner = model.size("intermediate_size")

        def sublayer(index: int, widths: list[int], mix: Attention | Activation) -> Sublayer:
            first, second = family.stages[2 * index : 2 * index + 2]
            (output,) = second.modules
            if len(first.modules) == 1 and index == 0:
                widths = [sum(widths)]
            return Sublayer(
                self._norm(f"{prefix}.{first.norm}"),
                [
                    self._linear(f"{prefix}.{name}", hidden, width)
                    for name, width in zip(first.modules, widths, strict=False)
                ],
                mix,
                self._linear(f"{prefix}.{output}", inner if index else query, hidden),
                self._norm(f"{prefix}.{second.output_norm}") if second.output_norm else None,
                is_hidden_from_next=index == 0 and model.has_parallel_residual(),
            )

        divisors = family.divisors_name(layer)
        activation = Activation(
            NONLINEARITIES[model.nonlinearity()],
            model.vector(divisors, inner).to(self.device)
            if self.checkpoint.has(divisors)
            else None,
        )
        return Block(
            sublayer(0, [query, kv, kv], Attention(spec, self._angles, cache)),
            sublayer(1, [inner, inner], activation),
        )

    def head(self) -> Head:
        model, module = self._model, self._family.head
        tied = model.config.flag("tie_word_embeddings", model.default_tied)
        matrix = self.checkpoint.head(module, model.hidden_size, self.vocab_size, tied)
        weight = matrix.dequantize() if matrix else self._table().float().T
        linear = Linear(module, weight.to(self.device), self._bias(module, self.vocab_size))
        return Head(self._norm(self._family.final_norm), linear, model.logit_cap())

    def cache(self, layer: int, windows: int) -> KvCache:
        return KvCache(self._model.attention_spec(layer), windows, self.length, self.device)

    def _table(self) -> Tensor:
        shape = (self.vocab_size, self._model.hidden_size)
        return self.checkpoint.tensor(f"{self._family.embedding}.weight", shape)

    def _linear(self, module: str, inputs: int, outputs: int) -> Linear:
        weight = self.checkpoint.matrix(module, inputs, outputs).dequantize()
        return Linear(module, weight.to(self.device).contiguous(), self._bias(module, outputs))

    def _bias(self, module: str, outputs: int) -> Tensor | None:
        bias = self.checkpoint.bias(module, outputs)
        return None if bias is None else bias.to(self.device).float()

    def _norm(self, module: str) -> Norm:
        model, family = self._model, self._family
        weight = self.checkpoint.tensor(f"{module}.weight", (model.hidden_size,))
        gain = weight.to(self.device).float() + family.norm_offset
        bias = model.vector(f"{module}.bias").to(self.device) if family.centres_norms else None
        return Norm(module, gain, bias, model.norm_epsilon(), family.norm_offset, weight.dtype)


def _choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs a GPU, but torch finds none; use --device cpu")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))

"""A checkpoint of any format as float32 blocks, which are read when asked for and not kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from text_generation_server.backends.base import Batch, Span
from text_generation_server.backends.reference import NONLINEARITIES, ReferenceBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.layers.projection import StoredProjection
from text_generation_server.models import describe_model
from text_generation_server.models.gpt_neox import GptNeox
from text_generation_server.quantize.blocks import (
    Activation,
    Attention,
    Block,
    Head,
    KvCache,
    Linear,
    Mixture,
    Norm,
    Sublayer,
)
from text_generation_server.quantize.options import DEFAULT_LENGTH
from text_generation_server.quantize.stages import Stage, stages_of
from text_generation_server.utils.errors import UserError


class Network:
    """For windows of `length` tokens. The architecture is that of the model that is served."""

    def __init__(self, checkpoint: Checkpoint, length: int | None, device: str | None) -> None:
        self.checkpoint = checkpoint
        self.device = _choose_device(device)
        self._model = model = describe_model(checkpoint, ReferenceBackend())
        self.layer_count = model.layer_count
        self.vocab_size = model.vocab_size
        self.length = length or min(DEFAULT_LENGTH, model.default_positions)
        if self.length > model.max_positions:
            raise UserError(
                f"--length is {length}, but the model has {model.max_positions} positions; lower it"
            )
        batch = Batch([], [Span(0, self.length, [])], [])
        rotaries = (model.backend.rotary(*rope.waves(self.length)) for rope in model.ropes)
        self._angles = [rotary(batch).to(self.device) for rotary in rotaries]

    def embedding(self) -> Callable[[Tensor], Tensor]:
        table, scale = self._table(), self._model.embedding_scale()
        return lambda token_ids: table[token_ids.cpu()].to(self.device).float() * scale

    def block(self, layer: int, cache: KvCache | None = None) -> Block:
        model = self._model
        qkv, attention_output, mlp_inputs, *mlp_outputs = stages_of(model, layer)
        attention = self._sublayer(qkv, self._attention(layer, cache), attention_output)
        attention.is_hidden_from_next = model.has_parallel_residual()
        per_mlp = len(mlp_inputs.parts) // len(mlp_outputs)
        mlps = [
            self._sublayer(
                mlp_inputs._replace(parts=mlp_inputs.parts[index * per_mlp :][:per_mlp]),
                self._activation(layer),
                output,
            )
            for index, output in enumerate(mlp_outputs)
        ]
        routing = model.routing(layer)
        if routing is None:
            return Block(attention, mlps[0])
        stored = model.projection(routing.router, model.hidden_size, routing.count)
        router = self._linear(routing.router, stored)
        return Block(attention, Mixture(router, mlps, routing.chosen, routing.renormalize))

    def head(self) -> Head:
        model, module = self._model, self._model.head_name
        matrix = self.checkpoint.head(module, model.hidden_size, self.vocab_size, model.is_tied)
        weight = matrix.dequantize() if matrix else self._table().float().T
        bias = self._on_device(self.checkpoint.bias(module, self.vocab_size))
        linear = Linear(module, weight.to(self.device), bias)
        return Head(self._norm(model.final_norm_name), linear, model.logit_cap())

    def cache(self, layer: int, windows: int) -> KvCache:
        return KvCache(self._model.attention_spec(layer), windows, self.length, self.device)

    def _sublayer(self, first: Stage, mix: Attention | Activation, second: Stage) -> Sublayer:
        assert first.norm is not None
        *inputs, output = (self._linear(m, stored) for m, _, stored in first.parts + second.parts)
        output_norm = self._norm(second.output_norm) if second.output_norm else None
        return Sublayer(self._norm(first.norm), inputs, mix, output, output_norm)

    def _attention(self, layer: int, cache: KvCache | None) -> Attention:
        model, spec = self._model, self._model.attention_spec(layer)
        attention = Attention(spec, self._angles[model.rope_index(layer)], cache)
        if model.has_head_norms:
            modules = (f"model.layers.{layer}.self_attn.{each}_norm" for each in "qk")
            query, key = (self._norm(module, model.head_gain(module)) for module in modules)
            attention.head_norms = (query, key)
        return attention

    def _activation(self, layer: int) -> Activation:
        model, name = self._model, self._model.divisors_name(layer)
        activation = Activation(NONLINEARITIES[model.nonlinearity()])
        if name and self.checkpoint.has(name):
            activation.divisors = model.vector(name, model.size("intermediate_size")).to(
                self.device
            )
        return activation

    def _table(self) -> Tensor:
        shape = (self.vocab_size, self._model.hidden_size)
        return self.checkpoint.tensor(f"{self._model.embedding_name}.weight", shape)

    def _linear(self, module: str, stored: StoredProjection) -> Linear:
        matrix, bias, _ = stored.read()
        weight = matrix.dequantize().to(self.device).contiguous()
        return Linear(module, weight, self._on_device(bias))

    def _on_device(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.to(self.device).float()

    def _norm(self, module: str, weight: Tensor | None = None) -> Norm:
        model = self._model
        if weight is None:
            weight = self.checkpoint.tensor(f"{module}.weight", (model.hidden_size,))
        gain = weight.to(self.device).float() + model.norm_offset
        bias = model.vector(f"{module}.bias") if isinstance(model, GptNeox) else None
        epsilon = model.norm_epsilon()
        return Norm(module, gain, self._on_device(bias), epsilon, model.norm_offset, weight.dtype)


def _choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs a GPU, but torch finds none; use --device cpu")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))

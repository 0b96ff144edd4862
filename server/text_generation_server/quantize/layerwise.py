"""A model's tree, bound a block at a time, so that a model larger than memory can be run."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from text_generation_server import models
from text_generation_server.backends.cache import Cache, CacheConfig
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import ALL, Index
from text_generation_server.layers import Attention, Linear, Mlp, MoE, Norm, Step, rope_scaling
from text_generation_server.layers.base import Forward
from text_generation_server.layers.bind import Loader
from text_generation_server.quantize.backend import WindowBackend
from text_generation_server.quantize.options import DEFAULT_LENGTH
from text_generation_server.quantize.sublayers import (
    FloatLinear,
    FloatNorm,
    Head,
    MoeSublayer,
    Stream,
    Sublayer,
)
from text_generation_server.utils.errors import UserError


class LayerwiseModel:
    """Runs windows of `length` tokens. Each method reads the weights it needs, and keeps none."""

    def __init__(self, checkpoint: Checkpoint, length: int | None, device: str | None) -> None:
        self.checkpoint, self.device = checkpoint, _choose_device(device)
        self.decoder = decoder = models.describe(checkpoint.config).fit(checkpoint)
        checkpoint.keep_dense(moe.router.name for moe in decoder.walk(MoE))
        for rope in decoder.ropes:
            rope_scaling.check(rope)
        self.layer_count, self.vocab_size = len(decoder.blocks), decoder.embedding.count
        self.length = length or min(DEFAULT_LENGTH, decoder.default_positions)
        if self.length > decoder.max_positions:
            raise UserError(
                f"--length is {length}, but the model has {decoder.max_positions} positions; "
                "lower it"
            )
        self._backend = backend = WindowBackend(self.device, self.length)
        self._loader = Loader(checkpoint, backend)
        self.caches = CacheConfig(backend, decoder.cache_specs(self._loader.shard))
        self._cos_sin = {
            rope: backend.cos_sin(*rope_scaling.frequencies(rope, self.length))
            for rope in decoder.ropes
        }
        self.whole_window = self.step(torch.empty(0, self.length))

    def step(
        self, token_ids: Tensor, start: int = 0, caches: Mapping[str, Cache] | None = None
    ) -> Step:
        """The step for `token_ids` [windows, positions], which follow `start` cached tokens."""
        span = Span(start, start + token_ids.shape[1], [])
        batch = Batch(token_ids.flatten().tolist(), [span], [])
        cos_sin = {rope: compute(batch) for rope, compute in self._cos_sin.items()}
        return Step(batch, caches or dict.fromkeys(self.caches.specs), cos_sin)

    def embedding(self) -> Callable[[Step], Tensor]:
        table = self._loader.read_table(self.decoder.embedding)
        return self.decoder.bind_embedding(self._loader, table)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding()(self.step(token_ids))

    def run_block(self, index: int, x: Tensor) -> Tensor:
        """Runs a block as the server binds it, on one window at a time to bound the memory."""
        block = self.decoder.blocks[index].bind(self._loader)
        return torch.cat([block(window, self.whole_window) for window in torch.split(x, 1)])

    def float_block(self, index: int) -> Forward:
        """A block as calibration computes it. The server adds some terms in another order."""
        attention, mlp = self.sublayers(index)
        return lambda x, step: mlp(replace(attention, step=step)(Stream(x, x))).total

    def sublayers(self, index: int) -> tuple[Sublayer, Sublayer | MoeSublayer]:
        """A block's two branches, for whole windows."""
        block = self.decoder.blocks[index]
        first, second = block.attention, block.mlp
        attention = self._sublayer(self._norm(first.norm), first.body, first.post_norm)
        attention.is_hidden_from_next = block.is_parallel
        norm, body = self._norm(second.norm), second.body
        if not isinstance(body, MoE):
            return attention, self._sublayer(norm, body, second.post_norm)
        if second.post_norm:
            raise NotImplementedError("calibration cannot run a norm after an MoE")
        experts = [self._sublayer(norm, expert, None) for expert in body.experts]
        return attention, MoeSublayer(self._linear(body.router), body.routing, experts)

    def head(self) -> Head:
        decoder, loader = self.decoder, self._loader
        is_tied = decoder.shares_embedding(self.checkpoint)
        weight, bias, _ = loader.read_head(
            decoder.head, loader.read_table(decoder.embedding) if is_tied else None
        )
        matrix = weight.dequantize().to(self.device)
        linear = FloatLinear(decoder.head.name, matrix, self._backend.put(bias))
        return Head(self._norm(decoder.norm), linear, decoder.logit_cap)

    def _sublayer(self, norm: FloatNorm, body: Attention | Mlp, post_norm: Norm | None) -> Sublayer:
        loader = self._loader
        bound = body.bind_mix(loader)
        columns: Index = ALL
        if isinstance(body, Attention) and len(body.in_proj) == 1:
            columns = torch.tensor(body.in_columns(loader.shard)[0])

        def mix(parts: list[Tensor], step: Step) -> Tensor:
            return bound(torch.cat(parts, dim=-1)[..., columns], step)

        inputs, output = list(map(self._linear, body.in_proj)), self._linear(body.out_proj)
        sublayer = Sublayer(body, norm, inputs, mix, output, self.whole_window)
        sublayer.post_norm = post_norm.bind(loader) if post_norm else None
        if isinstance(body, Mlp) and body.act_scales and body.act_scales.is_used(self.checkpoint):
            sublayer.act_scales = self._backend.put(body.act_scales.read(self.checkpoint))
        return sublayer

    def _linear(self, linear: Linear) -> FloatLinear:
        weight, bias, _ = self._loader.read_columns(linear)
        matrix = weight.dequantize().to(self.device).contiguous()
        return FloatLinear(linear.name, matrix, self._backend.put(bias))

    def _norm(self, norm: Norm) -> FloatNorm:
        gain, bias = norm.read(self.checkpoint)
        stored_type = norm.weight.read(self.checkpoint).dtype
        return FloatNorm(norm, gain.to(self.device), self._backend.put(bias), stored_type)


def _choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs a GPU, but torch finds none; use --device cpu")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))

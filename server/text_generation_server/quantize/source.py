"""The dense model that is being quantized, read one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from hashlib import blake2b

import torch
from loguru import logger
from torch import Tensor

from text_generation_server import models
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.detection import Quantization
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.checkpoint.tensors import FLOATS
from text_generation_server.checkpoint.weights import is_surplus
from text_generation_server.layers import Block, Linear, MoE, Norm, Residual, Vector, rope_scaling
from text_generation_server.quantize import chains
from text_generation_server.quantize.chains import Role
from text_generation_server.utils.errors import UserError


@dataclass(frozen=True)
class Projection:
    module: str
    role: Role
    layer: int
    in_features: int
    out_features: int
    stored_module: str
    """The module that holds its weight. For a tied head, that is the embedding table."""
    outputs: range | None = None
    """Its outputs in that weight, if the module merges several projections."""
    transposed: bool = False
    is_routed: bool = False
    """Whether it belongs to one of an MoE's routed experts."""

    @property
    def stored_bias(self) -> str:
        return f"{self.module if self.outputs is None else self.stored_module}.bias"

    @property
    def size(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class SharedInput:
    """Projections that read the same input, and so must order their rows alike."""

    projections: tuple[Projection, ...]
    norm: Norm | None


class SourceModel:
    """Constructing one reads only headers, and finds any missing or misshapen matrix."""

    def __init__(self, repository: Repository) -> None:
        _require_quantizable(repository.config, repository.quantization)
        self.directory = repository.directory
        self.config = repository.config
        self.checkpoint = Checkpoint(repository)
        self.checkpoint.log_warnings()
        decoder = models.describe(self.config, logger.warning)
        self._mtp = copy(repository.tensors)  # `fit` leaves the MTP head's out of the original.
        self._mtp.rename(decoder.mtp.rename if decoder.mtp else lambda _: None)
        self.mtp_module = decoder.mtp.name if decoder.mtp and any(self._mtp) else None
        """The MTP head, if there is one. No calibration reaches it, so it is not quantized."""
        self.decoder = decoder = decoder.fit(self.checkpoint)
        for rope in decoder.ropes:
            rope_scaling.check(rope)
        self._tensors = repository.tensors
        experts = (expert for moe in decoder.walk(MoE) for expert in moe.experts)
        self._routed = {linear.name for expert in experts for linear in expert.walk(Linear)}
        self.shared_inputs = [
            shared
            for layer, block in enumerate(decoder.blocks)
            for shared in self._shared_inputs(layer, block)
        ]
        self.projections = [each for shared in self.shared_inputs for each in shared.projections]
        self.routers = [moe.router.name for moe in decoder.walk(MoE)]
        self.dense_modules = [*decoder.dense_modules, *filter(None, [self.mtp_module])]
        stored = replace(decoder.head, name=decoder.embedding.name) if decoder.is_tied else None
        head = self._projection(len(decoder.blocks), stored or decoder.head, Role.HEAD)
        head = replace(head, module=decoder.head.name)
        self.head = SharedInput((head,), decoder.norm)
        self._by_module = {each.module: each for each in (*self.projections, head)}

    @classmethod
    def open(cls, model_id: str, revision: str | None) -> SourceModel:
        return cls(Repository.open(model_id, revision, precheck=_require_quantizable))

    def projection(self, module: str) -> Projection:
        return self._by_module[module]

    def fingerprint(self) -> str:
        """Hashes all the weights, and checks their values on the way."""
        digest = blake2b(digest_size=16)
        for name in sorted(name for name in self._tensors if not is_surplus(name)):
            digest.update(name.encode())
            digest.update(self.read(name).flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def read(self, name: str) -> Tensor:
        """Reads a tensor whose values must fit float16, the type of scales and biases."""
        tensor = self._tensors.read(name, self._tensors.header(name).shape, FLOATS)
        if not torch.stack(tensor.aminmax()).half().isfinite().all():
            raise self._tensors.invalid(name, "holds values that are not finite in float16")
        return tensor

    def weight(self, projection: Projection) -> Tensor:
        """The projection's weight as [outputs, inputs]."""
        whole, own = self.read(f"{projection.stored_module}.weight"), projection.outputs
        whole = whole.T.contiguous() if projection.transposed else whole
        return whole if own is None else whole[own.start : own.stop]

    def exact_vectors(self) -> set[str]:
        """Decay rates, selection biases and the like, which are small and keep their precision."""
        of_norms = {each.name for norm in self.decoder.walk(Norm) for each in norm.walk(Vector)}
        return {vector.name for vector in self.decoder.walk(Vector)} - of_norms

    def has_bias(self, projection: Projection) -> bool:
        return projection.stored_bias in self._tensors

    def tensors_besides(self, quantized: Sequence[Projection]) -> Iterator[tuple[str, Tensor]]:
        """The tensors to carry over: neither surplus, nor quantized, nor a tied head's copy.

        The bias of a merged module comes in parts, as its matrix does.
        """
        dropped = {f"{projection.stored_module}.weight" for projection in quantized}
        if self.decoder.is_tied:
            dropped.add(f"{self.decoder.head.name}.weight")
            dropped.discard(f"{self.decoder.embedding.name}.weight")
        for each in quantized:
            if each.outputs is not None and self.has_bias(each):
                dropped.add(each.stored_bias)
                bias = self.read(each.stored_bias)[each.outputs.start : each.outputs.stop]
                yield f"{each.module}.bias", bias.clone()
        for name in sorted(self._tensors):
            if not (name in dropped or is_surplus(name)):
                yield name, self.read(name)

    def mtp_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._mtp.load(name)) for name in sorted(self._mtp))

    def input_order(self, shared: SharedInput) -> Tensor:
        """Ranks the inputs by how much each adds to the outputs, the largest first.

        Without calibration text, the gain of the preceding norm stands in for the input's size.
        """
        weights = map(self.weight, shared.projections)
        pieces = (piece for weight in weights for piece in torch.split(weight, 256))
        importance = sum((piece.float().square().sum(0) for piece in pieces), torch.zeros(()))
        if shared.norm is not None:
            importance *= shared.norm.read(self.checkpoint)[0].square()
        return importance.argsort(descending=True, stable=True)

    def _shared_inputs(self, layer: int, block: Block) -> Iterator[SharedInput]:
        """For each branch: all that read its norm, and then every later matrix by itself."""

        def shared(norm: Norm | None, pairs: Iterable[tuple[Linear, Role]]) -> SharedInput:
            return SharedInput(tuple(self._projection(layer, *pair) for pair in pairs), norm)

        for branch in block.walk(Residual):
            own = chains.chains_of(branch.body)
            yield shared(branch.norm, (pair for each in own for pair in chains.input_roles(each)))
            for chain in own:
                for linear in chains.inner_linears(chain):
                    yield shared(None, [(linear, Role.QUERY_KEY)])
                yield shared(None, [(chain.out_proj, chains.output_role(chain))])

    def _projection(self, layer: int, linear: Linear, role: Role) -> Projection:
        module, columns = linear.stored_in(self.checkpoint)
        shape = module.in_features, module.out_features
        self.checkpoint.dense_header(module.name, *shape, module.transposed)
        return Projection(
            linear.name,
            role,
            layer,
            linear.in_features,
            linear.out_features,
            module.name,
            None if module is linear else columns,
            module.transposed,
            linear.name in self._routed,
        )


def _require_quantizable(config: Config, quantization: Quantization | None) -> None:
    if quantization is not None:
        raise UserError(
            f"The model is already quantized, as {quantization.format.name}; "
            "start from its dense original"
        )
    models.describe(config)

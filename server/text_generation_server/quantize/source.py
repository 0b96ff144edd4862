"""The dense model that is being quantized, read one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import torch
from torch import Tensor

from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.detection import Quantization
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.checkpoint.tensors import FLOATS
from text_generation_server.checkpoint.weights import is_surplus
from text_generation_server.models import describe_model, require_supported
from text_generation_server.quantize.stages import Part, Role, Stage, stages_of
from text_generation_server.utils.errors import UserError


@dataclass(frozen=True)
class Projection:
    module: str
    role: Role
    layer: int
    in_features: int
    out_features: int
    stored_module: str
    """Whose weight it is made from, which for a tied head is the embedding table."""
    outputs: range | None = None
    """Its share of that weight, if several projections are fused in it."""

    @property
    def size(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class SharedInput:
    """Projections that read the same input, and so must order their rows alike."""

    projections: tuple[Projection, ...]
    norm: str | None


class SourceModel:
    """Constructing one reads only headers, and finds any missing or misshapen matrix."""

    def __init__(self, repository: Repository) -> None:
        _require_quantizable(repository.config, repository.quantization)
        self.directory = repository.directory
        self.config = repository.config
        self.checkpoint = Checkpoint(repository)
        self.checkpoint.log_warnings()
        self.model = model = describe_model(self.checkpoint, ReferenceBackend())
        self._tensors = repository.tensors
        self.decoder = [
            self._shared_input(layer, stage)
            for layer in range(model.layer_count)
            for stage in stages_of(model, layer)
        ]
        self.projections = [each for shared in self.decoder for each in shared.projections]
        self.routers = [
            routing.router for routing in map(model.routing, range(model.layer_count)) if routing
        ]
        stored_head = model.embedding_name if model.is_tied else model.head_name
        stored = model.projection(stored_head, model.hidden_size, model.vocab_size)
        head = self._projection(model.layer_count, Part(model.head_name, Role.HEAD, stored))
        self.head = SharedInput((head,), model.final_norm_name)
        self._by_module = {each.module: each for each in (*self.projections, head)}

    @classmethod
    def open(cls, model_id: str, revision: str | None) -> SourceModel:
        return cls(Repository.open(model_id, revision, precheck=_require_quantizable))

    def projection(self, module: str) -> Projection:
        return self._by_module[module]

    def fingerprint(self) -> str:
        """A digest of all the weights, which reading them also checks."""
        digest = blake2b(digest_size=16)
        for name in sorted(name for name in self._tensors if not is_surplus(name)):
            digest.update(name.encode())
            digest.update(self.read(name).flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def has(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> Tensor:
        """A tensor whose values all fit float16, as scales and biases must."""
        tensor = self._tensors.read(name, self._tensors.header(name).shape, FLOATS)
        if not torch.stack(tensor.aminmax()).half().isfinite().all():
            raise self._tensors.invalid(name, "holds values that are not finite in float16")
        return tensor

    def weight(self, projection: Projection) -> Tensor:
        """[outputs, inputs]."""
        whole, own = self.read(f"{projection.stored_module}.weight"), projection.outputs
        return whole if own is None else whole[own.start : own.stop]

    def names_besides(self, quantized: Sequence[Projection]) -> list[str]:
        """The tensors to carry over: neither surplus, nor quantized, nor a tied head's copy."""
        dropped = {f"{projection.stored_module}.weight" for projection in quantized}
        if self.model.is_tied:
            dropped.add(f"{self.model.head_name}.weight")
            dropped.discard(f"{self.model.embedding_name}.weight")
        return sorted(name for name in self._tensors if not (name in dropped or is_surplus(name)))

    def input_order(self, shared: SharedInput) -> Tensor:
        """The inputs by falling importance: the size of what each adds to the outputs.

        Without calibration text, the gain of the preceding norm stands in for the input's size.
        """
        weights = map(self.weight, shared.projections)
        pieces = (piece for weight in weights for piece in torch.split(weight, 256))
        importance = sum((piece.float().square().sum(0) for piece in pieces), torch.zeros(()))
        if shared.norm is not None:
            gain = self._tensors.read(f"{shared.norm}.weight", importance.shape, FLOATS)
            importance *= (gain.float() + self.model.norm_offset).square()
        return importance.argsort(descending=True, stable=True)

    def _shared_input(self, layer: int, stage: Stage) -> SharedInput:
        return SharedInput(tuple(self._projection(layer, part) for part in stage.parts), stage.norm)

    def _projection(self, layer: int, part: Part) -> Projection:
        module, role, stored = part
        self._tensors.check(f"{stored.module}.weight", (stored.outputs, stored.inputs), FLOATS)
        width = stored.outputs if stored.columns is None else len(stored.columns)
        return Projection(module, role, layer, stored.inputs, width, stored.module, stored.columns)


def _require_quantizable(config: Config, quantization: Quantization | None) -> None:
    if quantization is not None:
        raise UserError(
            f"The model is already quantized, as {quantization.format.name}; "
            "start from its dense original"
        )
    require_supported(config)

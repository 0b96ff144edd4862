"""The dense model that is being quantized, read one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import torch
from torch import Tensor

from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.detection import Quantization
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.checkpoint.tensors import FLOATS
from text_generation_server.checkpoint.weights import is_surplus
from text_generation_server.errors import UserError
from text_generation_server.quantize.families import Role, Stage, family_of


@dataclass(frozen=True)
class Projection:
    module: str
    role: Role
    layer: int
    in_features: int
    out_features: int
    weight_name: str
    """The tensor that it is made from, which for a tied head is the embedding table."""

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
        self.family = family = family_of(self.config)
        self._tensors = repository.tensors
        self.layer_count = self.config.integer("num_hidden_layers")
        if self.layer_count < 1:
            raise self.config.invalid("num_hidden_layers", "positive")
        self.decoder = [
            self._shared_input(layer, stage)
            for layer in range(self.layer_count)
            for stage in family.stages
        ]
        self.projections = [each for shared in self.decoder for each in shared.projections]
        self._is_tied = self.config.flag("tie_word_embeddings", family.tied_by_default)
        head_weight = f"{family.embedding if self._is_tied else family.head}.weight"
        head = self._projection(family.head, Role.HEAD, self.layer_count, head_weight)
        self.head = SharedInput((head,), family.final_norm)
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

    def names_besides(self, quantized: Sequence[Projection]) -> list[str]:
        """The tensors to carry over: neither surplus, nor quantized, nor a tied head's copy."""
        dropped = {f"{projection.module}.weight" for projection in quantized}
        if self._is_tied:
            dropped.add(f"{self.family.head}.weight")
        return sorted(name for name in self._tensors if not (name in dropped or is_surplus(name)))

    def input_order(self, shared: SharedInput, weights: Sequence[Tensor]) -> Tensor:
        """The inputs by falling importance: the size of what each adds to the outputs.

        Without calibration text, the gain of the preceding norm stands in for the input's size.
        """
        pieces = (piece for weight in weights for piece in torch.split(weight, 256))
        importance = sum((piece.float().square().sum(0) for piece in pieces), torch.zeros(()))
        if shared.norm is not None:
            gain = self._tensors.read(f"{shared.norm}.weight", importance.shape, FLOATS)
            importance *= (gain.float() + self.family.norm_offset).square()
        return importance.argsort(descending=True, stable=True)

    def _shared_input(self, layer: int, stage: Stage) -> SharedInput:
        prefix = f"{self.family.layers}.{layer}"
        projections = tuple(
            self._projection(f"{prefix}.{name}", role, layer, f"{prefix}.{name}.weight")
            for name, role in stage.modules.items()
        )
        for projection in projections:
            self._tensors.check(projection.weight_name, (None, projections[0].in_features), FLOATS)
        return SharedInput(projections, stage.norm and f"{prefix}.{stage.norm}")

    def _projection(self, module: str, role: Role, layer: int, weight_name: str) -> Projection:
        self._tensors.check(weight_name, (None, None), FLOATS)
        out_features, in_features = self._tensors.header(weight_name).shape
        return Projection(module, role, layer, in_features, out_features, weight_name)


def _require_quantizable(config: Config, quantization: Quantization | None) -> None:
    if quantization is not None:
        raise UserError(
            f"The model is already quantized, as {quantization.format.name}; "
            "start from its dense original"
        )
    family_of(config)

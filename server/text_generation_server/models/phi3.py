"""Phi-3: Mistral with Q, K and V in one module, and gate and up in another."""

from collections.abc import Mapping

from text_generation_server.layers.projection import StoredProjection
from text_generation_server.models.mistral import Mistral

FUSED_MODULES = {"self_attn": "qkv_proj", "mlp": "gate_up_proj"}


class Phi3(Mistral):
    def projections(self, parent: str, widths: Mapping[str, int]) -> list[StoredProjection]:
        module = f"{parent}.{FUSED_MODULES[parent.rpartition('.')[2]]}"
        fused = self.projection(module, self.hidden_size, sum(widths.values()))
        parts = fused.split(*widths.values())
        if not self.checkpoint.has_matrix(f"{parent}.{next(iter(widths))}"):
            return parts
        # EXL2 stores them apart, while an adapter still names the fused module.
        return [
            part._replace(module=f"{parent}.{name}", outputs=width, columns=None)
            for part, (name, width) in zip(parts, widths.items(), strict=True)
        ]

"""Qwen2, which may have windows in its later layers, and Qwen3, which also norms its heads."""

from text_generation_server.layers.experts import Routing
from text_generation_server.models.llama import Llama


class Qwen2(Llama):
    def has_window(self, layer: int) -> bool:
        if not self.config.flag("use_sliding_window", False):
            return False
        return self.listed_as_sliding(layer, layer >= self.config.integer("max_window_layers"))


class Qwen3(Qwen2):
    has_head_norms = True


class Qwen3Moe(Qwen3):
    def has_window(self, layer: int) -> bool:
        return self.config.flag("use_sliding_window", False)

    def routing(self, layer: int) -> Routing | None:
        dense = self.config.numbers("mlp_only_layers") if "mlp_only_layers" in self.config else []
        if layer in dense or (layer + 1) % self.size("decoder_sparse_step"):
            return None
        # transformers 5 writes the count under Mixtral's name.
        key = "num_local_experts" if "num_local_experts" in self.config else "num_experts"
        return Routing(
            f"model.layers.{layer}.mlp",
            ("gate_proj", "up_proj", "down_proj"),
            count=self.size(key),
            chosen=self.size("num_experts_per_tok"),
            renormalize=self.config.flag("norm_topk_prob", False),
            inner=self.size("moe_intermediate_size"),
        )

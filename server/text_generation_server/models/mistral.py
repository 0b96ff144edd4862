"""Mistral, which is Llama with a window, and Mixtral, which has experts in place of its MLP."""

from text_generation_server.layers.experts import Routing
from text_generation_server.models.llama import Llama


class Mistral(Llama):
    def has_window(self, layer: int) -> bool:
        # transformers calls a Mistral that lists its layers Ministral. Subclasses have no list.
        has_list = self.config.model_type in ("mistral", "ministral")
        return not has_list or self.listed_as_sliding(layer, True)


class Mixtral(Mistral):
    def routing(self, layer: int) -> Routing:
        return Routing(
            f"model.layers.{layer}.block_sparse_moe",
            ("w1", "w3", "w2"),
            count=self.size("num_local_experts"),
            chosen=self.size("num_experts_per_tok"),
            renormalize=True,
            inner=self.size("intermediate_size"),
        )

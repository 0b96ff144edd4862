"""An admission's adapter reaches every pass that computes its slot."""

import pytest
import torch

from dequantized import load_into_transformers
from random_adapters import save_random_adapter
from runners import Shard, both_runners
from steps import DIRECTORY, PROMPT
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.lora.adapter import Adapter


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """PEFT's model, and the same adapter as a shard opens it."""
    directory = tmp_path_factory.mktemp("adapter")
    model = save_random_adapter(load_into_transformers(Checkpoint.open(str(DIRECTORY))), directory)
    return model, (Adapter.open("poet", str(directory)),)


@both_runners
@torch.no_grad()
def test_scores_and_samples_are_peft_s_beside_the_base_model(kind, adapted):
    model, adapters = adapted
    shard = Shard(kind, adapters=adapters)
    admit = [{"slot": slot, "adapter": slot, "prompt_logprobs": True} for slot in (0, 1)]
    first = shard.step((0, 0, len(PROMPT)), (1, 0, len(PROMPT)), admit=admit)
    second = shard.step((0, len(PROMPT), 1), (1, len(PROMPT), 1))

    for slot in (0, 1):
        (model.enable_adapter_layers if slot else model.disable_adapter_layers)()
        ids = torch.tensor([*PROMPT, first.token_ids[slot], second.token_ids[slot]])
        logprobs = model(ids[None]).logits[0, :-1, :500].log_softmax(dim=1)
        found = [*first.prompt_logprobs[slot].logprobs, first.logprobs[slot], second.logprobs[slot]]
        assert found == pytest.approx(logprobs.gather(1, ids[1:, None])[:, 0].tolist(), abs=0.004)
    base, changed = (scores.logprobs for scores in first.prompt_logprobs)
    assert changed != pytest.approx(base, abs=0.1)


@both_runners
def test_an_adapter_that_is_not_loaded_breaks_the_protocol(kind, adapted):
    with pytest.raises(ValueError, match="adapter 2 is not loaded"):
        Shard(kind, adapters=adapted[1]).step((0, 0, 1), admit=[{"slot": 0, "adapter": 2}])

"""The MTP head in real steps: it drafts what transformers would, whatever filled its KV cache."""

import pytest
import torch

from mtp_drafting import TOKEN_IDS, load
from mtp_models import Oracle, make_the_head_predict, save_with_head
from steps import limits, step
from text_generation_server.runner import create_runner
from text_generation_server.runner.proposers import load_proposer
from text_generation_server.runner.slots import Slots

CASE, BLOCK, DRAFTS, COUNT = "glm4-moe", 32, 3, 40
PROMPT = TOKEN_IDS[:70]
ALWAYS = {"acceptance": [1], "min_chance_to_draft": [0] * DRAFTS}
ALWAYS |= {"min_chance_to_verify": [0] * DRAFTS}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    save_with_head(directory := tmp_path_factory.mktemp("mtp"), CASE)
    make_the_head_predict(directory, CASE)
    return directory


class Shard:
    def __init__(self, directory, with_mtp=True):
        model = load(directory, with_mtp=with_mtp)
        sizes = limits(num_token_ids=101, max_step_draft_tokens=DRAFTS, max_row_draft_tokens=DRAFTS)
        self._runner = create_runner(model, sizes, load_proposer(model, None))
        self._drafts = with_mtp

    def generate(self, prompt, blocks=(0, 1, 2, 3), cached=0, **admission):
        """The answer with its log-probabilities, and each draft with the tokens before it."""
        new = {"admit": [{"slot": 0, "token_ids": prompt} | admission], "blocks": {0: blocks}}
        slots, answer, drafts, start = Slots(), [], [], cached
        while len(answer) < COUNT:
            known = prompt + [token for token, _ in answer]
            length = min(len(known) - start, 25)
            request = step((0, start, length), **new)
            if answer and self._drafts:
                request.proposals.add(slot=0, start=start, length=1, **ALWAYS)
            response, new = self._runner.step(slots, request), {}
            answer += zip(response.token_ids, response.logprobs, strict=True)
            drafts += [(known, draft) for draft in response.drafts]
            start = len(prompt) + len(answer) - 1 if answer else start + length
        return answer[:COUNT], drafts


@pytest.mark.parametrize("prompt_logprobs", [False, True])
def test_drafts_are_those_of_transformers_and_save_steps(directory, prompt_logprobs):
    answer, drafts = Shard(directory).generate(PROMPT, prompt_logprobs=prompt_logprobs)
    assert answer == Shard(directory, with_mtp=False).generate(PROMPT)[0]
    print(f"{COUNT} tokens took {len(drafts)} steps")
    assert COUNT / (DRAFTS + 1) < len(drafts) < 0.6 * COUNT

    oracle = Oracle(directory, CASE)
    for known, draft in drafts:
        best = oracle.draft_logits(known, draft.token_ids[:-1]).softmax(dim=1).max(dim=1)
        assert draft.token_ids == best.indices.tolist()
        torch.testing.assert_close(
            torch.tensor(draft.probabilities), best.values, atol=1e-4, rtol=0
        )


def test_a_prefix_hit_brings_the_heads_cache_and_leaves_it_as_it_was(directory):
    shard, edge = Shard(directory), 2 * BLOCK
    first = shard.generate(PROMPT)

    # The last shared entry of the head's cache was made from a token that this prompt lacks.
    other = PROMPT[:edge] + TOKEN_IDS[100:105]
    assert other[edge] != PROMPT[edge]
    answer, drafts = shard.generate(other, blocks=(0, 1, 4, 5), cached=edge)
    assert answer == Shard(directory, with_mtp=False).generate(other)[0]
    assert len(drafts) < 0.6 * COUNT

    assert shard.generate(PROMPT, blocks=(0, 1, 6, 7), cached=edge) == first

"""Draft tokens change how many tokens a step gives, and nothing else."""

import math
from itertools import cycle

import pytest

from runners import Shard, both_runners
from steps import EVERY_PROCESSOR, GREEDY
from text_generation_server.pb.shard_pb2 import Sampling

SETTINGS = {
    "greedy": Sampling(),
    "sampled": Sampling(seed=3, temperature=2),
    # It repeats itself, so the same token is drafted and counted several times in one row.
    "repetitive": Sampling(repetition_penalty=0.3, frequency_penalty=0.5),
    "everything": EVERY_PROCESSOR,
}


@both_runners
@pytest.mark.parametrize("name", SETTINGS)
def test_the_output_is_that_of_not_speculating(kind, name):
    shard = Shard(kind, "float16", max_step_draft_tokens=4)
    asking = {"sampling": SETTINGS[name], "top_n_tokens": 3}
    plain, _ = shard.generate(30, **asking)
    ids, right_counts = [token for token, *_ in plain], cycle([4, 0, 2, 1, 3])

    def propose(done):
        """Those after a wrong one are right again, and must not count."""
        right = next(right_counts)
        return [(ids[done + index] + (index == right)) % 500 for index in range(4)]

    speculated, counts = shard.generate(25, propose=propose, **asking)
    assert counts == [5, 1, 3, 2, 4, 5, 1, 3, 2]
    assert speculated == plain[:25]


@both_runners
def test_the_largest_step_has_room_for_all_its_draft_tokens(kind):
    shard = Shard(kind, max_step_tokens=72, num_slots=3, max_step_draft_tokens=80)
    draft_tokens = {0: GREEDY[:2] + [0] * 38, 2: GREEDY[:1] + [0] * 39}
    admit, rows = [{"slot": slot} for slot in range(3)], [(slot, 0, 24) for slot in range(3)]
    response = shard.step(*rows, admit=admit, draft_tokens=draft_tokens, allowed={1: [5]})
    assert response.slots == [0, 0, 0, 1, 2, 2]
    assert response.token_ids == [*GREEDY[:3], 5, *GREEDY[:2]]
    assert shard.step((0, 26, 1), (2, 25, 1)).token_ids == [GREEDY[3], GREEDY[2]]


@both_runners
@pytest.mark.parametrize(
    ("draft_tokens", "count", "fails"),
    [(GREEDY[:3], 2, True), ([GREEDY[0], 0, 0], 2, False)],
    ids=["reached", "after a rejected draft"],
)
def test_a_nan_counts_only_after_accepted_drafts(kind, draft_tokens, count, fails):
    shard = Shard(kind, max_step_draft_tokens=3)
    shard.watch_passes(lambda logits: logits[2].fill_(math.nan))
    admit = [{"slot": 0}, {"slot": 1}]
    response = shard.step((0, 0, 24), (1, 0, 24), admit=admit, draft_tokens={0: draft_tokens})
    assert response.token_ids == [*GREEDY[:count], GREEDY[0]]
    assert [failure.slot for failure in response.failures] == [0] * fails


@both_runners
@pytest.mark.parametrize(
    ("length", "fields", "fault"),
    [
        (23, {"draft_tokens": {0: [1]}}, "a row that does not sample"),
        (24, {"draft_tokens": {0: [500]}}, "not in the vocabulary"),
        (24, {"draft_tokens": {0: [1]}, "allowed": {0: [1]}}, "both a mask and draft tokens"),
    ],
)
def test_draft_tokens_that_break_the_protocol_are_refused(kind, length, fields, fault):
    with pytest.raises(ValueError, match=fault):
        Shard(kind, max_step_draft_tokens=1).step((0, 0, length), admit=[{"slot": 0}], **fields)

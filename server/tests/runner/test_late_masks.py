"""A row whose mask is late sits its step out, and no answer changes."""

import pytest

from runners import Shard, both_runners
from steps import EVERY_PROCESSOR, PROMPT, masks, step


@both_runners
@pytest.mark.parametrize("late", [[0], [1], [0, 1]])
def test_a_late_row_samples_the_same_token_a_step_later(kind, late):
    shard = Shard(kind, "float16")
    expected, _ = shard.generate(4, sampling=EVERY_PROCESSOR)
    admit = [{"slot": slot, "sampling": EVERY_PROCESSOR} for slot in (0, 1)]
    answers, rows = [[], []], [(slot, 0, len(PROMPT)) for slot in (0, 1)]
    for number in range(6):
        received = masks({})
        received.late_slots.extend(late if number in (0, 3) else [])
        request = step(*rows, admit=admit * (number == 0), awaits_masks=True)
        response = shard.runner.step(shard.slots, request, lambda received=received: received)
        assert set(response.slots) == {0, 1} - set(received.late_slots)
        for slot, *token in zip(response.slots, response.token_ids, response.logprobs, strict=True):
            answers[slot].append((*token, None))
        rows = [(slot, len(PROMPT) + len(answers[slot]) - 1, 1) for slot in (0, 1)]
    assert [answer[:4] for answer in answers] == [expected, expected]

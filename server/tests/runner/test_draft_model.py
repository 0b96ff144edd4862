"""A draft model in the shard changes how many tokens a step gives, and nothing else."""

import math
from functools import cache

import pytest

from passes import all_logits, load
from random_models import save_random_model
from runners import SimulatedGpuBackend
from shard_threads import run_shards
from steps import DIRECTORY, EVERY_PROCESSOR, GREEDY, PROMPT, limits, step
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.pb.shard_pb2 import Proposal, Sampling
from text_generation_server.runner import create_runner
from text_generation_server.runner.cache_budget import CacheBudget
from text_generation_server.runner.proposers.draft_model import DraftModel, require_usable_draft
from text_generation_server.runner.slots import Slots
from text_generation_server.utils.errors import UserError

LONGEST = 4
LIMITS = limits(max_step_draft_tokens=2 * LONGEST, max_row_draft_tokens=LONGEST)


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    @cache
    def directory_of(case, vocab_size=500):
        save_random_model(directory := tmp_path_factory.mktemp(case), case, vocab_size=vocab_size)
        return directory

    return directory_of


def runner_of(target=DIRECTORY, draft=DIRECTORY, **options):
    model = load(target, CpuBackend("float32", threads=1, **options))
    return create_runner(model, LIMITS, DraftModel(Checkpoint.open(str(draft)), model))


def proposal(start, stop, count=LONGEST, slot=0, **changes):
    """Unless it is changed, it drafts and verifies `count` tokens, whatever their probability."""
    always = {"min_chance_to_draft": [0] * count, "min_chance_to_verify": [0] * count}
    fields = {"acceptance": [1], **always} | changes
    return Proposal(slot=slot, start=start, length=stop - start, **fields)


def run(runner, slots, *rows, proposals=(), **fields):
    request = step(*rows, **fields)
    request.proposals.extend(proposals)
    return runner.step(slots, request)


def generate(runner, count, drafts, **admission):
    """Each token with its log-probability, and how many came in each step after the first."""
    slots = Slots()
    responses = [run(runner, slots, (0, 0, len(PROMPT)), admit=[{"slot": 0} | admission])]
    num_read, length = 0, len(PROMPT) + 1
    while length < len(PROMPT) + count:
        proposals = [proposal(num_read, length)] if drafts else []
        responses.append(run(runner, slots, (0, length - 1, 1), proposals=proposals))
        num_read = length + min(len(responses[-1].slots), LONGEST) - 1
        length += len(responses[-1].slots)
    tokens = [pair for of in responses for pair in zip(of.token_ids, of.logprobs, strict=True)]
    return tokens[:count], [len(response.slots) for response in responses[1:]]


@pytest.mark.parametrize("sampling", [Sampling(), EVERY_PROCESSOR], ids=["greedy", "sampled"])
def test_a_copy_of_the_model_has_every_draft_accepted(sampling):
    runner = runner_of()
    tokens, counts = generate(runner, 31, drafts=True, sampling=sampling)
    assert counts == [LONGEST + 1] * 6
    assert tokens == generate(runner, 31, drafts=False, sampling=sampling)[0]


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        (None, ("mistral-window",)),
        (None, ("llama", 101)),
        (None, ("llama", 640)),
        (("qwen35",), None),
    ],
    ids=["sliding draft", "fewer ids", "more ids", "recurrent target"],
)
def test_a_draft_model_that_often_misses_changes_no_answer(random_model, target, draft):
    runner = runner_of(*(random_model(*case) if case else DIRECTORY for case in (target, draft)))
    # Models with unrelated weights agree only where a bias leaves them little choice.
    sampling = Sampling(logit_bias={7: 100, 90: 100, 300: 100}, temperature=6, seed=1)
    tokens, counts = generate(runner, 50, drafts=True, sampling=sampling)
    assert min(counts) == 1 < max(counts)
    assert tokens == generate(runner, 50, drafts=False, sampling=sampling)[0]


def test_catching_up_in_parts_gives_the_draft_models_own_probabilities(random_model):
    draft = random_model("llama")
    runner, slots, end = runner_of(draft=draft), Slots(), len(PROMPT)
    first = run(runner, slots, (0, 0, end), admit=[{"slot": 0}], proposals=[proposal(0, 9, 0)])
    assert (list(first.drafts), len(first.proposer_seconds)) == ([], 1)
    [drafted] = run(runner, slots, (0, end, 1), proposals=[proposal(9, end + 1)]).drafts

    text = [*PROMPT, GREEDY[0], *drafted.token_ids[:-1]]
    best = all_logits(load(draft, CpuBackend("float32", 1)), text)[end:].softmax(1).max(1)
    assert drafted.token_ids == best.indices.tolist()
    assert list(drafted.probabilities) == pytest.approx(best.values.tolist(), rel=1e-4)


def test_each_row_stops_at_its_own_threshold():
    halving, end = {"acceptance": [0.5]}, len(PROMPT)
    proposals = [
        proposal(0, end, slot=0, min_chance_to_draft=[0, 0.3, 0.3, 0.3], **halving),
        proposal(0, end, slot=1, min_chance_to_verify=[0.2] * LONGEST, **halving),
    ]
    rows, admit = [(0, 0, end), (1, 0, end)], [{"slot": 0}, {"slot": 1}]
    response = run(runner_of(), Slots(), *rows, admit=admit, proposals=proposals)
    drafts = [(list(draft.token_ids), draft.num_verified) for draft in response.drafts]
    assert drafts == [(GREEDY[:2], 2), (GREEDY[:3], 2)]
    assert response.token_ids == GREEDY[:3] * 2


def test_a_draft_model_that_gives_nan_reports_misses_and_fails_no_request():
    runner, end = runner_of(), len(PROMPT)
    draft = runner._drafter.proposer.draft
    runner._drafter.proposer.draft = lambda *inputs: draft(*inputs).fill_(math.nan)
    response = run(runner, Slots(), (0, 0, end), admit=[{"slot": 0}], proposals=[proposal(0, end)])
    assert response.token_ids == GREEDY[:1]
    assert response.drafts[0].probabilities == [0] * LONGEST


def test_shards_each_run_the_whole_draft_model_and_agree(random_model):
    target = random_model("llama")
    results = run_shards(
        2, lambda group: generate(runner_of(target, target, group=group), 16, True)
    )
    assert results[0] == results[1]
    assert results[0][1] == [LONGEST + 1] * 3


def test_its_cache_shares_the_memory():
    model = load(DIRECTORY, CpuBackend("float32", threads=1))
    proposer = DraftModel(Checkpoint.open(str(DIRECTORY)), model)
    memory = 10 * model.caches.block_bytes
    assert CacheBudget(model.caches, LIMITS, proposer).divide(memory).num_blocks == 5


def test_a_gpu_is_refused():
    with pytest.raises(UserError, match="--draft-model is not supported on the cuda backend"):
        require_usable_draft(Checkpoint.open(str(DIRECTORY)), SimulatedGpuBackend(threads=1))

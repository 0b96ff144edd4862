"""Drives a model and its MTP proposer by hand, so that the drafts' logits can be compared."""

import torch

from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.distributed.group import ALONE
from text_generation_server.pb.shard_pb2 import Admission
from text_generation_server.runner.model import Model
from text_generation_server.runner.proposers.mtp import MtpProposer
from text_generation_server.runner.slots import Slot

TOKEN_IDS = torch.randint(101, (120,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [TOKEN_IDS[:64], TOKEN_IDS[64:105]]
DRAFTS = [[7, 8], [9, 10]]
# The first slot accepts one of its drafts, and the second none.
SAMPLED = [[7, 30], [31]]


def load(path, backend="cpu", group=ALONE, with_mtp=True, dtype="float32"):
    backend = create_backend(BackendOptions(backend, dtype, 1), group)
    return Model(Checkpoint.open(str(path)), backend, with_mtp=with_mtp)


class Drafting:
    """A slot for each of `PROMPTS`, driven as the runner drives them."""

    def __init__(self, model):
        own = 96 // model.backend.block_size
        caches = model.caches.allocate(2 * own, num_states=2, ring_size=2)
        self._forward = model.compile(caches, 128, 8)
        self.proposer = MtpProposer(model).compile(caches, 2 * own, 128, 8)
        self.slots = []
        for number, prompt in enumerate(PROMPTS):
            slot = Slot(Admission(slot=number, token_ids=prompt), bool(model.caches.states))
            slot.block_table = list(range(number, 2 * own, 2))
            self.slots.append(slot)

    def run(self, rows):
        """Each row is (slot, start, stop, draft tokens, the tokens that the pass gives it)."""
        batch = Batch([], [], [])
        for slot, start, stop, drafts, sampled in rows:
            batch.token_ids.extend(slot.token_ids[start:stop] + drafts)
            batch.spans.append(slot.span(start, stop + len(drafts), len(drafts)))
            slot.token_ids += sampled
        self._forward(batch)
        self.proposer.observe(batch, [slot for slot, *_ in rows])

    def prefill(self, chunk):
        """All but each prompt's last token, which stands for the first that was sampled."""
        for start in range(0, max(map(len, PROMPTS)), chunk):
            stops = [(slot, min(start + chunk, len(slot.token_ids) - 1)) for slot in self.slots]
            if rows := [(slot, start, stop, [], []) for slot, stop in stops if start < stop]:
                assert not any(self.proposer.can_draft(slot) for slot, *_ in rows)
                self.run(rows)

    def draft(self):
        """The logits before and after each of `DRAFTS`, as [slots, depths, vocabulary]."""
        logits, order = [], [0, 1]
        for depth in range(3):
            batch, slots = Batch([], [], [0, 1]), [self.slots[number] for number in order]
            for slot in slots:
                assert self.proposer.can_draft(slot)
                position = len(slot.token_ids) - 1 + depth
                batch.token_ids.append((slot.token_ids + DRAFTS[slot.number])[position])
                batch.spans.append(Span(position, position + 1, slot.block_table))
            logits.append(self.proposer.draft(batch, slots, depth)[order])
            order.reverse()  # A slot does not keep its row from one depth to the next.
        return torch.stack(logits, dim=1)


def draft_twice(model, chunk=23):
    """The head's logits after the prompts, and again after a step that verified its drafts."""
    drafting = Drafting(model)
    drafting.prefill(chunk)
    first = drafting.draft()
    rows = zip(drafting.slots, map(len, PROMPTS), DRAFTS, SAMPLED, strict=True)
    drafting.run([(slot, stop - 1, stop, *tokens) for slot, stop, *tokens in rows])
    return torch.cat([first, drafting.draft()])

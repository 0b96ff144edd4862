"""Speculative decoding with a model: the shard drafts tokens, then verifies them in the same step.

The router decides which rows speculate and how far. `docs/speculation.md` describes the whole.
"""

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.runner.model import Model, ServedModel
from text_generation_server.runner.proposers.base import Proposer
from text_generation_server.runner.proposers.draft_model import DraftModel
from text_generation_server.runner.proposers.mtp import MtpProposer

__all__ = ["Proposer", "load_proposer"]


def load_proposer(target: ServedModel, draft: Checkpoint | None) -> Proposer | None:
    """`draft` is the checkpoint of `--draft-model`."""
    if draft:
        return DraftModel(draft, target)
    return MtpProposer(target) if isinstance(target, Model) and target.mtp else None

"""A small model with the target's tokenizer, as a proposer."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from text_generation_server.backends.base import Backend, BatchOperation, HostBackend
from text_generation_server.backends.cache import Cache
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.specs import Batch
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.formats.rounding import ROUNDINGS
from text_generation_server.runner.model import Model, ServedModel
from text_generation_server.runner.slots import Slot
from text_generation_server.utils.errors import UserError


def require_usable_draft(draft: Checkpoint | None, backend: Backend) -> None:
    """Every shard calls this before it loads anything, with or without a draft model."""
    if draft and isinstance(backend, DeviceBackend):
        raise UserError(
            "--draft-model is not supported on the cuda backend; leave it out and set --speculate "
            "for n-gram drafts, or set --backend cpu"
        )
    if backend.group.info.master:
        # A draft decides how many tokens the step has, on which all shards must agree.
        digests = draft and Fingerprints(draft, (), with_tokenizer=False).of_whole_model()
        backend.group.require_same("their draft model", digests, "give every node the same")
        if draft:
            remedy = "with --draft-model, give every node the same"
            backend.group.require_same("their --kv-cache-dtype", backend.kv_cache_dtype, remedy)


class DraftModel:
    """Each shard runs all of it, since collectives would take longer than its small layers do.

    It has no LoRA adapters, and drafts for every adapter alike.
    """

    catches_up = True

    def __init__(self, checkpoint: Checkpoint, target: ServedModel) -> None:
        assert isinstance(target.backend, HostBackend)
        try:
            self._model = model = Model(checkpoint, target.backend.unsharded())
        except UserError as error:
            raise UserError(f"--draft-model: {error}") from error
        self.description = f"a {model.architecture} draft model in {checkpoint.format_name}"
        self.max_positions = model.default_positions
        self.block_bytes = model.caches.block_bytes
        target_bytes = _loaded_bytes(target.checkpoint) / target.backend.group.size
        self.relative_cost = _loaded_bytes(checkpoint) / target_bytes

    def compile(
        self, caches: Mapping[str, Cache], num_blocks: int, max_tokens: int, max_outputs: int
    ) -> "CompiledDraftModel":
        model = self._model
        forward = model.compile(model.caches.allocate(num_blocks), max_tokens, max_outputs)
        return CompiledDraftModel(forward, model.vocab_size)


class CompiledDraftModel:
    def __init__(self, forward: BatchOperation, vocab_size: int) -> None:
        self._forward, self._vocab_size = forward, vocab_size

    def observe(self, batch: Batch, slots: Sequence[Slot]) -> None:
        """It reads only tokens, and only when it is asked to draft."""

    def can_draft(self, slot: Slot) -> bool:
        return True

    def draft(self, batch: Batch, slots: Sequence[Slot], depth: int) -> Tensor:
        # The target may have added tokens that this model lacks. Any token will do in their place.
        known = [token if token < self._vocab_size else 0 for token in batch.token_ids]
        return self._forward(batch._replace(token_ids=known))


def _loaded_bytes(checkpoint: Checkpoint) -> float:
    """A rough size, which takes weights that are rounded at load to be stored in 16 bits."""
    method = checkpoint.quantization_settings
    return checkpoint.stored_bytes * (ROUNDINGS[method].bits / 16 if isinstance(method, str) else 1)

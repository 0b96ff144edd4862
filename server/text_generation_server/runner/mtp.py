"""Loads a checkpoint's MTP head. The model answers the same without it, so no fault is fatal."""

from __future__ import annotations

from loguru import logger

from text_generation_server.backends.device import DeviceBackend
from text_generation_server.layers import MtpHead
from text_generation_server.layers.bind import Loader
from text_generation_server.layers.mtp import MtpForward
from text_generation_server.utils.errors import UserError


def try_bind(head: MtpHead, loader: Loader) -> MtpForward | None:
    """The bound head, or None with the reason in the log. All shards decide alike."""
    checkpoint, backend = loader.checkpoint, loader.backend
    tensors = head.stored_tensors(checkpoint)
    if not tensors:
        if head.is_declared:
            logger.info("The config names an MTP head, but the weights have none to draft with")
        return None

    forward = None
    if isinstance(backend, DeviceBackend):
        logger.info("The MTP head is left out, since it drafts only on the CPU")
    else:
        if checkpoint.is_quantized and backend.dtype != "float32":
            # Quantizers leave the head in 16 bits. Rounding it to 8 can change only drafts.
            checkpoint = checkpoint.quantized_at_load("eetq")
        try:
            # The head gets no adapter: it only guesses, and adapters are not trained on it.
            bound = head.bind(Loader(checkpoint, backend))
            checkpoint.check_read(tensors)
            forward = bound
        except UserError as error:
            logger.warning(f"Serving without the MTP head, which cannot be used: {error}")
        # A damaged value may lie in one shard's slice alone.
        if not all(backend.group.all_gather_object(forward is not None)) and forward:
            logger.warning("Serving without the MTP head, which another shard cannot use")
            forward = None
    checkpoint.tensors.skip(tensors)
    return forward

"""The logit processors, for all devices. The backend's sampler applies temperature and filters."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from text_generation_server.runner.arrays import Array, DeviceArrays, HostArrays
from text_generation_server.runner.penalties import DevicePenalties, HostPenalties
from text_generation_server.runner.slots import SamplingPosition
from text_generation_server.runner.vocabulary import Mask, Vocabulary

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# [256, 8]: what each byte of a mask adds to its 8 logits. Adding, unlike filling, keeps a NaN.
_MASK_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)


class LogitProcessors:
    """Each method changes float32 [rows, vocabulary size] logits in place."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        arrays: HostArrays | DeviceArrays,
        penalties: HostPenalties | DevicePenalties,
    ) -> None:
        self._vocabulary, self._arrays, self.penalties = vocabulary, arrays, penalties
        self._unused_ids = arrays.upload(vocabulary.unused_ids)
        self._mask_biases = arrays.upload(_MASK_BIASES)
        # Assigning a Python number through an index would be a blocking copy to a GPU.
        self._minus_infinity = arrays.upload(np.array([-np.inf], np.float32))

    def ban_unused_ids(self, logits: Array) -> None:
        if len(self._vocabulary.unused_ids):
            logits[:, self._unused_ids] = self._minus_infinity

    def apply(
        self,
        logits: Array,
        positions: Sequence[SamplingPosition],
        masks: Mapping[int, Mask],
        previous_token: Callable[[SamplingPosition], int] = SamplingPosition.previous_token,
    ) -> None:
        """Applies each row's processors, in the order that the proto's `Sampling` gives."""
        if not masks and not any(each.slot.sampler.alters_logits for each in positions):
            return
        with np.errstate(all="ignore"):  # Faulty logits are reported as their request's failure.
            self._add_logit_biases(logits, positions)
            for row, position in enumerate(positions):
                if watermark := position.slot.sampler.watermark:
                    size, device = self._vocabulary.model_size, self._arrays.torch_device
                    bias = watermark.bias(previous_token(position), size, device)
                    logits[row] += self._arrays.xp.asarray(bias)[: self._vocabulary.size]
            self.penalties.apply(logits, positions)
            self._add_grammar_masks(logits, [masks.get(each.slot.number) for each in positions])

    def _add_logit_biases(self, logits: Array, positions: Sequence[SamplingPosition]) -> None:
        samplers, upload = [each.slot.sampler for each in positions], self._arrays.upload
        counts = [len(sampler.biased_ids) for sampler in samplers]
        if any(counts):
            rows = upload(np.repeat(np.arange(len(samplers)), counts))
            ids = upload(np.concatenate([sampler.biased_ids for sampler in samplers]))
            logits[rows, ids] += upload(np.concatenate([sampler.biases for sampler in samplers]))

    def _add_grammar_masks(self, logits: Array, masks: Sequence[Mask | None]) -> None:
        if by_row := {row: mask for row, mask in enumerate(masks) if mask is not None}:
            self._arrays.add_lookups(logits, self._mask_biases, by_row)

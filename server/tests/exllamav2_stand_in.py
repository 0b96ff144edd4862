"""A stand-in for the extension of exllamav2 0.3.2, on the CPU.

It has the real signatures and checks. What the real one only assumes, such as contiguous tensors,
is asserted. It shares the habits that a caller must allow for: it keeps addresses and not tensors,
scrambles the weights in place, sums in float16, and tunes itself by waiting for the GPU.
"""

import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch

TYPES = {
    "q_weight": torch.int32,
    "q_perm": torch.int16,
    "q_invperm": torch.int16,
    "q_scale": torch.int32,
    "q_scale_max": torch.float16,
    "q_groups": torch.int16,
    "q_group_map": torch.int16,
    "gptq_qzeros": torch.int32,
    "gptq_scales": torch.float16,
    "gptq_g_idx": torch.int32,
    "bias": torch.float16,
    "temp_dq": torch.float16,
}
"""The parameters of `make_q_matrix`, before `max_dq_rows`. They have no keywords."""


class Extension:
    def __init__(self):
        self.matrices = {}
        self.handed_over = None
        """Copies of the tensors that the last `make_q_matrix` got, without the absent ones."""
        self.is_capturing = False
        self._tuning_calls = Counter()

    def make_q_matrix(self, *arguments):
        *tensors, max_dq_rows = arguments
        assert type(max_dq_rows) is int and 0 <= max_dq_rows < 2**31
        given = dict(zip(TYPES, tensors, strict=True))
        assert len(given["q_perm"]) == len(given["q_invperm"])
        given = {name: tensor for name, tensor in given.items() if not tensor.is_meta}
        for name, tensor in given.items():
            assert tensor.dtype == TYPES[name] and tensor.is_contiguous(), name
        assert "gptq_g_idx" not in given, "the stand-in does not sort rows"

        weights = _decode_coded(given) if "q_scale" in given else _decode_plain(given)
        height, width = weights.shape
        assert height % 32 == 0 and width % 32 == 0
        if "q_perm" in given:
            order = _unsigned(given["q_perm"])
            assert _unsigned(given["q_invperm"])[order].equal(torch.arange(height))
            weights = weights[order.argsort()]
        assert "bias" not in given or given["bias"].shape == (width,)
        assert len(given["temp_dq"]) >= width * min(max_dq_rows, height)

        self.handed_over = {name: it.clone() for name, it in given.items() if name != "temp_dq"}
        given["q_weight"].bitwise_not_()
        handle = max(self.matrices, default=0) + 1
        self.matrices[handle] = SimpleNamespace(
            weights=weights,
            bias=self.handed_over.get("bias", 0),
            is_tuned="q_scale" in given,
            dequantizes=height <= max_dq_rows // 128 * 128,
            borrowed=[weakref.ref(tensor) for tensor in given.values()],
        )
        return handle

    def free_q_matrix(self, handle, /):
        del self.matrices[handle]

    def gemm_half_q_half(self, a, handle, c, force_cuda, /):
        matrix = self.matrices[handle]
        assert all(tensor() is not None for tensor in matrix.borrowed), "a tensor has been freed"
        assert type(force_cuda) is bool and a.dtype == c.dtype == torch.float16
        assert len(a) == len(c) > 0 and (a.shape[1], c.shape[1]) == matrix.weights.shape
        assert a.is_contiguous() and c.is_contiguous() and c.data_ptr() % 16 == 0
        assert len(a) <= 32 or matrix.dequantizes, "it would take four tokens at a time"
        if matrix.is_tuned and len(a) <= 4:
            self._tuning_calls[shape := (len(a), *matrix.weights.shape)] += 1
            assert self._tuning_calls[shape] > 200 or not self.is_capturing, "it waits for the GPU"
        # Zeros, as in the many calls that tune it, need no product.
        c[:] = matrix.bias + (a.float() @ matrix.weights if a.numpy().view(np.int16).any() else 0)


def group_map(q_groups, packed_rows):
    """For each row: its group, and the rows from it to that group's end."""
    widths, starts = _unsigned(q_groups).view(-1, 2).T.tolist()
    entries = []
    for group, stop in enumerate([*starts[1:], packed_rows]):
        rows = (stop - starts[group]) * 32 // widths[group]
        entries += [(group, left) for left in range(rows, 0, -1)]
    return torch.tensor(entries).flatten().short()


def _decode_coded(given):
    words, largest = given["q_weight"], given["q_scale_max"]
    assert given["q_scale"].shape == (len(largest), words.shape[1] // 8)
    assert given["q_group_map"].equal(group_map(given["q_groups"], len(words)))
    widths, starts = _unsigned(given["q_groups"]).view(-1, 2).T.tolist()
    assert widths == sorted(widths, reverse=True) and set(widths) <= {2, 3, 4, 5, 6, 8}
    scales = (_fields(given["q_scale"], 4) + 1).square().half() * largest[:, None]
    groups = zip(words.tensor_split(starts[1:]), widths, scales, strict=True)
    parts = [(_fields(it.T, bits).T - 2 ** (bits - 1)).half() * scale for it, bits, scale in groups]
    return torch.cat(parts).float()


def _decode_plain(given):
    values, zeros = _fields(given["q_weight"].T, 4).T, _fields(given["gptq_qzeros"], 4) + 1
    assert zeros.shape == given["gptq_scales"].shape == (len(zeros), values.shape[1])
    size = next(2**power for power in range(32) if 2**power * len(zeros) >= len(values))
    assert size >= 32
    group = torch.arange(len(values)) // size
    return ((values - zeros[group]).half() * given["gptq_scales"][group]).float()


def _fields(words, bits):
    """Each row of words as a little-endian stream of numbers."""
    stream = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(stream.reshape(len(words), -1, bits) @ 2 ** np.arange(bits))


def _unsigned(tensor):
    return tensor.long() & 0xFFFF

"""A stand-in for the extension of exllamav2 0.3.2, on the CPU.

It has the real signatures and checks. What the real one only assumes, such as contiguous tensors,
is asserted. It shares the habits that a caller must allow for: it keeps addresses and not tensors,
scrambles the weights in place, sums in float16, and tunes itself by waiting for the GPU.
"""

import weakref
from collections import Counter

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
        self.is_capturing = False
        self.calls = Counter()
        """How often the fused kernel and the reconstruction have run."""
        self._tuning_calls = Counter()

    def make_q_matrix(self, *arguments):
        *tensors, max_dq_rows = arguments
        given = dict(zip(TYPES, tensors, strict=True))
        assert len(given["q_perm"]) == len(given["q_invperm"])
        given = {name: tensor for name, tensor in given.items() if not tensor.is_meta}
        for name, tensor in given.items():
            assert tensor.dtype == TYPES[name] and tensor.is_contiguous(), name
        assert type(max_dq_rows) is int
        assert not given.keys() & {"gptq_g_idx", "bias", "temp_dq"}, "the stand-in lacks these"
        handle = max(self.matrices, default=0) + 1
        self.matrices[handle] = QMatrix(given)
        return handle

    def free_q_matrix(self, handle, /):
        del self.matrices[handle]

    def reconstruct(self, handle, output, /):
        matrix = self.matrices[handle]
        assert output.shape == matrix.shape and output.dtype == torch.float16
        assert output.is_contiguous() and output.data_ptr() % 8 == 0
        assert output.numel() < 2**31, "its offsets have 32 bits"
        self.calls["reconstruct"] += 1
        for group, inputs in enumerate(matrix.inputs_of_groups):
            output[inputs] = matrix.decode(group)

    def gemm_half_q_half(self, a, handle, c, force_cuda, /):
        matrix = self.matrices[handle]
        assert type(force_cuda) is bool and a.dtype == c.dtype == torch.float16
        assert len(a) == len(c) > 0 and (a.shape[1], c.shape[1]) == matrix.shape
        assert a.is_contiguous() and c.is_contiguous() and c.data_ptr() % 8 == 0
        self.calls["fused"] += 1
        if matrix.is_exl2 and len(a) <= 4:
            self._tuning_calls[shape := (len(a), *matrix.shape)] += 1
            assert self._tuning_calls[shape] > 200 or not self.is_capturing, "it waits for the GPU"
        c.zero_()
        # Only groups with an input other than zero are decoded, so real shapes take little time.
        if a.numpy().view(np.int16).any():
            for group, inputs in enumerate(matrix.inputs_of_groups):
                if a[:, inputs].any():
                    c += (a[:, inputs].float() @ matrix.decode(group).float()).half()


class QMatrix:
    def __init__(self, given):
        self.is_exl2 = "q_scale" in given
        words = given["q_weight"]
        self._bits, rows = _exl2_groups(given) if self.is_exl2 else _gptq_groups(given)
        self._words = [count * bits // 32 for count, bits in zip(rows, self._bits, strict=True)]
        self.shape = (sum(rows), words.shape[1])
        assert all(count % 32 == 0 for count in (*rows, words.shape[1]))
        assert words.numel() < 2**31, "its offsets have 32 bits"

        order = torch.arange(sum(rows))
        if "q_perm" in given:
            assert _unsigned(given["q_invperm"])[_unsigned(given["q_perm"])].equal(order)
            order = _unsigned(given["q_perm"])
        self.inputs_of_groups = order.split(rows)
        self._borrowed = weakref.WeakValueDictionary(given)
        self._names = set(given)
        words.bitwise_not_()

    def handed_over(self):
        """The tensors that `make_q_matrix` got, without the absent ones."""
        return {**self._borrowed, "q_weight": ~self._borrowed["q_weight"]}

    def decode(self, group):
        """A group's float16 weights."""
        given, bits = self._borrowed, self._bits[group]
        assert set(given) == self._names, "a tensor has been freed"
        values = _fields(~given["q_weight"].split(self._words)[group].T, bits).T
        if self.is_exl2:
            codes = _fields(given["q_scale"][group, None], 4)
            zeros, scales = 2 ** (bits - 1), (codes + 1).square().half()
            return (values - zeros).half() * (scales * given["q_scale_max"][group])
        zeros = _fields(given["gptq_qzeros"][group, None], 4) + 1
        return (values - zeros).half() * given["gptq_scales"][group]


def group_map(q_groups, packed_rows):
    """For each row: its group, and the rows from it to that group's end."""
    widths, starts = _unsigned(q_groups).view(-1, 2).T.tolist()
    entries = []
    for group, stop in enumerate([*starts[1:], packed_rows]):
        rows = (stop - starts[group]) * 32 // widths[group]
        entries += [(group, left) for left in range(rows, 0, -1)]
    return torch.from_numpy(np.array(entries)).flatten().short()


def _exl2_groups(given):
    """Each group's bit width, and its number of rows."""
    words = given["q_weight"]
    widths, starts = _unsigned(given["q_groups"]).view(-1, 2).T.tolist()
    assert given["q_scale_max"].shape == (len(widths),)
    assert given["q_scale"].shape == (len(widths), words.shape[1] // 8)
    assert given["q_group_map"].equal(group_map(given["q_groups"], len(words)))
    assert widths == sorted(widths, reverse=True) and set(widths) <= {2, 3, 4, 5, 6, 8}
    return widths, (np.diff([*starts, len(words)]) * 32 // widths).tolist()


def _gptq_groups(given):
    rows, columns = len(given["q_weight"]) * 8, given["q_weight"].shape[1]
    count = len(given["gptq_qzeros"])
    assert given["gptq_qzeros"].shape == (count, columns // 8)
    assert given["gptq_scales"].shape == (count, columns)
    size = next(2**power for power in range(32) if 2**power * count >= rows)
    sizes = [min(size, rows - first) for first in range(0, rows, size)]
    return [4] * len(sizes), sizes


def _fields(words, bits):
    """Each row of words as a little-endian stream of numbers."""
    stream = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(stream.reshape(len(words), -1, bits) @ 2 ** np.arange(bits))


def _unsigned(tensor):
    return tensor.long() & 0xFFFF

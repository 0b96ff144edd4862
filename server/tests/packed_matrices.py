"""Packed matrices for tests: generated ones, and those that each format's own tools made."""

import torch
from hypothesis import strategies as st
from safetensors.torch import load_file

from checkpoint_files import FIXTURES, read_json, write_checkpoint
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.weights import WIDTHS, CodedScales, Group, NestedScales, PackedWeight
from text_generation_server.weights.bits import pack, pack_rows
from text_generation_server.weights.codebooks import E2M1, E4M3
from text_generation_server.weights.packed import uniform_groups


def random_matrix(groups, columns, scales=torch.float16, zeros=False, permuted=False):
    """`groups` are (rows, bits). `scales` is a type, or how many columns share a coded unit."""
    groups = tuple(Group(*group) for group in groups)
    rows, shape = sum(group.rows for group in groups), (len(groups), columns)
    words = torch.cat([pack(torch.randint(2**g.bits, (g.rows, columns)), g.bits) for g in groups])
    largest = torch.tensor([[2.0**-group.bits] for group in groups])
    if isinstance(scales, torch.dtype):
        table = (torch.rand(shape) * largest).to(scales)
    else:  # Units of wide groups are float16 subnormals.
        units = (torch.rand(shape) * largest / 256).half()[:, torch.arange(columns) // scales]
        table = CodedScales(torch.randint(16, shape, dtype=torch.uint8), units)
    points = torch.stack([torch.randint(1, 2**g.bits, (columns,)) for g in groups]).byte()
    order = torch.randperm(rows) if permuted else None
    return PackedWeight(words, groups, table, points if zeros else None, order, rows)


_INTEGER_LEVELS = torch.tensor(
    [-127, -99, -80, -61, -44, -30, -17, -6, 2, 11, 23, 37, 52, 70, 91, 120.0]
)

# By the format that each resembles: bits, group size, scales, and offsets or a codebook.
# Nested scales are the type of their codes, that of their units, and the rows of a super-block.
BLOCK_KINDS = {
    "Q4_1": (4, 32, torch.float16, "offsets"),
    "Q2_K": (2, 16, (torch.int8, torch.float16, 256), "offsets"),
    "Q3_K": (3, 16, (torch.int8, torch.float16, 256), None),
    "Q4_K": (4, 32, (torch.int8, torch.float16, 256), "offsets"),
    "Q5_K": (5, 32, (torch.int8, torch.float16, 256), "offsets"),
    "Q6_K": (6, 16, (torch.int8, torch.float16, 256), None),
    "IQ2_XS": (3, 16, (torch.int8, torch.float16, 256), _INTEGER_LEVELS[4:12] / 8),
    "IQ4_NL": (4, 32, torch.float16, _INTEGER_LEVELS),
    "IQ4_XS": (4, 32, (torch.int8, torch.float16, 256), _INTEGER_LEVELS),
    "MXFP4": (4, 32, torch.float32, E2M1),
    "NVFP4": (4, 16, (torch.float8_e4m3fn, torch.float32, 1 << 20), E2M1),
    "NF4": (4, 64, torch.float32, torch.linspace(-0.97, 0.98, 16).erfinv()),
    "FP8": (8, 128, torch.float32, E4M3),
}
# These differ from the above in less, so only tests of every decoder need them.
MORE_BLOCK_KINDS = {
    "Q5_1": (5, 32, torch.float16, "offsets"),
    "Q8_0": (8, 32, torch.float16, None),
    "IQ1_S": (2, 32, (torch.int8, torch.float16, 256), torch.tensor([-1.125, -0.1, 0.875, 3])),
    "W8A8": (8, 1 << 20, torch.bfloat16, None),
    "FP8 by channel": (8, 1 << 20, torch.float32, E4M3),
    "FP8 with bfloat16 scales": (8, 128, torch.bfloat16, E4M3),
    "MXFP4 with exponents": (4, 32, torch.float8_e8m0fnu, E2M1),
}
ALL_BLOCK_KINDS = BLOCK_KINDS | MORE_BLOCK_KINDS


def block_matrix(kind, rows, columns):
    """A random matrix of one of `ALL_BLOCK_KINDS`, and its weights worked out apart from it."""
    bits, size, storage, extra = ALL_BLOCK_KINDS[kind]
    shape, of_row = (-(-rows // size), columns), torch.arange(rows) // size
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    codebook = extra if isinstance(extra, torch.Tensor) else None
    if codebook is None:
        values = codes.float() - (0 if extra else 2 ** (bits - 1))
    else:
        codes[codebook[codes.int()].isnan()] = 0
        values = codebook[codes.int()]

    def table(largest):
        if isinstance(storage, torch.dtype):
            plain = ((2 * torch.rand(shape) - 1) * largest).to(storage)
            plain = plain.float() if storage.itemsize == 1 else plain
            return plain, plain.float()[of_row]
        code_type, unit_type, super_rows = storage
        small = torch.randint(-63, 64, shape).float().to(code_type)
        units = (torch.rand(-(-rows // super_rows), columns) * largest / 64).to(unit_type)
        product = small.float()[of_row] * units.float()[torch.arange(rows) // super_rows]
        return NestedScales(small, units, super_rows // size), product

    scales, factors = table(1 / values.abs().max())
    offsets, terms = table(0.5) if isinstance(extra, str) else (None, 0)
    words, groups = pack_rows(codes.T, bits), uniform_groups(rows, size, bits)
    matrix = PackedWeight(words, groups, scales, None, None, rows, offsets, codebook)
    return matrix, values * factors + terms


@st.composite
def packed_matrices(draw, rows, columns=None):
    """Any mix of widths and group sizes, with every kind of scales, zeros and permutation."""
    groups, columns = [], columns or draw(st.integers(1, 100))
    while left := rows - sum(size for size, _ in groups):
        size = min(left, draw(st.sampled_from([32, 64, 96, 128])))
        groups.append((size, draw(st.sampled_from(WIDTHS))))
    return draw(matrices_with(groups, columns))


@st.composite
def matrices_with(draw, groups, columns):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    scales = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, 1, 32, 1000]))
    matrix = random_matrix(groups, columns, scales, draw(st.booleans()), draw(st.booleans()))
    if matrix.zeros is not None:
        matrix.zeros[0, 0] = 0  # Only exllamav2 cannot hold it, so `random_matrix` has none.
    return matrix


def uniform_matrix(rows, columns):
    """Every weight is 7."""
    words, scales = pack(torch.full((rows, columns), 15), 4), torch.ones(1, columns).half()
    return PackedWeight(words, (Group(rows, 4),), scales, None, None, rows)


def fixture_cases(*formats):
    cases = {}
    for name in formats:
        listing = read_json(FIXTURES / name / "layers.json")
        for case in listing["cases"] if isinstance(listing, dict) else listing:
            cases[case["name"]] = case | {"quant_method": name}
    return cases


def fixture_tensors(case):
    stored = load_file(FIXTURES / case["quant_method"] / "layers.safetensors")
    prefix = f"{case['name']}."
    return {key.removeprefix(prefix): it for key, it in stored.items() if key.startswith(prefix)}


def load_matrix(directory, case, parts):
    tensors = {f"layer.{part}": tensor for part, tensor in parts.items()}
    settings = case
    if case["quant_method"] == "compressed-tensors":
        settings = case | {"config_groups": {"group_0": {"weights": case}}}
    checkpoint = Checkpoint.open(write_checkpoint(directory, tensors, quantization_config=settings))
    return checkpoint.matrix("layer", case["in_features"], case["out_features"])


def fixture_matrix(case, directory):
    """The matrix, its bias, and the float16 [inputs, outputs] that the format's tools decode."""
    parts = fixture_tensors(case)
    expected = parts.pop("expected" if "expected" in parts else "weight")
    return load_matrix(directory, case, parts), parts.get("bias"), expected.T

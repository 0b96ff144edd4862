"""The GEMMs of weights with offsets, codebooks or nested scales, against `block_matrix`'s own."""

from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import pytest
import torch

from cuda_steps import logged
from cuda_steps import torch_elementwise as torch_elementwise
from moe_and_lora import moe
from packed_matrices import ALL_BLOCK_KINDS, block_matrix, random_matrix
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda.gemm import (
    exllamav2_tensors,
    launch_groups,
    layout,
    triton_kernel,
)
from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.torch_kernel import TorchGemm
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.backends.cuda.grouped_gemm.stacked_weights import STACKERS
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import Activation, LinearWeights, MlpWeights
from text_generation_server.weights import NestedScales

every_kind = pytest.mark.parametrize("kind", ALL_BLOCK_KINDS)
# Each has a dtype, and a number of tokens that selects it.
PATHS = {
    "tensor cores": (torch.bfloat16, 5),
    "multiply-adds": (torch.float32, 1),
    "cuBLAS": (torch.float32, 33),
}
every_path = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(autouse=True)
def _seed_and_small_buffer():
    torch.manual_seed(0)
    with patch.object(triton_kernel, "DENSE_BYTES", 1 << 20):
        yield


def product(kernel, matrices, x):
    assert not any(map(kernel.refusal, matrices))
    device = kernel.target.device
    output = torch.full((len(x), sum(it.out_features for it in matrices)), torch.nan, device=device)
    kernel.bind_together(matrices, None)(x.to(device), output)
    return output.cpu()


def assert_multiplies(make_target, path, matrices, weights):
    """On tensor cores each weight is within float16's rounding, whatever the dtype."""
    dtype, tokens = PATHS[path]
    x = torch.randn(tokens, len(weights)).to(dtype)
    actual = product(TritonGemm(replace(make_target(dtype), multiprocessors=2)), matrices, x)
    x, weights = x.double(), weights.double()
    spread = (x.square() @ weights.square()).sqrt()
    share = 4e-6 if dtype == torch.float32 else 3 * torch.finfo(torch.float16).eps
    assert ((actual - x @ weights).abs() <= share * spread).all()


def rescaled(table, factors):
    if isinstance(table, NestedScales):
        return replace(table, units=table.units.float() * factors)
    return None if table is None else table.float() * factors


@every_kind
def test_torch_keeps_every_weight_to_the_bit(make_target, kind):
    matrix, weights = block_matrix(kind, 544, 130)
    assert product(TorchGemm(make_target(torch.float32)), [matrix], torch.eye(544)).equal(weights)


@every_path
@every_kind
def test_triton(make_target, kind, path):
    """The rows end inside a step, and inside their second super-block."""
    matrix, weights = block_matrix(kind, 288, 70)
    assert_multiplies(make_target, path, [matrix], weights)


@every_path
@pytest.mark.parametrize("kind", ["Q2_K", "NVFP4", "W8A8"])
def test_tiles_and_matrices_side_by_side_find_their_own_tables(make_target, kind, path):
    matrices, weights = zip(*(block_matrix(kind, 288, width) for width in (130, 8)), strict=True)
    assert launch_groups(matrices) == [list(matrices)]
    assert_multiplies(make_target, path, matrices, torch.cat(weights, dim=1))


@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "NVFP4", "FP8"])
def test_a_row_has_the_same_bits_in_any_batch_of_one_tile(make_target, kind):
    """Larger batches take another tile, which cuts the sums at other steps."""
    kernel, matrices = TritonGemm(make_target(torch.bfloat16)), [block_matrix(kind, 512, 8)[0]]
    x = (torch.randn(8, 512) * torch.logspace(-9, 9, 8)[:, None]).bfloat16()
    assert product(kernel, matrices, x)[5:6].equal(product(kernel, matrices, x[5:6]))


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "NVFP4", "MXFP4 with exponents", "FP8", "W8A8"])
def test_columns_far_outside_the_range_of_float16(make_target, kind):
    matrix, weights = block_matrix(kind, 256, 8)
    sizes = torch.tensor([-70, -40, -20, -12, 0, 17, 30, 70.0]).exp2()
    tables = {name: rescaled(getattr(matrix, name), sizes) for name in ("scales", "offsets")}
    assert_multiplies(make_target, "tensor cores", [replace(matrix, **tables)], weights * sizes)


@pytest.mark.parametrize("kind", ["NVFP4", "MXFP4 with exponents", "FP8 by channel", "W8A8"])
def test_tensor_cores_round_no_weight_of(make_target, kind):
    matrix, weights = block_matrix(kind, 64, 128)
    x = torch.eye(64).bfloat16()
    actual = product(TritonGemm(make_target(torch.bfloat16)), [matrix], x)
    torch.testing.assert_close(actual, weights, rtol=2**-23, atol=0)  # NVFP4 multiplies twice.


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "NVFP4"])
@pytest.mark.parametrize(("start", "stop"), [(32, 128), (96, 352), (192, 544)])
def test_a_shards_rows_may_begin_inside_a_super_block(make_target, kind, start, stop):
    whole, weights = block_matrix(kind, 544, 8)
    matrix, weights = whole.slice_rows(start, stop).without_permutation(), weights[start:stop]
    assert_multiplies(make_target, "multiply-adds", [matrix], weights)
    kernel = TorchGemm(make_target(torch.float32))
    assert product(kernel, [matrix], torch.eye(stop - start)).equal(weights)


@pytest.mark.parametrize("span", [3, 6])
def test_a_span_need_not_be_a_power_of_two_or_whole_blocks(make_target, span):
    matrix, _ = block_matrix("Q6_K", 224, 8)
    units = torch.rand(-(-14 // span), 8).half()
    matrix = replace(matrix, scales=NestedScales(matrix.scales.codes, units, span))
    assert_multiplies(make_target, "multiply-adds", [matrix], matrix.dequantize())


def test_offsets_beside_groups_of_different_widths(make_target):
    matrix = random_matrix([(32, 5), (64, 4), (96, 3)], 8)
    matrix = replace(matrix, offsets=-torch.rand(3, 8).bfloat16())
    assert_multiplies(make_target, "multiply-adds", [matrix], matrix.dequantize())


def test_no_two_kinds_share_a_format():
    formats = {kind: Format.of(block_matrix(kind, 512, 8)[0]) for kind in ALL_BLOCK_KINDS}
    assert not [pair for pair in combinations(formats, 2) if formats[pair[0]] == formats[pair[1]]]
    matrix, _ = block_matrix("NF4", 512, 8)
    assert Format.of(matrix) == formats["NF4"]
    assert Format.of(replace(matrix, codebook=matrix.codebook.flip(0))) != formats["NF4"]


@pytest.mark.parametrize(
    ("kind", "bits_on_disk", "most"),
    [
        ("Q2_K", 2.625, 1.2),
        ("Q4_K", 4.5, 1.03),
        ("Q6_K", 6.5625, 1.01),
        ("IQ4_XS", 4.25, 1.02),
        ("MXFP4 with exponents", 4.25, 1.01),
        ("NVFP4", 4.5, 1.01),
        ("FP8", 8, 1.04),
        ("FP8 by channel", 8, 1.01),
    ],
)
def test_weights_stay_near_their_size_on_disk(make_target, kind, bits_on_disk, most):
    weights = layout.to_device(block_matrix(kind, 4096, 128)[0], make_target())
    tensors = [it for it in (weights.words, *weights.tables) if it is not None]
    held = 8 * sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert held / (4096 * 128) < most * bits_on_disk


@pytest.mark.parametrize(
    ("kind", "reason"), [("Q4_1", "offsets"), ("IQ4_NL", "codebooks"), ("Q6_K", "nested scales")]
)
def test_exllamav2_refuses_what_it_would_misread(kind, reason):
    assert exllamav2_tensors.refusal(block_matrix(kind, 256, 32)[0]) == f"it has no {reason}"


def test_exllamav2_refuses_a_scale_for_each_16_rows():
    matrix = replace(random_matrix([(32, 4)] * 2, 32), scales=torch.ones(4, 32).half())
    assert exllamav2_tensors.refusal(matrix) == "it needs groups of at least 32 rows"


def cuda(kernel=None, dtype="float32"):
    return create_backend(BackendOptions("cuda", dtype, threads=1, matrix_kernel=kernel))


@pytest.mark.usefixtures("torch_elementwise")
@pytest.mark.parametrize(
    ("kind", "misread"),
    [
        ("Q4_K", lambda it: replace(it, offsets=rescaled(it.offsets, 0))),
        ("IQ4_XS", lambda it: replace(it, codebook=it.codebook.roll(1))),
        ("NVFP4", lambda it: replace(it, scales=it.scales.float()[[1, 0, 3, 2]])),
    ],
    ids=["no offsets", "another codebook", "a block's two scales swapped"],
)
def test_the_self_check_replaces_a_kernel_that_misreads_a_table(monkeypatch, kind, misread):
    stack = triton_kernel.stack
    monkeypatch.setattr(triton_kernel, "stack", lambda own, *it: stack([misread(*own)], *it))
    backend, (matrix, weights) = cuda(), block_matrix(kind, 64, 8)
    with logged() as lines:
        linear = backend.linear(LinearWeights([matrix]))
    assert lines[0].startswith("Not using triton for a matrix") and "disagrees" in lines[0]
    assert linear(torch.eye(64, device=backend.target.device)).cpu().equal(weights)


def assert_mixes_as_the_reference(backend, mlps, share):
    mix, device = moe(backend, mlps, 2, True), backend.target.device
    x, logits = torch.randn(len(mlps), 128), torch.eye(len(mlps)) + torch.rand(len(mlps), len(mlps))
    expected = moe(ReferenceBackend(), mlps, 2, True)(x, logits)
    actual = mix(x.to(device), logits.to(device)).cpu()
    torch.testing.assert_close(actual, expected, atol=share * expected.abs().max(), rtol=0)


def expert(gate, up, down):
    return MlpWeights(LinearWeights([gate, up]), Activation("silu", True), LinearWeights([down]))


@pytest.mark.usefixtures("torch_elementwise")
@pytest.mark.parametrize(
    ("kernel", "dtype", "share"),
    [("triton", "float32", 1e-5), ("triton", "float16", 4e-3), ("torch", "float32", 1e-5)],
)
def test_experts_whose_matrices_differ_in_kind(kernel, dtype, share):
    """Two experts share each stack, so the second's tables begin after the first's."""
    kinds = [("Q4_K", "IQ4_XS", "Q6_K"), ("IQ4_XS", "Q4_K", "NVFP4"), ("Q4_K", "Q4_K", "NVFP4")]
    mlps = [expert(*(block_matrix(kind, 128, 128)[0] for kind in own)) for own in kinds]
    assert_mixes_as_the_reference(cuda(kernel, dtype), mlps, share)


@pytest.mark.usefixtures("torch_elementwise")
def test_experts_that_cannot_be_stacked_run_in_the_best_gemm_of_their_encoding(monkeypatch):
    monkeypatch.delitem(STACKERS, "packed")
    backend = cuda()
    mlps = [expert(*(block_matrix("FP8", 128, 128)[0] for _ in range(3))) for _ in range(2)]
    with logged() as lines:
        assert_mixes_as_the_reference(backend, mlps, 1e-5)
    assert lines[0] == "Not using triton for experts of 128 by 256: it cannot stack packed weights"
    backend.finish_loading([])
    assert "triton for quantized matrices, torch for experts" in backend.description

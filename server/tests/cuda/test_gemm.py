"""The Triton and the plain torch GEMM, against `PackedWeight.dequantize`."""

import itertools
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_and_lora import dense
from packed_matrices import (
    fixture_cases,
    fixture_matrix,
    matrices_with,
    random_matrix,
    uniform_matrix,
)
from text_generation_server.backends.cuda.gemm import (
    launch_groups,
    layout,
    torch_kernel,
    triton_kernel,
)
from text_generation_server.backends.cuda.gemm.tiles import grid, tiling_for
from text_generation_server.backends.cuda.gemm.torch_kernel import TorchGemm
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import WIDTHS, Group, PackedWeight
from text_generation_server.weights.bits import pack

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FIXTURE_CASES = fixture_cases("exl2", "gptq", "awq")
# The interpreter is slow, so it gets every width, kind of scales and zeros, and ragged edge once.
SAMPLE = [
    *("all_widths", "short_last_g128", "head_padded", "one_group", "small_weights_8_6"),
    *("v1_b2_g128_sym", "v2_b3_g32_asym_act", "v1_b4_g128_asym_act_short_last_group"),
    *("v2_b8_gall_asym", "gemm_g32_zero0"),
]
IN_TRITON = FIXTURE_CASES if torch.cuda.is_available() else SAMPLE
MIXED = [(32, 8), (128, 5), (96, 5), *[(64, 3)] * 4]
LONG_PREFILL = 257


def small_triton(target, dense_bytes=1 << 20):
    with patch.object(triton_kernel, "DENSE_BYTES", dense_bytes):
        return TritonGemm(target)


both_kernels = pytest.mark.parametrize(
    "kernel_type", [small_triton, TorchGemm], ids=["triton", "torch"]
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def run_gemm(kernel, matrix, x, bias=None, dtype=torch.float32):
    """Into the middle of a wider and longer tensor, whose other entries must stay as they are."""
    assert kernel.refusal(matrix) is None
    device = kernel.target.device
    frame = torch.full((len(x) + 2, matrix.out_features + 5), 7, dtype=dtype, device=device)
    output = frame[1:-1, 3:-2]
    kernel.bind(matrix, bias)(x.to(device), output)
    result = output.clone().cpu()
    output.fill_(7)
    assert (frame == 7).all()
    return result


def assert_is_product(actual, x, matrix, bias=None):
    """Each weight is rounded to the type of `x`, and the sum to its own before and after a bias."""
    weights = matrix.dequantize().double()
    product = x.double() @ weights
    expected = product if bias is None else product + bias
    spread = (x.double().square() @ weights.square()).sqrt()
    allowed = (3 * torch.finfo(x.dtype).eps + 1e-5) * spread
    allowed += torch.finfo(actual.dtype).eps * (product.abs() + expected.abs()) + 1e-7
    assert ((actual - expected).abs() / allowed).max() <= 1


@st.composite
def matrices(draw):
    groups = []
    for bits in draw(st.lists(st.sampled_from(WIDTHS), min_size=1, max_size=3)):
        sizes = st.sampled_from([32, 64, 96, 128, 256])
        groups += [(draw(sizes), bits)] * draw(st.integers(0, 1)) + [(draw(sizes), bits)]
    return draw(matrices_with(groups, draw(st.sampled_from([1, 24, 32, 67]))))


@both_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(matrices(), st.sampled_from([1, 5, 17, 33, 70, LONG_PREFILL]), st.booleans(), st.booleans())
def test_generated_gemms(make_target, kernel_type, dtype, matrix, tokens, biased, wide):
    x = torch.randn(tokens, matrix.in_features).to(dtype)
    bias = torch.randn(matrix.out_features) if biased else None
    kernel = kernel_type(make_target(dtype))
    actual = run_gemm(kernel, matrix, x, bias, torch.float32 if wide else dtype)
    assert_is_product(actual, x, matrix, bias)


@pytest.mark.parametrize(
    ("dtype", "is_t4"), [*((dtype, False) for dtype in DTYPES), (torch.float16, True)], ids=str
)
def test_every_tile_of_the_table(make_target, dtype, is_t4):
    target = make_target(dtype)
    kernel = small_triton(replace(target, capability=(7, 5)) if is_t4 else target)
    matrix, bias = random_matrix(MIXED, 30, scales=1000, permuted=True), torch.randn(30)
    for tokens in kernel.warm_up_token_counts:
        x = torch.randn(tokens, matrix.in_features).to(dtype)
        assert_is_product(run_gemm(kernel, matrix, x, bias), x, matrix, bias)


@pytest.mark.parametrize(
    ("kernel_type", "name"),
    [
        *itertools.product([small_triton], IN_TRITON),
        *itertools.product([TorchGemm], FIXTURE_CASES),
    ],
)
def test_fixture_matrices_keep_every_weight_to_the_bit(make_target, kernel_type, name, tmp_path):
    matrix, _, expected = fixture_matrix(FIXTURE_CASES[name], tmp_path)
    kernel = kernel_type(make_target(torch.float16))
    identity = torch.eye(matrix.in_features, dtype=torch.float16)
    rows = torch.arange(max(matrix.in_features, LONG_PREFILL)) % matrix.in_features
    assert run_gemm(kernel, matrix, identity[rows], dtype=torch.float16).equal(expected[rows])


@both_kernels
@pytest.mark.parametrize("tokens", [2, LONG_PREFILL])
def test_a_float32_output_exceeds_float16(make_target, kernel_type, tokens):
    matrix = uniform_matrix(512, 3)
    x = torch.full((tokens, 512), 1000.0).half()
    assert (run_gemm(kernel_type(make_target()), matrix, x) == 512 * 7 * 1000).all()


@pytest.mark.parametrize("tokens", [4, LONG_PREFILL])
def test_each_row_keeps_the_range_of_bfloat16(make_target, tokens):
    matrix = random_matrix(MIXED, 30, permuted=True)
    sizes = torch.tensor([2.0**100, 2.0**-100, 2.0**16, 0]).repeat(tokens)[:tokens, None]
    x = torch.randn(tokens, matrix.in_features).bfloat16()
    actual = run_gemm(small_triton(make_target(torch.bfloat16)), matrix, x * sizes.bfloat16())
    assert actual[3].eq(0).all()
    assert_is_product(actual[:3] / sizes[:3], x[:3], matrix)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_faulty_input_spoils_its_own_row_and_no_other(make_target, fault):
    matrix, x = random_matrix(MIXED, 30), torch.randn(2, 512).bfloat16()
    x[0, 77] = fault
    actual = run_gemm(small_triton(make_target(torch.bfloat16)), matrix, x)
    assert not actual[0].isfinite().any()
    assert_is_product(actual[1:], x[1:], matrix)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_width_keeps_every_weight_to_the_bit_in_the_fused_kernel(make_target, dtype):
    """Each width has a step of its own, and shares one with the next."""
    groups = [(160, bits) for bits in (8, 6, 5, 4)] + [(128, 3), (128, 2)]
    matrix, kernel = random_matrix(groups, 130, scales=32), small_triton(make_target(dtype))
    rows = torch.randperm(matrix.in_features)[: 64 if dtype == torch.float16 else 8]
    actual = run_gemm(kernel, matrix, torch.eye(matrix.in_features, dtype=dtype)[rows])
    assert actual.equal(matrix.dequantize().to(dtype)[rows].float())


@both_kernels
@pytest.mark.parametrize("tokens", [3, LONG_PREFILL])
def test_matrices_of_different_forms_side_by_side(make_target, device, kernel_type, tokens):
    forms = {200: [(32, 5), (224, 4)], 32: [(256, 8)], 96: [(64, 3)] * 3 + [(64, 2)]}
    order = torch.randperm(256)
    matrices = [
        random_matrix(groups, columns, scales=32).with_permutation(order, 256)
        for columns, groups in forms.items()
    ]
    assert launch_groups(matrices) == [matrices]
    x, bias = torch.randn(tokens, 256).half(), torch.randn(328)
    output = torch.full((tokens, 328), torch.nan, device=device)
    kernel_type(make_target()).bind_together(matrices, bias)(x.to(device), output)
    parts = zip(output.cpu().split(list(forms), 1), matrices, bias.split(list(forms)), strict=True)
    for actual, matrix, own_bias in parts:
        assert_is_product(actual, x, matrix, own_bias)


def test_matrices_share_no_launch_across_orders_or_kinds_of_scales():
    make = partial(random_matrix, [(32, 4)], 8)
    matrices = [make(), make(), make(permuted=True), make(), make(zeros=True), dense(32, 8)]
    assert list(map(len, launch_groups(matrices))) == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 5, 7, 10])
def test_stripes_may_begin_and_end_anywhere_in_a_tile(make_target, multiprocessors):
    kernel = small_triton(replace(make_target(), multiprocessors=multiprocessors))
    matrix, x = random_matrix([(256, 5), (640, 4)], 300), torch.randn(2, 896).half()
    assert_is_product(run_gemm(kernel, matrix, x), x, matrix)


def test_a_tile_is_summed_over_more_stripes_than_are_loaded_at_once(make_target):
    kernel = small_triton(replace(make_target(), multiprocessors=11))
    matrix, x = random_matrix([(22 * 128, 4)], 8), torch.randn(1, 22 * 128).half()
    assert_is_product(run_gemm(kernel, matrix, x), x, matrix)


@both_kernels
@pytest.mark.parametrize("tokens", [1, LONG_PREFILL])
def test_scales_are_not_rounded_to_bfloat16(make_target, kernel_type, tokens):
    # Times 190 it is 192.04, but 191.48 if it is rounded first.
    scale = torch.tensor([[1 + 11 / 1024]]).half()
    words, zero = pack(torch.full((32, 1), 190), 8), torch.zeros(1, 1, dtype=torch.uint8)
    matrix = PackedWeight(words, (Group(32, 8),), scale, zero, None, 32)
    x = torch.eye(1, 32).bfloat16().expand(tokens, 32)
    assert (run_gemm(kernel_type(make_target(torch.bfloat16)), matrix, x) == 192).all()


@both_kernels
@pytest.mark.parametrize("permuted", [False, True])
def test_inputs_may_be_views_and_their_neighbours_are_not_read(make_target, kernel_type, permuted):
    kernel = kernel_type(make_target())
    matrix = random_matrix([(32, 4), (64, 3)], 8, permuted=permuted)
    for width, start in ((96, 0), (101, 3)):
        frame = torch.full((4, width), torch.nan, dtype=torch.float16, device=kernel.target.device)
        x = frame[1:3, start : start + 96].normal_()
        assert_is_product(run_gemm(kernel, matrix, x), x.cpu(), matrix)


@both_kernels
def test_a_slice_of_rows_takes_only_its_inputs(make_target, kernel_type):
    matrix = random_matrix(MIXED, 16, zeros=True, permuted=True).slice_rows(96, 480)
    x = torch.randn(3, matrix.in_features).half()
    assert_is_product(run_gemm(kernel_type(make_target()), matrix, x), x, matrix)


@both_kernels
def test_a_matrix_larger_than_the_buffers_goes_in_chunks(make_target, kernel_type, monkeypatch):
    for module in (layout, torch_kernel):
        monkeypatch.setattr(module, "CHUNK_VALUES", 1)
    if kernel_type is small_triton:
        kernel_type = partial(small_triton, dense_bytes=2 * 288 * 256)
    matrix, bias = random_matrix([(32, 6), (256, 3)], 300, scales=32, zeros=True), torch.randn(300)
    x = torch.randn(LONG_PREFILL, 288).half()
    assert_is_product(run_gemm(kernel_type(make_target()), matrix, x, bias), x, matrix, bias)


def test_split_gemms_repeat_exactly_and_can_be_captured(make_target, device):
    kernel = small_triton(make_target())
    long, other = (random_matrix([(128, 4)] * steps, 70, permuted=True) for steps in (7, 4))
    x = torch.randn(3, 896).half().to(device)
    gemm, output = kernel.bind(long, None), torch.empty(3, 70, device=device)
    gemm(x, output)
    first = output.clone()
    assert_is_product(first.cpu(), x.cpu(), long)

    again = partial(gemm, x, output)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            again()
        again = graph.replay
    for _ in range(1 if device.type == "cpu" else 200):
        run_gemm(kernel, other, torch.full((5, 512), torch.nan).half())  # Soils the scratch space.
        output.zero_()
        again()
        assert output.equal(first)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no races")
@pytest.mark.parametrize("tokens", [1, 32, 200])
def test_a_full_wave_of_stripes_repeats_exactly(make_target, device, tokens):
    """Two inputs take turns, so a partial sum that was read too early would be the other's."""
    matrix = random_matrix([(128, 5)] * 3 + [(128, 4)] * 25, 4608, scales=4608, permuted=True)
    gemm = TritonGemm(make_target(torch.bfloat16)).bind(matrix, None)
    inputs = torch.randn(2, tokens, 3584).bfloat16().to(device)
    first, output = torch.empty(2, 2, tokens, 4608, device=device)
    for x, own in zip(inputs, first, strict=True):
        gemm(x, own)
    assert_is_product(first.flatten(0, 1).cpu(), inputs.flatten(0, 1).cpu(), matrix)
    for _ in range(300):
        for x, own in zip(inputs, output.fill_(torch.nan), strict=True):
            gemm(x, own)
        assert output.equal(first)


@given(st.sampled_from(DTYPES), st.integers(1, 256), st.integers(1, 10**5), st.integers(8, 600))
def test_the_grid_is_one_wave_with_no_empty_stripe(dtype, tokens, steps, resident):
    if tile := tiling_for(Target(torch.device("cpu"), dtype, dtype, (8, 9), 1)).tile_for(tokens):
        stripes, token_tiles = grid(tile, tokens, steps, resident)
        assert 1 <= stripes <= steps and stripes * token_tiles <= resident
        assert (token_tiles - 1) * tile.tokens < tokens <= token_tiles * tile.tokens


@pytest.mark.parametrize(
    ("groups", "scales", "zeros", "bits_on_disk"),
    [
        ([(32, 5)] * 7 + [(32, 3)] * 121, 10_000, False, 3.11 + 4 / 32),
        ([(128, 4)] * 32, torch.float16, True, 4 + 20 / 128),
    ],
)
def test_weights_stay_near_their_size_on_disk(make_target, groups, scales, zeros, bits_on_disk):
    weights = layout.to_device(random_matrix(groups, 128, scales, zeros), make_target())
    tensors = [it for it in (weights.words, *weights.tables) if it is not None]
    held = 8 * sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert held / (4096 * 128) < 1.06 * bits_on_disk


def test_what_triton_refuses_is_left_to_torch(make_target):
    target, long = make_target(), random_matrix([(8192, 2)], 1)
    assert "8192 rows" in small_triton(target).refusal(long)
    x = torch.randn(2, long.in_features).half()
    assert_is_product(run_gemm(TorchGemm(target), long, x), x, long)

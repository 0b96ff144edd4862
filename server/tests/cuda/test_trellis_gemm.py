"""The GEMMs of trellis weights, against `dequantize`, which `test_exl3.py` holds to exllamav3."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from cuda_steps import NoWaiting, logged
from cuda_steps import torch_elementwise as torch_elementwise
from moe_and_lora import FEATURES, dense, moe
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda.gemm import launch_groups, trellis_kernel
from text_generation_server.backends.cuda.gemm.trellis_kernel import TritonTrellisGemm
from text_generation_server.backends.cuda.gemm.trellis_stack import Member, stack_trellises
from text_generation_server.backends.cuda.gemm.trellis_torch_kernel import TorchTrellisGemm
from text_generation_server.backends.cuda.grouped_gemm.base import (
    ExpertMatrix,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.grouped_gemm.triton_kernel import TritonGroupedGemm
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import Activation, LinearWeights, MlpWeights
from trellis_matrices import RATES, assert_expands_exactly, random_trellis

# Each has a dtype, and a number of tokens that selects it.
PATHS = {
    "narrow tile": (torch.bfloat16, 2),
    "wide tile": (torch.float16, 9),
    "one token's multiply-adds": (torch.float32, 1),
    "multiply-adds": (torch.float32, 5),
    "cuBLAS": (torch.float32, 33),
}
SHARES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-3}
"""Of a row's largest output. In either 16-bit type, only the operand is rounded, to float16."""


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_close(actual, expected, dtype):
    allowed = SHARES[dtype] * expected.abs().amax(dim=1, keepdim=True)
    assert ((actual.cpu() - expected).abs() <= allowed).all()


def assert_multiplies(kernel, matrices, x):
    """With a bias, into the middle of a larger tensor, whose other entries must not change."""
    weights = torch.cat([matrix.dequantize() for matrix in matrices], dim=1)
    bias, device = torch.randn(weights.shape[1]), kernel.target.device
    frame = torch.full((len(x) + 2, len(bias) + 5), 7.0, device=device)
    output = frame[1:-1, 3:-2]
    kernel.bind_together(matrices, bias)(x.to(device), output)
    assert_close(output, x.float() @ weights + bias, x.dtype)
    output.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize(("bits", "codebook"), RATES)
def test_every_rate_decodes_to_the_bit(device, bits, codebook):
    assert_expands_exactly(bits, codebook, device)


@pytest.mark.parametrize("path", PATHS)
def test_padded_matrices_side_by_side_transform_their_own_inputs(make_target, path):
    dtype, tokens = PATHS[path]
    matrices = [random_trellis(200, width, 2.5, seed=width) for width in (130, 8)]
    assert launch_groups(matrices) == [matrices]
    with patch.object(trellis_kernel, "DENSE_BYTES", 1):  # Then each block is expanded alone.
        x = torch.randn(tokens, 200).to(dtype)
        assert_multiplies(TritonTrellisGemm(make_target(dtype)), matrices, x)


@pytest.mark.parametrize("kernel", [TritonTrellisGemm, TorchTrellisGemm])
def test_a_shards_part_of_shared_blocks(make_target, kernel):
    """Its five steps are split unevenly, and its columns are out of order, as GPT-NeoX's are."""
    part = random_trellis(700, 128, 3, "mcg").select_inputs(70, 600)
    part = part.select_columns(torch.randperm(128)[:50])
    assert_multiplies(kernel(make_target()), [part], torch.randn(2, 530).half())


def test_rows_far_outside_the_range_of_float16(make_target):
    matrix = random_trellis(128, 128, 4, "3inst")
    x = (torch.randn(3, 128) * torch.tensor([[1e-20], [0], [1e20]])).bfloat16()
    target = make_target(torch.bfloat16)
    output = torch.empty(3, 128, device=target.device)
    TritonTrellisGemm(target).bind(matrix, None)(x.to(target.device), output)
    assert_close(output, x.float() @ matrix.dequantize(), x.dtype)


def test_a_row_longer_than_one_run_of_the_transform_is_scaled_by_its_largest_input(make_target):
    matrix, target = random_trellis(33 * 128, 128, 1), make_target(torch.bfloat16)
    x = torch.randn(1, matrix.in_features).bfloat16()
    x[0, -1] = 1e9
    assert_multiplies(TritonTrellisGemm(target), [matrix], x)


def test_only_matrices_of_one_rate_and_codebook_share_a_launch():
    rates = [(4, "mul1"), (4, "mul1"), (4, "mcg"), (3, "mcg")]
    groups = launch_groups([random_trellis(128, 128, *rate) for rate in rates])
    assert list(map(len, groups)) == [2, 1, 1]


def test_weights_keep_their_size_on_disk(device):
    matrix = random_trellis(1024, 1024, 2.5)
    stack = stack_trellises([Member(matrix, 0)], 1, device)
    held = sum(it.untyped_storage().nbytes() for it in stack if isinstance(it, torch.Tensor))
    assert held < 1.04 * matrix.trellis.nbytes


@pytest.mark.parametrize(("flag", "used"), [("torch", "torch"), ("exllamav2", "triton")])
def test_the_flag_forces_a_kernel_or_is_said_to_have_no_effect(flag, used):
    backend = create_backend(BackendOptions("cuda", "float16", threads=1, matrix_kernel=flag))
    with logged() as lines:
        backend.linear(LinearWeights([random_trellis(128, 128)]))
        backend.finish_loading([])
    assert f"{used} for trellis matrices" in backend.description
    assert any("--matrix-kernel has no effect" in line for line in lines) == (flag != used)


def trellis_expert(index):
    """The second has a gate at another rate, and the third a dense up projection."""
    gate = random_trellis(FEATURES, 100, 3.5 if index == 1 else 2, seed=3 * index)
    up = (
        dense(FEATURES, 100) if index == 2 else random_trellis(FEATURES, 100, 2, seed=3 * index + 1)
    )
    down = random_trellis(100, FEATURES, 2, "mcg", seed=3 * index + 2)
    return MlpWeights(LinearWeights([gate, up]), Activation("silu", True), LinearWeights([down]))


@pytest.mark.usefixtures("torch_elementwise")
def test_experts_run_in_triton_and_never_wait_for_the_device(device):
    backend = create_backend(BackendOptions("cuda", "float32", threads=1, matrix_kernel="triton"))
    mlps = list(map(trellis_expert, range(3)))
    mix, x, logits = moe(backend, iter(mlps), 2, True), torch.randn(3, FEATURES), -torch.eye(3)
    inputs = x.to(device), logits.to(device)
    with NoWaiting():
        actual = mix(*inputs)
    assert_close(actual, moe(ReferenceBackend(), mlps, 2, True)(x, logits), torch.float32)


@pytest.mark.parametrize(
    ("dtype", "counts"), [(torch.float32, [5, 0, 1]), (torch.bfloat16, [1, 0, 33])], ids=str
)
def test_an_expert_with_several_tiles_of_pairs_steps_and_columns(make_target, dtype, counts):
    """Nobody chooses the second expert, which is NaN."""
    matrices = [random_trellis(500, 130, 1.5, seed=expert) for expert in range(3)]
    matrices[1] = replace(matrices[1], output_scales=matrices[1].output_scales * torch.nan)
    weights = GroupedWeights([[ExpertMatrix(matrix, 3)] for matrix in matrices], 500, torch.float32)
    expert_ids = torch.arange(3).repeat_interleave(torch.tensor(counts))
    expert_ids = expert_ids[torch.randperm(len(expert_ids))]
    x, expected = torch.randn(len(expert_ids), 500).to(dtype), torch.ones(len(expert_ids), 133)
    target = replace(make_target(dtype), multiprocessors=64)  # So that the steps are split.
    output = expected.to(target.device, copy=True)
    for expert, matrix in enumerate(matrices):
        expected[expert_ids == expert, 3:] = x[expert_ids == expert].float() @ matrix.dequantize()
    pairs = SortedPairs.of(expert_ids.to(target.device), 3)
    TritonGroupedGemm(target).bind(weights)(x.to(target.device), pairs, output)
    assert_close(output, expected, dtype)

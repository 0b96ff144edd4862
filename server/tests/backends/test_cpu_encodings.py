"""The kernels of the block, float and trellis encodings, on every instruction set here."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from eager_cpu import EagerCpuBackend
from logged import logged_from
from moe_and_lora import FEATURES, dense, moe
from packed_matrices import BLOCK_KINDS, block_matrix, random_matrix
from text_generation_server import _kernels
from text_generation_server.backends.base import Backend
from text_generation_server.backends.reference import mix_experts, route
from text_generation_server.backends.specs import (
    Activation,
    Batch,
    LinearWeights,
    MlpWeights,
    RoutingSpec,
    Span,
)
from text_generation_server.weights.hadamard import hadamard
from trellis_matrices import RATES, random_blocks, random_trellis

every_isa = pytest.mark.parametrize("isa", _kernels.instruction_sets())
every_kind = pytest.mark.parametrize("kind", BLOCK_KINDS)

ROUNDED = ("NF4", "FP8")

# Up to five tokens may have a kernel for their number. From eight on, a sweep takes them four at a
# time and leaves the rest to those kernels.
TOKEN_COUNTS = range(1, 14)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@cache
def cpu(isa, dtype="float16"):
    return EagerCpuBackend(dtype, threads=2, instruction_set=isa)


def gemm(backend, *matrices, bias=None):
    return backend.linear(LinearWeights(matrices, bias))


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance * expected.abs().max(), rtol=0)


def exact_in_8_bits(tokens, width):
    """Inputs that rounding to 8 bits leaves as they are."""
    levels = torch.randint(-127, 128, (tokens, width // 32, 32)).float()
    levels[:, :, 5] = 127
    return (levels * 2.0 ** torch.randint(-9, -5, (tokens, width // 32, 1))).flatten(1)


def assert_independent_of_the_batch(operation, x):
    whole = operation(x)
    for count in TOKEN_COUNTS:
        assert operation(x[-count:]).equal(whole[-count:])


@every_isa
@every_kind
def test_repacking_keeps_every_weight_to_the_bit(isa, kind):
    matrix, weights = block_matrix(kind, 512, 45)
    assert gemm(cpu(isa, "float32"), matrix)(torch.eye(512)).equal(weights)


@every_isa
@pytest.mark.parametrize("kind", [kind for kind in BLOCK_KINDS if kind not in ROUNDED])
def test_the_integer_gemm_takes_the_weights_exactly(isa, kind):
    (matrix, weights), x = block_matrix(kind, 512, 77), exact_in_8_bits(131, 512)
    assert_close(gemm(cpu(isa), matrix)(x), x @ weights)


@every_isa
@every_kind
def test_a_token_does_not_depend_on_its_batch(isa, kind):
    matrix, _ = block_matrix(kind, 256, 40)
    assert_independent_of_the_batch(gemm(cpu(isa), matrix), torch.randn(131, 256))


@every_isa
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ4_XS", "MXFP4"])
@pytest.mark.parametrize("byte", [0x00, 0x77, 0xFF])
def test_extreme_integers_do_not_saturate(isa, kind, byte):
    matrix, _ = block_matrix(kind, 256, 8)
    matrix.words.view(torch.uint8).fill_(byte)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256)
    assert_close(gemm(cpu(isa), matrix)(x), x @ matrix.dequantize())


def with_scales_within(ratio, kind):
    """On AVX2, scales within 16 times of their column's largest become integer multipliers."""
    bits, storage, zeros, sizes = kind
    matrix = random_matrix([(size, bits) for size in sizes], 77, storage, zeros)
    if storage is torch.float16:
        shape = matrix.scales.shape
        matrix.scales.copy_(1.999 * ratio ** -torch.rand(shape) * torch.randn(shape).sign())
        matrix.scales[:2] = torch.tensor([[1.999], [1.999 / ratio]])
        matrix.scales.mul_(2.0 ** torch.randint(-9, 6, (77,)))
    else:
        matrix.scales.codes.clamp_(min=round(16 / ratio**0.5))
        matrix.scales.units.fill_(0.0123)
    return matrix


short_sums = pytest.mark.parametrize(
    "kind",
    [
        (bits, storage, zeros, sizes)
        for bits, storage, zeros in [
            (4, torch.float16, False),
            (5, torch.float16, False),
            (4, torch.float16, True),
            (4, 77, False),
            (5, 77, False),
        ]
        # Groups of one block have kernels of their own.
        for sizes in ([32] * 9, [32, 64] * 3)
    ],
)


@every_isa
@short_sums
@pytest.mark.parametrize("ratio", [2, 31, 33, 1000])
def test_scales_stay_exact_whatever_their_range(isa, kind, ratio):
    matrix, x = with_scales_within(ratio, kind), exact_in_8_bits(13, 288)
    operation, expected = gemm(cpu(isa), matrix), x @ matrix.dequantize()
    largest = expected.abs().amax(dim=0)
    assert_close(operation(x) / largest, expected / largest)
    assert_independent_of_the_batch(operation, torch.randn(13, 288))


@every_isa
@short_sums
@pytest.mark.parametrize("byte", [0x00, 0xFF])
@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (-1, -1, -1, -1), (1, 1, -1, -1)])
def test_extreme_integers_fit_16_bit_sums(isa, kind, byte, signs):
    matrix = with_scales_within(2, kind)
    matrix.words.view(torch.uint8).fill_(byte)
    if matrix.zeros is not None:
        matrix.zeros.fill_(~byte & 15)
    for tokens in (1, 8):
        x = 127.0 * torch.tensor(signs).repeat(tokens, 72)
        assert_close(gemm(cpu(isa), matrix)(x), x @ matrix.dequantize())


def wide_exl2(columns):
    """Each 64 columns have their own units, as in matrices that were concatenated."""
    matrix = random_matrix([(32, 6), (32, 5), (32, 5), (32, 4), (32, 4), (64, 3)], columns, 64)
    matrix.scales.codes.clamp_(min=8)
    return matrix


@every_isa
@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 8, 17])
def test_tiles_that_are_multiplied_at_once_stop_at_the_end_of_a_matrix(isa, tokens):
    matrices, x = [wide_exl2(columns) for columns in (1100, 40, 2300)], exact_in_8_bits(tokens, 224)
    bias = torch.randn(3440)
    expected = torch.cat([x @ matrix.dequantize() for matrix in matrices], dim=1) + bias
    assert_close(gemm(cpu(isa), *matrices, bias=bias)(x), expected)


@every_isa
@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_a_gate_and_an_up_matrix_may_end_at_different_tiles(isa, tokens):
    up = LinearWeights([wide_exl2(32 * tiles) for tiles in (7, 76, 57)], torch.randn(32 * 140))
    down = LinearWeights([random_matrix([(32, 4)] * 70, 40)])
    mlp, x = (up, Activation("silu", True), down), torch.randn(tokens, 224)
    assert cpu(isa).mlp(*mlp)(x).equal(Backend.mlp(cpu(isa), *mlp)(x))


@every_isa
@every_kind
def test_an_embedding_table_gives_its_columns(isa, kind):
    (table, weights), ids = block_matrix(kind, 256, 70), [69, 0, 33, 31]
    batch = Batch(ids, [Span(0, len(ids), [0])], [])
    assert cpu(isa, "float32").embedding(table, 1.0)(batch).equal(weights.T[ids])


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "NVFP4"])
@pytest.mark.parametrize(("start", "stop"), [(0, 96), (96, 512), (160, 256), (256, 768)])
def test_rows_may_be_cut_inside_a_super_block(kind, start, stop):
    (matrix, weights), x = block_matrix(kind, 768, 40), exact_in_8_bits(3, 768)
    part = gemm(cpu(None), matrix.slice_rows(start, stop))
    assert_close(part(x), x[:, start:stop] @ weights[start:stop])


def assert_within_half_a_step(rounded, weights):
    """A step is a 127th of a block's largest weight, plus a 127² of its super-block's."""
    peaks = weights.abs().unflatten(0, (-1, 8, 32)).amax(dim=2, keepdim=True)
    steps = peaks / 127 + peaks.amax(dim=1, keepdim=True) / 127**2
    assert ((rounded - weights).abs().unflatten(0, (-1, 8, 32)) <= 0.501 * steps).all()


@every_isa
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_fp8_is_rounded_to_8_bit_integers_at_any_magnitude(isa, size):
    matrix, weights = block_matrix("FP8", 512, 45)
    matrix.scales[:, 7] = weights[:, 7] = 0
    rounded = gemm(cpu(isa), replace(matrix, scales=matrix.scales * size))(torch.eye(512))
    assert_within_half_a_step(rounded, weights * size)


def load_and_log(matrix, dtype="float16"):
    backend = EagerCpuBackend(dtype, threads=1)
    with logged_from("INFO") as lines:
        operation = gemm(backend, matrix)
        backend.finish_loading([])
    return operation, lines


@every_kind
def test_the_log_says_which_weights_are_rounded(kind):
    matrix, _ = block_matrix(kind, 256, 8)
    assert len(load_and_log(matrix)[1]) == (kind in ROUNDED)
    assert not load_and_log(matrix, "float32")[1]


def test_nf4_moves_no_further_than_the_log_says():
    matrix, weights = block_matrix("NF4", 64, 40)
    operation, (line,) = load_and_log(matrix)
    stated = float(line.partition("%")[0].split()[-1]) / 100
    largest = matrix.scales.abs() * matrix.codebook.abs().max()
    error = ((operation(torch.eye(64)) - weights).abs() / largest).max()
    assert stated <= 0.5 / 127 and error == pytest.approx(stated, abs=1e-4)


@every_isa
@pytest.mark.parametrize(("bits", "codebook"), RATES)
def test_a_trellis_in_float32(isa, bits, codebook):
    matrix, x, bias = (
        random_trellis(200, 150, bits, codebook),
        torch.randn(9, 200),
        torch.randn(150),
    )
    assert_close(gemm(cpu(isa, "float32"), matrix, bias=bias)(x), x @ matrix.dequantize() + bias)


def without_scales(matrix):
    rows, columns = torch.ones(matrix.stored_rows), torch.ones(matrix.stored_columns)
    return replace(matrix, input_scales=rows.half(), output_scales=columns.half())


@every_isa
@pytest.mark.parametrize("bits", [bits for bits, codebook in RATES if codebook == "mul1"])
def test_mul1_in_integers(isa, bits):
    """The integer kernel skips the codebook's last rounding, to float16."""
    matrix, x = without_scales(random_blocks(256, 128, bits)), hadamard(exact_in_8_bits(13, 256))
    operation = gemm(cpu(isa), matrix)
    assert_close(operation(x), x @ matrix.dequantize(), 2**-11)
    assert_independent_of_the_batch(operation, x)


@every_isa
@pytest.mark.parametrize("codebook", ["mcg", "3inst"])
def test_the_older_codebooks_are_rounded_to_8_bits(isa, codebook):
    matrix = without_scales(random_blocks(256, 128, 3, codebook))
    inner = hadamard(gemm(cpu(isa), matrix)(hadamard(torch.eye(256))))
    assert_within_half_a_step(inner, matrix.inner().float())


@pytest.mark.parametrize(("codebook", "lines"), [("mul1", 0), ("mcg", 1), ("3inst", 1)])
def test_the_older_codebooks_log_their_memory(codebook, lines):
    matrix = random_blocks(1024, 2048, 2, codebook)
    _, logged = load_and_log(matrix)
    assert ["2.2 MB in place of 0.5 MB" in line for line in logged] == [True] * lines
    assert not load_and_log(matrix, "float32")[1]


def test_trellis_matrices_share_a_gemm_but_no_input():
    matrices = [random_trellis(96, 64, seed=1), dense(96, 5), random_trellis(96, 200, 3, seed=2)]
    x, bias = torch.randn(4, 96), torch.randn(269)
    expected = torch.cat([x @ matrix.dequantize() for matrix in matrices], dim=1) + bias
    assert_close(gemm(cpu(None, "float32"), *matrices, bias=bias)(x), expected)


def block_mlp(up_kind, down_kind):
    up, down = block_matrix(up_kind, FEATURES, 512)[0], block_matrix(down_kind, 256, FEATURES)[0]
    return MlpWeights(LinearWeights([up]), Activation("silu", True), LinearWeights([down]))


def trellis_mlp(codebook, seed):
    gate, up = (random_trellis(FEATURES, 160, 3, codebook, seed + part) for part in (10, 20))
    down = LinearWeights([random_trellis(160, FEATURES, 4, codebook, seed)], torch.randn(FEATURES))
    return MlpWeights(LinearWeights([gate, up], torch.randn(320)), Activation("silu", True), down)


def mlps_of_every_kind():
    pairs = [("Q4_1", "Q6_K"), ("NVFP4", "FP8"), ("FP8", "IQ4_XS")]
    trellises = [trellis_mlp("mul1", 1), trellis_mlp("mcg", 2)]
    mixed = trellises[0]._replace(down=LinearWeights([block_matrix("Q4_1", 160, FEATURES)[0]]))
    return [*(block_mlp(*pair) for pair in pairs), *trellises, mixed]


def test_a_fused_mlp_equals_its_parts():
    backend, x = cpu(None), torch.randn(7, FEATURES)
    for mlp in mlps_of_every_kind():
        assert backend.mlp(*mlp)(x).equal(Backend.mlp(backend, *mlp)(x))


@every_isa
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_experts_compute_what_plain_mlps_do(isa, dtype):
    backend, mlps = cpu(isa, dtype), mlps_of_every_kind()
    x, logits = torch.randn(50, FEATURES), torch.randn(50, len(mlps))
    expected = mix_experts(
        [backend.mlp(*mlp) for mlp in mlps], x, *route(RoutingSpec(2, True), logits)
    )
    mix = moe(backend, mlps, 2, True)
    assert_close(mix(x, logits), expected)
    assert mix(x[:1], logits[:1]).equal(mix(x, logits)[:1])

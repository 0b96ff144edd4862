"""Dense GEMMs in 16-bit integers, against float64, on every instruction set that runs here."""

import math

import pytest
import torch

from eager_cpu import EagerCpuBackend
from text_generation_server import _kernels
from text_generation_server.backends.specs import LinearWeights
from text_generation_server.weights import DenseWeight

pytestmark = pytest.mark.parametrize("isa", _kernels.instruction_sets())


def linear(isa, weight, bias=None):
    backend = EagerCpuBackend("float16", threads=2, instruction_set=isa)
    backend._repacker.rounds_dense = True  # Only some instruction sets would choose it.
    return backend.linear(LinearWeights([DenseWeight(weight)], bias))


def assert_within_rounding(actual, x, weight, bias=0):
    """Each vector moves by at most half a level in every value, out of 32,700 levels in all."""
    lengths = x.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
    errors = (actual - bias - x.double() @ weight.double().T).abs()
    assert (errors <= lengths * math.sqrt(x.shape[1]) / 32_700).all()
    return errors / lengths


@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 7, 13, 130])
@pytest.mark.parametrize(("inputs", "columns"), [(32, 1), (96, 70), (1536, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_is_within_the_rounding_of_its_two_vectors(isa, tokens, inputs, columns, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(columns, inputs).to(dtype), torch.randn(columns)
    x = torch.randn(tokens, inputs)
    x[:, 3] *= 50  # Real models have such outliers.
    errors = assert_within_rounding(linear(isa, weight, bias)(x), x, weight, bias)
    # The errors of the values are independent, so they are far from adding up.
    assert 0 < errors.max() < 6 * math.sqrt(2 / 12) / 32_700


def test_no_sum_overflows_when_a_row_equals_a_column(isa):
    weight = torch.stack([torch.ones(4096), -torch.ones(4096), torch.eye(4096)[4095] * 1e9])
    assert_within_rounding(linear(isa, weight)(weight.clone()), weight, weight)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_faulty_row_spoils_only_itself_and_zeros_stay_zeros(isa, fault):
    x, multiply = torch.randn(3, 64), linear(isa, torch.randn(40, 64))
    x[0, 5], x[1] = fault, 0
    faulty, zeros, sound = multiply(x)
    assert faulty.isnan().all() and not zeros.any() and sound.equal(multiply(x[2:])[0])


def test_a_matrix_of_part_of_a_block_stays_exact(isa):
    x, weight = torch.randn(3, 40), torch.randn(8, 40)
    torch.testing.assert_close(linear(isa, weight)(x), x @ weight.T)

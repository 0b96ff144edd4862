import pytest
import torch

from passes import load
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.weights import DenseWeight
from unknown_encoding import assert_takes_the_slow_path


def test_a_compacted_head_is_within_half_a_step_of_the_original():
    weight = torch.randn(300, 96, generator=torch.Generator().manual_seed(0)).half()
    weight[7] = 0
    compact = CpuBackend().compact_head(DenseWeight(weight))
    errors = (compact.dequantize().T - weight).abs().view(300, 3, 32)
    steps = weight.float().abs().view(300, 3, 32).amax(dim=2, keepdim=True) / 127
    assert {group.bits for group in compact.groups} == {8}
    assert (errors <= 0.501 * steps).all()


def test_a_nan_in_a_head_survives_compaction():
    weight = torch.ones(2, 32)
    weight[1, 5] = torch.nan
    columns = CpuBackend().compact_head(DenseWeight(weight)).dequantize().T
    assert columns[0].isfinite().all() and columns[1].isnan().all()


def test_float32_and_odd_sizes_keep_the_head_as_stored():
    whole, odd = DenseWeight(torch.ones(4, 32)), DenseWeight(torch.ones(4, 33))
    assert CpuBackend("float32").compact_head(whole) is whole
    assert CpuBackend().compact_head(odd) is odd


@pytest.mark.parametrize("case", ["qwen3", "mixtral"])
def test_an_encoding_without_a_kernel_is_dequantized_with_one_warning(monkeypatch, tmp_path, case):
    backend = CpuBackend("float32", 1)
    assert_takes_the_slow_path(monkeypatch, tmp_path, case, lambda path: load(path, backend))

import pytest
import torch

from text_generation_server.weights.e8m0 import e8m0_scales


@pytest.mark.parametrize(
    ("lowest", "highest", "dtype"),
    [
        (-24, 15, torch.float16),
        (-25, 15, torch.float32),
        (-24, 16, torch.float32),
        (-127, 127, torch.float32),
    ],
)
def test_scales_are_exact_in_the_narrowest_type(lowest, highest, dtype):
    powers = range(lowest, highest + 1)
    scales = e8m0_scales(torch.tensor([power + 127 for power in powers], dtype=torch.uint8))
    assert scales.dtype == dtype
    assert scales.tolist() == [2.0**power for power in powers]


def test_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        e8m0_scales(torch.tensor([[127, 255]], dtype=torch.uint8))

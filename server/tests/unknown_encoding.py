"""A weight encoding that no backend has a kernel for."""

from dataclasses import dataclass

import torch

from logged import logged_warnings
from passes import all_logits
from random_models import save_random_model
from text_generation_server.backends import base
from text_generation_server.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class NegatedWeight:
    """It stores minus the matrix, so only `dequantize` gives the right numbers."""

    negated: torch.Tensor

    encoding = "negated"
    row_alignment = 1
    permutation = None

    @property
    def in_features(self):
        return self.negated.shape[0]

    @property
    def out_features(self):
        return self.negated.shape[1]

    def dequantize(self):
        return -self.negated

    def concat_refusal(self, other):
        return None

    def concat(self, others):
        return NegatedWeight(torch.cat([each.negated for each in (self, *others)], dim=1))


@torch.no_grad()
def assert_takes_the_slow_path(monkeypatch, directory, case, load):
    """Every projection of a random model is read as a `NegatedWeight`."""
    token_ids, read = torch.arange(3, 15), Checkpoint.matrix
    expected = save_random_model(directory, case)(token_ids[None]).logits[0]
    monkeypatch.setattr(Checkpoint, "matrix", lambda *it: NegatedWeight(-read(*it).dequantize()))
    base._warn_of_slow_path.cache_clear()
    with logged_warnings() as lines:
        model = load(directory)
    [line] = lines
    assert line.startswith(f"No {model.backend.device_type} kernel takes negated weights")
    logits = all_logits(model, token_ids.tolist())
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-4, rtol=0)

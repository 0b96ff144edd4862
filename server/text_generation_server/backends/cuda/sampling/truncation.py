"""Top-k, top-p and typical-p as one operation, which ranks a row's tokens and cuts off the rest."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Rule = Literal["top_k", "top_p", "typical_p"]

Truncate = Callable[[Tensor, Rule, Tensor], None]
"""Takes float32 logits [rows, vocabulary], a rule, and float64 settings [2, chosen rows].

The settings are each chosen row's index, then its k or p. A row's largest logit must be zero. The
row keeps the fewest tokens that reach its setting, and their ties, and the rest become -inf in
place. NaN stays NaN.
"""


def truncate_by_sorting(logits: Tensor, rule: Rule, settings: Tensor) -> None:
    rows, wanted = settings[0].long(), settings[1, :, None]
    chosen = logits[rows]
    probabilities, distances = chosen.softmax(dim=1), -chosen
    if rule == "typical_p":  # It keeps the tokens whose surprisal is nearest to the entropy.
        entropy = torch.special.entr(probabilities).sum(dim=1, keepdim=True)
        distances = (chosen.log_softmax(dim=1) + entropy).abs_()
    ranked, order = distances.sort(dim=1)
    if rule == "top_k":
        last = wanted.long() - 1
    else:
        last = count_below(probabilities.gather(1, order), wanted).clamp_(max=logits.shape[1] - 1)
    logits[rows] = chosen.masked_fill_(distances > ranked.gather(1, last), -math.inf)


def count_below(probabilities: Tensor, mass: Tensor) -> Tensor:
    """How many of each row's running sums fall short of `mass`."""
    return (probabilities.cumsum(dim=1, dtype=torch.float64) < mass).sum(dim=1, keepdim=True)

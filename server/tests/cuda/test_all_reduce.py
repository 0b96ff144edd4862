"""The type in which shards sum their terms. Gloo stands in for NCCL."""

import pytest
import torch

from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.distributed.group import Group


@pytest.mark.parametrize(
    ("dtype", "tokens", "sent"),
    [
        ("bfloat16", 8, torch.bfloat16),
        ("bfloat16", 1, torch.float32),
        ("float16", 8, torch.float32),
        ("float32", 8, torch.float32),
    ],
)
def test_the_sum_is_float32_and_keeps_its_range(monkeypatch, dtype, tokens, sent):
    seen, all_reduce = [], Group.all_reduce

    def watched(group, x):
        seen.append(x.dtype)
        all_reduce(group, x)

    monkeypatch.setattr(Group, "all_reduce", watched)
    monkeypatch.setattr(Group, "connect_gpus", lambda *_: None)
    # They run from far below float16's smallest number to far above its largest.
    terms = torch.logspace(-20, 20, 8192) * (1 + torch.rand(2, tokens, 8192))

    def reduce(group):
        backend = create_backend(BackendOptions("cuda", dtype), group)
        return backend.all_reduce(terms[group.rank].clone())

    first, second = run_shards(2, reduce)
    assert seen == [sent, sent] and first.dtype == torch.float32 and first.equal(second)
    # The terms are rounded once and so is their sum, each time by at most half of `eps`.
    exact = terms.double().sum(dim=0)
    torch.testing.assert_close(first.double(), exact, rtol=torch.finfo(sent).eps, atol=0)

"""The flash-attn adapter, with the real package where it can run and a strict stand-in always."""

import shutil
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attention_steps import (
    DECODE,
    IMAGE_CUTS,
    IMAGES,
    MIXED,
    assert_matches_mask,
    assert_matches_reference,
    spec_of,
)
from text_generation_server.backends import BackendOptions
from text_generation_server.backends.cuda.attention import FlashAttention
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kernel_set import KernelSet
from text_generation_server.backends.specs import Temperature

AMPERE = Target(torch.device("cuda"), torch.float16, torch.float16, (8, 0), 108)
SPEC = spec_of(4, 2, 64)


@pytest.fixture
def install_stand_in(tmp_path, monkeypatch):
    def install(version="2.8.3.post2"):
        shutil.copy(Path(__file__).with_name("flash_attn_stand_in.py"), tmp_path / "flash_attn.py")
        record = tmp_path / f"flash_attn-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: flash_attn\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    real = sys.modules.pop("flash_attn", None)
    yield install
    sys.modules.pop("flash_attn", None)
    if real is not None:
        sys.modules["flash_attn"] = real


@pytest.fixture(params=["stand-in", "real"])
def package(request, make_target):
    if request.param == "stand-in":
        request.getfixturevalue("install_stand_in")()
    elif reason := FlashAttention(make_target()).refusal(SPEC):
        pytest.skip(f"flash-attn: {reason}")


@pytest.mark.parametrize(
    ("dtype", "spec"),
    [
        (torch.float16, spec_of(14, 2, 64)),
        (torch.float16, spec_of(2, 2, 80, window=1)),
        (torch.float16, spec_of(4, 2, 128, window=300)),
        (torch.bfloat16, replace(spec_of(2, 1, 256, window=33, soft_cap=2.0), scale=0.1)),
    ],
)
def test_it_matches_the_reference(package, make_target, dtype, spec):
    kernel = FlashAttention(make_target(dtype))
    # It reads whole tiles, so the block in which a window begins must be sound from its start.
    assert_matches_reference(kernel, spec, MIXED, spoil_in_blocks=True)
    for bound in (None, 512):
        assert_matches_reference(kernel, spec, DECODE, None, bound, spoil_in_blocks=True)


@pytest.mark.parametrize("window", [None, 20])
def test_an_image_sees_ahead_among_text_and_alone(package, make_target, window):
    kernel, spec = (
        FlashAttention(make_target()),
        spec_of(4, 2, 64, window, allows_bidirectional=True),
    )
    assert_matches_mask(kernel, spec, IMAGE_CUTS, IMAGES)
    assert_matches_mask(kernel, spec, [0, 70], [(0, 70)])


@pytest.mark.parametrize("spans", [DECODE, MIXED], ids=["decode", "mixed"])
def test_both_lengths_may_be_loose_bounds(package, make_target, monkeypatch, spans):
    kernel = FlashAttention(make_target())
    attend = kernel.attend

    def attend_loosely(spec, queries, cache, batch, sinks):
        return attend(spec, queries, cache, batch._replace(max_query_length=256), sinks)

    monkeypatch.setattr(kernel, "attend", attend_loosely)
    assert_matches_reference(kernel, spec_of(4, 2, 64, window=100), spans, None, 512, True)


@pytest.mark.parametrize(
    ("forced", "name", "block_size"), [(None, "triton", 16), ("flash-attn", "flash-attn", 256)]
)
def test_installing_it_changes_nothing_unless_it_is_forced(
    install_stand_in, make_target, monkeypatch, forced, name, block_size
):
    install_stand_in()
    monkeypatch.setattr(FlashAttention, "refusal", lambda *_: None)  # It would refuse a CPU.
    device = SimpleNamespace(is_simulated=True, synchronize=lambda: None)
    kernels = KernelSet(make_target(), device, BackendOptions(attention_kernel=forced))
    chosen, actual_size = kernels.for_attention([SPEC])
    assert (chosen[SPEC].name, actual_size) == (name, block_size)


@pytest.mark.parametrize(
    ("changes", "head_size", "reason"),
    [
        ({"capability": (7, 5)}, 64, "capability 8.0"),
        ({"device": torch.device("cpu")}, 64, "GPU"),
        ({"dtype": torch.float32, "cache_dtype": torch.float32}, 64, "float32"),
        ({"cache_dtype": torch.float8_e5m2}, 64, "float8_e5m2"),
        ({"cache_dtype": torch.bfloat16}, 64, "bfloat16"),
        ({}, 100, "100"),
        ({}, 264, "264"),
    ],
)
def test_a_refusal_names_the_limit(install_stand_in, changes, head_size, reason):
    install_stand_in()
    assert reason in FlashAttention(replace(AMPERE, **changes)).refusal(spec_of(4, 2, head_size))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"has_sinks": True}, "sinks"),
        ({"latent_size": 48}, "latent"),
        ({"temperature": Temperature(0.1, 16384)}, "one scale"),
    ],
)
def test_it_refuses_the_kinds_of_attention_that_it_lacks(install_stand_in, changes, reason):
    install_stand_in()
    assert reason in FlashAttention(AMPERE).refusal(replace(SPEC, **changes))


def test_accepting_imports_nothing(install_stand_in):
    install_stand_in()
    assert FlashAttention(AMPERE).refusal(SPEC) is None
    assert "flash_attn" not in sys.modules


def test_an_old_release_is_refused(install_stand_in):
    install_stand_in("2.5.9")
    assert "2.5.9" in FlashAttention(AMPERE).refusal(SPEC)


def test_a_missing_package_is_refused(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert FlashAttention(AMPERE).refusal(SPEC) == "it is not installed"


def test_the_stand_in_rejects_small_blocks(install_stand_in, make_target):
    install_stand_in()
    with pytest.raises(AssertionError) as failure:
        assert_matches_reference(FlashAttention(make_target()), SPEC, DECODE, block_size=128)
    assert failure.traceback[-1].name == "flash_attn_varlen_func"

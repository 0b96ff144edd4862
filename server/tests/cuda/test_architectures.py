"""A GPU that torch was not built for. The rules are those of NVIDIA's compatibility guides."""

from types import SimpleNamespace

import pytest
import torch

from logged import logged_warnings
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda.devices import architecture_mismatch
from text_generation_server.utils.errors import UserError


def install(monkeypatch, capability, built):
    card = SimpleNamespace(name="Card", major=capability[0], minor=capability[1])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 5), "sm_75 sm_80", True),
        ((7, 0), "sm_75 sm_80 compute_80", False),
        ((8, 9), "sm_86 sm_90", True),
        ((8, 0), "sm_75 sm_86", False),
        ((12, 0), "sm_90 sm_100", False),
        ((12, 0), "sm_90 compute_90", True),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a compute_90a", False),
        ((10, 3), "sm_100f", True),
        ((12, 0), "compute_100f", False),
        ((8, 0), "", True),
    ],
)
def test_binaries_hold_within_a_major_version_and_ptx_beyond(monkeypatch, capability, built, runs):
    install(monkeypatch, capability, built)
    assert (architecture_mismatch() is None) == runs


def test_the_default_falls_back_to_the_cpu_and_says_why(monkeypatch):
    install(monkeypatch, (6, 1), "sm_75 sm_80")
    with logged_warnings() as lines:
        assert create_backend(BackendOptions(threads=1)).device_type == "cpu"
    assert "(Card) is sm_61" in lines[0] and "sm_75, sm_80, so the backend is cpu" in lines[0]


def test_asking_for_cuda_is_an_error_with_the_remedy(monkeypatch):
    install(monkeypatch, (6, 1), "sm_75 sm_80")
    with pytest.raises(UserError, match=r"is sm_61.*install a torch.*--backend cpu"):
        create_backend(BackendOptions("cuda"))

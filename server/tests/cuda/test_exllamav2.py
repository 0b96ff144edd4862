"""The exllamav2 adapter: against a stand-in, and on a GPU that has the package against that."""

import sys
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from exllamav2_stand_in import Extension, group_map
from packed_matrices import (
    fixture_cases,
    fixture_matrix,
    fixture_tensors,
    random_matrix,
    uniform_matrix,
)
from text_generation_server.backends.cuda.gemm import exllamav2_kernel, exllamav2_tensors
from text_generation_server.backends.cuda.gemm.exllamav2_kernel import Exllamav2Gemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights.bits import pack_columns, unpack_columns

CASES = fixture_cases("exl2", "gptq", "awq")
ON_CPU = Target(torch.device("cpu"), torch.float16, torch.float16, (8, 0), 8)
ON_GPU = replace(ON_CPU, device=torch.device("cuda", 0))  # Only ever asked for refusals.

coded = partial(random_matrix, columns=32, scales=10_000)


def small_kernel(target):
    with patch.object(exllamav2_kernel, "DENSE_BYTES", 8 << 20):
        return Exllamav2Gemm(target)


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(version="0.3.2+cu128"):
        record = tmp_path / "site" / "exllamav2-0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: exllamav2\nVersion: {version}\n")
        monkeypatch.syspath_prepend(record.parent)
        extension = Extension()
        extension.__spec__ = ModuleSpec("exllamav2_ext", None)
        monkeypatch.setitem(sys.modules, "exllamav2_ext", extension)
        return extension

    torch.manual_seed(0)
    return install


@pytest.fixture(params=["stand-in", "real"])
def kernel(request, install, make_target):
    if request.param == "stand-in":
        install()
        return small_kernel(ON_CPU)
    real = small_kernel(make_target(torch.float16))
    if reason := real.refusal(coded([(32, 4)])):
        pytest.skip(f"exllamav2: {reason}")
    return real


@pytest.mark.parametrize("name", fixture_cases("exl2"))
def test_it_is_handed_what_its_own_loader_would_prepare(install, name, tmp_path):
    extension = install()
    matrix, bias, _ = fixture_matrix(CASES[name], tmp_path)
    assert small_kernel(ON_GPU).refusal(matrix) is None
    small_kernel(ON_CPU).bind(matrix, bias)

    expected = fixture_tensors(CASES[name])
    del expected["expected"]
    expected["q_scale_max"] = expected["q_scale_max"] * (1 / 256)
    # The codes of padding columns, whose weights are all zero, were dropped with those columns.
    codes = unpack_columns(expected["q_scale"], 4)
    codes[:, matrix.out_features :] = 0
    expected["q_scale"] = pack_columns(codes, 4)
    expected["q_perm"] = expected["q_invperm"].argsort().short()
    expected["q_invperm"] = expected["q_invperm"].short()
    expected["q_group_map"] = group_map(expected["q_groups"], len(expected["q_weight"]))
    torch.testing.assert_close(extension.handed_over, expected, rtol=0, atol=0)


def test_the_fixtures_that_it_accepts_keep_every_weight(kernel, tmp_path):
    accepted = set()
    for case in CASES.values():
        (directory := tmp_path / case["name"]).mkdir()
        matrix, _, expected = fixture_matrix(case, directory)
        if exllamav2_tensors.refusal(matrix) is None:
            accepted.add(case["quant_method"])
            identity = torch.eye(matrix.in_features).half().to(kernel.target.device)
            output = identity.new_empty(expected.shape)
            kernel.bind(matrix, None)(identity, output)
            assert output.cpu().equal(expected), case["name"]
    assert accepted >= {"exl2", "gptq"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("columns", "margin"), [(64, 0), (64, 3), (41, 0)])
def test_gemms_with_any_strides(kernel, dtype, columns, margin):
    device = kernel.target.device
    mixed = coded([(32, 8), (128, 5), (96, 3)], columns=columns, permuted=True)
    plain = random_matrix([(128, 4), (128, 4)], columns, zeros=True, permuted=True)
    for matrix, bias in ((mixed, None), (mixed, torch.randn(columns)), (plain, None)):
        weights = matrix.dequantize()
        gemm = kernel.bind(matrix, bias)
        assert matrix.dequantize().equal(weights)
        for tokens in (0, 1, 5, 40):
            x = torch.randn(tokens, margin + 256).half().to(device)[:, margin:]
            frame = torch.full((tokens, margin + columns), 7, dtype=dtype, device=device)
            gemm(x, frame[:, margin:])
            expected = x.cpu().float() @ weights + (0 if bias is None else bias)
            assert (frame[:, margin:].cpu() - expected).norm() <= 4e-3 * expected.norm()
            assert (frame[:, :margin] == 7).all()


def test_a_float32_output_exceeds_float16(kernel):
    matrix = uniform_matrix(64, 32)
    x = torch.full((1, 64), 1024.0, dtype=torch.float16, device=kernel.target.device)
    output = torch.empty(1, 32, device=x.device)
    kernel.bind(matrix, None)(x, output)
    assert (output == 64 * 7 * 1024).all()


def test_rows_beyond_32767_are_found(kernel):
    matrix = coded([(128, 2)] * 260, permuted=True)
    x = torch.zeros(1, matrix.in_features, dtype=torch.float16, device=kernel.target.device)
    x[0, -1], output = 1, x.new_empty(1, 32)
    kernel.bind(matrix, None)(x, output)
    torch.testing.assert_close(output[0].cpu(), matrix.dequantize()[-1].half())


def test_tuning_is_over_before_a_graph_is_captured_and_handles_are_freed(install):
    extension, kernel = install(), small_kernel(ON_CPU)
    first = kernel.bind(coded([(64, 4)]), None)
    extension.is_capturing = True
    second = kernel.bind(coded([(64, 3)]), None)
    for tokens in range(1, 6):
        second(torch.zeros(tokens, 64).half(), torch.empty(tokens, 32))
    assert len(extension.matrices) == 2
    del first, second
    assert not extension.matrices


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: coded([(32, 3), (32, 4)]), "widest groups first"),
        (lambda: coded([(32, 4)], zeros=True), "no zero points"),
        (lambda: coded([(32, 4)], scales=16), "one largest scale"),
        (lambda: coded([(65536, 2)]), "16 bits"),
        (lambda: coded([(32, 2)], columns=40_000), "exceeds the buffer"),
        (lambda: coded([(64, 4)], permuted=True).slice_rows(0, 32), "one stored row for each"),
        (lambda: random_matrix([(32, 8)], 32), "only at 4 bits"),
        (lambda: random_matrix([(32, 4)], 32, torch.bfloat16), "bfloat16 scales"),
        (lambda: random_matrix([(96, 4)] * 2, 32), "groups of 128 rows"),
        (lambda: replace(random_matrix([(32, 4)], 8), zeros=torch.zeros(1, 8).byte()), "less one"),
    ],
)
def test_matrices_beyond_its_limits_are_refused(install, make, reason):
    install()
    assert reason in small_kernel(ON_GPU).refusal(make())


def test_other_targets_are_refused(install):
    install()
    matrix = coded([(32, 4)])
    assert "GPU" in small_kernel(ON_CPU).refusal(matrix)
    assert "float16" in small_kernel(replace(ON_GPU, dtype=torch.bfloat16)).refusal(matrix)


def test_another_version_is_refused(install):
    install("0.2.8")
    assert "0.2.8" in small_kernel(ON_GPU).refusal(coded([(32, 4)]))


def test_an_extension_that_is_not_prebuilt_needs_a_compiler(install, monkeypatch):
    extension, matrix = install(), coded([(32, 4)])
    monkeypatch.setattr(exllamav2_kernel, "_PREBUILT_EXTENSION", "an_absent_module")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert "nvcc" in small_kernel(ON_GPU).refusal(matrix)

    monkeypatch.setenv("CUDA_HOME", "toolkit")
    monkeypatch.setitem(sys.modules, "exllamav2.ext", SimpleNamespace(ext_c=extension))
    assert small_kernel(ON_GPU).refusal(matrix) is None
    small_kernel(ON_CPU).bind(matrix, None)
    assert extension.handed_over["q_weight"].equal(matrix.words)

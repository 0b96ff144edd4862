"""The exllamav2 adapter: against a stand-in, and on a GPU that has the package against that."""

import sys
import tomllib
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_files import fixture_path
from cuda_steps import cuda_model
from cuda_steps import torch_elementwise as torch_elementwise
from exllamav2_stand_in import Extension, group_map
from packed_matrices import (
    fixture_cases,
    fixture_matrix,
    fixture_tensors,
    random_matrix,
    uniform_matrix,
)
from passes import all_logits
from text_generation_server.backends.cuda.gemm import exllamav2_kernel, exllamav2_tensors
from text_generation_server.backends.cuda.gemm.exllamav2_kernel import Exllamav2Gemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import CodedScales, Group, PackedWeight
from text_generation_server.weights.bits import pack_columns, unpack_columns

CASES = fixture_cases("exl2", "gptq", "awq")
ON_CPU = Target(torch.device("cpu"), torch.float16, torch.float16, (8, 0), 8)
ON_GPU = replace(ON_CPU, device=torch.device("cuda", 0))  # Only ever asked for refusals.

coded = partial(random_matrix, columns=32, scales=10_000)


def small_kernel(target, dense_bytes=8 << 20):
    with patch.object(exllamav2_kernel, "DENSE_BYTES", dense_bytes):
        return Exllamav2Gemm(target)


def expanded(rows, widths, encoding, bits):
    """Projections of `widths` columns, fused. Each column repeats one word, to need no memory."""
    groups, columns = (Group(128, bits),) * (rows // 128), sum(widths)
    shape = (len(groups), columns)
    words = torch.randint(-(2**31), 2**31, (columns,)).int().expand(rows * bits // 32, -1)
    codes = torch.randint(16, (columns,), dtype=torch.uint8).expand(shape)
    units = torch.cat([torch.full((width,), (i + 1) / 2**14) for i, width in enumerate(widths)])
    units = units.half().expand(shape)
    if encoding == "exl2":
        scales, zeros = CodedScales(codes, units), None
    else:
        scales, zeros = units, (codes[0] + 1).expand(shape)
    return PackedWeight(words, groups, scales, zeros, torch.randperm(rows), rows)


def assert_multiplies(kernel, matrix, bias, dtype, margin=0):
    """Both tensors start `margin` columns into wider ones."""
    device, weights = kernel.target.device, matrix.dequantize()
    gemm = kernel.bind(matrix, bias)
    assert matrix.dequantize().equal(weights)
    for tokens in (0, 1, 5, 40):
        x = torch.randn(tokens, margin + len(weights)).half().to(device)[:, margin:]
        frame = torch.full((tokens, margin + matrix.out_features), 7, dtype=dtype, device=device)
        gemm(x, frame[:, margin:])
        expected = x.cpu().float() @ weights + (0 if bias is None else bias)
        assert (frame[:, margin:].cpu() - expected).norm() <= 4e-3 * expected.norm()
        assert (frame[:, :margin] == 7).all()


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
    _gemm = small_kernel(ON_CPU).bind(matrix, bias)
    (handle,) = extension.matrices.values()

    expected = fixture_tensors(CASES[name])
    del expected["expected"]
    expected.pop("bias", None)
    expected["q_scale_max"] = expected["q_scale_max"] * (1 / 256)
    # The codes of padding columns, whose weights are all zero, were dropped with those columns.
    codes = unpack_columns(expected["q_scale"], 4)
    codes[:, matrix.out_features :] = 0
    expected["q_scale"] = pack_columns(codes, 4)
    expected["q_perm"] = expected["q_invperm"].argsort().short()
    expected["q_invperm"] = expected["q_invperm"].short()
    expected["q_group_map"] = group_map(expected["q_groups"], len(expected["q_weight"]))
    torch.testing.assert_close(handle.handed_over(), expected, rtol=0, atol=0)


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
    mixed = coded([(32, 8), (128, 5), (96, 3)], columns=columns, permuted=True)
    plain = random_matrix([(128, 4), (128, 4)], columns, zeros=True, permuted=True)
    for matrix, bias in ((mixed, None), (mixed, torch.randn(columns)), (plain, None)):
        assert_multiplies(kernel, matrix, bias, dtype, margin)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_fused_exl2_projections_keep_their_own_largest_scales(kernel, dtype):
    first, *others = (coded([(64, 5), (64, 4)], columns=width) for width in (96, 41, 32))
    matrix = first.concat(others).with_permutation(torch.randperm(128), 128)
    assert exllamav2_tensors.refusal(matrix) is None
    for bias in (None, torch.randn(matrix.out_features)):
        assert_multiplies(kernel, matrix, bias, dtype)


def test_a_matrix_may_exceed_the_buffer_for_reconstructed_weights(kernel):
    kernel = small_kernel(kernel.target, dense_bytes=2 * 128 * 100)
    for make in (coded, partial(random_matrix, zeros=True)):
        matrix = make([(64, 4)] * 2, columns=297, permuted=True)
        assert_multiplies(kernel, matrix, torch.randn(297), torch.float16)


def test_inputs_may_have_no_stored_row_or_several(kernel):
    a_shard = coded([(64, 4)] * 2, permuted=True).slice_rows(32, 96)
    repeating = coded([(64, 4)]).with_permutation(torch.arange(64) % 50, 50)
    for matrix in (a_shard, repeating):
        assert exllamav2_tensors.refusal(matrix) is None
        assert_multiplies(kernel, matrix, None, torch.float32)


@pytest.mark.parametrize(
    ("rows", "widths", "encoding", "bits"),
    [
        pytest.param(3584, (3584, 512, 512), "exl2", 4, id="7B qkv"),
        pytest.param(3584, (18944, 18944), "exl2", 4, id="7B gate and up"),
        pytest.param(3584, (18944, 18944), "gptq", 4, id="7B gate and up in GPTQ"),
        pytest.param(18944, (3584,), "exl2", 4, id="7B down"),
        pytest.param(3584, (152064,), "exl2", 6, id="7B head"),
        pytest.param(8192, (8192, 1024, 1024), "exl2", 4, id="72B qkv"),
        pytest.param(8192, (29568, 29568), "exl2", 4, id="72B gate and up"),
        pytest.param(29568, (8192,), "exl2", 4, id="72B down"),
        pytest.param(29568, (8192,), "gptq", 4, id="72B down in GPTQ"),
        pytest.param(8192, (152064,), "exl2", 6, id="72B head"),
    ],
)
def test_the_matrices_of_qwen2_run(kernel, rows, widths, encoding, bits):
    matrix = expanded(rows, widths, encoding, bits)
    assert Exllamav2Gemm(ON_GPU).refusal(matrix) is None
    x = torch.zeros(1, rows, dtype=torch.float16, device=kernel.target.device)
    x[0, matrix.permutation[-1]], output = 1, x.new_empty(1, sum(widths))
    Exllamav2Gemm(kernel.target).bind(matrix, None)(x, output)
    last_row = matrix.slice_rows(rows - 32, rows).without_permutation().dequantize()[-1]
    torch.testing.assert_close(output[0].cpu(), last_row.half())


@pytest.mark.parametrize("name", ["qwen2-exl2", "llama-exl2", "gemma2-exl2", "qwen2-gptq"])
@pytest.mark.usefixtures("torch_elementwise")
def test_a_whole_model_starts_and_agrees_with_transformers(kernel, device, monkeypatch, name):
    if kernel.target.device.type != device.type:
        pytest.skip("the stand-in takes only CPU tensors")
    monkeypatch.setattr(Exllamav2Gemm, "refusal", lambda _, it: exllamav2_tensors.refusal(it))
    model = cuda_model(fixture_path(name), matrix_kernel="exllamav2", dtype=None)
    assert "exllamav2 for quantized matrices" in model.backend.description
    expected = load_file(f"{fixture_path(name)}.expected.safetensors")
    # The first chunk is reconstructed, and the second goes through the fused kernel.
    logits = all_logits(model, expected["input_ids"][:20].tolist(), chunk=17).cpu()
    assert len(logits) == 20
    assert (logits - expected["logits"][:20]).norm() < 0.01 * expected["logits"][:20].norm()


@pytest.mark.parametrize(
    ("capability", "tokens", "way"),
    [
        ((9, 0), 16, "fused"),
        ((9, 0), 17, "reconstruct"),
        ((8, 9), 32, "fused"),
        ((8, 9), 33, "reconstruct"),
    ],
)
def test_the_batch_size_chooses_the_way_and_the_self_check_sees_both(
    install, capability, tokens, way
):
    extension, kernel = install(), small_kernel(replace(ON_CPU, capability=capability))
    gemm = kernel.bind(coded([(64, 4)]), None)
    extension.calls.clear()
    gemm(torch.ones(tokens, 64).half(), torch.empty(tokens, 32))
    assert extension.calls == {way: 1}
    assert tokens in kernel.warm_up_token_counts


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("bias", [None, 3])
def test_a_float32_output_exceeds_float16(kernel, tokens, bias):
    x = torch.full((tokens, 64), 1024.0, dtype=torch.float16, device=kernel.target.device)
    output = torch.empty(tokens, 32, device=x.device)
    kernel.bind(uniform_matrix(64, 32), bias and torch.full((32,), bias))(x, output)
    assert (output == 64 * 7 * 1024 + (bias or 0)).all()


def test_rows_beyond_32767_are_found(kernel):
    matrix = coded([(128, 2)] * 260, permuted=True)
    x = torch.zeros(1, matrix.in_features, dtype=torch.float16, device=kernel.target.device)
    x[0, -1], output = 1, x.new_empty(1, 32)
    kernel.bind(matrix, None)(x, output)
    torch.testing.assert_close(output[0].cpu(), matrix.dequantize()[-1].half())


def test_tuning_is_over_before_a_graph_is_captured_and_handles_are_freed(install):
    extension, kernel = install(), small_kernel(ON_CPU)
    never_tuned = kernel.bind(random_matrix([(64, 4)], 32), None)
    first = kernel.bind(coded([(64, 4)]).concat([coded([(64, 4)], columns=64)]), None)
    extension.is_capturing = True
    second = kernel.bind(coded([(64, 3)]), None)
    for tokens in range(1, 6):
        first(torch.zeros(tokens, 64).half(), torch.empty(tokens, 96))
        second(torch.zeros(tokens, 64).half(), torch.empty(tokens, 32))
    assert len(extension.matrices) == 4
    del never_tuned, first, second
    assert not extension.matrices


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: coded([(32, 3), (32, 4)]), "widest groups first"),
        (lambda: coded([(32, 4)], zeros=True), "no zero points"),
        (lambda: coded([(65536, 2)]), "16 bits"),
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


def test_the_extra_and_the_recipe_install_the_version_that_it_follows():
    root, version = Path(__file__).parents[3], exllamav2_kernel.VERSION
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["exllamav2"] == [f"exllamav2=={version}"]
    assert f"\nEXLLAMAV2={version}\n" in (root / "deploy/install-extras").read_text()


def test_an_extension_that_is_not_prebuilt_needs_a_compiler(install, monkeypatch):
    extension, matrix = install(), coded([(32, 4)])
    monkeypatch.setattr(exllamav2_kernel, "_PREBUILT_EXTENSION", "an_absent_module")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert "nvcc" in small_kernel(ON_GPU).refusal(matrix)

    monkeypatch.setenv("CUDA_HOME", "toolkit")
    monkeypatch.setitem(sys.modules, "exllamav2.ext", SimpleNamespace(ext_c=extension))
    assert small_kernel(ON_GPU).refusal(matrix) is None
    _gemm = small_kernel(ON_CPU).bind(matrix, None)
    assert extension.matrices[1].handed_over()["q_weight"].equal(matrix.words)

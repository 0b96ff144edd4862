"""deploy/install-extras compiles both packages against this environment's torch. No GPU is needed.

It installs into a new environment that sees this one's packages. With EXTRAS_DIR set, that and the
build are kept there, and a second run compiles only what changed.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from deployment import DEPLOY, ROOT

# All of flash-attn is too slow to build. These are Qwen2-7B's prefill and decode kernels, and one
# each of those without a block table and for training.
FLASH_ATTN_SAMPLE = (
    "flash_fwd_split_hdim128_bf16_causal_sm80.cu",
    "flash_fwd_split_hdim128_bf16_sm80.cu",
    "flash_fwd_hdim64_fp16_sm80.cu",
    "flash_bwd_hdim128_bf16_sm80.cu",
)
SAMPLING_NVCC = f"""#!/usr/bin/env bash
[[ $* =~ {"|".join(FLASH_ATTN_SAMPLE)} ]] && exec "$CUDA_HOME/bin/nvcc" "$@"
while [ "$1" != -o ]; do shift; done
exec gcc -x c -c /dev/null -o "$2"
"""

# Each real function checks its arguments' types, and then asks for the GPU that they are on.
USE_EXLLAMAV2 = """
import pytest, torch
from exllamav2_stand_in import group_map
from packed_matrices import random_matrix
from text_generation_server.backends.cuda.gemm import exllamav2_kernel, exllamav2_tensors
from text_generation_server.backends.cuda.kernel import Target

target = Target(torch.device("cuda"), torch.float16, torch.float16, (8, 9), 128)
exl2 = random_matrix([(32, 8), (128, 5), (96, 3)], 41, scales=41, permuted=True)
gptq = random_matrix([(128, 4)] * 2, 64, zeros=True)
extension = exllamav2_kernel._import_extension()
for matrix in (gptq, exl2):
    assert exllamav2_kernel.Exllamav2Gemm(target).refusal(matrix) is None
    tensors = exllamav2_tensors.prepare(matrix, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="non-CUDA DeviceType"):
        extension.make_q_matrix(*tensors, 0)
with pytest.raises(RuntimeError, match="incompatible shapes"):
    extension.make_q_matrix(*tensors._replace(q_scale_max=tensors.q_scale_max[1:]), 0)
real_map = extension.make_group_map(tensors.q_groups, len(tensors.q_weight))
assert real_map.equal(tensors.q_group_map)
assert real_map.equal(group_map(tensors.q_groups, len(tensors.q_weight)))
print(extension.__file__)
"""
USE_FLASH_ATTN = """
import os, sys, pytest, torch
from attention_steps import MIXED, assert_matches_reference, spec_of
from text_generation_server.backends.cuda.attention import FlashAttention
from text_generation_server.backends.cuda.kernel import Target

sys.setdlopenflags(os.RTLD_LAZY)  # The kernels outside the sample are undefined symbols.
import flash_attn, flash_attn_2_cuda

spec = spec_of(28, 4, 128)
gpu, cpu = (Target(torch.device(it), *[torch.bfloat16] * 2, (8, 9), 128) for it in ("cuda", "cpu"))
assert FlashAttention(gpu).refusal(spec) is None
# Its operator is registered only for CUDA tensors.
operator = flash_attn.flash_attn_interface._flash_attn_varlen_forward
operator.register_kernel("cpu")(operator._init_fn)
with pytest.raises(RuntimeError, match="non-CUDA DeviceType"):
    assert_matches_reference(FlashAttention(cpu), spec, MIXED)
print(flash_attn_2_cuda.__file__)
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = Path(os.environ.get("EXTRAS_DIR") or tmp_path_factory.mktemp("extras"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    (site,) = directory.glob("env/lib/python*/site-packages")
    (site / "shared.pth").write_text(sysconfig.get_path("platlib"))
    return directory


def install(directory, extras, **variables):
    variables = {"BUILD_DIR": directory / "build", "TORCH_CUDA_ARCH_LIST": "8.9", **variables}
    command = [DEPLOY / "install-extras", directory / "env/bin/python", extras]
    return subprocess.run(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)


def extension_used_by(directory, program):
    """The program finds no compiler."""
    variables = {"PATH": "", "PYTHONPATH": f"{ROOT}/server:{ROOT}/server/tests"}
    command = [directory / "env/bin/python", "-c", program]
    return Path(subprocess.check_output(command, env=variables, text=True).strip())


def test_all_of_exllamav2_is_built_and_takes_the_adapters_tensors(directory):
    result = install(directory, "exllamav2")
    assert result.returncode == 0, result.stderr
    assert extension_used_by(directory, USE_EXLLAMAV2).is_relative_to(directory / "env")


@pytest.fixture
def sampling_nvcc(directory):
    """What it builds is removed afterwards, as exllamav2 would try to import it."""
    nvcc = directory / "sampling-nvcc"
    nvcc.write_text(SAMPLING_NVCC)
    nvcc.chmod(0o755)
    yield nvcc
    pip = [directory / "env/bin/python", "-m", "pip"]
    subprocess.run([*pip, "uninstall", "--yes", "flash-attn"], check=True)


def test_a_sample_of_flash_attn_is_built_and_takes_the_adapters_call(directory, sampling_nvcc):
    result = install(directory, "flash-attn", PYTORCH_NVCC=sampling_nvcc)
    assert result.returncode == 0, result.stderr
    for source in FLASH_ATTN_SAMPLE[:2]:
        (compiled,) = directory.glob(f"build/flash_attn-*/build/**/{Path(source).stem}.o")
        assert b"flash_fwd_splitkv_kernel" in compiled.read_bytes()
    assert extension_used_by(directory, USE_FLASH_ATTN).is_relative_to(directory / "env")


def test_what_cannot_be_built_is_named(directory):
    assert "no extra named 'marlin'" in install(directory, "exllamav2,marlin").stderr
    assert "runs on no GPU" in install(directory, "flash-attn", TORCH_CUDA_ARCH_LIST="7.5").stderr

"""A Python environment for each of the other projects' readers.

Each sees this environment's packages, and adds only those that its loader imports. So none
downloads a torch of its own, though vLLM asks for another release.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from text_generation_server.quantize.readers import READERS

_VERSIONS = {reader.name: reader.version for reader in READERS}
_PACKAGES = {
    "vllm": f"""
        vllm=={_VERSIONS["vLLM"]} apache-tvm-ffi==0.1.11 blake3==1.0.12 cachetools==8.0.5
        cbor2==6.4.0 cloudpickle==3.1.3 compressed-tensors==0.20.1 einops==0.8.2 llguidance==1.7.6
        msgspec==0.23.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7 py-cpuinfo==9.0.0
        pybase64==1.6.0 pyzmq==27.3.0 torchvision==0.29.2 uvloop==0.24.0 xgrammar==0.2.9
    """,
    "gptqmodel": f"""
        gptqmodel=={_VERSIONS["GPTQModel"]} compressed-tensors==0.21.0 defuser==0.0.28
        device-smi==0.5.7 dill==0.4.1 logbar==0.4.15 optimum==2.3.1 pypcre==0.6.4
        threadpoolctl==3.8.0 tokenicer==0.0.14 torchao==0.18.0
    """,
    "exllamav2": f"exllamav2=={_VERSIONS['exllamav2']}",
}
_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_BATCH_INVARIANT": "1",  # This mode decodes weights in plain torch.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def probe(parent, reader, directories):
    """What `reader_probe.py` makes of each checkpoint. Environments are kept under `parent`."""
    name = "gptqmodel" if reader == "transformers" else reader  # It runs that project's layers.
    python = _environment(parent / name, _PACKAGES[name].split())
    command = [python, Path(__file__).with_name("reader_probe.py"), reader, *directories]
    subprocess.run(command, env=os.environ | _VARIABLES, cwd=parent, check=True)
    return [torch.load(f"{directory}.{reader}.pt") for directory in directories]


def _environment(directory, packages):
    python, stamp = directory / "bin/python", directory / "installed"
    shared = sysconfig.get_path("platlib")
    wanted = "\n".join([shared, *packages])
    if not (stamp.exists() and stamp.read_text() == wanted):
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
        (site,) = directory.glob("lib/python*/site-packages")
        (site / "shared.pth").write_text(shared)
        flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile"]
        subprocess.run([python, "-m", "pip", "install", *flags, *packages], check=True)
        stamp.write_text(wanted)
    return python

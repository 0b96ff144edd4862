"""`make check-installs`: the files of `make dist`, and pip's two ways to a working server."""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from deployment import ROOT
from harness import TIMEOUT, program
from serving import MODEL, check_answers, free_port, running, wait_until_healthy

PROGRAMS = [f"text-generation-{name}" for name in ("launcher", "router", "benchmark")]
BARE_ENVIRONMENT = {"PATH": "/usr/bin:/bin"}


def built(pattern):
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"expected one dist/{pattern}; run `make dist`"
    return found[0]


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, tmp_path_factory):
    """The `bin` of a fresh environment, outside the checkout, into which pip has installed."""
    source = built("*.whl") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    environment = tmp_path_factory.mktemp(request.param) / "environment"
    python = environment / "bin/python"
    # uv links the declared dependencies from its cache, where pip would unpack torch twice.
    dependencies = ["-r", ROOT / "pyproject.toml", "-c", ROOT / "requirements.txt"]
    for command in (
        [program("uv"), "venv", "--seed", "--python", sys.executable, environment],
        [program("uv"), "pip", "install", "--quiet", "--python", python, *dependencies],
        [python, "-m", "pip", "install", source],
    ):
        subprocess.run(command, cwd=environment.parent, check=True)
    yield python.parent
    shutil.rmtree(environment)


def test_the_wheel_holds_the_product_alone_for_any_python():
    wheel = built("*-cp311-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    scripts = {name.rpartition("/")[2] for name in names if ".data/scripts/" in name}
    assert scripts == set(PROGRAMS)
    package = {name for name in names if not name.startswith("shardline-")}
    sources = subprocess.check_output(
        ["git", "ls-files", "text_generation_server"], cwd=ROOT / "server", text=True
    )
    made = ["_kernels.abi3.so", "pb/shard_pb2.py", "pb/shard_pb2.pyi", "pb/shard_pb2_grpc.py"]
    assert package == {*sources.split(), *(f"text_generation_server/{name}" for name in made)}


def test_the_source_distribution_holds_no_fixtures():
    with tarfile.open(built("*.tar.gz")) as archive:
        names = archive.getnames()
    assert any(name.endswith("/Cargo.lock") for name in names)
    assert [name for name in names if "fixtures" in name or name.endswith(".safetensors")] == []


def test_the_wheel_runs_on_the_first_x86_64_processors(tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs an x86-64 machine with qemu-user")
    zipfile.ZipFile(built("*.whl")).extractall(tmp_path)

    def emulate(*command):
        emulator = ["qemu-x86_64", "-cpu", "Opteron_G1"]  # Nothing after SSE2.
        return subprocess.check_output([*emulator, *command], cwd=tmp_path, text=True)

    for name in PROGRAMS:
        (path,) = tmp_path.glob(f"*.data/scripts/{name}")
        path.chmod(0o755)
        assert "Usage:" in emulate(path, "--help")
    # This runs every kernel. It leaves out NumPy and torch, which have requirements of their own.
    script = (
        "from text_generation_server import _kernels as k\n"
        "print([(name, k.find_mismatch(name)) for name in k.instruction_sets()])"
    )
    assert emulate(os.path.realpath(sys.executable), "-c", script) == "[('portable', None)]\n"


def test_it_serves_exl2_without_being_activated(programs, tmp_path):
    model, port = shutil.copytree(MODEL, tmp_path / "model"), free_port()
    flags = ["--model-id", model, "--backend", "cpu", "--hostname", "127.0.0.1", "--port", port]
    command = [programs / "text-generation-launcher", *flags]
    with running(command, cwd=tmp_path, env=BARE_ENVIRONMENT) as launcher:
        check_answers(wait_until_healthy(f"http://127.0.0.1:{port}", launcher))
        launcher.terminate()
        assert launcher.wait(TIMEOUT) == 0

import fcntl
import os
import re
import subprocess

import pytest

pytest.register_assert_rewrite("expected", "harness")

from harness import SMOLLM2, Launch, has_gpu, program  # noqa: E402


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` imports no module that lacks such tests, and so needs none of their packages."""
    wants_cuda = re.fullmatch(r"cuda( and (not )?\w+)*", config.option.markexpr)
    if wants_cuda and collection_path.match("test_*.py"):
        return not re.search(r"\b(backend|cuda)\b", collection_path.read_text()) or None
    return None


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """Runs a test on a GPU too. Such a test must need neither the Hub nor bit-identical answers."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def smollm2_exl2(tmp_path_factory):
    """A real instruction-tuned model in EXL2, with enough bits to answer well. Do not edit it.

    The first xdist worker that needs it quantizes it, and the others wait for the lock.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    directory = run_directory / "smollm2-exl2"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            flags = ["--format", "exl2", "--bits", "6.5", "--rtn"]
            command = [program("text-generation-server"), "quantize", SMOLLM2, directory, *flags]
            subprocess.run(command, check=True)
    return directory


@pytest.fixture(scope="session")
def server(smollm2_exl2):
    """SmolLM2 with default flags, shared by the tests that leave a server as they found it."""
    with Launch(smollm2_exl2) as launch:
        yield launch.client()


@pytest.fixture(scope="session")
def tokenizer():
    """SmolLM2's tokenizer, as transformers reads it from the original repository."""
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(SMOLLM2)

import subprocess

import pytest

pytest.register_assert_rewrite("expected", "harness")

from harness import SMOLLM2, Launch, has_gpu, program  # noqa: E402


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """Runs a test on a GPU too. It may need no network, and no answers identical to the bit."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def smollm2_exl2(tmp_path_factory):
    """A real instruction-tuned model in EXL2, with enough bits to answer well."""
    directory = tmp_path_factory.mktemp("models") / "smollm2-exl2"
    flags = ["--format", "exl2", "--bits", "6.5", "--rtn"]
    command = [program("text-generation-server"), "quantize", SMOLLM2, directory, *flags]
    subprocess.run(command, check=True)
    return directory


@pytest.fixture(scope="session")
def server(smollm2_exl2):
    """That model with default flags, shared by the tests that leave a server as they found it."""
    with Launch(smollm2_exl2) as launch:
        yield launch.client()


@pytest.fixture(scope="session")
def tokenizer():
    """SmolLM2's tokenizer, as transformers reads it from the original repository."""
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(SMOLLM2)

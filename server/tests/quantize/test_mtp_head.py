"""`quantize` keeps a model's MTP head, and the server drafts with it."""

import re

import pytest

from checkpoint_files import read_json, read_tensors
from mtp_drafting import draft_twice, load
from mtp_models import head_prefix, save_with_head
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import FormatName, Options

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen35", Options(FormatName.EXL2, 8)),
        ("qwen35-moe", Options(FormatName.GPTQ, 8, 32)),
        ("glm4-moe", Options(FormatName.AWQ, 4, 32)),
    ],
)
def test_the_head_is_copied_and_declared_dense(tmp_path, case, options):
    source, output = tmp_path / "source", tmp_path / "output"
    save_with_head(source, case, hidden_size=64, intermediate_size=96)
    convert(str(source), None, output, options)

    written = read_tensors(output)
    settings = read_json(output / "config.json")["quantization_config"]
    dense = [it.removeprefix("-:") for it in settings.get("dynamic", ())]
    dense += [re.escape(it) for it in settings.get("modules_to_not_convert", ())]
    for name, tensor in read_tensors(source).items():
        is_copy = name.endswith(("embed_tokens.weight", "shared_head.head.weight"))
        if name.startswith(head_prefix(case)) and not is_copy:
            assert written[name].equal(tensor)
            assert any(re.match(it, name.rpartition(".")[0]) for it in dense)

    # The default dtype rounds the dense head to 8 bits at load, and float32 does not.
    exact, rounded = (draft_twice(load(output, dtype=it)) for it in ("float32", "float16"))
    assert ((rounded - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.1

"""What the fast path's rounding and a quantized KV cache cost a real model."""

import pytest
from tokenizers import Tokenizer

from passes import all_logits, load
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import Options

TEXT = """\
The harbour town grew up around a single stone pier, built in 1784 to land coal and timber. For a
century its people lived by herring, and when the shoals moved north they turned to repairing the
boats of others. The railway arrived late and left early. What remains is a street of chandlers'
shops, a lifeboat station, and a museum that opens on Thursdays if the curator's knee allows.

A hash table stores each key in a bucket chosen by a function of the key. When two keys choose the
same bucket, the table must either chain them together or probe for another place. As it fills,
collisions become common, so most implementations double their size at a fixed load factor:

def insert(table, key, value):
    index = hash(key) % len(table.buckets)
    for entry in table.buckets[index]:
        if entry.key == key:
            entry.value = value
            return
    table.buckets[index].append(Entry(key, value))

"Why does bread rise?" the child asked. Her grandfather explained that yeast is alive, that it eats
sugar and breathes out gas, and that the dough is stretchy enough to hold the bubbles in. She
thought about this for some time, and then said that she would rather not eat it after all.
"""


def mean_divergence(exact, rounded):
    return float((exact.exp() * (exact - rounded)).sum(dim=1).mean())


@pytest.mark.parametrize(
    "options",
    [
        Options("exl2", 4.25),
        pytest.param(Options("gptq", 4, 64, True), marks=pytest.mark.exhaustive),
        pytest.param(Options("awq", 4, 64, False), marks=pytest.mark.exhaustive),
    ],
    ids=["exl2", "gptq", "awq"],
)
def test_the_fast_path_stays_close_to_float32_on_a_4_bit_model(tmp_path, options):
    directory = tmp_path / "model"
    convert("HuggingFaceTB/SmolLM2-135M-Instruct", None, directory, options)
    token_ids = Tokenizer.from_file(str(directory / "tokenizer.json")).encode(TEXT).ids
    exact, fast = (
        all_logits(load(directory, CpuBackend(dtype)), token_ids).log_softmax(dim=1)
        for dtype in ("float32", "float16")
    )
    divergence = mean_divergence(exact, fast)
    print(f"mean KL divergence: {divergence:.4f}")
    assert 0 < divergence <= 0.004


def test_a_quantized_kv_cache_stays_close_to_float32():
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct", CpuBackend("float32"))
    tokenizer = Tokenizer.from_file(str(model.checkpoint.directory / "tokenizer.json"))
    token_ids = tokenizer.encode(TEXT).ids
    exact = all_logits(model, token_ids).log_softmax(dim=1)
    for dtype, limit in [("int8", 0.002), ("int4", 0.03)]:
        model.backend.kv_cache_dtype = dtype
        rounded = all_logits(model, token_ids).log_softmax(dim=1)
        divergence = mean_divergence(exact, rounded)
        print(f"mean KL divergence with {dtype}: {divergence:.4f}")
        assert 0 < divergence <= limit

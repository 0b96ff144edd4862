"""A real model in GPTQ with act-order, whose groups straddle the shards."""

import torch
from transformers import AutoTokenizer

from dequantized import load_into_transformers
from expected import MAX_FLOAT32_ERROR
from passes import all_logits, load
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import Options

TEXT = "The history of the printing press begins in Mainz, where a goldsmith " * 5


def test_pythia_in_act_order_at_2_shards(tmp_path):
    directory = tmp_path / "pythia"
    convert("EleutherAI/pythia-160m", None, directory, Options("gptq", 4, act_order=True))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids

    def run(group):
        model = load(directory, create_backend(BackendOptions("cpu", "float32", 1), group))
        return all_logits(model, ids[0].tolist())

    with torch.no_grad():
        reference = load_into_transformers(Checkpoint.open(str(directory)))(ids).logits[0]
    ours, theirs = (
        logits[:-1, : len(tokenizer)].log_softmax(dim=1)
        for logits in (run_shards(2, run)[0], reference)
    )
    greedy = theirs.argmax(dim=1)
    assert ours.argmax(dim=1).equal(greedy)
    compared = torch.stack([ids[0, 1:], greedy], dim=1)
    assert (ours - theirs).gather(1, compared).abs().max() <= MAX_FLOAT32_ERROR["gptq"]

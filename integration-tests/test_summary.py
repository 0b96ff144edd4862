"""What the log says of the model once it has started."""

import json
import math
import re

from safetensors.numpy import load_file

from harness import FIXTURES, Launch

MODEL = FIXTURES / "exl2" / "llama-exl2"
CACHE_TOKENS = 8192


def test_the_summary_agrees_with_the_files_and_precedes_connected():
    flags = ["--json-output", "--threads", 1, "--max-batch-total-tokens", CACHE_TOKENS]
    with Launch(MODEL, *flags) as launch:
        url = launch.client().url
        launch.wait_for("Try it")
    # The shard saves its weight cache in the background, and may say so between any two lines.
    records = map(json.loads, launch.log)
    messages = [record["message"] for record in records if record["source"] == "router"]

    config = json.loads((MODEL / "config.json").read_text())
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    cache_mib = CACHE_TOKENS * layers * 2 * kv_width * 2 // 2**20
    weights = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    tensors = [item for path in MODEL.glob("*.safetensors") for item in load_file(path).items()]
    mib = math.ceil(sum(tensor.nbytes for _, tensor in tensors) / 2**20)
    bits = 8 * sum(tensor.nbytes for name, tensor in tensors if "_proj." in name) / weights

    model, stored, device, *rest = messages[messages.index("Warming up") + 1 :]
    assert model == f"Model     {MODEL} (llama)"
    assert stored == f"Weights   exl2, {bits:.2f} bits per weight, {mib} MiB"
    assert re.fullmatch(r"Device    cpu: \S+ kernels on 1 thread, dtype float16", device)
    assert rest[:7] == [
        f"KV cache  {CACHE_TOKENS} tokens, {cache_mib} MiB when full",
        "Limits    max_input_tokens=511 max_total_tokens=512 max_batch_prefill_tokens=256 "
        "max_batch_size=128",
        "API       tgi dialect",
        'Chat      calls as {"name": "NAME", "arguments":…, '
        "because the template has no syntax of its own",
        "Connected",
        f"Listening on {url}",
        f"Try it at {url}/ui",
    ]

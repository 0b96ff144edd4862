"""What a machine with many cores needs, checked by counting, since tests have only a few cores."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from passes import all_logits, load
from random_models import CASES, SIZES, save_random_model
from text_generation_server import _kernels
from text_generation_server.backends.cpu import CpuBackend, recorder
from text_generation_server.backends.specs import Batch, Span, StateUpdate

# The published models' widths and heads. Their MLPs, experts and vocabularies are cut down, which
# can only take tasks away.
MODELS = {
    "SmolLM2-1.7B": ("llama", {"hidden_size": 2048, "num_attention_heads": 32}),
    "Llama-3.1-8B": (
        "llama",
        {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B": (
        "qwen3-moe",
        {
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 8,
            "mlp_only_layers": [],
        },
    ),
    "Qwen3.5-2B": (
        "qwen35",
        {
            "hidden_size": 2048,
            "num_hidden_layers": 2,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
}
CUT_DOWN = {"num_hidden_layers": 1, "intermediate_size": 2048, "vocab_size": 2048}


def batch_of(sequences, context, tokens):
    blocks = (context + tokens) // _kernels.BLOCK_TOKENS + 1
    tables = [list(range(i * blocks, (i + 1) * blocks)) for i in range(sequences)]
    spans = [
        Span(context, context + tokens, table, state=StateUpdate(own=i))
        for i, table in enumerate(tables)
    ]
    return Batch([0] * sequences * tokens, spans, list(range(sequences * tokens)))


STEPS = {
    "decode": batch_of(1, 100, 1),
    "long decode": batch_of(1, 8000, 1),
    "long verify": batch_of(1, 8000, 5),
    "16 decodes": batch_of(16, 100, 1),
    "16 long decodes": batch_of(16, 8000, 1),
    "prefill": batch_of(1, 0, 256),
}


@pytest.fixture(scope="module", params=MODELS)
def recorded(request, tmp_path_factory):
    case, sizes = MODELS[request.param]
    directory, programs = tmp_path_factory.mktemp("model"), []
    model_type, options = CASES[case]
    config = AutoConfig.for_model(model_type, **SIZES | options | CUT_DOWN | sizes)
    with torch.device("meta"):
        zeros = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    zeros.to_empty(device="cpu").requires_grad_(False)
    for parameter in zeros.parameters():
        parameter.zero_()
    zeros.save_pretrained(directory)
    model = load(directory, CpuBackend(threads=1))
    shutil.rmtree(directory)

    def keep(ops):
        programs.append(_kernels.Program(ops))
        return programs[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "Program", keep)
        model.compile(model.caches.allocate(1), 256, 256)
    (only,) = programs
    return request.param, only


def phases(program, threads, step):
    """Each phase that has work, as the name of its first operation and its number of tasks."""
    counts = program.task_counts(threads, *STEPS[step])
    return [(re.findall(r"[A-Z]\w+", name)[-1], count) for name, count in counts if count]


@pytest.mark.parametrize("threads", [32, 64])
@pytest.mark.parametrize("step", STEPS)
def test_whatever_reads_weights_states_or_a_long_context_has_a_task_for_each_thread(
    recorded, step, threads
):
    name, program = recorded
    heavy = {"Linear", "GroupedGemm", "GatedDelta"} | ({"Attention"} if "long" in step else set())
    found = [phase for phase in phases(program, threads, step) if phase[0] in heavy]
    assert len(found) >= 5
    short = [operation for operation, count in found if count < threads]
    # The router of 128 experts has four tiles, and only a prompt has enough rows to divide.
    assert short == (["Linear"] if name == "Qwen3-30B-A3B" and step != "prefill" else [])


def test_a_prompt_has_a_task_for_each_of_32_threads_in_all_but_two_small_operations(recorded):
    short = {operation for operation, count in phases(recorded[1], 32, "prefill") if count < 32}
    assert short <= {"Sort", "CausalConv"}


@pytest.mark.parametrize("step", ["16 decodes", "16 long decodes"])
def test_a_batch_has_a_task_for_each_sequence_in_all_but_the_routing(recorded, step):
    name, program = recorded
    short = [operation for operation, count in phases(program, 32, step) if count < 16]
    assert short == (["Linear", "Sort"] if name == "Qwen3-30B-A3B" else [])


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "qwen35", "deepseek-v3"])
def test_logits_are_the_same_on_1_and_on_32_threads(case, tmp_path):
    wider = {"qwen35": {"linear_value_head_dim": 80}, "deepseek-v3": {"kv_lora_rank": 96}}
    save_random_model(tmp_path, case, **wider.get(case, {}))
    ids = torch.randint(100, (303,), generator=torch.Generator().manual_seed(0)).tolist()
    alone, many = (load(tmp_path, CpuBackend(threads=threads)) for threads in (1, 32))
    # The last chunk is short, and splits its attention by segments.
    assert all_logits(alone, ids).equal(all_logits(many, ids, chunk=100))
    assert all_logits(alone, ids[:3]).equal(all_logits(many, ids[:3], chunk=1))

"""An EXL2 model from loading to serving on a mocked GPU, and faults planted to prove the mock."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl

from checkpoint_files import fixture_path
from logged import logged_warnings
from mocked_gpu import CARDS, Fault, on_mocked_gpu
from moe_and_lora import FEATURES, moe, random_experts
from passes import load
from steps import EVERY_PROCESSOR, limits, masks, step
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner import create_runner
from text_generation_server.runner.slots import Slots

NUM_SLOTS = 128  # The router's default.
LIMITS = limits(
    num_slots=NUM_SLOTS, max_step_tokens=512, max_step_draft_tokens=64, max_cache_tokens=8192
)
SAMPLED = {"sampling": pb.Sampling(seed=1, temperature=0.8, top_p=0.9, presence_penalty=1)}
EVERYTHING = {"sampling": EVERY_PROCESSOR, "top_n_tokens": 2}
SCORED = {"prompt_logprobs": True, "prompt_top_n_tokens": 2}

STEPS = {
    "prefill": step((0, 0, 24), (1, 0, 24), admit=[{"slot": 0}, {"slot": 1}]),
    "decode": step((0, 24, 1), (1, 24, 1)),
    "mixed": step((0, 25, 1), (1, 25, 1), (2, 0, 10), admit=[{"slot": 2, **SAMPLED}]),
    "speculative": step((0, 26, 1), (1, 26, 1), draft_tokens={0: [1, 2, 3], 1: [1]}),
    "sampled": step((2, 10, 14), (3, 0, 24), admit=[{"slot": 3, **EVERYTHING}]),
    "masked": step((2, 24, 1), (3, 24, 1), awaits_masks=True),
    "scored": step((4, 0, 24), admit=[{"slot": 4, **SCORED}]),
    "long prefill": step(
        (5, 0, 400), admit=[{"slot": 5, "token_ids": [7] * 400}], blocks={5: range(20, 45)}
    ),
}


@triton.jit
def fill(x, size: tl.constexpr):
    tl.store(x + tl.arange(0, size), 1.0)


def pinned(x):
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True)


# Each is given the logits in the middle of a pass.
WAITS = {
    "item": lambda x: x[0, 0].item(),
    "a branch": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "a download": lambda x: x.cpu(),
    "an upload": lambda x: torch.tensor([1.0], device=x.device),
    "a pageable upload": lambda x: torch.ones(1).to(x.device, non_blocking=True),
    "a boolean mask": lambda x: x[x > 0],
    "a list of indices": lambda x: x[[0]],
    "nonzero": lambda x: x.nonzero(),
    "synchronize": lambda x: torch.cuda.synchronize(),
}
PLANTED = WAITS | {
    "a host operand": lambda x: x + torch.ones(x.shape),
    "a host argument": lambda x: fill[1,](torch.empty(16), 16),
    "a host generator": lambda x: torch.rand(1, generator=torch.Generator(), device=x.device),
    "a new variant": lambda x: fill[1,](x, 32),
    "a kernel not yet loaded": lambda x: fill[1,](x, 64),
    "a pinned copy": lambda x: pinned(x).copy_(x, non_blocking=True),
    "a host scalar": lambda x: x * torch.tensor(2.0),
}


def serve(gpu, runner, slots, request):
    """The step's launches and its response."""
    with gpu.serving() as launches:
        collect = runner.launch(slots, request, lambda: masks({3: range(0, 500, 3)}))
    return launches, collect()


def count_decode_replays(gpu, runner):
    """By batch size, the graphs that a decode step replays. Its kernels must be in them."""
    slots, everyone = Slots(), range(NUM_SLOTS)
    admit = [{"slot": slot, "token_ids": [7]} for slot in everyone]
    blocks = {slot: [0] * 9 for slot in everyone}
    serve(
        gpu, runner, slots, step(*((slot, 0, 1) for slot in everyone), admit=admit, blocks=blocks)
    )
    replays = {}
    for position, size in enumerate(range(NUM_SLOTS, 0, -1), start=1):
        request = step(*((slot, position, 1) for slot in range(size)))
        launches, response = serve(gpu, runner, slots, request)
        assert len(response.token_ids) == size
        graphs = [it for it in launches if any(own.kind == "triton" for own in it.captured)]
        replays[size] = len(graphs)
    return replays


def fault_of(action, *arguments):
    try:
        action(*arguments)
    except Fault as fault:
        return str(fault)
    return None


def plant_faults(gpu, model):
    """The fault that each plant raises in a step that has no graph, and in a capture."""
    plant, logits = [lambda x: None], model.logits
    on_device = torch.empty(64, device="cuda")
    fill[1,](on_device, 16)
    fill.warmup(on_device, 64, grid=(1,))

    def planted_logits(*arguments):
        plant[0](x := logits(*arguments))
        return x

    def capture(action):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            action(on_device[None])
        finally:
            graph.capture_end()

    faults, small = {}, limits(num_slots=1, max_step_tokens=8)
    with patch.object(model, "logits", planted_logits):
        runner = create_runner(model, small)
        request = step(
            (0, 0, 300), admit=[{"slot": 0, "token_ids": [7] * 300}], blocks={0: range(19)}
        )
        for name, plant[0] in PLANTED.items():
            in_step = fault_of(serve, gpu, runner, Slots(), request)
            faults[name] = in_step, fault_of(capture, plant[0])
        plant[0] = WAITS["item"]
        return faults, fault_of(create_runner, model, small)


def warm_up_in_threads(gpu):
    def warm_up(size):
        kernel = fill.warmup(torch.empty(size, device="cuda"), size, grid=(1,))
        kernel._init_handles()
        return kernel

    with ThreadPoolExecutor(2) as pool:
        kernels = list(pool.map(warm_up, (128, 256)))
    x = torch.empty(256, device="cuda")
    with gpu.serving() as launches:
        fill[3, 2](x, 256)
        (x.view(16, 16).T[1:].contiguous() + 1).to(torch.float32).to(x.device).half()
        torch.ones(3).sum()
    log = [(it.kind, it.name, it.grid, it.kernel is kernels[1]) for it in launches]
    return [(it.n_regs, it.n_spills, it.metadata.shared) for it in kernels], log


def load_and_serve(gpu):
    with logged_warnings() as warnings:
        model = load(fixture_path("qwen2-exl2"), create_backend(BackendOptions()))
        loaded = set(gpu.compiled)
        runner = create_runner(model, LIMITS)
    seen = {"warnings": warnings, "description": model.backend.description, "steps": {}}
    slots = Slots()
    for name, request in STEPS.items():
        launches, response = serve(gpu, runner, slots, request)
        seen["steps"][name] = {(launch.kind, launch.name) for launch in launches}, response
    seen["replays"] = count_decode_replays(gpu, runner)
    seen["late"] = [kernel.name for key, kernel in gpu.compiled.items() if key not in loaded]
    seen["planted"], seen["planted in warm-up"] = plant_faults(gpu, model)
    seen["resources"], seen["log"] = warm_up_in_threads(gpu)
    return seen


@pytest.fixture(scope="module")
def seen():
    return on_mocked_gpu(load_and_serve)


def test_the_default_flags_choose_the_gpu_and_no_fallback(seen):
    assert seen["description"].startswith(CARDS["sm_89"].name)
    assert "triton" in seen["description"] and "torch" not in seen["description"]
    assert not seen["warnings"]


def test_nothing_is_compiled_after_loading(seen):
    assert not seen["late"]


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_served_without_a_fault(seen, name):
    launches, response = seen["steps"][name]
    assert response.token_ids and not response.failures
    assert (("graph", "graph") in launches) == (name != "long prefill")


def test_top_p_sorts_nothing(seen):
    launches, _ = seen["steps"]["masked"]
    assert ("triton", "truncate") in launches and ("torch", "sort") not in launches


def test_no_decode_batch_size_is_without_a_graph(seen):
    assert seen["replays"] == dict.fromkeys(range(1, NUM_SLOTS + 1), 1)


@pytest.mark.parametrize("name", WAITS)
def test_a_planted_wait_is_caught(seen, name):
    in_step, in_capture = seen["planted"][name]
    assert in_step.endswith("waits for the device in a step")
    assert in_capture.endswith("waits for the device in a capture")


def test_the_fallback_from_graphs_does_not_hide_a_planted_wait(seen):
    assert seen["planted in warm-up"].endswith("in a pass that is about to be captured")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("a host operand", "add mixes a host tensor with device tensors"),
        ("a host argument", "fill was given a host tensor"),
        ("a host generator", "rand was given the generator of another device"),
        ("a host scalar", None),
    ],
)
def test_a_planted_host_tensor_is_caught_unless_torch_allows_it(seen, name, fault):
    assert seen["planted"][name] == (fault, fault)


def test_a_planted_late_compilation_is_caught(seen):
    assert seen["planted"]["a new variant"][0] == "fill is compiled in a step"
    assert seen["planted"]["a kernel not yet loaded"][0] == "fill is loaded in a step"


def test_a_step_may_queue_a_copy_but_a_graph_may_not_hold_one(seen):
    assert seen["planted"]["a pinned copy"] == (None, "a copy between host and device in a capture")


def test_a_kernel_warmed_up_in_a_thread_reports_its_resources(seen):
    for registers, spills, shared in seen["resources"]:
        assert 4 <= registers <= 32 and spills == shared == 0


def test_the_log_has_kernels_but_no_views_allocations_or_host_work(seen):
    assert seen["log"] == [
        ("triton", "fill", (3, 2, 1), True),
        *(("torch", name, None, False) for name in ("clone", "add", "_to_copy")),
    ]


def serve_on_a_t4(gpu):
    """A GPTQ model, and beside it quantized experts, which no fixture has."""
    with logged_warnings() as warnings:
        backend = create_backend(BackendOptions())
        mix = moe(backend, random_experts("permuted", 3), 2, True)
        model = load(fixture_path("qwen2-gptq"), backend)
        runner = create_runner(model, limits(num_slots=2))
    slots, names = Slots(), set()
    for request in (STEPS["prefill"], STEPS["decode"]):
        launches, _ = serve(gpu, runner, slots, request)
        names |= {own.name for launch in launches for own in launch.captured}
    for tokens in (1, 100):
        x, logits = (torch.zeros(tokens, width, device="cuda") for width in (FEATURES, 3))
        with gpu.serving() as launches:
            mix(x, logits)
        names |= {launch.name for launch in launches}
    return warnings, backend.description, names


def test_a_t4_runs_on_tritons_kernels_and_graphs():
    [warning], description, names = on_mocked_gpu(serve_on_a_t4, card="sm_75")
    assert "the dtype is float32" in warning and "torch" not in description
    assert names >= {"gemm", "grouped_gemm_packed", "prefill_attention", "decode_attention"}

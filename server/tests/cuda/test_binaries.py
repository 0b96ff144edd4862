"""What a layer of Qwen2-7B costs on real cards, read from its launches and compiled binaries."""

import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from benchmarks.cuda.checkpoints import write_exl2
from benchmarks.cuda.setups import QWEN2_7B

from checkpoint_files import fixture_path
from mocked_gpu import CARDS, on_mocked_gpu
from passes import load
from sass import count, read_binary
from steps import limits, step
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.runner import create_runner
from text_generation_server.runner.slots import Slots

MOST_INSTRUCTIONS = {"sm_89": 3.8, "sm_90": 4.3}
"""For each thread and 4-bit weight, in the default dtype, with one token."""
BATCH_SIZES = (1, 32)
MATRIX_KERNELS = ("gemm", "dequantize", "write_operand")


def decode_layer(gpu, runner, size):
    """The name, grid and hash of each launch, from a layer's first norm up to the final norm."""
    rows, slots = range(size), Slots()
    admit = [{"slot": slot, "token_ids": [7]} for slot in rows]
    request = step(*((slot, 0, 1) for slot in rows), admit=admit, blocks=dict.fromkeys(rows, (0,)))
    with gpu.serving() as launches:
        runner.launch(slots, request)
    [graph] = [launch.captured for launch in launches if launch.kind == "graph"]
    first, _, final = (index for index, it in enumerate(graph) if it.name == "add_and_norm")
    return [(it.name, it.grid, it.kernel and it.kernel.hash) for it in graph[first:final]]


def load_and_decode(gpu, card, directory):
    model = load(directory, create_backend(BackendOptions(cuda_graphs=BATCH_SIZES)))
    runner = create_runner(model, limits(num_slots=32, max_step_tokens=32))
    layers = {size: decode_layer(gpu, runner, size) for size in BATCH_SIZES}
    kernels = {
        key: SimpleNamespace(
            name=it.name,
            binary=read_binary(it.kernel),
            threads=32 * it.metadata.num_warps,
            shared_memory=it.metadata.shared,
        )
        for key, it in gpu.compiled.items()
    }
    load(fixture_path("qwen2-exl2"), create_backend(BackendOptions()))
    names = Counter(kernel.name for kernel in gpu.compiled.values())
    return SimpleNamespace(
        card=card, fused_qkv=model.fused_qkv, kernels=kernels, layers=layers, fixture_kernels=names
    )


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen2-7b") / "exl2"
    write_exl2(replace(QWEN2_7B.shape, num_hidden_layers=1, vocab_size=512), directory)
    return directory


@pytest.fixture(scope="module", params=MOST_INSTRUCTIONS)
def seen(request, one_layer):
    return on_mocked_gpu(load_and_decode, request.param, one_layer, card=request.param)


def gate_and_up(seen, batch_size):
    _, _, (grid, key), _ = (
        (grid, key) for name, grid, key in seen.layers[batch_size] if name == "gemm"
    )
    return grid, seen.kernels[key]


def weight_loops(kernel):
    return [loop for loop in kernel.binary.loops if count(loop, "HMMA", "HGMMA")]


def test_instructions_for_a_4_bit_weight(seen):
    _, kernel = gate_and_up(seen, batch_size=1)
    by_width = {}
    for loop in weight_loops(kernel):
        # Over 8 tokens, each `mma` takes 8 weights from a thread. Of its 16-byte copies from
        # memory, one brings the input, and the others bring weights.
        weights = 8 * count(loop, "HMMA.16816")
        copies = sum(line.startswith("LDGSTS") and ".128" in line.split()[0] for line in loop)
        by_width[128 * (copies - 1) / weights] = len(loop) / weights
    print(f"Instructions a weight on {seen.card}, by width: {by_width}")
    assert sorted(by_width) == [2, 3, 4, 5, 6, 8]
    assert by_width[4] <= MOST_INSTRUCTIONS[seen.card]


def test_no_weight_leaves_the_thread_that_decoded_it(seen):
    loops = [loop for it in seen.kernels.values() if it.name == "gemm" for loop in weight_loops(it)]
    assert loops and not any(count(loop, "STS", "SHFL") for loop in loops)


def test_nothing_spills(seen):
    assert {kernel.name for kernel in seen.kernels.values()} >= {*MATRIX_KERNELS, "activate"}
    assert not [it.name for it in seen.kernels.values() if it.binary.spilled_bytes]


def test_one_token_takes_at_most_128_registers(seen):
    assert gate_and_up(seen, batch_size=1)[1].binary.registers <= 128


def test_gate_and_up_fill_their_waves_at_batch_32(seen):
    """This is the rule of NVIDIA's occupancy calculator, in which registers go to whole warps."""
    card, (grid, kernel) = CARDS[seen.card], gate_and_up(seen, batch_size=32)
    warp_registers = math.ceil(kernel.binary.registers * 32 / 256) * 256
    warps = card.regs_per_multiprocessor // 4 // warp_registers * 4
    places = card.multi_processor_count * min(
        warps // (kernel.threads // 32),
        card.shared_memory_per_multiprocessor // (kernel.shared_memory + 1024),
        card.max_threads_per_multi_processor // kernel.threads,
    )
    programs = math.prod(grid)
    print(f"{programs} programs for {places} places on {seen.card}")
    assert programs / (math.ceil(programs / places) * places) >= 0.85


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_launches_in_a_layer(seen, batch_size):
    """Q, K and V have different widths, so the loader cannot make them one matrix."""
    names = [name for name, _, _ in seen.layers[batch_size]]
    print(names)
    assert seen.fused_qkv == [False]
    assert len(names) <= 10


def test_an_exl2_fixture_and_a_7b_model_share_a_few_matrix_kernels(seen):
    print(seen.fixture_kernels)
    assert 0 < sum(seen.fixture_kernels[name] for name in MATRIX_KERNELS) <= 16

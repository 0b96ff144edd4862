"""The trellis kernels fit real GPUs, and a model that uses them serves from graphs."""

import pytest
import torch

from logged import logged_warnings
from mocked_gpu import on_mocked_gpu
from passes import load
from sass import count, read_binary
from steps import limits, step
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda.gemm.trellis_kernel import TritonTrellisGemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.runner import create_runner
from text_generation_server.runner.slots import Slots
from trellis_matrices import RATES, random_trellis, save_random_exl3
from triton_compilation import compile_launches, machine_code

PRODUCTS = ("trellis_gemm", "grouped_gemm_trellis")
KERNELS = {*PRODUCTS, "expand_trellis", "transform_inputs", "transform_outputs"}
STEPS = {
    "prefill": step((0, 0, 24), (1, 0, 24), admit=[{"slot": 0}, {"slot": 1}]),
    "decode": step((0, 24, 1), (1, 24, 1)),
    "long prefill": step(
        (2, 0, 300), admit=[{"slot": 2, "token_ids": [7] * 300}], blocks={2: range(12, 31)}
    ),
}


def load_and_serve(gpu, directory):
    """The mock raises if a step compiles a kernel, or waits for the device."""
    with logged_warnings() as warnings:
        model = load(directory, create_backend(BackendOptions(cuda_graphs=(2,))))
        runner = create_runner(model, limits(num_slots=3, max_step_tokens=300))
    slots, names = Slots(), {}
    for name, request in STEPS.items():
        with gpu.serving() as launches:
            collect = runner.launch(slots, request)
        collect()
        captured = {own.name for launch in launches for own in launch.captured}
        names[name] = captured if name == "decode" else {launch.name for launch in launches}
    own = [it for it in gpu.compiled.values() if it.name in KERNELS]
    return (
        warnings,
        model.backend.description,
        names,
        [(k.name, read_binary(k.kernel)) for k in own],
    )


@pytest.fixture(
    scope="module",
    params=[
        "sm_89",
        *(pytest.param(it, marks=pytest.mark.exhaustive) for it in ("sm_75", "sm_90")),
    ],
)
def served(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exl3")
    sizes = {"vocab_size": 512, "num_hidden_layers": 1, "max_position_embeddings": 512}
    save_random_exl3(directory, "mixtral", **sizes)
    return on_mocked_gpu(load_and_serve, directory, card=request.param)


def test_an_moe_decodes_from_a_graph_and_prefills_through_cublas(served):
    warnings, description, names, _ = served
    assert not [it for it in warnings if "the dtype is float32" not in it]
    assert "triton for trellis matrices" in description and "torch" not in description
    assert names["decode"] & KERNELS == KERNELS - {"expand_trellis"}
    assert {"expand_trellis", "grouped_gemm_trellis"} <= names["long prefill"]


def test_nothing_spills(served):
    *_, binaries = served
    assert {name for name, _ in binaries} == KERNELS
    assert not [name for name, binary in binaries if binary.spilled_bytes]


def test_no_weight_leaves_the_thread_that_decoded_it(served):
    *_, binaries = served
    products = [binary for name, binary in binaries if name in PRODUCTS]
    loops = [loop for binary in products for loop in binary.loops if count(loop, "IDP")]
    assert len(loops) >= len(products) == 4
    print("Instructions a weight:", [round(len(loop) / count(loop, "IDP"), 2) for loop in loops])
    assert not any(count(loop, "STS", "SHFL") for loop in loops)


def multiply(capability, rates):
    dtype = torch.float32 if capability < (8, 0) else torch.bfloat16
    kernel = TritonTrellisGemm(Target(torch.device("cpu"), dtype, dtype, capability, 108))
    for rate in rates:
        gemm = kernel.bind(random_trellis(128, 128, *rate), None)
        for tokens in kernel.warm_up_token_counts:
            gemm(torch.zeros(tokens, 128, dtype=dtype), torch.zeros(tokens, 128))


def binaries_of(capability, rates):
    launches = compile_launches(multiply, rates, capabilities=[capability])
    distinct = {launch.binary: launch for launch in launches}.values()
    assert sum(launch.name == "trellis_gemm" for launch in distinct) == 2 * len(rates)
    return list(map(machine_code, distinct))


@pytest.mark.parametrize(("capability", "rate"), [((7, 5), (4, "3inst")), ((9, 0), (6, "mcg"))])
def test_other_codebooks_and_cards_compile_without_spills(capability, rate):
    assert not any(binary.spilled_bytes for binary in binaries_of(capability, [rate]))


@pytest.mark.exhaustive
def test_no_rate_spills_inside_a_loop():
    """Three put 8 bytes aside around it, once a program. More registers would lower occupancy."""
    loops = [loop for binary in binaries_of((8, 9), RATES) for loop in binary.loops]
    assert len(loops) >= 2 * len(RATES) and not any(count(loop, "LDL", "STL") for loop in loops)

"""Padding and replay. Without a GPU, a stand-in takes the place of the CUDA graph."""

import pytest
import torch

from cuda_steps import NoWaiting, cuda_model, logged
from cuda_steps import torch_elementwise as torch_elementwise
from steps import GREEDY, PROMPT, limits, step
from text_generation_server.backends.cuda import graphs
from text_generation_server.backends.cuda.staging import BatchLayout
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.runner.gpu import GpuModelRunner
from text_generation_server.runner.slots import Slots

pytestmark = pytest.mark.usefixtures("torch_elementwise")


def stand_in(run):
    """Like a graph, it takes no arguments, may not wait, and always fills the same tensor."""
    with NoWaiting():
        output = run()
    return lambda: output.copy_(run())


def frozen(run):
    """A graph that missed its inputs."""
    output = run()
    return lambda: output


def uncapturable(run):
    raise RuntimeError("operation not permitted when stream is capturing")


def runner_with(monkeypatch, capture, **options):
    """Also returns the list to which each replay adds its graph's size."""
    model = cuda_model(**{"attention_kernel": "triton"} | options)
    if capture is not stand_in or model.backend.device.graph_capture() is None:
        monkeypatch.setattr(model.backend.device, "graph_capture", lambda: capture)
    runner = GpuModelRunner(model, model.backend, limits(num_slots=3), 16)
    replays, replay = [], graphs._Graph.replay

    def counted(graph, batch):
        replays.append(graph._layout.spans)
        return replay(graph, batch)

    monkeypatch.setattr(graphs._Graph, "replay", counted)
    return runner, replays


def test_decode_steps_are_padded_to_the_next_graph_and_others_are_not_replayed(monkeypatch):
    runner, replays = runner_with(monkeypatch, stand_in, cuda_graphs=(1, 8))
    admit = [{"slot": slot, "token_ids": PROMPT + GREEDY[: 4 * slot]} for slot in range(3)]
    steps = [
        step((0, 0, 24), (1, 0, 28), (2, 0, 30), admit=admit),
        step((0, 24, 1), (2, 30, 1)),  # One token each, but slot 2 has more of its prompt to come.
        step((0, 25, 1), (1, 28, 1), (2, 31, 1)),
        step((2, 32, 1), (1, 29, 1)),  # Its padding must not touch slot 0's blocks.
        step((0, 26, 1)),
    ]
    slots = Slots()
    with NoWaiting():
        pending = [runner.launch(slots, request) for request in steps]
    sampled = [list(collect().token_ids) for collect in pending]
    assert sampled == [[GREEDY[i] for i in row] for row in ([0, 4], [1], [2, 5, 8], [9, 6], [3])]
    assert replays == [3, 3, 1]  # With 3 slots, the graph of 8 has shrunk.


@pytest.mark.parametrize(
    ("capture", "options", "reason"),
    [
        (uncapturable, {}, "not permitted when stream is capturing"),
        (frozen, {}, "disagrees with a pass without the graph"),
        (stand_in, {"attention_kernel": "torch"}, "plain torch cannot be captured"),
    ],
)
def test_without_a_sound_graph_decoding_goes_on(monkeypatch, capture, options, reason):
    with logged() as lines:
        runner, replays = runner_with(monkeypatch, capture, cuda_graphs=(1,), **options)
    [line] = [line for line in lines if "without CUDA graphs" in line]
    assert reason in line
    slots = Slots()
    runner.step(slots, step((0, 0, 24), admit=[{"slot": 0}]))
    assert runner.step(slots, step((0, 24, 1))).token_ids == [GREEDY[1]] and not replays


def test_a_padded_batch_as_kernels_see_it():
    batch = Batch([7, 8, 9, -2], [Span(15, 18, [5, 2, 9], 2), Span(3, 4, [4], 1)], [2, 3])
    layout = BatchLayout(tokens=6, spans=4, outputs=2, entries=16, block_size=16)
    staged = layout.view(layout.pack(batch), 3, 18, all_outputs=False)
    seen = staged.attention
    assert staged.token_ids.tolist() == [7, 8, 9, -2, 0, 0]
    assert staged.logits_indices.tolist() == [2, 3]
    assert staged.lora_ids.tolist() == [2, 2, 2, 1, 0, 0]
    assert staged.positions.tolist() == [15, 16, 17, 3, 0, 0]
    assert staged.slot_mapping.tolist() == [95, 32, 33, 67, -1, -1]
    assert seen.query_starts.tolist() == [0, 3, 4, 5, 6]
    assert seen.context_lengths.tolist() == [18, 4, 1, 1]
    assert seen.block_tables[:, :3].tolist() == [[5, 2, 0], [4, 0, 0], [0, 0, 0], [0, 0, 0]]
    tensors = [value for value in (*staged, *seen) if isinstance(value, torch.Tensor)]
    assert all(tensor.storage_offset() % 16 == 0 for tensor in tensors)

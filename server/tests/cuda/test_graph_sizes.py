"""Which graphs are captured, and which steps they hold."""

import pytest
import torch

from text_generation_server.backends.cuda.gemm.tiles import tiling_for
from text_generation_server.backends.cuda.graph_sizes import describe_sizes, graph_sizes
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.specs import Batch, Span

TILING = tiling_for(Target(torch.device("cpu"), torch.bfloat16, torch.bfloat16, (9, 0), 132))


def rows_for(sizes, lengths, outputs):
    """The rows of the graph that would run spans of these lengths, or None."""
    spans = [Span(0, length, []) for length in lengths]
    batch = Batch([0] * sum(lengths), spans, list(range(outputs)))
    return next((size.tokens for size in sizes if size.holds(batch)), None)


@pytest.mark.parametrize("num_slots", [1, 3, 33, 128, 200, 512])
def test_every_decode_batch_has_a_graph_that_adds_no_gemm_tile(num_slots):
    sizes = graph_sizes(None, num_slots)
    for batch in range(1, num_slots + 1):
        rows = rows_for(sizes, [1] * batch, batch)
        if tile := TILING.tile_for(batch):
            assert TILING.tile_for(rows) == tile
            assert -(-rows // tile.tokens) == -(-batch // tile.tokens)
        assert rows <= num_slots and rows - batch < max(8, batch / 4)


@pytest.mark.parametrize(
    ("lengths", "outputs", "rows"),
    [
        ([4], 4, 16),  # One stream with three drafts.
        ([3] * 8, 24, 32),
        ([1] * 31 + [4], 35, 64),
        ([1] * 32 + [60], 33, 128),  # A prompt joins 32 streams.
        ([1] * 31 + [90], 32, 128),
        ([1] * 127 + [30], 128, 192),
        ([1], 0, 16),  # A prompt's chunk of one token wants no logits.
        ([100], 1, 128),
        ([256], 1, 256),
        ([257], 1, None),
    ],
)
def test_short_mixed_steps_have_a_graph(lengths, outputs, rows):
    assert rows_for(graph_sizes(None, 128), lengths, outputs) == rows


def test_no_graph_holds_a_bidirectional_span():
    batch = Batch([0] * 8, [Span(0, 3, [0]), Span(3, 8, [0], is_bidirectional=True)], [7])
    assert not any(size.holds(batch) for size in graph_sizes(None, 128))


@pytest.mark.parametrize("num_slots", [1, 32, 128])
def test_no_step_of_up_to_256_tokens_with_a_prompt_or_three_drafts_lacks_a_graph(num_slots):
    sizes = graph_sizes(None, num_slots)
    for streams in range(1, num_slots + 1):
        steps = [([1] * (streams - 1) + [chunk], streams) for chunk in range(2, 258 - streams)]
        steps += [([n] * streams, n * streams) for n in (2, 3, 4) if n * streams <= 256]
        for lengths, outputs in steps:
            assert rows_for(sizes, lengths, outputs) - sum(lengths) < 64


def test_a_list_gives_only_those_decode_graphs():
    sizes = graph_sizes((1, 8, 500), 128)
    assert describe_sizes(sizes) == "decode batches of 1, 8, 128"
    assert rows_for(sizes, [1] * 9, 9) == 128 and rows_for(sizes, [2], 2) is None
    assert not graph_sizes((), 128)

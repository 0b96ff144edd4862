"""Positions whose inputs are embeddings from the router: an image's, or a client's own.

The router sends each row's embeddings with its step, so the shard keeps none. A batch that has any
runs a second form of the forward pass, which merges them in. Its other rows keep their bits.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from text_generation_server.backends.base import StagedRows
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.layers.rope_scaling import Frequencies
from text_generation_server.layers.rotary import Rope
from text_generation_server.pb.shard_pb2 import EmbeddedRun, RowEmbeddings
from text_generation_server.runner.slots import Slot
from text_generation_server.vision.source import ImageSpec

Integers = NDArray[np.int64]


class EmbeddedInputs:
    """What the next pass merges into its activations."""

    def __init__(
        self,
        spec: ImageSpec,
        width: int,
        frequencies: Mapping[Rope, Frequencies],
        is_bidirectional: bool,
    ) -> None:
        self._spec, self._width, self._is_bidirectional = spec, width, is_bidirectional
        self._frequencies = frequencies
        self.embeddings = StagedRows()
        self.deepstack = [StagedRows(adds=True) for _ in range(spec.deepstack_blocks)]
        """One for the output of each of the first blocks."""
        self.cos_sin = {rope: StagedRows() for rope in frequencies if spec.mrope_section}

    def stage(
        self, batch: Batch, slots: Sequence[Slot], sent: Sequence[RowEmbeddings]
    ) -> Batch | None:
        """The batch for that pass, or None if the plain one will do. `slots` are the spans'."""
        by_slot = {each.slot: each.values for each in sent}
        token_ids, spans, first_row = list(batch.token_ids), [], 0
        rows: list[Integers] = []
        values, moved_rows, positions = [], [], []
        for span, slot in zip(batch.spans, slots, strict=True):
            runs, offset = slot.embedded_runs, first_row - span.start
            first_row += span.stop - span.start
            if parts := list(_overlaps(runs, span)):
                rows.append(np.concatenate([np.arange(it.start, it.stop) for it in parts]) + offset)
                values.append(self._parse(by_slot[slot.number], len(rows[-1]), runs[0].is_image))
            is_cut = self._is_bidirectional and parts and runs[0].is_image
            spans += _cut(span, parts) if is_cut else [span]
            # Positions before the first image keep the plain rotation, since others share them.
            if runs and runs[0].grid_width and span.stop > runs[0].start:
                own = np.arange(max(span.start, runs[0].start), span.stop)
                moved_rows.append(own + offset)
                positions.append(mrope_positions(runs, own))
        if not rows and not moved_rows:
            return None

        indices = np.concatenate(rows or [np.zeros(0, np.int64)])
        layers = [self.embeddings, *self.deepstack]
        stacked = np.concatenate(values or [np.zeros((0, len(layers), self._width), np.float32)])
        for index, staged in enumerate(layers):
            staged.set(indices, stacked[:, index])
        self._stage_rotations(moved_rows, positions)
        if self._spec.stand_in_id is not None:
            for row in indices:
                token_ids[row] = self._spec.stand_in_id
        return Batch(token_ids, spans, batch.logits_indices)

    def _parse(self, values: bytes, count: int, is_image: bool) -> NDArray[np.float32]:
        """[count, 1 + DeepStack's blocks, width]. A client's embeddings add nothing to a block."""
        extra = len(self.deepstack)
        parsed = np.frombuffer(values, "<f4").reshape(count, 1 + extra * is_image, self._width)
        return parsed if is_image else np.pad(parsed, ((0, 0), (0, extra), (0, 0)))

    def _stage_rotations(self, rows: list[Integers], positions: list[Integers]) -> None:
        indices = np.concatenate(rows or [np.zeros(0, np.int64)])
        coordinates = np.concatenate(positions or [np.zeros((0, 3), np.int64)]).astype(np.float32)
        for rope, staged in self.cos_sin.items():
            inv_freq, mscale = self._frequencies[rope]
            axes = _interleaved_axes(self._spec.mrope_section, len(inv_freq))
            # The angles are rounded to float32, as transformers and the kernels round them.
            radians = (coordinates[:, axes] * inv_freq.float().numpy()).astype(np.float64)
            table = np.concatenate([np.cos(radians), np.sin(radians)], axis=1) * mscale
            staged.set(indices, table.astype(np.float32))


def mrope_positions(runs: Sequence[EmbeddedRun], positions: Integers) -> Integers:
    """The time, row and column of each position. In text all three are equal.

    A picture takes one moment, and the text after it goes on from the end of its longer side.
    """
    found, skipped = np.repeat(positions[:, None], 3, axis=1), 0
    for run in runs:
        index = positions - run.start
        inside, after = (index >= 0) & (index < run.length), index >= run.length
        grid = np.stack([0 * index, *np.divmod(index, run.grid_width)], axis=1)
        found[inside] = run.start - skipped + grid[inside]
        skipped += run.length - max(run.grid_width, run.length // run.grid_width)
        found[after] = positions[after, None] - skipped
    return found


def _interleaved_axes(section: Sequence[int], count: int) -> Integers:
    """The axis of each frequency. They take turns, and time gets those that are left over."""
    axes = np.zeros(count, np.int64)
    for axis in (1, 2):
        axes[axis : 3 * section[axis] : 3] = axis
    return axes


def _overlaps(runs: Sequence[EmbeddedRun], span: Span) -> Iterator[range]:
    parts = (range(max(it.start, span.start), min(it.start + it.length, span.stop)) for it in runs)
    return filter(None, parts)


def _cut(span: Span, images: Sequence[range]) -> list[Span]:
    """Gives each image's positions a span of their own."""
    starts = {image.start for image in images}
    edges = sorted({span.start, span.stop, *starts, *(image.stop for image in images)})
    return [
        span._replace(start=start, stop=stop, is_bidirectional=start in starts)
        for start, stop in pairwise(edges)
    ]

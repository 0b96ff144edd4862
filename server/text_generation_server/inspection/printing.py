"""A report as text for people, or as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

from text_generation_server.inspection.report import LayerReport, Report, StoredMatrix, average_bits

_PROBLEMS_SHOWN = 20


def as_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=2)


def as_text(report: Report) -> str:
    sections = [
        _table(list(_facts(report))),
        _layers(report.layers),
        [f"Warning: {warning}" for warning in report.warnings],
        list(_verdict(report)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    yield "Model", report.model + (f" at {report.commit[:12]}" if report.commit else "")
    if report.family:
        yield "Family", report.family
    if report.task and report.task != "generate":
        yield "Task", report.task
    if report.format:
        yield "Format", report.format
    if report.bits_per_weight and not report.layers:  # Only native decoders list theirs.
        yield "Layers", f"{report.bits_per_weight:.2f} bits per weight"
    elif report.bits_per_weight:
        yield "Layers", f"{len(report.layers)}, at {report.bits_per_weight:.2f} bits per weight"
    if report.embedding:
        yield "Embedding", _matrix(report.embedding)
    if report.per_layer_embedding:
        yield "Per layer", f"an embedding of {_matrix(report.per_layer_embedding)}"
    if report.head:
        yield "Head", "the embedding" if report.head == report.embedding else _matrix(report.head)
    if report.tokens:
        yield "Tokenizer", f"{report.tokens:,} tokens"
    if report.weight_bytes:
        yield "Weights", _size(report.weight_bytes)
    if per_token := report.cache_bytes_per_token:
        longest, sliding = report.max_positions or 0, report.window_bytes_per_token or 0
        behind = max(longest - (report.window or longest), 0)
        total = per_token * longest - sliding * behind
        whole = f", and {_size(total)} for all {longest:,}" if longest else ""
        yield "KV cache", f"{_size(per_token)} a token in 16 bits{whole}"
        if quantized := report.quantized_cache_bytes_per_token:
            yield "", ", ".join(f"{_size(size)} in {dtype}" for dtype, size in quantized.items())
        if behind:
            yield (
                "Window",
                f"{_size(sliding)} of each token is freed {report.window:,} tokens later",
            )
    if report.state_bytes:
        yield "State", f"{_size(report.state_bytes)} for each request, and for each checkpoint"
    if mtp := report.mtp_head:
        weights, cache = _size(mtp.stored_bytes), _size(mtp.cache_bytes_per_token)
        yield "MTP head", f"{weights} more, and {cache} a token, when it drafts"
    if counts := report.shard_counts:
        even = ", ".join(map(str, report.even_shard_counts))
        yield "Shards", f"{_span(counts[0], counts[-1])}; the heads divide evenly among {even}"


def _layers(layers: Sequence[LayerReport]) -> list[str]:
    """Consecutive layers with equal cells share a row. Mixers are named unless all are plain."""
    rows, first = [("Layer", "Mixer", "Bits per weight", "Widths", "Input projections")], 0
    for cells, same in groupby(map(_cells, layers)):
        count = len(list(same))
        rows.append((_span(first, first + count - 1), *cells))
        first += count
    if not layers:
        return []
    if all(layer.mixer == "attention" for layer in layers):
        return _table([(span, *cells) for span, _, *cells in rows])
    return _table(rows)


def _cells(layer: LayerReport) -> tuple[str, str, str, str]:
    widths = sorted({width for matrix in layer.matrices for width in matrix.widths})
    fusion = {True: "fused", False: f"apart: {layer.qkv_reason}", None: "unknown"}[layer.qkv_fused]
    bits = f"{layer.bits_per_weight:.2f}" if layer.bits_per_weight else "unknown"
    return layer.mixer.replace("_", " "), bits, ", ".join(map(str, widths)), fusion


def _verdict(report: Report) -> Iterator[str]:
    if not report.problems:
        yield "Nothing was found that would stop it loading."
        return
    yield "It would not load:"
    yield from (f"- {problem}" for problem in report.problems[:_PROBLEMS_SHOWN])
    if (more := len(report.problems) - _PROBLEMS_SHOWN) > 0:
        yield f"- and {more} more, which --json lists"
    if not report.complete:
        yield "Some checks cannot be made until that is put right."


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _matrix(matrix: StoredMatrix) -> str:
    return f"{_size(matrix.stored_bytes)}, at {average_bits([matrix]):.2f} bits per weight"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


def _size(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"

"""What `inspect` says of an encoder, which has no head, no KV cache and one shard."""

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.report import Report
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.inspection.tensors import TensorChecks, skip_faulty
from text_generation_server.layers.encoder import Encoder


def report_encoder(encoder: Encoder, checkpoint: Checkpoint, report: Report) -> None:
    encoder.fit(checkpoint)
    report.warnings, report.max_positions = list(checkpoint.warnings), encoder.max_positions
    report.shard_counts, report.even_shard_counts = [1], [1]
    checks = TensorChecks(checkpoint)
    checks.check_tables(encoder)
    checks.check(encoder)
    report.embedding = checks.matrices.get(encoder.words.name)
    report.problems += checks.problems.values()
    skip_faulty(checkpoint, checks.problems)
    if not checks.problems:
        report.bits_per_weight, report.weight_bytes = weight_sizes(checkpoint, encoder)
    report.complete = True
    checkpoint.check_all_read()

"""Checks a checkpoint's MTP head. A fault is only a warning, since the model loads without it."""

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.distributed import DistributedInfo
from text_generation_server.inspection.caches import cache_bytes_per_token
from text_generation_server.inspection.report import MtpReport, Report
from text_generation_server.inspection.tensors import TensorChecks
from text_generation_server.layers import MtpHead
from text_generation_server.utils.errors import UserError


def report_mtp(head: MtpHead, checkpoint: Checkpoint, report: Report) -> None:
    if not (tensors := head.stored_tensors(checkpoint)):
        return
    checks = TensorChecks(checkpoint)
    checks.check(head)
    problems = list(checks.problems.values())
    try:
        checkpoint.check_read(tensors)
    except UserError as error:
        problems.append(str(error))
    if problems:
        report.warnings.append(f"The MTP head cannot be used, and is left out: {problems[0]}")
        return
    report.mtp_head = MtpReport(
        stored_bytes=checkpoint.tensors.measure(tensors),
        cache_bytes_per_token=cache_bytes_per_token(head.cache_specs(DistributedInfo()).values()),
    )

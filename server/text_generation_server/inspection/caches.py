"""What a request takes in the caches, over all shards."""

from collections.abc import Collection

from text_generation_server.backends.cache import QUANTIZED_BITS, CacheSpec
from text_generation_server.backends.specs import StateSpec
from text_generation_server.inspection.report import Report

_CACHE_VALUE_BYTES = 2
_STATE_VALUE_BYTES = 4


def cache_bytes_per_token(specs: Collection[CacheSpec]) -> int:
    return _CACHE_VALUE_BYTES * sum(spec.values_per_token for spec in specs)


def report_caches(
    specs: Collection[CacheSpec], states: Collection[StateSpec], report: Report
) -> None:
    sliding = [spec for spec in specs if spec.attention.window]
    report.cache_bytes_per_token = cache_bytes_per_token(specs)
    if specs and all(spec.can_be_quantized for spec in specs):
        report.quantized_cache_bytes_per_token = {
            dtype: sum(spec.quantized_bytes_per_token(dtype) for spec in specs)
            for dtype in QUANTIZED_BITS
        }
    report.window_bytes_per_token = cache_bytes_per_token(sliding)
    report.window = max((spec.attention.window or 0 for spec in sliding), default=None)
    report.state_bytes = _STATE_VALUE_BYTES * sum(spec.state_values for spec in states)

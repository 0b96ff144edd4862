"""Metrics, traces and logs, read as Prometheus, a collector and a log shipper would read them.

One server does a known amount of work and stops. The tests then look at what it reported.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
import requests
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from harness import FIXTURES, TIMEOUT, Launch

MODEL = FIXTURES / "exl2/qwen2-exl2"
KEY = "key-of-the-operator"
SECRET = "xylophone"
PROMPT = f"{SECRET} " * 12
TRACE_ID, CALLER_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
MAX_INPUT, MAX_TOTAL, CACHE = 200, 300, 1024

SECONDS = [0.0001 * 1.5**k for k in range(1, 36)]
BOUNDS = {
    **{
        f"tgi_request_{part}duration": SECONDS
        for part in ("", "validation_", "queue_", "inference_", "mean_time_per_token_")
    },
    **{
        f"tgi_batch_{part}_duration": SECONDS
        for part in ("inference", "forward", "decode", "filter", "concat")
    },
    "tgi_request_input_length": range(2, MAX_INPUT + 1, 2),
    "tgi_request_generated_tokens": range(3, MAX_TOTAL + 1, 3),
    "tgi_request_max_new_tokens": range(3, MAX_TOTAL + 1, 3),
    "tgi_batch_next_size": range(1, 1025),
    "tgi_request_skipped_tokens": range(17),
}
COUNTERS = {
    *(f"tgi_request_{name}" for name in ("count", "success", "failure")),
    *(f"tgi_batch_inference_{name}" for name in ("count", "success", "failure")),
    "tgi_batch_concat",
    "shardline_images",
    *(f"shardline_prefix_cache_{name}_tokens" for name in ("queried", "hit")),
    *(f"shardline_{name}" for name in ("preemptions", "recoveries", "guessed_tokens")),
    *(f"shardline_disk_cache_{name}" for name in ("lookups", "hit_tokens", "bytes")),
    "shardline_late_masks",
    "shardline_proposer_tokens",
}
LOAD_GAUGES = {"tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens"}
POOLS = ("kv_cache_blocks", "window_cache_blocks", "state_checkpoints")
GAUGES = {*LOAD_GAUGES, "tgi_batch_max_total_tokens", *(f"shardline_{name}" for name in POOLS)}


class Scrape:
    def __init__(self, client):
        self.response = client.get("/metrics")
        self.families = {f.name: f for f in text_string_to_metric_families(self.response.text)}

    def __call__(self, name, **labels):
        """The sum of the series with this name and these labels."""
        values = [
            sample.value
            for family in self.families.values()
            for sample in family.samples
            # The parser, unlike Prometheus, adds this to the name of a counter.
            if sample.name.removesuffix("_total") == name
            and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no {name} with {labels}"
        return sum(values)


@contextmanager
def collector():
    """Yields an OTLP/gRPC endpoint, and the list that its batches are added to."""
    batches = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            batches.extend(request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", batches
    finally:
        server.stop(None).wait()


def work(client):
    """Three generations of 5 tokens from one prompt, and two refusals. Returns the last usage."""
    body = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True, "temperature": 0}
    headers = {"Authorization": f"Bearer {KEY}", "traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01"}
    url = f"{client.url}/v1/completions"
    streamed = requests.post(url, json=body | {"stream": True}, headers=headers, timeout=TIMEOUT)
    assert streamed.text.endswith("data: [DONE]\n\n")
    usage = [client.reply("/v1/completions", body)["usage"] for _ in range(2)]
    for parameters in ({"temperature": -1}, {"temperature": SECRET}):
        refused = client.post("/generate", {"inputs": PROMPT, "parameters": parameters})
        assert refused.status_code == 422
    return usage[-1]


@pytest.fixture(scope="module")
def run():
    flags = {
        "--max-input-tokens": MAX_INPUT,
        "--max-total-tokens": MAX_TOTAL,
        "--max-batch-total-tokens": CACHE,
        "--log-level": "trace,tokenizers=trace",
        "--otlp-service-name": "under-test",
    }
    flags = [f"{flag}={value}" for flag, value in flags.items()]
    # With so long a delay, only the flush at exit sends anything.
    env = {"API_KEY": KEY, "OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    with (
        collector() as (endpoint, batches),
        Launch(MODEL, *flags, "--json-output", "--otlp-endpoint", endpoint, env=env) as launch,
    ):
        client = launch.client(KEY)
        before = Scrape(client)
        usage = work(client)
        after = Scrape(client)
        commands = list(launch.processes().values())
        launch.process.terminate()
        launch.finish(0)
    return SimpleNamespace(
        before=before, after=after, usage=usage, batches=batches, commands=commands, log=launch.log
    )


def test_every_metric_is_there_from_the_start_with_its_type_and_help(run):
    kinds = {"counter": COUNTERS, "gauge": GAUGES, "histogram": BOUNDS}
    expected = {name: kind for kind, names in kinds.items() for name in names}
    for scrape in (run.before, run.after):
        assert scrape.response.headers["content-type"].startswith("text/plain; version=0.0.4")
        assert {name: family.type for name, family in scrape.families.items()} == expected
        assert all(family.documentation for family in scrape.families.values())
        assert "_total " not in scrape.response.text
    assert [name for name in COUNTERS if run.before(name)] == []


def test_histograms_have_tgis_bounds(run):
    for name, bounds in BOUNDS.items():
        samples = run.after.families[name].samples
        found = sorted({float(sample.labels["le"]) for sample in samples if "le" in sample.labels})
        assert found == pytest.approx([*bounds, float("inf")], rel=1e-12), name


def test_the_metrics_add_up_to_the_work(run):
    metric, prompt_tokens = run.after, run.usage["prompt_tokens"]
    assert metric("tgi_request_count") == 5
    assert metric("tgi_request_success") == metric("tgi_request_duration_count") == 3
    assert metric("tgi_request_failure") == metric("tgi_request_failure", err="validation") == 2
    assert metric("tgi_request_input_length_sum") == 3 * prompt_tokens
    assert metric("tgi_request_generated_tokens_sum") == 3 * 5
    assert metric("tgi_batch_inference_success", method="decode") == 3 * 4
    assert metric("tgi_batch_inference_success", method="prefill") >= 3
    assert metric("tgi_batch_next_size_sum") == 3
    assert metric("shardline_prefix_cache_queried_tokens") == 3 * prompt_tokens
    # The two repeats find every whole block of the prompt that leaves a token to compute.
    block = CACHE // metric("shardline_kv_cache_blocks")
    hits = (prompt_tokens - 1) // block * block
    assert metric("shardline_prefix_cache_hit_tokens") == 2 * hits > 0


def test_an_idle_server_shows_no_load(run):
    for metric in (run.before, run.after):
        assert [name for name in LOAD_GAUGES if metric(name)] == []
        assert metric("tgi_batch_max_total_tokens") == CACHE
        assert metric("shardline_kv_cache_blocks", state="used") == 0
    blocks = run.before("shardline_kv_cache_blocks", state="free")
    assert run.after("shardline_kv_cache_blocks") == blocks > 0


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def test_a_trace_continues_the_callers_and_is_flushed_at_exit(run):
    assert {attributes(batch.resource)["service.name"] for batch in run.batches} == {"under-test"}
    spans = [span for batch in run.batches for scope in batch.scope_spans for span in scope.spans]
    names = ["POST /generate"] * 2 + ["POST /v1/completions"] * 3 + ["generate"] * 3
    assert sorted(span.name for span in spans) == names

    continued = {span.name: span for span in spans if span.trace_id.hex() == TRACE_ID}
    request, generation = continued["POST /v1/completions"], continued["generate"]
    assert request.parent_span_id.hex() == CALLER_ID
    assert generation.parent_span_id == request.span_id
    assert generation.end_time_unix_nano <= request.end_time_unix_nano
    assert attributes(request)["http.response.status_code"] == 200
    assert attributes(generation)["generated_tokens"] == 5


def test_every_process_logs_json(run):
    lines = [json.loads(line) for line in run.log]
    assert all(line.keys() >= {"timestamp", "level", "source", "message"} for line in lines)
    assert {line["source"] for line in lines} == {"launcher", "download", "shard-0", "router"}


def test_no_prompt_and_no_key_is_reported(run):
    reported = str([run.log, run.commands, run.batches, run.after.response.text])
    assert SECRET not in reported
    assert KEY not in reported

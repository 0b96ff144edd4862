"""What `make bench` selects, how it judges, and its own models. Nothing here is timed."""

import json
from dataclasses import replace

import psutil
import pytest
import torch
from benchmarks import ceilings, chart, report, servers, weights
from benchmarks.__main__ import parse_rounds
from benchmarks.commands import BenchmarkError
from benchmarks.models import Format, Model, Peer, baselines_of
from benchmarks.parts import plan_parts
from benchmarks.plan import plan_accuracy, plan_runs
from benchmarks.results import (
    CacheDivergence,
    Comparison,
    Contrast,
    Divergence,
    Feature,
    Results,
    SameFileMemory,
    Utilization,
)
from benchmarks.streams import Stream, require_same
from benchmarks.targets import check_targets
from benchmarks.turns import alone, in_turns
from benchmarks.workloads import Capacity, Metric, WorkloadName
from transformers import LlamaConfig, LlamaForCausalLM
from typer import BadParameter

BOTH_PEERS = "llama.cpp q4_0, openvino"


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def servers_of(models=(), formats=(), workloads=(), peers=()):
    """The model, the baselines and the formats of each set of servers that is up at once."""
    return [
        (model, ", ".join(map(str, baselines)), sorted({f for run in runs for f in run.formats}))
        for (model, _, baselines), runs in plan_runs(models, formats, workloads, {}, peers).items()
    ]


def results_of(**measurements):
    return Results("A processor", 2, "llama.cpp", **measurements)


def outcomes(**measurements):
    verdicts = check_targets(results_of(**measurements))
    return ["missed" if not v.met else "goal" if v.goal_met else "floor" for v in verdicts]


def test_converted_formats_meet_both_peers_and_each_gguf_file_llama_cpp_alone():
    assert servers_of([Model("1.7b")]) == [
        ("1.7b", BOTH_PEERS, ["awq", "exl2-3.0", "exl2-4.25", "exl2-6.0", "gptq"]),
        ("1.7b", "llama.cpp q4_0", ["q4_0"]),
        ("1.7b", "llama.cpp q4_k_m", ["q4_k_m"]),
        ("1.7b", "llama.cpp iq4_xs", ["iq4_xs"]),
        ("1.7b", "gptq", ["gptq-generic"]),
        ("1.7b", BOTH_PEERS, ["awq", "exl2-4.25", "gptq"]),
    ]
    plan = plan_runs([Model("1.7b")], [], [], {})
    metrics = [[metric for run in runs for metric in run.workload.rates] for runs in plan.values()]
    assert metrics == [*4 * [["decode", "prefill", "16 clients"]], ["decode"], ["shared prefix"]]


def test_a_named_peer_runs_alone_and_on_any_real_model():
    selection = [Model.SMALL], [Format.AWQ, Format.Q4_0], [WorkloadName.DECODE]
    assert servers_of(*selection, [Peer.OPENVINO]) == [("135m", "openvino", ["awq"])]


@pytest.mark.parametrize("model", ["qwen3.5-0.8b", "qwen3.5-moe"])
def test_a_hybrid_model_runs_beside_llama_cpp_on_one_file(model):
    assert servers_of([Model(model)]) == [(model, "llama.cpp q4_k_m", ["q4_k_m"])]
    (runs,) = plan_runs([Model(model)], [], [], {}).values()
    assert [[*run.workload.rates] for run in runs] == [["decode"], ["prefill"]]


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        (["gptq"], [("1.7b", BOTH_PEERS, ["gptq"]), ("135m", "llama.cpp q4_0", ["gptq"])]),
        (["exl3-4.0", "exl3-4.0-mcg"], [("1.5b", "exl2-4.0", ["exl3-4.0", "exl3-4.0-mcg"])]),
        (["eetq", "q8_0"], [("1.7b", "dense", ["eetq"]), ("1.7b", "llama.cpp q8_0", ["q8_0"])]),
    ],
)
def test_a_named_format_runs_on_its_usual_models_against_its_baseline(formats, expected):
    assert servers_of([], [*map(Format, formats)], [WorkloadName.DECODE]) == expected


def test_a_selection_that_cannot_run_is_refused():
    with pytest.raises(BenchmarkError, match=r"exl3-4.0 exists only for 1.5b"):
        servers_of([Model.SMALL], [Format.EXL3])
    with pytest.raises(BenchmarkError, match=r"1.5b is only for EXL3"):
        servers_of([Model.RANDOM], [Format.GPTQ])
    with pytest.raises(BenchmarkError, match="needs trained weights"):
        plan_parts([Model.RANDOM], [])
    with pytest.raises(BenchmarkError, match="leave out --peer"):
        servers_of([], [Format.Q4_0], [], [Peer.OPENVINO])
    with pytest.raises(BenchmarkError, match="add --model"):
        servers_of([], [Format.Q4_0], [WorkloadName.LONG])


def test_accuracy_covers_six_mixes_of_both_real_models():
    mixes = ["q4_0", "q4_k_m", "q5_k_m", "q8_0", "iq4_xs", "iq3_m"]
    expected = {(model, mix) for model in ("135m", "1.7b") for mix in mixes}
    expected |= {("135m", format_) for format_ in ("exl2-4.25", "gptq", "awq")}
    assert set(plan_accuracy([], [])) == expected
    assert plan_accuracy([Model.RANDOM], []) == []


def test_rounds_can_be_set_for_one_workload():
    (runs,) = plan_runs([], [Format.Q4_0], [], parse_rounds(["clients=1", "4"])).values()
    assert [run.workload.rounds for run in runs] == [4, 4, 1]
    for wrong in ("0", "clients", "client=1", "decode=-1"):
        with pytest.raises(BadParameter, match="takes a count"):
            parse_rounds([wrong])


@pytest.mark.parametrize(
    ("model", "format_", "metric", "minimum"),
    [
        ("1.7b", "q4_0", "decode", 1.1),
        ("1.7b", "q4_k_m", "prefill", 1.8),
        ("1.7b", "iq4_xs", "16 clients", 2),
        ("1.5b", "exl3-4.0", "decode", 0.5),
        ("qwen3.5-0.8b", "q4_k_m", "decode", 1.1),
        ("qwen3.5-moe", "q4_k_m", "prefill", 1.6),
        ("1.7b", "gptq-generic", "decode", 0.5),
    ],
)
def test_speed_targets(model, format_, metric, minimum):
    (baseline,) = baselines_of(Model(model), Format(format_), [])
    names = Model(model), Format(format_), Metric(metric), str(baseline)
    comparisons = [Comparison(*names, [10 * minimum + step], [10]) for step in (-0.01, 0.01)]
    verdicts = check_targets(results_of(comparisons=comparisons))
    assert [verdict.met for verdict in verdicts] == [False, True]


@pytest.mark.parametrize(
    ("baseline", "metric", "floor", "goal"),
    [
        ("llama.cpp q4_0", "prefill", 2.8, 3.5),
        ("openvino", "prefill", 1.7, 2.2),
        ("openvino", "16 clients", 1.8, 2.2),
    ],
)
def test_the_headline_has_a_floor_and_a_goal(baseline, metric, floor, goal):
    names = Model.LARGE, Format.EXL2, Metric(metric), baseline
    ratios = (floor - 0.01, floor + 0.01, goal - 0.01, goal + 0.01)
    comparisons = [Comparison(*names, [ratio], [1]) for ratio in ratios]
    assert outcomes(comparisons=comparisons) == ["missed", "floor", "floor", "goal"]


def test_a_share_compares_medians_so_that_one_fast_probe_does_not_decide():
    usage = Utilization(Model.LARGE, Format.EXL2, Metric.DECODE, 2, [9, 12, 13], [22, 28, 30, 52])
    assert usage.share == 24 / 29
    slower, faster = (replace(usage, rates=[rate]) for rate in (11.5, 14))
    assert outcomes(utilizations=[slower, usage, faster]) == ["missed", "floor", "goal"]


@pytest.mark.parametrize(("peak", "expected"), [(124, "floor"), (126, "missed")])
def test_prefill_near_the_peak_stands_in_for_the_ratio_to_llama_cpp_only(peak, expected):
    names = Model.LARGE, Format.EXL2, Metric.PREFILL
    comparisons = [Comparison(*names, peer, [100], [90]) for peer in BOTH_PEERS.split(", ")]
    utilizations = [Utilization(*names, 1, [100], [peak])]
    assert outcomes(comparisons=comparisons, utilizations=utilizations) == [expected, "missed"]


@pytest.mark.parametrize(
    ("feature", "missed", "floor", "goal"),
    [
        (Feature.DRAFT_CHAT, 1.29, 1.3, 1.8),
        (Feature.DRAFT_MISSES, 0.94, 0.95, 1),
        (Feature.SECOND_START, 0.41, 0.4, 0.2),
        (Feature.RESUME, 19, 20, 100),
    ],
)
def test_feature_targets(feature, missed, floor, goal):
    names = Model.LARGE, Format.EXL2, feature, "s"
    contrasts = [Contrast(*names, [ratio], [1]) for ratio in (missed, floor, goal)]
    assert outcomes(contrasts=contrasts) == ["missed", "floor", "goal"]


def test_a_kv_cache_is_judged_by_the_divergence_that_it_adds():
    cases = [("int8", 0.0019), ("int8", 0.0021), ("int4", 0.029), ("int4", 0.031)]
    caches = [CacheDivergence(Model.LARGE, Format.EXL2, d, 2048, nats, 1) for d, nats in cases]
    assert outcomes(cache_divergences=caches) == ["floor", "missed", "floor", "missed"]


def test_a_prompt_token_takes_a_product_for_each_weight_that_it_needs(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        *layers, last = LlamaForCausalLM(config).model.layers
    needed = [*layers, last.self_attn.k_proj, last.self_attn.v_proj]
    expected = sum(p.numel() for module in needed for p in module.parameters() if p.ndim == 2)
    assert weights.products_per_prompt_token(tmp_path) == expected


@pytest.mark.exhaustive
def test_the_probe_builds_and_answers_more_than_once():
    with ceilings.probe(1) as probe:
        assert min(*probe(), *probe()) > 0


def test_an_answer_that_differs_in_one_log_probability_fails_the_run():
    first, later = (Stream([{"id": 5, "logprob": -0.5}], [seconds]) for seconds in (1, 2))
    require_same([first], [later], "drafts")
    with pytest.raises(BenchmarkError, match="'drafts' differ in answer 2"):
        require_same(
            [first, first], [first, Stream([{"id": 5, "logprob": -0.5001}], [1])], "drafts"
        )


def test_the_order_of_the_servers_rotates():
    assert "".join(name for _, name in in_turns("abc", 4)) == "abcbcacababc"


def test_a_waiting_server_that_uses_the_processor_fails_the_run(tmp_path):
    class Counted(servers.Server):
        def cpu_seconds(self):
            return used[self.name]

    used = {"timed": 0, "waiting": 0}
    timed, waiting = (Counted(name, psutil.Process(), tmp_path, "", 0) for name in used)
    with alone(timed, [timed, waiting], "a round"):
        used["timed"] += 100
    with pytest.raises(BenchmarkError, match=r"waiting 100"), alone(timed, [timed, waiting], ""):
        used["waiting"] += 100


def test_a_server_has_a_weight_cache_only_where_it_is_given_one(monkeypatch, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(
        '#!/bin/sh\necho "Listening on http://$WEIGHT_CACHE_SIZE,$WEIGHT_CACHE_DIR"; exec sleep 60'
    )
    launcher.chmod(0o700)
    monkeypatch.setattr(servers, "program", lambda _: launcher)
    monkeypatch.delenv("WEIGHT_CACHE_SIZE", raising=False)
    monkeypatch.setenv("WEIGHT_CACHE_DIR", "users")
    for folder, expected in ((None, "0,users"), (tmp_path, f",{tmp_path}")):
        with servers.shardline(launcher, Capacity(1, 1), [], weight_cache=folder) as server:
            assert server.url == f"http://{expected}"


def test_a_gguf_file_may_diverge_by_more_than_a_converted_checkpoint():
    cases = [(Format.Q4_0, 0.0049), (Format.Q4_0, 0.0051), (Format.GPTQ, 0.0049)]
    divergences = [Divergence(Model.SMALL, format_, 512, nats) for format_, nats in cases]
    verdicts = check_targets(results_of(kl_divergences=divergences))
    assert [verdict.met for verdict in verdicts] == [True, False, False]


def test_the_kv_cache_does_not_hide_a_peak_while_loading():
    frugal = SameFileMemory(
        Model("1.7b"),
        Format.Q4_0,
        file=1000,
        loading_peak=1350,
        peak=3400,
        resident=3380,
        kv_in_use=2000,
        weightless=300,
        peer_peak=5000,
        peer_kv=3000,
    )
    spiky = replace(frugal, loading_peak=2300)
    assert (frugal.weights_resident, frugal.weights_peak, spiky.weights_peak) == (1080, 1100, 2000)
    verdicts = check_targets(results_of(same_file_memory=[frugal, spiky]))
    assert [verdict.met for verdict in verdicts] == [True, False]


def test_saved_runs_give_the_same_chart_which_leads_with_the_same_file(tmp_path):
    comparisons = [
        Comparison(Model.SMALL, Format.GPTQ, Metric.PREFILL, "llama.cpp q4_0", [30, 31], [10, 10]),
        Comparison(
            Model("1.7b"), Format.Q4_K_M, Metric.DECODE, "llama.cpp q4_k_m", [17, 17], [10, 10]
        ),
        Comparison(Model.SMALL, Format.GPTQ, Metric.PREFILL, "openvino", [30, 31], [20, 20]),
    ]
    paths = [tmp_path / f"{number}.json" for number in range(3)]
    for comparison, path in zip(comparisons, paths, strict=True):
        report.write_json(results_of(comparisons=[comparison]), [], path)
    chart.write_svg(results_of(comparisons=comparisons), tmp_path / "live.svg")
    chart.redraw(paths, tmp_path / "saved.svg")

    svg = (tmp_path / "saved.svg").read_text()
    assert svg == (tmp_path / "live.svg").read_text()
    assert svg.index("the same file") < svg.index(">Q4_K_M<") < svg.index(">GPTQ<")
    assert svg.index("Q4_0") < svg.index("OpenVINO")

    paths[0].write_text(json.dumps(json.loads(paths[0].read_text()) | {"threads": 8}))
    with pytest.raises(BenchmarkError, match="differ in processor or threads"):
        chart.redraw(paths, tmp_path / "mixed.svg")
    paths[0].write_text("[]")
    with pytest.raises(BenchmarkError, match="not a file that --json saved"):
        chart.redraw(paths, tmp_path / "wrong.svg")

"""The parts of the GPU benchmarks that a run without a GPU never reaches."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from benchmarks import cache
from benchmarks.commands import BenchmarkError
from benchmarks.cuda import exllama, sweep
from benchmarks.cuda.setups import TINY, Load
from benchmarks.gpu_kit.build_exllamav2 import build


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_an_entry_that_is_wanted_twice_at_once_is_made_once():
    made = []

    def make(path):
        made.append(path)
        time.sleep(0.2)
        path.write_text("whole")

    with ThreadPoolExecutor(2) as threads:
        texts = threads.map(lambda _: cache.cached("entry", make).read_text(), range(2))
    assert (list(texts), len(made)) == (["whole", "whole"], 1)


def test_exllamav2_appears_only_once_it_is_built(tmp_path):
    source, entry = tmp_path / "source", cache.root() / "built"
    source.mkdir()
    (source / "exllamav2.py").write_text("raise RuntimeError('no nvcc')")
    with pytest.raises(BenchmarkError, match="did not build"):
        build(source, "built")
    assert not entry.exists()

    # This is where torch's loader leaves an extension.
    (source / "exllamav2.py").write_text(
        "import os, pathlib\n"
        "folder = pathlib.Path(os.environ['TORCH_EXTENSIONS_DIR'], 'exllamav2_ext')\n"
        "folder.mkdir(parents=True)\n"
        "(folder / 'exllamav2_ext.so').touch()"
    )
    build(source, "built")
    assert {"exllamav2.py", "exllamav2_ext.so"} <= {path.name for path in entry.iterdir()}


def test_the_plain_forward_pass_decodes_all_streams_in_one_batch(monkeypatch):
    inputs, workload = [], TINY.workload(Load.STREAMS)

    def forward(ids, kv_cache, preprocess_only=False):
        inputs.append(ids)
        assert sum(each.shape[1] for each in inputs) <= kv_cache.max_seq_len
        assert len(ids) == kv_cache.batch_size
        return None if preprocess_only else torch.nn.functional.one_hot(ids + 1, 300).float()

    library = SimpleNamespace(ExLlamaV2Cache=lambda model, **sizes: SimpleNamespace(**sizes))
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(exllama, "time", clock)
    arrivals = exllama.forward_batch(library, SimpleNamespace(forward=forward), workload)

    assert [tuple(ids.shape) for ids in inputs] == [(4, 3), (4, 1), (4, 1), (4, 1)]
    assert inputs[3].equal(inputs[1] + 2)
    assert exllama.rate(workload, arrivals) == 4  # Twelve tokens in three seconds.


def test_the_sweep_reads_more_than_l2_holds_and_reports_one_multiplication(monkeypatch):
    """The stand-in GPU has 10 MB of L2, and takes 7 microseconds for each multiplication."""
    gpu = SimpleNamespace(microseconds=0, copies=0, recording=None)

    class Graph(list):
        def __enter__(self):
            gpu.recording = self

        def __exit__(self, *_):
            gpu.recording = None

        def replay(self):
            assert sorted(self) == list(range(gpu.copies))
            gpu.microseconds += 7 * len(self)

    class Event(SimpleNamespace):
        def record(self):
            self.microseconds = gpu.microseconds

        def elapsed_time(self, end):
            return (end.microseconds - self.microseconds) / 1000

    def linear(weights):
        copy, gpu.copies = gpu.copies, gpu.copies + 1
        return lambda x: gpu.recording is not None and gpu.recording.append(copy)

    cuda = SimpleNamespace(
        is_available=lambda: True,
        get_device_properties=lambda: SimpleNamespace(L2_cache_size=10**7),
        CUDAGraph=Graph,
        graph=lambda graph: graph,
        Event=Event,
        synchronize=lambda: None,
    )
    stand_in = SimpleNamespace(cuda=cuda, float16=None, randn=lambda *shape, **_: shape)
    monkeypatch.setattr(sweep, "torch", stand_in)
    weights = SimpleNamespace(matrices=[SimpleNamespace(in_features=64)])
    backend = SimpleNamespace(linear=linear, dtype="float16")

    times = dict(sweep.measure(backend, sweep.Matrix("o", weights, 3 * 10**6), (1, 32), False))
    assert times == pytest.approx({1: 7, 32: 7})
    assert gpu.copies * 3 * 10**6 >= 4 * 10**7


def test_a_layer_is_summed_only_if_all_of_its_matrices_ran():
    names = [*sweep.LAYER_MATRICES, "head"]
    timings = [sweep.Timing("whole", name, 1, 2 * 10**6, 5.0) for name in names]
    timings += [sweep.Timing("partial", name, 1, 2 * 10**6, 5.0) for name in names[1:]]
    assert sweep.summarize(timings) == ["a layer at batch 1, whole: 20.0 us, 400 GB/s"]

"""The GPU kit's packing and its runner of stages. None of this needs a GPU."""

import json
import os
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest
from benchmarks.commands import BenchmarkError
from benchmarks.gpu_kit import ROOT, pack, report
from benchmarks.gpu_kit.machine import Machine
from benchmarks.gpu_kit.runner import Outcome, Stage, Status, run_phases
from benchmarks.gpu_kit.stages import BUDGET_SECONDS, Name, Plan, read_junit

from harness import TIMEOUT, wait_until

# It leaves an orphan in a session of its own, which neither a process group nor a tree would find.
LEAVE_AN_ORPHAN = "(setsid sh -c 'echo $$ > {0}; exec sleep 300' &); until [ -s {0} ]; do :; done"


@pytest.fixture
def stage(tmp_path):
    def make(name, script, seconds=TIMEOUT, **fields):
        command = ["sh", "-c", f"cd {tmp_path}; {script}"]
        return Stage(name, command, seconds, tmp_path / f"{name}.log", **fields)

    return make


def statuses(phases, budget=10 * TIMEOUT):
    return {outcome.stage.name: outcome.status for outcome in run_phases(phases, budget)}


def is_running(pid_file):
    return psutil.pid_exists(int(pid_file.read_text()))


def test_later_stages_run_after_a_failure_a_crash_and_a_time_limit(stage, tmp_path):
    failing = [
        stage("fails", "echo the cause; exit 3"),
        stage("crashes", "kill -KILL $$"),
        stage("hangs", "exec sleep 300", seconds=0.2),
        stage("skipped", "exit 1", skip_reason="it needs a GPU"),
        stage("unreadable", "true", read_figures=(tmp_path / "absent.json").read_text),
    ]
    assert statuses([failing, [stage("last", "true")]]) == {
        "fails": Status.FAILED,
        "crashes": Status.FAILED,
        "hangs": Status.TIMED_OUT,
        "skipped": Status.SKIPPED,
        "unreadable": Status.FAILED,
        "last": Status.PASSED,
    }
    assert (tmp_path / "fails.log").read_text().endswith("\nthe cause\n")


def test_a_phase_runs_its_stages_at_once_and_the_next_finds_no_process_of_it(stage):
    together = [
        stage("first", f"{LEAVE_AN_ORPHAN.format('orphan')}; until [ -e seen ]; do :; done"),
        stage("second", "until [ -s orphan ]; do sleep 0.01; done; touch seen"),
    ]
    alone = stage("alone", "test -s orphan && ! kill -0 $(cat orphan)")
    assert set(statuses([together, [alone]]).values()) == {Status.PASSED}


def test_a_stage_cannot_take_the_time_of_later_ones(stage):
    phases = [[stage("hangs", "exec sleep 300")], [stage("last", "true", seconds=100)]]
    hung, last = run_phases(phases, budget=100.2)
    assert (hung.status, last.status) == (Status.TIMED_OUT, Status.PASSED)
    assert hung.seconds < 50


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_runner_ends_its_stages(number, stage, tmp_path):
    script = f"trap 'touch interrupted; exit' INT; {LEAVE_AN_ORPHAN.format('orphan')}"
    waiting = stage("waits", f"{script}; touch ready; while sleep 0.05; do :; done")
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from benchmarks.gpu_kit.runner import *;"
        f"list(run_phases([[Stage('', {waiting.command}, 300, Path('{waiting.log}'))]], 300))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as runner:
        wait_until((tmp_path / "ready").exists)
        runner.send_signal(number)
    wait_until(lambda: not is_running(tmp_path / "orphan"))
    assert (tmp_path / "interrupted").exists()


def test_the_table_and_the_json_agree(stage, tmp_path, capsys):
    failed = stage("tests", "")
    failed.log.write_text("an early line\n" + "filler\n" * 50 + "the cause\n")
    outcomes = [
        Outcome(failed, Status.FAILED, 12.34, {"summary": ["1 failed"]}),
        Outcome(stage("sweep", ""), Status.PASSED, 5, {"summary": ["[80 us]"], "timings": [80]}),
        Outcome(stage("bench", "")),
    ]
    report.write_json(tmp_path / "results.json", {"commit": "abc"}, outcomes)
    report.show(["abc on a GPU"], outcomes)

    saved, output = json.loads((tmp_path / "results.json").read_text()), capsys.readouterr().out
    assert (saved["passed"], saved["commit"]) == (False, "abc")
    assert saved["summary"] == ["tests: failed", "sweep: passed", "bench: unfinished"]
    assert saved["stages"]["sweep"]["figures"]["timings"] == [80]
    rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
    assert [[cell.strip() for cell in row] for row in rows[2:]] == [
        ["tests", "failed", "12", "1 failed"],
        ["sweep", "passed", "5", "[80 us]"],
        ["bench", "unfinished", "0", ""],
    ]
    assert "the cause" in output
    assert "an early line" not in output


def test_an_interrupted_pytest_is_counted_as_far_as_it_came(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): raise ValueError('no good')\n"
        "def test_skipped(): pytest.skip()\n"
        "def test_interrupted(): raise KeyboardInterrupt\n"
    )
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    figures = read_junit(tmp_path / "report.xml")
    assert figures["summary"] == ["1 failed, 1 passed, 1 skipped"]
    assert figures["failures"] == {"test_it::test_bad": "ValueError: no good"}


def plan_of(names, tmp_path):
    machine = Machine("a GPU", 16, "3.12.3", "2.11.0", "3.6.0")
    plan = Plan(machine, tmp_path, tmp_path, False, dict.fromkeys(names, ()))
    return plan.phases(BUDGET_SECONDS)


def test_a_whole_run_fits_ten_minutes_and_eight_files_and_times_each_stage_alone(tmp_path):
    phases = plan_of(Name, tmp_path)
    assert sum(max(stage.seconds for stage in phase) for phase in phases) <= BUDGET_SECONDS < 600
    assert len({stage.log for phase in phases for stage in phase} | {"results.json"}) <= 8
    assert [[stage.name for stage in phase] for phase in phases[1:]] == [
        ["sweep"],
        ["bench"],
        ["cpu"],
    ]


def test_only_the_chosen_stages_run(tmp_path):
    phases = plan_of([Name.BENCH, Name.SWEEP], tmp_path)
    names = [stage.name for phase in phases for stage in phase]
    assert names == ["prepare sweep", "prepare bench", "sweep", "bench"]


def test_the_tree_travels_as_it_is_now_without_what_git_ignores(tmp_path):
    checkout, kit = tmp_path / "checkout", tmp_path / "kit"
    (checkout / "folder").mkdir(parents=True)
    for name in (".gitignore", "folder/edited", "deleted", "ignored"):
        (checkout / name).write_text("ignored")
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run(git + arguments, check=True)
    (checkout / "deleted").unlink()
    for name in ("folder/edited", "new"):
        (checkout / name).write_text("changed")

    pack.copy_tree(checkout, kit)
    files = {str(path.relative_to(kit)) for path in kit.rglob("*") if path.is_file()}
    assert files == {".gitignore", "folder/edited", "new", "COMMIT"}
    assert (kit / "folder/edited").read_text() == "changed"
    assert (kit / "COMMIT").read_text().endswith("-dirty\n")


def test_a_kit_beyond_the_limit_is_refused_and_not_written(tmp_path):
    kit, archive = tmp_path / "kit", tmp_path / "out" / "kit.tar.gz"
    kit.mkdir()
    (kit / "noise").write_bytes(os.urandom(100_000))
    with pytest.raises(BenchmarkError, match=r"stay under 0\.1\. Its largest files are noise"):
        pack.write_archive(kit, archive, 100_000)
    assert list(archive.parent.iterdir()) == []

    pack.write_archive(kit, archive, 110_000)
    with tarfile.open(archive) as file:
        assert file.getnames() == ["kit", "kit/noise"]


def test_a_kit_runs_from_its_own_files_and_fails_if_a_stage_does(tmp_path):
    """Only the wheels are left out, since they would have to be downloaded."""
    kit = tmp_path / "a kit"
    pack.copy_tree(ROOT, kit)
    pack.add_built_files(kit)
    # Every Python that the kit starts then says where its kernels and gRPC code are.
    (kit / "sitecustomize.py").write_text(
        "from text_generation_server import _kernels\n"
        "from text_generation_server.pb import shard_pb2\n"
        "print(_kernels.__file__, shard_pb2.__file__)"
    )
    variables = {"PYTHON": sys.executable, "PATH": os.defpath, "HOME": str(tmp_path)}
    arguments = ["smoke", "http", "--tiny", "--args=smoke=--collect-only", "--args=http=--unknown"]
    run = subprocess.run([kit / "run", *arguments], cwd=tmp_path, env=variables, timeout=TIMEOUT)

    assert run.returncode == 1
    summary = json.loads((tmp_path / "results" / "results.json").read_text())["summary"]
    assert summary == ["smoke: passed", "http: failed"]
    log, package = (tmp_path / "results" / "smoke.log").read_text(), "server/text_generation_server"
    assert f"{kit}/{package}/_kernels.abi3.so {kit}/{package}/pb/shard_pb2.py" in log
    assert "1 test collected" in log
    subprocess.run([kit / "bin" / "text-generation-launcher", "--version"], check=True)

//! Signals, failures and the merged log. `finish` checks that nothing is left behind.

use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::harness::{Setup, assert_has, eventually, is_running};

const STAGES: [&str; 3] = ["download", "shard", "router"];

#[test]
fn a_signal_drains_the_router_before_the_shard_stops() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        let mut launch = Setup::new("")
            .script("router", "serve(lambda: time.sleep(0.3))")
            .serve();
        // A terminal signals the whole foreground group.
        killpg(launch.pid(), signal).unwrap();
        launch.finish(0);
        assert!(launch.find("router is done").0 < launch.find("shard got SIGTERM").0);
        assert_eq!(
            launch.count("WARN") + launch.count("ERROR"),
            0,
            "{:#?}",
            launch.log
        );
    }
}

#[test]
fn nohup_protects_the_launcher_and_its_children() {
    // The real router installs a handler too, which replaces the inherited SIG_IGN.
    let router = "signal.signal(signal.SIGHUP, lambda *_: fail('Hung up')); serve()";
    let mut launch = Setup::new("").nohup().script("router", router).serve();
    launch.signal(Signal::SIGHUP);
    kill(launch.child("router").pid, Signal::SIGHUP).unwrap();
    for signal in [Signal::SIGHUP, Signal::SIGUSR2] {
        kill(launch.child("shard").pid, signal).unwrap();
    }
    launch.wait_for("The shards are back");
    launch.find("Shard 0 was killed by SIGUSR2");
    launch.signal(Signal::SIGTERM);
    launch.finish(0);
    assert_eq!(launch.count("SIGHUP") + launch.count("Hung up"), 0);
}

#[test]
fn the_children_may_open_as_many_files_as_the_hard_limit_allows() {
    let script =
        "import resource; log(f'Files: {resource.getrlimit(resource.RLIMIT_NOFILE)}'); serve()";
    let setup = Setup::new("").open_file_limits(100, 900);
    let launch = setup
        .script("shard", script)
        .script("router", script)
        .serve();
    assert_eq!(launch.count("Files: (900, 900)"), 2, "{:#?}", launch.log);
}

#[test]
fn a_signal_at_any_stage_exits_with_0() {
    for stage in STAGES {
        let mut launch = Setup::new("").script(stage, "hang()").start();
        launch.wait_for("hangs");
        launch.signal(Signal::SIGTERM);
        assert_has(&launch.finish(0), "Stopped");
    }
}

#[test]
fn a_signal_to_every_process_is_no_failure() {
    let mut launch = Setup::new("").serve();
    launch.signal(Signal::SIGTERM);
    // The launcher may have stopped the shard already.
    let _ = kill(launch.child("shard").pid, Signal::SIGTERM);
    assert_has(&launch.finish(0), "Stopped");
}

#[test]
fn a_child_that_outstays_the_timeout_is_killed() {
    let mut launch = Setup::new("-g 1").script("shard", "serve(hang)").serve();
    launch.signal(Signal::SIGTERM);
    launch.finish(0);
    assert_eq!(
        launch.count("Killing shard-0: it is still running 1 s after SIGTERM"),
        1
    );
}

#[test]
fn ctrl_c_cuts_the_drain_short() {
    let mut launch = Setup::new("-g 3600")
        .script("router", "serve(hang)")
        .serve();
    launch.signal(Signal::SIGINT);
    launch.wait_for("router hangs");
    launch.signal(Signal::SIGINT);
    launch.finish(0);
    assert!(launch.find("Killing router").0 < launch.find("shard is done").0);
}

#[test]
fn even_deaf_and_suspended_children_die_with_a_killed_launcher() {
    for (index, stage) in STAGES.into_iter().enumerate() {
        let deaf = "signal.signal(signal.SIGTERM, signal.SIG_IGN); hang()";
        let mut launch = Setup::new("").script(stage, deaf).start();
        launch.wait_for("hangs");
        assert!(is_running(launch.child(stage).pid));
        kill(launch.child(stage).pid, Signal::SIGSTOP).unwrap();
        launch.signal(Signal::SIGKILL);
        for role in &STAGES[..=index] {
            eventually(|| !is_running(launch.child(role).pid));
        }
    }
}

#[test]
fn a_failure_to_start_ends_in_the_childs_own_words() {
    for (index, name) in ["Preparing the model", "Shard 0", "The router"]
        .into_iter()
        .enumerate()
    {
        let script = "log('Earlier', 'ERROR'); fail('The cause.\\nThe remedy.')";
        let mut launch = Setup::new("").script(STAGES[index], script).start();
        let line = launch.finish(1);
        assert_has(
            &line,
            &format!("ERROR launcher {name} failed: The cause. The remedy."),
        );
        assert!(
            STAGES[index + 1..]
                .iter()
                .all(|role| launch.try_child(role).is_none())
        );
    }
}

#[test]
fn an_uncaught_exception_is_logged_whole_and_summed_up() {
    let mut launch = Setup::new("")
        .script("shard", "import no_such_module")
        .start();
    assert_has(
        &launch.finish(1),
        "Shard 0 failed: ModuleNotFoundError: No module named",
    );
    assert_eq!(launch.count("Traceback (most recent call last)"), 1);
}

#[test]
fn a_router_that_dies_later_stops_the_rest() {
    let mut launch = Setup::new("").serve();
    kill(launch.child("router").pid, Signal::SIGKILL).unwrap();
    let line = launch.finish(1);
    assert_has(&line, "The router was killed by SIGKILL");
    assert_has(&line, "--max-concurrent-requests");
    assert_eq!(launch.count("shard is done"), 1);
}

#[test]
fn a_shard_that_dies_in_warm_up_is_blamed_and_not_restarted() {
    let router = "log('Lost the shard', 'ERROR'); \
                  os.kill(json.loads((DIRECTORY / 'shard.json').read_text())['pid'], 9); os._exit(1)";
    let mut launch = Setup::new("").script("router", router).start();
    assert_has(&launch.finish(1), "Shard 0 was killed by SIGKILL");
    assert_eq!(launch.count("Restarting"), 0);
}

#[test]
fn what_a_child_started_ends_with_it() {
    let script = "import subprocess; fail(f\"left {subprocess.Popen(['sleep', '600']).pid}\")";
    let line = Setup::new("").script("shard", script).start().finish(1);
    let grandchild = Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap());
    eventually(|| !is_running(grandchild));
}

const CHATTER: &str = r"
log('Structured', 'WARN', target='loader', layers=2)
print('Plain')
os.write(2, b'Broken \xff byte\n50%\r100% and no newline')
";

#[test]
fn no_output_is_lost_and_a_pipe_gets_no_colour() {
    let launch = Setup::new("").script("download", CHATTER).serve();
    assert_has(
        launch.find("Structured").1,
        " WARN download Structured layers=2",
    );
    for text in [
        "Plain",
        "Broken \u{fffd} byte",
        "50%",
        "100% and no newline",
    ] {
        assert_eq!(
            launch.count(&format!(" WARN download {text}")),
            1,
            "{:#?}",
            launch.log
        );
    }
    assert_eq!(launch.count("\x1b"), 0);
}

#[test]
fn json_output_is_json_to_the_last_line() {
    let setup = Setup::new("--json-output").script("download", CHATTER);
    let mut launch = setup.script("shard", "fail('The cause')").start();
    launch.finish(1);
    let parse = |line: &String| {
        let mut object: Value = serde_json::from_str(line).unwrap();
        let timestamp = object.as_object_mut().unwrap().remove("timestamp").unwrap();
        humantime::parse_rfc3339(timestamp.as_str().unwrap()).unwrap();
        object
    };
    let lines: Vec<Value> = launch.log.iter().map(parse).collect();
    assert!(lines.contains(&json!({
        "level": "WARN", "source": "download", "message": "Structured",
        "target": "loader", "layers": 2,
    })));
    assert_eq!(
        lines[lines.len() - 1],
        json!({"level": "ERROR", "source": "launcher", "message": "Shard 0 failed: The cause"})
    );
}

#[test]
fn an_idle_launcher_wakes_only_for_heartbeats() {
    let launch = Setup::new("--shard-timeout 0").serve();
    // Context switches count wake-ups, and CPU time would show a loop that never sleeps.
    let activity = || {
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", launch.pid())).unwrap();
        let (status, stat) = (read("status"), read("stat"));
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        let cpu_times = stat.split(' ').skip(13).take(2);
        switches.chain(cpu_times).collect::<Vec<_>>().join(" ")
    };
    eventually(|| {
        let before = activity();
        thread::sleep(Duration::from_secs(1));
        activity() == before
    });
}

//! The status pipe decides what the launcher believes of a child, and the log does not.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};

use crate::harness::{Setup, assert_has, eventually};

#[test]
fn children_that_log_nothing_become_ready() {
    let silent = "log = lambda *_: None; serve()";
    let router = "report('ready'); (DIRECTORY / 'ready').touch(); wait_for('never')";
    let setup = Setup::new("--log-level error").script("shard", silent);
    let mut launch = setup.script("router", router).start();
    eventually(|| launch.file("ready").exists());

    // Only a shard of a server that has been ready is restarted.
    let first = launch.child("shard").pid;
    kill(first, Signal::SIGKILL).unwrap();
    eventually(|| launch.child("shard").pid != first);
    launch.signal(Signal::SIGTERM);
    launch.finish(0);
}

#[test]
fn a_log_line_does_not_make_the_router_ready() {
    let setup = Setup::new("").script("router", "log('Connected'); wait_for('never')");
    let mut launch = setup.serve();
    kill(launch.child("shard").pid, Signal::SIGKILL).unwrap();
    assert_has(&launch.finish(1), "Shard 0 was killed by SIGKILL");
    assert_eq!(launch.count("Restarting"), 0);
}

#[test]
fn the_router_starts_only_when_every_shard_is_ready() {
    let shard = "
if os.environ['RANK'] == '0':
    report('ready'); (DIRECTORY / 'ready').touch(); wait_for('never')
wait_for('ready'); time.sleep(0.5); fail('No such file')
";
    let mut launch = Setup::new("--num-shard 2").script("shard", shard).start();
    assert_has(&launch.finish(1), "Shard 1 failed: No such file");
    assert!(launch.try_child("router").is_none());
}

#[test]
fn output_that_looks_like_a_report_is_only_logged() {
    let download = r#"print('heartbeat'); print('{"commits": {"model@main": "abc"}}')"#;
    let launch = Setup::new("").script("download", download).serve();
    assert_eq!(launch.child("shard").env["SHARDLINE_COMMITS"], "{}");
    assert_eq!(launch.count("heartbeat") + launch.count("abc"), 2);
}

#[test]
fn a_reported_error_outranks_everything_in_the_log() {
    let script = "report({'fatal': 'The cause'}); log('Later', 'ERROR'); sys.exit('Noise')";
    let mut launch = Setup::new("").script("shard", script).start();
    assert_has(&launch.finish(1), "Shard 0 failed: The cause");
}

#[test]
fn an_unreadable_report_is_a_warning() {
    let launch = Setup::new("").script("download", "report('soon')").serve();
    assert_has(launch.find("download sent an unreadable status").1, "WARN");
}

#[test]
fn a_child_inherits_no_pipe_but_its_own() {
    let open_files = |process: &str| -> Vec<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        (descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())).collect()
    };
    let launch = Setup::new("--num-shard 2").serve();
    let mut pipes = open_files(&launch.child("router").pid.to_string());
    // Whatever runs the tests may have left pipes open, which every process inherits.
    let inherited = open_files("self");
    pipes.retain(|file| file.to_string_lossy().starts_with("pipe:") && !inherited.contains(file));
    // They are standard output, standard error and the status pipe.
    assert_eq!(pipes.len(), 3, "{pipes:?}");
}

#[test]
fn a_grandchild_that_keeps_the_pipe_open_does_not_hide_an_exit() {
    // The grandchild leaves the process group, so the launcher cannot kill it.
    let shard = "
if os.fork() == 0:
    os.setsid(); signal.alarm(90); (DIRECTORY / 'left').touch()
    while DIRECTORY.exists(): time.sleep(0.05)
    os._exit(0)
wait_for('left'); fail('The cause')
";
    let mut launch = Setup::new("").script("shard", shard).start();
    assert_has(&launch.finish(1), "Shard 0 failed: The cause");
}

#[test]
fn a_child_that_closes_its_pipe_is_still_supervised() {
    let router = "connected(); os.close(int(os.environ['SHARDLINE_STATUS_FD'])); hang()";
    let mut launch = Setup::new("").script("router", router).start();
    launch.wait_for("router hangs");
    kill(launch.child("router").pid, Signal::SIGKILL).unwrap();
    assert_has(&launch.finish(1), "The router was killed by SIGKILL");
}

#[test]
fn a_child_that_dies_in_the_middle_of_a_report_is_not_ready() {
    let shard = r#"os.write(int(os.environ['SHARDLINE_STATUS_FD']), b'"rea'); os._exit(3)"#;
    let mut launch = Setup::new("").script("shard", shard).start();
    assert_has(&launch.finish(1), "Shard 0 failed with status 3");
    assert!(launch.try_child("router").is_none());
}

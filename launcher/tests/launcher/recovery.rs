//! Shards that crash or fall silent.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};

use crate::harness::{Launch, Setup, assert_has, is_running};

const BACK: &str = "The shards are back";
/// The second start waits for the test before it loads.
const SLOW_RESTART: &str = "starts() == 1 or (log('reloading'), wait_for('load')); serve()";

fn signal_shard(launch: &Launch, signal: Signal) {
    kill(launch.child("shard").pid, signal).unwrap();
}

fn stop(mut launch: Launch) -> Launch {
    launch.signal(Signal::SIGTERM);
    launch.finish(0);
    launch
}

#[test]
fn a_lost_shard_comes_back_at_its_socket_under_the_same_router() {
    for (signal, cause) in [
        (Signal::SIGKILL, "Shard 0 was killed by SIGKILL"),
        (Signal::SIGTERM, "Shard 0 stopped unasked"),
        (Signal::SIGSTOP, "Shard 0 gave no sign of life for 2 s"),
    ] {
        let mut launch = Setup::new("--shard-timeout 2").serve();
        let (old, router) = (launch.child("shard"), launch.child("router"));
        signal_shard(&launch, signal);
        launch.wait_for(BACK);

        let new = launch.child("shard");
        assert!(!is_running(old.pid) && is_running(new.pid) && is_running(router.pid));
        assert_eq!(new.arguments, old.arguments);
        assert_has(launch.find(cause).1, "ERROR");
        assert_eq!(stop(launch).count("heartbeat"), 0);
    }
}

#[test]
fn the_sixth_crash_ends_the_launch_without_a_drain() {
    let setup = Setup::new("-g 3600").script("router", "serve(hang)");
    let mut launch = setup.serve();
    for crashes in 0..6 {
        launch.wait_for_count(BACK, crashes);
        signal_shard(&launch, Signal::SIGILL);
    }
    assert_has(
        &launch.finish(1),
        "Giving up after 6 crashes in 5 minutes. Shard 0 was killed by SIGILL: this build probably",
    );
}

#[test]
fn a_restart_that_fails_to_load_ends_the_launch() {
    let script = "serve() if starts() == 1 else fail('The weights are gone')";
    let mut launch = Setup::new("").script("shard", script).serve();
    signal_shard(&launch, Signal::SIGKILL);
    assert_has(
        &launch.finish(1),
        "The restart failed. Shard 0 failed: The weights are gone",
    );
}

#[test]
fn a_kill_during_a_reload_is_one_more_crash() {
    let mut launch = Setup::new("").script("shard", SLOW_RESTART).serve();
    for (index, signal) in [Signal::SIGKILL, Signal::SIGKILL, Signal::SIGTERM]
        .into_iter()
        .enumerate()
    {
        signal_shard(&launch, signal);
        launch.wait_for_count("reloading", index + 1);
    }
    launch.release("load");
    launch.wait_for(BACK);
    launch.find("crash 3 in 5 minutes");
}

#[test]
fn a_shard_that_is_killed_in_every_reload_is_given_up() {
    let script = "serve() if starts() == 1 else os.kill(os.getpid(), signal.SIGKILL)";
    let mut launch = Setup::new("").script("shard", script).serve();
    signal_shard(&launch, Signal::SIGKILL);
    assert_has(&launch.finish(1), "Giving up after 6 crashes");
}

/// In the first reload, shard 1 fails and shard 0 is killed the moment that shard 1 is gone.
const KILLED_PEER: &str = "
import fcntl
lock = (DIRECTORY / 'lock').open('w')
if starts() in (3, 4) and os.environ['RANK'] == '1':
    fcntl.flock(lock, fcntl.LOCK_EX)
    (DIRECTORY / 'locked').touch()
    wait_for('watching')
    log('Lost shard 0', 'ERROR')
    os._exit(1)
if starts() in (3, 4):
    wait_for('locked')
    (DIRECTORY / 'watching').touch()
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGKILL)
serve()
";

#[test]
fn a_reload_that_fails_because_a_peer_was_killed_is_tried_again() {
    let setup = Setup::new("--num-shard 2");
    let mut launch = setup.script("shard", KILLED_PEER).serve();
    signal_shard(&launch, Signal::SIGKILL);
    launch.wait_for(BACK);
    launch.find("Lost shard 0");
    launch.find("crash 2 in 5 minutes");
}

#[test]
fn a_socket_directory_that_was_cleaned_away_is_made_again() {
    for flags in ["", "--shard-uds-path run/llm/s"] {
        let setup = Setup::new(flags);
        fs::create_dir_all(setup.file("run/llm")).unwrap();
        let mut launch = setup.serve();
        let prefix = launch.file(launch.child("shard").option("--uds-path").unwrap());
        let directory = Path::parent(&prefix).unwrap();
        fs::remove_dir_all(directory).unwrap();
        fs::remove_dir_all(launch.file("run")).unwrap();
        signal_shard(&launch, Signal::SIGKILL);
        launch.wait_for(BACK);

        assert_eq!(
            directory.metadata().unwrap().permissions().mode() & 0o777,
            0o700
        );
        assert_eq!(stop(launch).count("has been made again"), 1);
    }
}

#[test]
fn every_start_gets_the_commits_of_the_download() {
    let setup = Setup::new("").env("SHARDLINE_COMMITS", r#"{"org/model@main":"stale"}"#);
    let mut launch = setup
        .script("download", "resolve({'org/model@main': 'abc'})")
        .serve();
    let first = launch.child("shard");
    signal_shard(&launch, Signal::SIGKILL);
    launch.wait_for(BACK);
    for shard in [first, launch.child("shard")] {
        assert_eq!(
            shard.env["SHARDLINE_COMMITS"],
            r#"{"org/model@main":"abc"}"#
        );
    }
    assert_eq!(launch.count("abc"), 0);
}

#[test]
fn the_first_shard_starts_during_the_download() {
    let setup = Setup::new("").script("download", "wait_for('shard.waits')");
    assert_eq!(setup.serve().child("shard").env["SHARDLINE_COMMITS"], "{}");
}

#[test]
fn a_router_that_refuses_the_reloaded_shard_gives_the_last_error() {
    let router = "
connected()
wait_for('reloaded')
report({'fatal': 'The weights have changed. Start the server again'})
for level in ('INFO', 'WARN', 'ERROR'):
    log('Request', level, request_id='7', status=424, cause='generation')
log('Closing the port', 'WARN')
sys.exit(1)
";
    let mut launch = Setup::new("").script("router", router).serve();
    signal_shard(&launch, Signal::SIGKILL);
    launch.wait_for(BACK);
    launch.release("reloaded");
    assert_has(
        &launch.finish(1),
        "ERROR launcher The router failed: The weights have changed. Start the server again",
    );
}

#[test]
fn a_crash_just_after_loading_is_not_a_failure_to_load() {
    let script = "(beat(), fail('Warm-up')) if starts() == 2 else serve()";
    let mut launch = Setup::new("").script("shard", script).serve();
    signal_shard(&launch, Signal::SIGKILL);
    launch.wait_for(BACK);
    assert_eq!(launch.count("Restarting the shards"), 2);
}

#[test]
fn a_silent_shard_gets_longer_while_it_computes() {
    for (heartbeat, seconds) in [("beat", 1), ("lambda: (beat(), sum(range(10**15)))", 4)] {
        let script = format!("serve(heartbeat=lambda: (wait_for('go'), ({heartbeat})()))");
        let setup = Setup::new("--shard-timeout 1").script("shard", &script);
        let mut launch = setup.serve();
        launch.release("go");
        launch.wait_for("no sign of life");
        assert_has(launch.find("no sign").1, &format!("for {seconds} s"));
    }
}

#[test]
fn loading_may_outlast_the_timeout_unless_the_shard_is_suspended() {
    let setup = Setup::new("--shard-timeout 1");
    let mut launch = setup.script("shard", "time.sleep(2); hang()").start();
    launch.wait_for("hangs");
    signal_shard(&launch, Signal::SIGSTOP);
    assert_has(&launch.finish(1), "Shard 0 gave no sign of life");
}

#[test]
fn a_pause_of_the_whole_server_is_not_held_against_the_shard() {
    let launch = Setup::new("--shard-timeout 2").serve();
    launch.signal(Signal::SIGSTOP);
    signal_shard(&launch, Signal::SIGSTOP);
    thread::sleep(Duration::from_secs(3));
    launch.signal(Signal::SIGCONT);
    thread::sleep(Duration::from_millis(100));
    signal_shard(&launch, Signal::SIGCONT);
    assert_eq!(stop(launch).count("no sign of life"), 0);
}

#[test]
fn a_drain_outlasts_a_restart_whichever_begins_first() {
    for is_crash_first in [true, false] {
        let mut launch = Setup::new("")
            .script("shard", SLOW_RESTART)
            .script("router", "serve(lambda: wait_for('drained'))")
            .serve();
        for is_crash in [is_crash_first, !is_crash_first] {
            if is_crash {
                signal_shard(&launch, Signal::SIGKILL);
                launch.wait_for("reloading");
            } else {
                launch.signal(Signal::SIGTERM);
                launch.wait_for("router got SIGTERM");
            }
        }
        launch.release("load");
        launch.wait_for(BACK);
        launch.release("drained");
        launch.finish(0);
        assert!(launch.find("router is done").0 < launch.find("shard got SIGTERM").0);
    }
}

#[test]
fn an_idle_server_stops_without_waiting_for_a_restart_or_a_suspended_shard() {
    let setup = || Setup::new("-g 3600 --shard-timeout 0").script("shard", SLOW_RESTART);
    let mut launch = setup().serve();
    signal_shard(&launch, Signal::SIGKILL);
    launch.wait_for("reloading");
    assert_eq!(stop(launch).count(BACK), 0);

    let launch = setup().serve();
    signal_shard(&launch, Signal::SIGSTOP);
    assert_eq!(stop(launch).count("shard is done"), 1);
}

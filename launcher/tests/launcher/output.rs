//! A log that nobody reads, and the router's line for each request.

use std::io::pipe;
use std::os::unix::net::UnixStream;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::harness::{Launch, Setup, assert_has, eventually, is_running};

const FLOOD_LINES: usize = 800;

/// A router that logs 8 MB, which is more than a pipe and the launcher's queue hold together.
fn flooding() -> Setup {
    let router = format!(
        "connected(); [log('Flood ' + 'x' * 10_000) for _ in range({FLOOD_LINES})]; \
         (DIRECTORY / 'flooded').touch(); wait_for('never')"
    );
    // Only the router logs, so that every dropped line is one of the flood's.
    let shard = "log = lambda *_: None; serve(heartbeat=(DIRECTORY / f'up-{starts()}').touch)";
    Setup::new("--shard-timeout 0")
        .script("router", &router)
        .script("shard", shard)
}

fn wait_for_the_flood(launch: &Launch) {
    eventually(|| launch.file("flooded").exists());
}

/// The sum over all the reports of dropped lines.
fn dropped(launch: &Launch) -> usize {
    let count = |line: &String| {
        line.split_once("Dropped ")?
            .1
            .split(' ')
            .next()?
            .parse::<usize>()
            .ok()
    };
    launch.log.iter().filter_map(count).sum()
}

#[test]
fn a_full_pipe_stops_neither_a_child_nor_a_restart_nor_sigterm() {
    let (_unread, writer) = pipe().unwrap();
    let mut launch = flooding().start_unread(writer.try_clone().unwrap(), writer);
    wait_for_the_flood(&launch);
    kill(launch.child("shard").pid, Signal::SIGKILL).unwrap();
    eventually(|| launch.file("up-2").exists());
    launch.signal(Signal::SIGTERM);
    eventually(|| !is_running(launch.pid()));
    launch.finish(0);
}

#[test]
fn a_reader_that_comes_back_learns_what_it_missed() {
    for is_non_blocking in [false, true] {
        let (reader, writer) = UnixStream::pair().unwrap();
        writer.set_nonblocking(is_non_blocking).unwrap();
        let mut launch = flooding().start_unread(writer.try_clone().unwrap(), writer);
        wait_for_the_flood(&launch);
        launch.read_from(reader);
        // The report does not wait for another line to be logged.
        launch.wait_for("Dropped");
        kill(launch.child("router").pid, Signal::SIGKILL).unwrap();
        assert_has(&launch.finish(1), "The router was killed");

        assert_eq!(
            launch.count(&"x".repeat(10_000)) + dropped(&launch),
            FLOOD_LINES
        );
    }
}

#[test]
fn the_cause_goes_to_standard_error_if_standard_output_is_full() {
    let ((_unread, stdout), (reader, stderr)) = (pipe().unwrap(), pipe().unwrap());
    let mut launch = flooding().start_unread(stdout, stderr);
    launch.read_from(reader);
    wait_for_the_flood(&launch);
    kill(launch.child("router").pid, Signal::SIGKILL).unwrap();
    assert_has(&launch.finish(1), "The router was killed by SIGKILL");
    assert!(dropped(&launch) > FLOOD_LINES / 2, "{:#?}", launch.log);
}

const REQUEST_THEN_DEATH: &str = r#"
connected()
for level in ('INFO', 'WARN'):
    log('Request', level, target='http', request_id='a\nERROR b', route='/generate', status=422,
        cause='too long', prompt_tokens=9, queue_ms=0.5)
os._exit(1)
"#;

#[test]
fn a_request_stays_on_one_line_and_is_never_the_cause_of_a_death() {
    let run = |flags| {
        let mut launch = Setup::new(flags)
            .script("router", REQUEST_THEN_DEATH)
            .start();
        assert_has(
            &launch.finish(1),
            "The router failed with status 1 and gave no reason",
        );
        launch
    };
    let text = r#"router   Request cause="too long" prompt_tokens=9 queue_ms=0.5 request_id="a\nERROR b" route=/generate status=422"#;
    assert_eq!(run("").count(text), 2);

    let mut object: Value = serde_json::from_str(run("--json-output").find("Request").1).unwrap();
    object.as_object_mut().unwrap().remove("timestamp");
    let expected = json!({
        "level": "INFO", "source": "router", "message": "Request", "target": "http",
        "request_id": "a\nERROR b", "route": "/generate", "status": 422, "cause": "too long",
        "prompt_tokens": 9, "queue_ms": 0.5,
    });
    assert_eq!(object, expected);
}

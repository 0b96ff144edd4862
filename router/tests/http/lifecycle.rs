use std::path::Path;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fake_shard::{CONTEXT, FakeShard, State};
use crate::server::{HANG, Server, command};

const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz";

#[tokio::test]
async fn limits_follow_the_model_the_cache_and_the_flags() {
    for (flags, input, total) in [
        ("", CONTEXT - 1, CONTEXT),
        ("--max-batch-total-tokens 99", 98, 99),
        ("--max-input-tokens 10", 10, CONTEXT),
    ] {
        let info = Server::start(flags).await.get("/info").await.json().await;
        assert_eq!(info["model_id"], "alphabet");
        assert_eq!(info["max_input_tokens"], input);
        assert_eq!(info["max_total_tokens"], total);
    }

    let flags = "--max-batch-size 3 --max-total-tokens 10 --max-batch-prefill-tokens 500";
    let warmup = Server::start(flags).await.shard.state.borrow().warmups[0].clone();
    assert_eq!((warmup.num_slots, warmup.num_token_ids), (3, 128));
    assert_eq!((warmup.max_cache_tokens, warmup.max_step_tokens), (36, 36));
}

async fn assert_fails_to_start(dir: &Path, flags: &str, cause: &str) {
    let output = command(dir, flags).output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    let log = String::from_utf8(output.stdout).unwrap();
    let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert_eq!(last["level"], "ERROR");
    assert!(last["message"].as_str().unwrap().contains(cause), "{last}");
}

#[tokio::test]
async fn a_failed_start_ends_in_one_clear_line() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    assert_fails_to_start(dir, "", "no shard answers").await;

    FakeShard::start(dir, 1);
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (flags, cause) in [
        (
            format!("--port {}", taken.local_addr().unwrap().port()).as_str(),
            "already in use",
        ),
        ("--max-total-tokens 9999", "context is 2048 tokens"),
        (
            "--max-total-tokens 9 --max-batch-total-tokens 8",
            "holds 8 tokens",
        ),
        (
            "--max-total-tokens 9 --max-input-tokens 9",
            "must be less than",
        ),
        ("--total-payload-limit 9", "less than --payload-limit"),
        ("--tokenizer-config-path absent.json", "absent.json"),
    ] {
        assert_fails_to_start(dir, flags, cause).await;
    }
}

#[tokio::test]
async fn a_signal_closes_the_port_and_lets_requests_finish() {
    for signal in ["TERM", "INT", "HUP"] {
        let mut server = Server::start("").await;
        server.shard.pause_after(0);
        let stream = server.stream("w", json!({})).await;

        server.signal(signal).await;
        while TcpStream::connect(&server.address).await.is_ok() {}

        server.shard.resume();
        assert_eq!(stream.events().await[3]["generated_text"], "xyz");
        assert!(server.process.wait().await.unwrap().success());
    }
}

/// Sends a request, and returns its connection once the router has queued it.
async fn call(server: &Server, path: &str, inputs: &str) -> TcpStream {
    let body = json!({"inputs": inputs}).to_string();
    let headers = format!(
        "content-type: application/json\r\ncontent-length: {}",
        body.len()
    );
    let request = format!("POST {path} HTTP/1.1\r\nhost: test\r\n{headers}\r\n\r\n{body}");
    let mut connection = TcpStream::connect(&server.address).await.unwrap();
    connection.write_all(request.as_bytes()).await.unwrap();
    // With one tokenizer thread, a later prompt is tokenized after this one.
    server
        .generate(&"a".repeat(CONTEXT as usize), json!({}))
        .await;
    connection
}

/// Returns once the router has closed the connection too.
async fn hang_up(mut connection: TcpStream) {
    connection.shutdown().await.unwrap();
    connection.read_to_end(&mut Vec::new()).await.unwrap();
}

#[tokio::test]
async fn no_work_is_done_for_a_client_that_has_left() {
    for path in ["/generate", "/generate_stream"] {
        let server = Server::start("--max-batch-size 1 --validation-workers 1").await;
        server.shard.pause_after(3);
        let running = call(&server, path, "1").await;
        let queued = call(&server, path, "2").await;
        hang_up(queued).await;
        hang_up(running).await;

        // The only slot is free again long before an endless answer could have filled the context.
        server.shard.resume();
        assert_eq!(
            server.generate("y", json!({})).await.json().await["generated_text"],
            "z"
        );
        let state = server.shard.state.borrow();
        assert!(state.num_steps < 10, "{} steps", state.num_steps);
        assert!(
            state
                .admissions
                .iter()
                .all(|admission| admission.token_ids != [u32::from('2')])
        );
    }
}

#[tokio::test]
async fn a_failed_request_hurts_no_other() {
    let server = Server::start("").await;
    server.shard.pause_after(0);
    let good = server.stream("a", json!({"max_new_tokens": 3})).await;
    let bad = server.stream("?", json!({})).await;
    server.shard.resume();
    let message = "Request failed during generation: the logits are NaN";
    assert_eq!(
        bad.events().await,
        [json!({"error": message, "error_type": "generation"})]
    );
    assert_eq!(good.events().await[2]["generated_text"], "bcd");
}

#[tokio::test]
async fn a_poison_request_fails_alone() {
    let server = Server::start("").await;
    server.shard.pause_after(0);
    let good = server.stream("a", json!({})).await;
    let bad = server.stream("!", json!({})).await;
    server.shard.resume();

    let error = &bad.events().await[0];
    assert_eq!(error["error_type"], "generation");
    let message = error["error"].as_str().unwrap();
    assert!(message.contains("failed 3 times") && message.ends_with("the step exploded"));
    assert_eq!(good.events().await[25]["generated_text"], &ALPHABET[1..]);
}

#[tokio::test]
async fn requests_wait_out_an_outage_while_health_is_503() {
    let mut server = Server::start("--max-batch-size 1").await;
    server.shard.pause_after(5);
    let running = server.stream("a", json!({})).await;
    let queued = server.stream("b", json!({})).await;
    server.shard.wait_until_paused().await;
    assert_eq!(server.get("/health").await.status, 200);

    server.shard.state.send_modify(|state| state.broken = true);
    server.shard.resume();
    server.wait_for_log("Generation is interrupted").await;
    let error = server.get("/health").await.error().await;
    assert_eq!(
        error,
        (503, "healthcheck".to_owned(), "unhealthy".to_owned())
    );
    let late = server.stream("c", json!({})).await;

    server.shard.state.send_modify(|state| state.broken = false);
    for (stream, first) in [(running, 1), (queued, 2), (late, 3)] {
        let events = stream.events().await;
        assert_eq!(events.len(), 27 - first);
        assert_eq!(events[26 - first]["generated_text"], &ALPHABET[first..]);
    }
    assert_eq!(server.get("/health").await.status, 200);
}

#[tokio::test]
async fn speculation_gives_the_same_stream_in_fewer_steps() {
    let mut runs = Vec::new();
    for flags in ["", "--speculate 4 --always-draft"] {
        let server = Server::start(flags).await;
        let stream = server
            .stream("defghijklm-defg", json!({"top_n_tokens": 2}))
            .await;
        runs.push((stream.events().await, server.shard.state.borrow().num_steps));
    }
    assert_eq!(runs[0].0, runs[1].0);
    assert!(runs[1].1 + 4 <= runs[0].1);
}

#[tokio::test]
async fn a_drain_ends_once_the_lost_shards_are_given_up() {
    let mut server = Server::start("").await;
    server.shard.state.send_modify(|state| state.broken = true);
    let stream = server.stream("a", json!({})).await;
    server.wait_for_log("Generation is interrupted").await;

    server.signal("TERM").await;
    server.signal("USR1").await;
    let events = tokio::time::timeout(HANG, stream.events()).await.unwrap();
    assert_eq!(events[0]["error_type"], "generation");
    assert!(server.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn the_shard_learns_the_context_which_only_a_flag_takes_beyond_its_default() {
    for (flags, total) in [
        ("", 100),
        ("--max-total-tokens 200", 200),
        ("--max-batch-total-tokens 60", 60),
    ] {
        let state = State {
            default_positions: Some(100),
            ..State::default()
        };
        let server = Server::with_shard(state, flags).await;
        let info = server.get("/info").await.json().await;
        assert_eq!(info["max_total_tokens"], total);
        let warmups = &server.shard.state.borrow().warmups;
        assert_eq!(warmups[0].max_total_tokens, Some(total));
    }
}

#[tokio::test]
async fn nohup_protects_a_router_that_has_no_launcher() {
    let mut server = Server::in_shell("trap '' HUP", "").await;
    server.signal("HUP").await;
    assert_eq!(server.get("/health").await.status, 200);
    server.signal("TERM").await;
    assert!(
        server
            .wait_for_log("Received ")
            .await
            .starts_with("SIGTERM")
    );
}

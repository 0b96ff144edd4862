//! Each request's id, and its line in the log.

use std::time::Duration;

use serde_json::{Value, json};

use crate::server::{Server, send};
use crate::stalled_clients;

/// The next request's line, without the fields that differ between runs.
async fn next_line(server: &mut Server) -> Value {
    let mut line = server.wait_for_record("Request").await;
    assert!(line["total_ms"].is_u64() && !line.to_string().contains("secret"));
    let varying = [
        "timestamp",
        "level",
        "target",
        "message",
        "total_ms",
        "queue_ms",
    ];
    (line.as_object_mut().unwrap()).retain(|key, _| !varying.contains(&key.as_str()));
    line
}

#[tokio::test]
async fn a_request_has_one_line_with_its_outcome_and_none_of_its_text() {
    let mut server = Server::start("--api-key k").await;
    let counts = |prompt, generated| json!({"prompt_tokens": prompt, "cached_tokens": 0, "generated_tokens": generated});
    let refused = |cause| json!({"cause": cause});
    let mut failed = counts(7, 0);
    failed["cause"] = "generation".into();
    for (path, body, status, mut expected) in [
        (
            "/generate",
            json!({"inputs": "x secret"}),
            200,
            counts(8, 7),
        ),
        (
            "/v1/completions",
            json!({"prompt": "y", "n": 2, "stream": true}),
            200,
            counts(2, 4),
        ),
        (
            "/generate_stream",
            json!({"inputs": "secret?"}),
            200,
            failed,
        ),
        (
            "/generate_stream",
            json!({"inputs": ""}),
            200,
            refused("empty_input"),
        ),
        (
            "/generate",
            json!({"inputs": "a", "stream": "secret"}),
            422,
            refused("field_type"),
        ),
        ("/tokenize", json!({"inputs": "secret"}), 200, json!({})),
    ] {
        let request = server
            .json_request(path)
            .header("authorization", "Bearer k");
        let reply = send(request, &body.to_string()).await;
        expected["request_id"] = reply.headers["x-request-id"].to_str().unwrap().into();
        reply.text().await;
        (expected["method"], expected["route"], expected["status"]) =
            ("POST".into(), path.into(), status.into());
        assert_eq!(next_line(&mut server).await, expected);
    }

    // A probe that succeeds has no line at this level.
    server.get("/health").await;
    for (path, route, cause) in [
        ("/secret", "unknown", "not_found"),
        ("/", "/", "unauthorized"),
    ] {
        server.post(path, json!({})).await;
        let line = next_line(&mut server).await;
        assert_eq!([&line["route"], &line["cause"]], [route, cause]);
    }
}

#[tokio::test]
async fn a_client_that_leaves_is_logged() {
    let mut server = Server::start("").await;
    server.shard.pause_after(0);
    drop(server.stream("1", json!({})).await);
    assert_eq!(next_line(&mut server).await["cause"], "dropped");
}

#[tokio::test]
async fn a_plain_id_is_echoed_and_any_other_is_replaced() {
    let server = Server::start("").await;
    for (id, is_echoed) in [
        ("abc-1", true),
        ("a status=200", false),
        (&"a".repeat(129), false),
    ] {
        let reply = send(
            server.request("GET", "/nowhere").header("x-request-id", id),
            "",
        )
        .await;
        let answered = &reply.headers["x-request-id"];
        assert!(if is_echoed {
            answered == id
        } else {
            answered.len() == 32
        });
    }
}

#[tokio::test]
async fn a_flood_is_counted_and_a_log_that_nobody_reads_stops_nothing() {
    let mut server = Server::start("").await;
    server.wait_for_log("Try it at").await;
    let flood = "GET /nowhere HTTP/1.1\r\nhost: test\r\n\r\n".repeat(300);
    let last = "GET /health HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n";
    // Each round logs 100 lines or more, and four rounds are more than a pipe holds.
    for round in 0..4 {
        let connection = stalled_clients::send(&server, &(flood.clone() + last)).await;
        let replies = stalled_clients::response(connection).await;
        assert!(replies.contains("HTTP/1.1 200"), "{round}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let (mut logged, mut counted) = (0, 0);
    while logged + counted < 1200 {
        match server.wait_for_record("").await["failed"].as_u64() {
            Some(failed) => counted += failed,
            None => logged += 1,
        }
    }
    assert!(logged + counted == 1200 && counted > 0);
}

#[tokio::test]
async fn a_reader_that_comes_back_learns_how_many_lines_it_missed() {
    let mut server = Server::in_shell("export LOG_LEVEL=debug", "").await;
    server.wait_for_log("Try it at").await;
    // Each of these gets a line of about 350 bytes, and the log's queue holds 4 MiB.
    let id = "a".repeat(128);
    let probe = format!("GET /v1/models HTTP/1.1\r\nhost: test\r\nx-request-id: {id}\r\n");
    let round = format!("{probe}\r\n").repeat(199) + &probe + "connection: close\r\n\r\n";
    for _ in 0..70 {
        stalled_clients::response(stalled_clients::send(&server, &round).await).await;
    }
    let next_warning = async {
        loop {
            let record = server.wait_for_record("").await;
            if record["level"] == "WARN" {
                return record;
            }
        }
    };
    let warning = tokio::time::timeout(Duration::from_secs(60), next_warning).await;
    let message = &warning.expect("the gap is reported")["message"];
    assert!(message.to_string().contains("log lines were dropped"));
}

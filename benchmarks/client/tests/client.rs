//! The real binary against a fake server on loopback.

use std::collections::HashSet;
use std::process::Output;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::Barrier;

type Answer = (StatusCode, String);

struct FakeServer {
    url: String,
    requests: Arc<Mutex<Vec<(HeaderMap, Value)>>>,
}

impl FakeServer {
    /// Holds each answer back until `together` requests are waiting.
    async fn start(
        together: usize,
        answer: impl Fn(&Value) -> Answer + Clone + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (seen, barrier) = (requests.clone(), Arc::new(Barrier::new(together)));
        let handler = move |headers: HeaderMap, Json(body): Json<Value>| async move {
            barrier.wait().await;
            seen.lock().unwrap().push((headers, body.clone()));
            answer(&body)
        };
        let app = Router::new().route("/v1/completions", post(handler));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async { axum::serve(listener, app).await });
        Self { url, requests }
    }
}

fn stream(events: impl IntoIterator<Item = Value>) -> Answer {
    let events: String = events
        .into_iter()
        .map(|e| format!("data: {e}\n\n"))
        .collect();
    (StatusCode::OK, events + "data: [DONE]\n\n")
}

fn token() -> Value {
    json!({"choices": [{"text": "a"}]})
}

fn usage(prompt: usize, completion: usize) -> Value {
    json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}})
}

fn obliging(request: &Value) -> Answer {
    let prompt = request["prompt"].as_array().unwrap().len();
    let completion = request["max_tokens"].as_u64().unwrap() as usize;
    stream(std::iter::repeat_n(token(), completion).chain([usage(prompt, completion)]))
}

async fn benchmark(url: &str, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_text-generation-benchmark"));
    command.env_remove("API_KEY").args(["--url", url]);
    command
        .args(flags.split_whitespace())
        .output()
        .await
        .unwrap()
}

fn stdout(output: Output) -> String {
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn assert_fails(output: Output, reason: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains(reason), "no {reason:?} in {stderr:?}");
    assert!(!output.status.success() && output.stdout.is_empty());
}

#[tokio::test]
async fn requests_are_greedy_streams_of_fresh_token_ids() {
    let server = FakeServer::start(1, obliging).await;
    let flags = "--concurrency 2 --output-tokens 5 --vocab-size 50 --model m --api-key secret";
    for suffix in ["", "/v1/"] {
        stdout(benchmark(&(server.url.clone() + suffix), flags).await);
    }

    let mut prompts = HashSet::new();
    for (headers, body) in server.requests.lock().unwrap().iter() {
        let prompt: Vec<u32> = serde_json::from_value(body["prompt"].clone()).unwrap();
        assert!(prompt.len() == 128 && prompt.iter().all(|&id| id < 50));
        assert_eq!(headers["authorization"], "Bearer secret");
        let expected = json!({
            "model": "m", "prompt": prompt, "max_tokens": 5, "temperature": 0, "ignore_eos": true,
            "stream": true, "stream_options": {"include_usage": true},
        });
        assert_eq!(*body, expected);
        prompts.insert(prompt);
    }
    assert_eq!(prompts.len(), 2 * (1 + 2 * 3));
}

#[tokio::test]
async fn the_prompts_of_a_row_share_a_prefix_that_no_other_row_has() {
    let server = FakeServer::start(1, obliging).await;
    stdout(benchmark(&server.url, "--concurrency 2,3 --shared-tokens 120").await);

    let distinct = |length| {
        let requests = server.requests.lock().unwrap();
        let prompts = requests
            .iter()
            .map(|(_, body)| body["prompt"].as_array().unwrap());
        prompts
            .map(|prompt| &prompt[..length])
            .collect::<HashSet<_>>()
            .len()
    };
    assert_eq!((distinct(120), distinct(128)), (1 + 2, 1 + 5 * 3));
    assert_fails(
        benchmark(&server.url, "--shared-tokens 129").await,
        "cannot be larger",
    );
}

#[tokio::test]
async fn a_sweep_reports_every_combination() {
    let server = FakeServer::start(1, obliging).await;
    let flags = "--concurrency 1,3 --input-tokens 7 --output-tokens 1,4 --requests 2";
    let json = stdout(benchmark(&server.url, &format!("{flags} --json")).await);
    let summaries: Vec<Value> = serde_json::from_str(&json).unwrap();
    let column = |name| Value::from_iter(summaries.iter().map(|summary| summary[name].clone()));
    assert_eq!(column("concurrency"), json!([1, 3, 1, 3]));
    assert_eq!(column("prompt_tokens"), json!([14, 42, 14, 42]));
    assert_eq!(column("completion_tokens"), json!([2, 6, 8, 24]));
    assert!(summaries[0]["inter_token_latency_ms"].is_null());
    assert!(summaries[2]["inter_token_latency_ms"]["p99"].is_number());

    let table = stdout(benchmark(&server.url, flags).await);
    let clients: Vec<_> = table
        .lines()
        .flat_map(|row| row.split_whitespace().next())
        .collect();
    assert_eq!(clients, ["clients", "1", "3", "1", "3"]);
}

#[tokio::test]
async fn clients_are_in_flight_together() {
    let server = FakeServer::start(8, obliging).await;
    stdout(benchmark(&server.url, "--concurrency 8 --warmup 0").await);
    assert_eq!(server.requests.lock().unwrap().len(), 8 * 3);
}

#[tokio::test]
async fn a_bad_reply_fails_the_run() {
    let failure = json!({"error": {"message": "out of memory"}});
    let cases = [
        (stream([token(), usage(4, 1)]), "generated 1 tokens, not 2"),
        (stream([token(), usage(5, 2)]), "5 prompt tokens, not 4"),
        (stream([token(), token()]), "without `usage`"),
        (stream([token(), failure]), "out of memory"),
        (stream([json!("hello")]), "not a completion chunk"),
        ((StatusCode::OK, token().to_string()), "support `stream`"),
        (
            (StatusCode::UNAUTHORIZED, "who?".into()),
            "(check --api-key): who?",
        ),
    ];
    for (answer, reason) in cases {
        let server = FakeServer::start(1, move |_| answer.clone()).await;
        let flags = "--input-tokens 4 --output-tokens 2 --warmup 0";
        assert_fails(benchmark(&server.url, flags).await, reason);
    }
}

#[tokio::test]
async fn bad_flags_are_refused_before_any_request() {
    let server = FakeServer::start(1, obliging).await;
    let url = &server.url;
    assert_fails(benchmark(url, "--concurrency 1,0").await, "--concurrency");
    for url in [
        url.replace("http://", ""),
        url.replace("http", "ftp"),
        format!("{url}/?a"),
    ] {
        assert_fails(benchmark(&url, "").await, "give one like http://");
    }
    assert!(server.requests.lock().unwrap().is_empty());
}

//! Requests that would cost far more than their size. They are refused before the work is done.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::chat::{TEMPLATE, start_with};
use crate::server::{HANG, Server, send};
use crate::stalled_clients::{self, head, response};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn objects(count: usize) -> String {
    format!("[{}]", vec![r#"{"":0}"#; count].join(","))
}

/// A chat with these further fields.
fn chat(fields: &str) -> String {
    format!(r#"{{"messages": [{{"role": "user", "content": "y"}}], "n": 4, {fields}}}"#)
}

async fn refusal(server: &Server, path: &str, body: &str) -> String {
    let (status, _, message) = send(server.json_request(path), body).await.error().await;
    assert_eq!(status, 422, "{message}");
    message
}

#[tokio::test]
async fn json_of_many_small_values_is_refused_wherever_it_is() {
    let server = start_with(TEMPLATE, "").await;
    let (many, some) = (objects(40_000), json!(objects(20_000)));
    let call = json!({"function": {"name": "f", "arguments": some}});
    let grammar = format!(
        r#"{{"inputs": "y", "parameters": {{"grammar": {{"type": "json", "value": {many}}}}}}}"#
    );
    for (path, body) in [
        (
            CHAT,
            chat(&format!(
                r#""response_format": {{"type": "json", "value": {{"x": {}}}}}"#,
                objects(280_000)
            )),
        ),
        (
            CHAT,
            chat(&format!(
                r#""response_format": {{"type": "json", "value": {}}}"#,
                json!(many)
            )),
        ),
        (
            CHAT,
            chat(&format!(r#""chat_template_kwargs": {{"x": {many}}}"#)),
        ),
        ("/chat_tokenize", chat(&format!(r#""tools": {many}"#))),
        (
            CHAT,
            json!({"messages": [{"role": "assistant", "tool_calls": [call, call]}]}).to_string(),
        ),
        ("/vertex", format!(r#"{{"instances": [{grammar}]}}"#)),
        ("/invocations", grammar),
    ] {
        let message = refusal(&server, path, &body).await;
        assert!(
            message.contains("more than 100000 JSON values"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn lists_of_numbers_are_judged_by_their_own_limits() {
    let server = Server::start("").await;
    let biases: Value = (0..60_000).map(|id| (id.to_string(), 1)).collect();
    for (body, cause) in [
        (json!({"prompt": vec![1; 200_000]}), "Given: 200000"),
        (json!({"prompt": vec![""; 200_000]}), "batch size of 4"),
        (json!({"prompt": [1, "a"]}), "`prompt`: expected a string"),
        (
            json!({"prompt": "y", "logit_bias": biases}),
            "not in the model's vocabulary",
        ),
    ] {
        let message = refusal(&server, COMPLETIONS, &body.to_string()).await;
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn no_long_field_is_copied_for_each_choice_or_echoed() {
    let server = start_with(TEMPLATE, "").await;
    let long = json!("é".repeat(300_000));
    let tool = format!(r#"{{"type": "function", "function": {{"name": {long}}}}}"#);
    let function = json!({"name": "f", "strict": true, "parameters": {"const": long}});
    let strict = json!({"type": "function", "function": function});
    for (fields, cause) in [
        (
            format!(r#""model": {long}"#),
            "`model` must have at most 1024 bytes",
        ),
        (
            format!(r#""stop": {long}"#),
            "`stop` must have at most 16384 bytes",
        ),
        (format!(r#""seed": {long}"#), "expected a JSON number"),
        (format!(r#""tool_choice": {long}"#), "not found"),
        (format!(r#""tools": [{strict}]"#), "the limit is 524288"),
        (format!(r#""tools": [{tool}, {tool}]"#), "Two tools"),
        (
            format!(r#""response_format": {{"type": "regex", "value": {long}}}"#),
            "the limit is 524288",
        ),
    ] {
        let message = refusal(&server, CHAT, &chat(&fields)).await;
        assert!(
            message.contains(cause) && message.chars().count() <= 2001,
            "{cause}"
        );
    }
}

#[tokio::test]
async fn tokenizing_stops_at_the_limit_but_not_for_truncate_or_tokenize() {
    let server = Server::start("").await;
    let (status, _, message) = (server.generate(&"a".repeat(1_900_000), json!({})).await)
        .error()
        .await;
    let counted = message.split_once("Given: ").unwrap().1.split(' ').next();
    assert!((2048..20_000).contains(&counted.unwrap().parse().unwrap()));
    assert!(status == 422 && message.contains("tokenizing stopped"));

    let text = "a b,".repeat(10_000) + "wx";
    let answer = server.generate(&text, json!({"truncate": 2})).await;
    assert_eq!(answer.json().await["generated_text"], "yz");
    assert_eq!(
        server.shard.last_admission().token_ids,
        b"wx".map(u32::from)
    );

    let tokens = server.post("/tokenize", json!({"inputs": text})).await;
    assert_eq!(tokens.headers["content-type"], "application/json");
    let token = |(start, byte): (usize, u8)| json!({"id": byte, "text": char::from(byte), "start": start, "stop": start + 1});
    assert!(tokens.json().await == Value::from_iter(text.bytes().enumerate().map(token)));
}

#[tokio::test]
async fn more_generations_than_could_ever_run_are_a_422() {
    let server = start_with(TEMPLATE, "--max-concurrent-requests 3").await;
    let twice = json!({"inputs": "y", "parameters": {"best_of": 2, "do_sample": true}});
    for (path, body) in [
        (CHAT, chat(r#""seed": 1"#)),
        (
            COMPLETIONS,
            json!({"prompt": ["x", "y"], "n": 2}).to_string(),
        ),
        ("/vertex", json!({"instances": [twice, twice]}).to_string()),
    ] {
        let message = refusal(&server, path, &body).await;
        assert!(message.contains("4 generations, but the server runs at most 3"));
    }
    // Vertex returns one choice of a chat, so it runs only that one.
    let body = format!(r#"{{"instances": [{}]}}"#, chat(r#""seed": 1"#));
    assert_eq!(
        send(server.json_request("/vertex"), &body).await.status,
        200
    );
}

#[tokio::test]
async fn unfinished_uploads_share_a_total_and_the_slowest_makes_room() {
    let flags =
        "--payload-limit 100000 --total-payload-limit 200000 --client-timeout-milliseconds 9999999";
    let server = Server::start(flags).await;
    let body = format!(r#"{{"inputs": "y"{}}}"#, " ".repeat(99_000));
    let head = head("/generate", body.len()).replace("host", "connection: close\r\nhost");
    let mut declared = stalled_clients::send(&server, &head).await;
    let unfinished = stalled_clients::send(&server, &(head + &body[1..])).await;
    // Large bodies leave room for small ones.
    assert_eq!(server.generate("y", json!({})).await.status, 200);

    // Two large ones do not fit, so this is refused until the first has been slow for a second.
    let accepted = async {
        loop {
            let reply = send(server.json_request("/generate"), &body).await;
            if reply.status == 200 {
                break;
            }
            assert_eq!(reply.headers["retry-after"], "1");
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(HANG, accepted).await.unwrap();
    let evicted = response(unfinished).await;
    assert!(evicted.starts_with("HTTP/1.1 429") && evicted.contains("--total-payload-limit"));

    // A length that is only declared takes nothing, so that upload was left alone.
    declared.write_all(body.as_bytes()).await.unwrap();
    assert!(response(declared).await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn biases_are_limited_over_all_choices() {
    let server = Server::start("--max-client-batch-size 3000 --max-concurrent-requests 3000").await;
    let biases: Value = (0..100).map(|id| (id.to_string(), 1)).collect();
    let body = json!({"prompt": "y", "n": 3000, "logit_bias": biases}).to_string();
    assert!(
        refusal(&server, COMPLETIONS, &body)
            .await
            .ends_with("<= 262144. Given: 300000")
    );
}

#[tokio::test]
async fn unread_token_lists_have_a_total_and_keep_no_generation_out() {
    let flags =
        "--payload-limit 20000 --total-payload-limit 40000 --client-timeout-milliseconds 9999999";
    let server = Server::start(flags).await;
    let body = json!({"inputs": "a".repeat(16_000)}).to_string();
    let request = head("/tokenize", body.len()) + &body;
    let (mut unread, mut status) = (Vec::new(), [0; 12]);
    while &status != b"HTTP/1.1 429" {
        assert!(unread.len() < 100);
        let mut connection = stalled_clients::send(&server, &request).await;
        connection.read_exact(&mut status).await.unwrap();
        unread.push(connection);
    }
    let large = json!({"inputs": "y", "padding": " ".repeat(19_000)});
    assert_eq!(server.post("/generate", large).await.status, 200);
}

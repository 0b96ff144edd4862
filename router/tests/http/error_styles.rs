//! Each API's errors, and the released routes' under each `--api-dialect`.

use serde_json::{Value, json};

use crate::chat::{TEMPLATE, start_with};
use crate::server::{Reply, Server, send};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// A body that `path` accepts, with these fields added.
fn body(path: &str, text: &str, fields: Value) -> Value {
    let mut body = match path {
        COMPLETIONS => json!({"prompt": text}),
        RESPONSES => json!({"input": text}),
        _ => json!({"messages": [{"role": "user", "content": text}], "max_tokens": 9}),
    };
    (body.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    body
}

/// The status, `type` and `code` of an error object, and its message.
async fn read(reply: Reply) -> (Value, String) {
    let (status, body) = (reply.status, reply.json().await);
    let error = &body["error"];
    let message = error["message"].as_str().unwrap().to_owned();
    (json!([status, error["type"], error["code"]]), message)
}

/// A failure at each stage of a request, from the route to the model.
async fn failures(server: &Server, path: &str) -> Vec<Value> {
    let keyed =
        |method, path: &str| (server.request(method, path)).header("authorization", "Bearer k");
    let post = || keyed("POST", path).header("content-type", "application/json");
    let text = |text: &str| body(path, text, json!({})).to_string();
    let mut errors = Vec::new();
    for (request, body) in [
        (server.json_request(path), text("a")),
        (keyed("GET", &format!("{path}/x")), String::new()),
        (keyed("GET", path), String::new()),
        (keyed("POST", path), text("a")),
        (post(), text(&"a".repeat(2000))),
        (post(), "{".to_owned()),
        (post(), "{}".to_owned()),
        (post(), text(&"a".repeat(100))),
        (post(), text("?")),
    ] {
        errors.push(read(send(request, &body).await).await.0);
    }
    errors
}

#[tokio::test]
async fn every_failure_has_its_api_s_status_and_object() {
    const INVALID: &str = "invalid_request_error";
    let openai = json!([
        [401, INVALID, "invalid_api_key"],
        [404, INVALID, null],
        [405, INVALID, null],
        [415, INVALID, null],
        [413, INVALID, null],
        [400, INVALID, null],
        [400, INVALID, null],
        [400, INVALID, "context_length_exceeded"],
        [500, "server_error", "server_error"],
    ]);
    let anthropic = json!([
        [401, "authentication_error", null],
        [404, "not_found_error", null],
        [405, INVALID, null],
        [415, INVALID, null],
        [413, "request_too_large", null],
        [400, INVALID, null],
        [400, INVALID, null],
        [400, INVALID, null],
        [500, "api_error", null],
    ]);
    for (dialect, paths) in [
        ("tgi", &[RESPONSES][..]),
        ("openai", &[RESPONSES, CHAT, COMPLETIONS]),
    ] {
        let flags = "--api-key k --payload-limit 1000 --max-total-tokens 64 --api-dialect";
        let server = start_with(TEMPLATE, &format!("{flags} {dialect}")).await;
        for path in paths {
            assert_eq!(json!(failures(&server, path).await), openai, "{path}");
        }
        assert_eq!(json!(failures(&server, MESSAGES).await), anthropic);
        let (status, error_type, _) = server.generate("a", json!({})).await.error().await;
        assert_eq!((status, error_type.as_str()), (401, "unauthorized"));
    }
}

#[tokio::test]
async fn a_message_has_the_client_s_own_field_names() {
    let server = start_with(TEMPLATE, "--api-dialect openai").await;
    let schema = json!({"type": "foo"});
    let format = json!({"type": "json_schema", "name": "n", "schema": schema});
    let tools = |parameters| json!([{"type": "function", "name": "f", "strict": true, "parameters": parameters}]);
    let any_object = json!({"format": {"type": "json_object"}});
    for (path, text, fields, field) in [
        (
            CHAT,
            "a",
            json!({"max_completion_tokens": 0}),
            "max_completion_tokens",
        ),
        (RESPONSES, "a", json!({"max_tokens": 0}), "max_tokens"),
        (
            CHAT,
            "a",
            json!({"response_format": {"type": "json_schema"}}),
            "response_format",
        ),
        (
            CHAT,
            "a",
            json!({"response_format": {"type": "regex", "value": "("}}),
            "response_format",
        ),
        (CHAT, "a", json!({"tool_choice": "required"}), "tool_choice"),
        (
            RESPONSES,
            "a",
            json!({"text": {"format": format}}),
            "text.format",
        ),
        (
            RESPONSES,
            "a",
            json!({"text": any_object, "tools": tools(&schema)}),
            "tools",
        ),
        (
            MESSAGES,
            "a",
            json!({"output_config": {"format": format}}),
            "output_config.format",
        ),
        (
            MESSAGES,
            "a",
            json!({"output_format": format}),
            "output_format",
        ),
        (CHAT, "a", json!({"max_tokens": 0}), "max_tokens"),
        (
            CHAT,
            "a",
            json!({"logprobs": true, "top_logprobs": 99}),
            "top_logprobs",
        ),
        (CHAT, "a", json!({"temperature": "hot"}), "temperature"),
        (CHAT, "", json!({}), "messages"),
        (COMPLETIONS, "", json!({}), "prompt"),
        (COMPLETIONS, "a", json!({"logprobs": 99}), "logprobs"),
        (
            RESPONSES,
            "a",
            json!({"max_output_tokens": 0}),
            "max_output_tokens",
        ),
        (RESPONSES, &"a".repeat(3000), json!({}), "input"),
        (
            MESSAGES,
            "a",
            json!({"stop_sequences": [""]}),
            "stop_sequences",
        ),
    ] {
        let error = server
            .post(path, body(path, text, fields))
            .await
            .json()
            .await["error"]
            .take();
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(&format!("`{field}`")), "{message}");
        assert_eq!(error["param"].as_str(), (path != MESSAGES).then_some(field));
    }
}

#[tokio::test]
async fn a_message_states_the_rule_of_the_client_s_own_api() {
    let server = start_with(TEMPLATE, "--max-total-tokens 64").await;
    for (path, fields, rule) in [
        (
            RESPONSES,
            json!({"top_p": 1.5}),
            "`top_p` must be >= 0.0 and <= 1.0",
        ),
        (
            RESPONSES,
            json!({"temperature": -1}),
            "`temperature` must be >= 0.0",
        ),
        (MESSAGES, json!({"top_k": -3}), "`top_k` must be >= -1"),
        (
            RESPONSES,
            json!({"min_tokens": 5000}),
            "`min_tokens` must be <= 63,",
        ),
        (
            RESPONSES,
            json!({"min_tokens": 4, "max_output_tokens": 3}),
            "`min_tokens` must be <= 3,",
        ),
        (
            RESPONSES,
            json!({"truncation": true}),
            "`truncation` must be a string",
        ),
        (
            MESSAGES,
            json!({"tool_choice": {"type": "any"}}),
            "`tool_choice` is `any`",
        ),
    ] {
        let (_, message) = read(server.post(path, body(path, "a", fields)).await).await;
        assert!(
            message.contains(rule) && !message.contains("max_tokens"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_long_prompt_is_refused_in_the_words_that_claude_code_matches() {
    let server = start_with(TEMPLATE, "--max-total-tokens 64").await;
    let ask = |length| server.post(MESSAGES, body(MESSAGES, &"a".repeat(length), json!({})));
    assert_eq!(ask(63).await.status, 200);
    let error = json!({
        "type": "invalid_request_error", "message": "prompt is too long: 64 tokens > 63 maximum",
    });
    assert_eq!(
        ask(64).await.json().await,
        json!({"type": "error", "error": error})
    );
    let (_, message) = read(ask(100_000).await).await;
    assert!(
        message.contains("tokens > 63 maximum (it has more"),
        "{message}"
    );
}

#[tokio::test]
async fn overload_invites_a_retry_and_is_logged_and_counted() {
    let flags = "--max-concurrent-requests 1 --api-dialect openai";
    let mut server = start_with(TEMPLATE, flags).await;
    server.shard.pause_after(0);
    let _running = server.stream("a", json!({})).await;
    for (path, expected) in [
        (
            CHAT,
            json!([429, "rate_limit_error", "rate_limit_exceeded"]),
        ),
        (MESSAGES, json!([529, "overloaded_error", null])),
    ] {
        let reply = server.post(path, body(path, "a", json!({}))).await;
        assert_eq!(reply.headers["retry-after"], "1");
        assert_eq!(read(reply).await.0, expected);
        let line = server.wait_for_record("Request").await;
        assert_eq!(
            json!([line["status"], line["cause"]]),
            json!([expected[0], "overloaded"])
        );
    }
    let metrics = server.get("/metrics").await.text().await;
    assert!(
        metrics.contains("tgi_request_failure{err=\"overloaded\"} 2\n"),
        "{metrics}"
    );
}

#[tokio::test]
async fn a_failure_ends_a_stream_with_its_api_s_event() {
    let server = start_with(TEMPLATE, "--api-dialect openai").await;
    let fail = |path| server.post(path, body(path, "?", json!({"stream": true})));
    let message = "Request failed during generation: the logits are NaN";
    let error =
        json!({"message": message, "type": "server_error", "param": null, "code": "server_error"});
    assert_eq!(
        fail(CHAT).await.events().await,
        [json!({"error": error}), json!("[DONE]")]
    );

    let events = fail(RESPONSES).await.named_events().await;
    let [_, _, raised, failed] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(
        [&raised["type"], &failed["type"]],
        ["error", "response.failed"]
    );
    assert_eq!(
        [&raised["error"], &failed["response"]["error"]],
        [&error; 2]
    );

    let events = fail(MESSAGES).await.named_events().await;
    let error = json!({"type": "api_error", "message": message});
    assert_eq!(events[1..], [json!({"type": "error", "error": error})]);
}

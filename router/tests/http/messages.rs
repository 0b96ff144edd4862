//! Anthropic's Messages API.

use serde_json::{Value, json};

use crate::chat::{TEMPLATE, start_with};
use crate::fake_shard::CONTEXT;
use crate::server::send;

const PATH: &str = "/v1/messages?beta=true";

fn asking(content: &str, mut body: Value) -> Value {
    body["messages"] = json!([{"role": "user", "content": content}]);
    body
}

#[tokio::test]
async fn a_message_is_the_same_streamed_or_not_and_says_why_it_stopped() {
    let server = start_with(TEMPLATE, "").await;
    // The second is more stop strings than TGI's dialect allows, and more tokens than the context.
    let stops = ["1", "2", "3", "4", "5", "xy"];
    for (mut body, text, reason, stop) in [
        (json!({"max_tokens": 2}), "vw", "max_tokens", None),
        (
            json!({"max_tokens": 32000, "stop_sequences": stops}),
            "vw",
            "stop_sequence",
            Some("xy"),
        ),
        (json!({"max_tokens": 9}), "vwxyz", "end_turn", None),
    ] {
        let answer = server
            .post(PATH, asking("u", body.clone()))
            .await
            .json()
            .await;
        assert_eq!(answer["content"], json!([{"type": "text", "text": text}]));
        assert_eq!(
            json!([answer["stop_reason"], answer["stop_sequence"]]),
            json!([reason, stop])
        );

        body["stream"] = true.into();
        let events = server
            .post(PATH, asking("u", body))
            .await
            .named_events()
            .await;
        let deltas = events.iter().flat_map(|of| of["delta"]["text"].as_str());
        assert_eq!(String::from_iter(deltas), text);
        let ending = &events[events.len() - 2];
        assert_eq!(
            ending["delta"],
            json!({"stop_reason": reason, "stop_sequence": stop})
        );
        assert_eq!(ending["usage"], answer["usage"]);
    }
}

#[tokio::test]
async fn max_tokens_is_lowered_to_what_the_prompt_leaves() {
    let server = start_with(TEMPLATE, "--max-total-tokens 16").await;
    let body = asking("0123456789", json!({"max_tokens": 100, "top_k": 3}));
    let answer = server.post(PATH, body).await.json().await;
    assert_eq!(answer["content"][0]["text"], "999999");
    assert_eq!(answer["stop_reason"], "max_tokens");
    assert_eq!(
        server.shard.last_admission().sampling.unwrap().top_k,
        Some(3)
    );
}

#[tokio::test]
async fn a_changing_billing_line_does_not_spoil_the_prefix_cache() {
    let server = start_with(TEMPLATE, "").await;
    for (hash, cached) in [("1fdf3", 0), ("6d579", 8)] {
        let system = json!([
            {"type": "text", "text": format!("x-anthropic-billing-header: cch={hash};")},
            {"type": "text", "text": "Be brief"},
        ]);
        let body = asking("xy", json!({"system": system, "max_tokens": 1}));
        let usage = server.post(PATH, body).await.json().await["usage"].take();
        assert_eq!(usage["cache_read_input_tokens"], cached);
        assert_eq!(usage["input_tokens"], 10 - cached);
    }
}

#[tokio::test]
async fn a_last_message_of_the_assistant_is_continued() {
    let template = "{% for message in messages %}{{ message.content }}.{% endfor %}";
    let server = start_with(template, "").await;
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "x"}]);
    let body = json!({"messages": messages, "max_tokens": 9});
    let answer = server.post(PATH, body).await.json().await;
    assert_eq!(answer["content"][0]["text"], "yz");
}

#[tokio::test]
async fn a_chosen_tool_is_called_and_a_hosted_one_is_logged() {
    let mut server = start_with(TEMPLATE, "").await;
    let schema = json!({
        "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": false,
    });
    let tools = json!([
        {"name": "f", "input_schema": schema},
        {"name": "g", "input_schema": schema},
        {"type": "web_search_20250305", "name": "web_search"},
    ]);
    let choice = json!({"type": "tool", "name": "g"});
    let body = json!({"tools": tools, "tool_choice": choice, "max_tokens": 200});
    let answer = server.post(PATH, asking("y", body)).await.json().await;
    let call = &answer["content"][0];
    assert_eq!(json!([call["name"], call["input"]]), json!(["g", {"x": 1}]));
    assert_eq!(answer["stop_reason"], "tool_use");
    let line = server.wait_for_log("/v1/messages does not know").await;
    assert!(line.contains("web_search_20250305"), "{line}");
}

#[tokio::test]
async fn tokens_are_counted_far_beyond_the_context() {
    let server = start_with(TEMPLATE, "").await;
    for length in [3, 40 * CONTEXT as usize] {
        let body = asking(&"a".repeat(length), json!({"system": "four"}));
        let reply = server
            .post("/v1/messages/count_tokens?beta=true", body)
            .await;
        assert_eq!(reply.json().await, json!({"input_tokens": length + 4}));
    }
}

#[tokio::test]
async fn either_header_may_have_the_key_and_the_probe_needs_none() {
    let server = start_with(TEMPLATE, "--api-key k").await;
    let body = asking("y", json!({"max_tokens": 1})).to_string();
    for (path, api_key, bearer, status) in [
        (PATH, "k", "Bearer other", 200),
        (PATH, "other", "Bearer k", 200),
        (PATH, "other", "k", 401),
        ("/v1/messages/count_tokens", "k", "", 200),
        ("/v1/chat/completions", "k", "", 401),
    ] {
        let request = server.json_request(path).header("x-api-key", api_key);
        let reply = send(request.header("authorization", bearer), &body).await;
        assert_eq!(reply.status, status, "{path} {api_key} {bearer}");
    }
    assert_eq!(send(server.request("HEAD", "/"), "").await.status, 200);
}

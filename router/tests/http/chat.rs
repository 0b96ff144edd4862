use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::completions::usage;
use crate::server::Server;

const PATH: &str = "/v1/chat/completions";

/// The prompt is the contents alone, so the model goes on from the last one.
pub const TEMPLATE: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

pub async fn start_with(template: &str, flags: &str) -> Server {
    let config = tempfile::NamedTempFile::new().unwrap();
    let content = json!({"eos_token": "</s>", "chat_template": template});
    std::fs::write(&config, content.to_string()).unwrap();
    let path = config.path().display();
    Server::start(&format!("--tokenizer-config-path {path} {flags}")).await
}

fn asking(content: &str, mut body: Value) -> Value {
    body["messages"] = json!([{"role": "user", "content": content}]);
    body
}

async fn chunks(server: &Server, path: &str, mut body: Value) -> Vec<Value> {
    body["stream"] = true.into();
    let mut chunks = server.post(path, body).await.events().await;
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    chunks
}

#[tokio::test]
async fn a_response_has_its_message_logprobs_and_usage() {
    let server = start_with(TEMPLATE, "").await;
    let body = json!({"model": "tgi", "logprobs": true, "top_logprobs": 1, "logit_bias": [0.5]});
    let response = server.post(PATH, asking("y", body)).await.json().await;
    let entry = |token: &str| {
        let mut entry = json!({"token": token, "logprob": -0.5, "bytes": token.as_bytes()});
        entry["top_logprobs"] = json!([entry]);
        entry
    };
    let choice = json!({
        "index": 0,
        "message": {"role": "assistant", "content": "z"},
        "logprobs": {"content": [entry("z"), entry("</s>")]},
        "finish_reason": "stop",
    });
    assert_eq!(response["choices"], json!([choice]));
    assert_eq!(response["usage"], usage(1, 2));
    assert_eq!(response["object"], "chat.completion");
    assert_eq!(response["model"], "alphabet");
}

#[tokio::test]
async fn a_stream_has_the_role_first_and_the_usage_last() {
    let server = start_with(TEMPLATE, "").await;
    let body = json!({"model": "mine", "stream_options": {"include_usage": true}});
    let chunks = chunks(&server, PATH, asking("x", body)).await;
    let part = |delta, reason: Option<&str>| json!([[{"index": 0, "delta": delta, "logprobs": null, "finish_reason": reason}], null]);
    let expected = [
        part(json!({"role": "assistant", "content": "y"}), None),
        part(json!({"content": "z"}), None),
        part(json!({"content": ""}), Some("stop")),
        json!([[], usage(1, 3)]),
    ];
    assert_eq!(chunks.len(), expected.len());
    for (chunk, expected) in chunks.iter().zip(expected) {
        assert_eq!(
            json!([chunk["choices"], chunk.get("usage").unwrap()]),
            expected
        );
        assert_eq!(chunk["id"], chunks[0]["id"]);
        assert_eq!(chunk["model"], "mine");
        assert_eq!(chunk["object"], "chat.completion.chunk");
    }
}

#[tokio::test]
async fn neither_route_emits_any_part_of_a_stop_string() {
    const OUTPUT: &str = "bcdefghijklmnopqrstuvwxyz";
    let server = start_with(TEMPLATE, "").await;
    // Runs of the output, half of which go wrong at their last letter.
    let stop = (0..12_usize, 1..5_usize, "#?")
        .prop_map(|(start, length, miss)| OUTPUT[start..][..length].to_owned() + &miss);
    let cases = (prop::collection::vec(stop, 1..4), 1..16_usize);
    let mut runner = TestRunner::deterministic();
    for _ in 0..64 {
        let (stops, max_tokens) = cases.new_tree(&mut runner).unwrap().current();
        let output = &OUTPUT[..max_tokens];
        let first = (stops.iter())
            .filter_map(|stop| output.find(stop).map(|start| (start + stop.len(), start)))
            .min();
        let expected = &output[..first.map_or(max_tokens, |(_, start)| start)];

        let body = asking(
            "a",
            json!({"prompt": "a", "stop": stops, "max_tokens": max_tokens}),
        );
        for (path, whole, delta) in [
            (PATH, "/message/content", "/delta/content"),
            ("/v1/completions", "/text", "/text"),
        ] {
            let text = |of: &Value, at| {
                of["choices"][0]
                    .pointer(at)
                    .unwrap()
                    .as_str()
                    .unwrap()
                    .to_owned()
            };
            let response = server.post(path, body.clone()).await.json().await;
            let chunks = chunks(&server, path, body.clone()).await;
            let streamed: String = chunks.iter().map(|chunk| text(chunk, delta)).collect();
            assert_eq!([text(&response, whole), streamed], [expected; 2], "{body}");
        }
    }
}

#[tokio::test]
async fn refusals_name_their_cause_before_any_stream() {
    let template = "{% if fail %}{{ raise_exception(fail) }}{% endif %}\
        {% for _ in range(copies | default(0)) %}{{ text }}{% endfor %}\
        {% for _ in range(work | default(0)) %}{% set _ = text + text %}{% endfor %}a";
    let server = start_with(template, "").await;
    let tool = json!({"type": "function", "function": {"name": "f"}});
    let of_strings = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": {"type": "string"}}});
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let text = "a".repeat(100_000);
    let validation = [
        (json!({"messages": []}), "`messages` cannot be empty"),
        (json!({"messages": [{"role": "user"}]}), "needs `content`"),
        (
            json!({"messages": [{"role": "user", "content": image}]}),
            "an image",
        ),
        (json!({"temperature": "hot"}), "temperature"),
        (
            json!({"response_format": {"type": "regex", "value": "("}}),
            "grammar is not valid",
        ),
        (
            json!({"response_format": {"type": "json_schema"}}),
            "must have a `schema`",
        ),
        (
            json!({"tools": [{"type": "function"}]}),
            "needs a `function`",
        ),
        (json!({"tools": [of_strings]}), "in the parameters of \"f\""),
    ];
    let of_tools = [
        (
            json!({"tools": [tool], "tool_choice": "g"}),
            "Tool error: Tool with name g not found",
        ),
        (json!({"tools": [tool, tool]}), "Two tools"),
        (json!({"tool_choice": "required"}), "no `tools`"),
    ];
    let of_template = [
        (json!({"fail": "no thanks"}), "no thanks"),
        (json!({"messages": []}), "cannot set `messages`"),
        (json!({"chat_template": "{{ 1 }}"}), "must name one of"),
        (
            json!({"copies": 100, "text": text}),
            "more than 8388608 bytes",
        ),
        (
            json!({"work": 10_000, "text": text}),
            "more than 10000000 steps",
        ),
    ]
    .map(|(variables, cause)| (json!({"chat_template_kwargs": variables}), cause));
    for (error_type, cases) in [
        ("validation", &validation[..]),
        ("tool_error", &of_tools),
        ("template_error", &of_template),
    ] {
        for (fields, cause) in cases {
            let mut body = asking("a", json!({"stream": true}));
            body.as_object_mut()
                .unwrap()
                .extend(fields.as_object().unwrap().clone());
            let (status, actual_type, message) = server.post(PATH, body).await.error().await;
            assert!(message.contains(cause), "{cause}: {message}");
            assert_eq!((status, actual_type.as_str()), (422, error_type), "{cause}");
        }
    }
}

#[tokio::test]
async fn a_model_without_a_usable_template_still_completes() {
    for (server, cause) in [
        (Server::start("").await, "has no chat template"),
        (start_with("{% if %}", "").await, "does not parse"),
    ] {
        let body = asking("y", json!({"prompt": "y"}));
        let (status, error_type, message) = server.post(PATH, body.clone()).await.error().await;
        assert_eq!((status, error_type.as_str()), (422, "template_error"));
        assert!(message.contains(cause), "{message}");
        assert_eq!(server.post("/v1/completions", body).await.status, 200);
    }
}

#[tokio::test]
async fn a_tool_call_is_the_same_streamed_or_not_and_one_cut_short_ends_by_length() {
    let server = start_with(TEMPLATE, "").await;
    let parameters = json!({"properties": {"x": {"const": 1}}, "required": ["x"]});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}]);
    // The fake model takes the lowest allowed id, so it writes every optional space.
    let head = r#"{"name": "f", "arguments": "#;
    for (max_tokens, arguments, reason) in [
        (100, r#"{ "x" : 1 }"#, "tool_calls"),
        (head.len() + 4, r#"{ "x"#, "length"),
    ] {
        let body = json!({"tools": tools, "tool_choice": "required", "max_tokens": max_tokens});
        let response = server
            .post(PATH, asking("y", body.clone()))
            .await
            .json()
            .await;
        let whole = &response["choices"][0];
        let function = json!({"name": "f", "arguments": arguments});
        assert_eq!(whole["message"]["content"], Value::Null);
        assert_eq!(whole["message"]["tool_calls"][0]["function"], function);
        assert_eq!(whole["finish_reason"], reason);

        let chunks = chunks(&server, PATH, asking("y", body)).await;
        let choices = Vec::from_iter(chunks.iter().map(|chunk| &chunk["choices"][0]));
        let calls = Vec::from_iter(choices.iter().map(|of| &of["delta"]["tool_calls"][0]));
        let fragments = calls
            .iter()
            .flat_map(|of| of["function"]["arguments"].as_str());
        assert_eq!(String::from_iter(fragments), arguments);
        assert_eq!(calls[0]["function"]["name"], "f");
        assert_eq!(calls[0]["id"].as_str().unwrap().len(), 9);
        assert!(calls[1..].iter().all(|call| call.get("id").is_none()));
        assert!(
            choices
                .iter()
                .all(|of| of["delta"].get("content").is_none())
        );
        assert_eq!(choices.last().unwrap()["finish_reason"], reason);
    }
}

#[tokio::test]
async fn tools_need_grammar_support() {
    let server = start_with(TEMPLATE, "--disable-grammar-support").await;
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let (_, _, message) = (server
        .post(PATH, asking("y", json!({"tools": tools})))
        .await)
        .error()
        .await;
    assert_eq!(message, "Input validation error: grammar is not supported");

    let body = json!({"tools": tools, "tool_choice": "none"});
    assert_eq!(server.post(PATH, asking("y", body)).await.status, 200);
    assert_eq!(server.shard.last_admission().token_ids, [u32::from(b'y')]);
}

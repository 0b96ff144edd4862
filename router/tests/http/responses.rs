//! OpenAI's Responses API.

use serde_json::{Value, json};

use crate::chat::{TEMPLATE, start_with};
use crate::server::{Server, send};

const PATH: &str = "/v1/responses";

fn last_prompt(server: &Server) -> String {
    let admission = server.shard.last_admission();
    let ids = &admission.token_ids[..admission.prompt_length as usize];
    ids.iter().map(|&id| char::from(id as u8)).collect()
}

#[tokio::test]
async fn a_response_is_the_same_streamed_or_not() {
    let server = start_with(TEMPLATE, "").await;
    for (max_tokens, text, status) in [(None, "xyz", "completed"), (Some(2), "xy", "incomplete")] {
        let mut body = json!({
            "input": "w", "max_output_tokens": max_tokens, "store": true, "top_logprobs": 2,
        });
        let whole = server.post(PATH, body.clone()).await.json().await;
        let part = &whole["output"][0]["content"][0];
        assert_eq!([&part["text"], &whole["status"]], [text, status]);
        assert_eq!(whole["store"], false);
        let logprobs = part["logprobs"].as_array().unwrap();
        let tokens = logprobs.iter().flat_map(|of| of["token"].as_str());
        assert_eq!(String::from_iter(tokens), text);
        assert_eq!(logprobs[0]["top_logprobs"][1]["token"], "y");

        body["stream"] = true.into();
        let events = server.post(PATH, body).await.named_events().await;
        let deltas = events.iter().flat_map(|of| of["delta"].as_str());
        assert_eq!(String::from_iter(deltas), text);
        let last = events.last().unwrap();
        assert_eq!(last["type"], format!("response.{status}"));
        assert_eq!(last["response"]["output"][0]["content"][0], *part);
        assert_eq!(last["response"]["usage"], whole["usage"]);
    }
}

#[tokio::test]
async fn only_an_unfinished_message_of_the_assistant_is_continued() {
    let template = "{% for message in messages %}{{ message.content }}.{% endfor %}\
        {% if add_generation_prompt %}y{% endif %}";
    let server = start_with(template, "").await;
    for (status, prompt) in [("completed", "a.x.y"), ("incomplete", "a.x")] {
        let last = json!({"role": "assistant", "content": "x", "status": status});
        let body = json!({"input": [{"role": "user", "content": "a"}, last]});
        assert_eq!(server.post(PATH, body).await.status, 200);
        assert_eq!(last_prompt(&server), prompt);
    }
}

#[tokio::test]
async fn a_custom_tool_is_held_to_its_regex_and_comes_back_in_its_namespace() {
    let mut server = start_with(TEMPLATE, "").await;
    let format = json!({"type": "grammar", "syntax": "regex", "definition": "ls\\n[0-9]{2}|pwd"});
    let shell = json!({"type": "custom", "name": "sh", "format": format});
    let namespace =
        json!({"type": "namespace", "name": "os", "description": "Unix", "tools": [shell]});
    let body = json!({
        "input": "y", "tools": [{"type": "web_search"}, namespace], "max_output_tokens": 200,
        "tool_choice": "required", "parallel_tool_calls": false,
    });
    let response = server.post(PATH, body).await.json().await;
    let call = &response["output"][0];
    let fields = ["type", "namespace", "name", "input", "status"].map(|name| &call[name]);
    assert_eq!(
        fields,
        ["custom_tool_call", "os", "sh", "ls\n00", "completed"]
    );
    assert_eq!(response["tools"], json!([namespace]));
    let prompt = last_prompt(&server);
    assert!(prompt.contains("Unix") && prompt.contains("must match this regular expression"));
    let line = server.wait_for_log("/v1/responses does not know").await;
    assert!(line.contains("web_search"), "{line}");
}

#[tokio::test]
async fn the_text_fits_its_format() {
    let server = start_with(TEMPLATE, "").await;
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 7}});
    let body = json!({"input": "y", "text": {"format": format}});
    let response = server.post(PATH, body).await.json().await;
    assert_eq!(response["output"][0]["content"][0]["text"], "7");
}

#[tokio::test]
async fn stored_state_and_media_are_refused_by_name() {
    let server = start_with(TEMPLATE, "").await;
    let image =
        json!([{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]);
    for (field, value, param, cause) in [
        (
            "previous_response_id",
            json!("resp_1"),
            Some("previous_response_id"),
            "stores none",
        ),
        (
            "conversation",
            json!({"id": "c"}),
            Some("conversation"),
            "stores none",
        ),
        ("prompt", json!({"id": "p"}), Some("prompt"), "stores none"),
        ("background", json!(true), Some("background"), "stores none"),
        (
            "input",
            json!([{"id": "msg_1"}]),
            Some("input"),
            "send the item itself",
        ),
        (
            "input",
            json!([{"type": "compaction"}]),
            Some("input[0]"),
            "compaction",
        ),
        ("input", json!([]), Some("input"), "`input` cannot be empty"),
        ("input", image, None, "an image"),
        (
            "tool_choice",
            json!({"type": "web_search"}),
            Some("tool_choice"),
            "hosted tools",
        ),
        ("n", json!(2), Some("n"), "<= 1. Given: 2"),
        ("n", json!(200), Some("n"), "<= 1. Given: 200"),
    ] {
        let mut body = json!({"input": "y", "stream": true});
        body[field] = value;
        let reply = server.post(PATH, body).await;
        assert_eq!(reply.status, 400, "{cause}");
        let error: Value = reply.json().await["error"].take();
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
        assert_eq!(error["param"].as_str(), param, "{error}");
    }
    for method in ["GET", "DELETE"] {
        let reply = send(server.request(method, "/v1/responses/resp_1"), "").await;
        assert_eq!(reply.status, 404);
        let message = reply.json().await["error"]["message"].to_string();
        assert!(message.contains("stores no responses"), "{message}");
    }
}

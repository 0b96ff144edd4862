//! Values of the fields that TGI ignores, which must not fail a request in its dialect.

use serde_json::{Value, json};

use crate::chat::{TEMPLATE, start_with};
use crate::fake_shard::CONTEXT;
use crate::server::Server;

const CHAT: &str = "/v1/chat/completions";

/// Each field, with a list of values that cannot be used. Completions have the first four.
fn unusable() -> Vec<(String, Value)> {
    let lists = json!({
        "top_k": ["40", -2, 1.5, 1_u32 << 31],
        "min_tokens": [-1, 3, CONTEXT],
        "min_p": ["0.1", -1, 2],
        "stop_token_ids": [[128009], [-1], 5, vec![1; 1025]],
        "thinking_token_budget": ["1", 1.5],
        "reasoning_effort": ["default", "", "HIGH", 1],
        "reasoning": [true, "auto", {"effort": "default"}],
        "truncation": [true, false, "none"],
        "functions": [[{"description": "x"}], [{"name": "f"}, {"name": "f"}], "f"],
        "function_call": [{}, {"name": "f"}, "required"],
    });
    let values = |(field, list): (&String, &Value)| {
        Vec::from_iter((list.as_array().unwrap().iter()).map(|of| (field.clone(), of.clone())))
    };
    lists.as_object().unwrap().iter().flat_map(values).collect()
}

fn asking(field: &str, value: Value) -> Value {
    json!({
        "messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "seed": 1, field: value,
    })
}

fn history(field: &str, value: Value) -> Value {
    let user = json!({"role": "user", "content": "a"});
    asking(
        "messages",
        json!([user, {"role": "assistant", "content": "b", field: value}, user]),
    )
}

/// The prompt and the sampling parameters that the shard gets.
async fn admitted(
    server: &Server,
    path: &str,
    mut body: Value,
) -> impl PartialEq + std::fmt::Debug + use<> {
    match path {
        "/v1/completions" => body["prompt"] = "a".into(),
        "/vertex" => body = json!({"instances": [body]}),
        _ => {}
    }
    let reply = server.post(path, body.clone()).await;
    let status = reply.status;
    assert_eq!(status, 200, "{path} {body}: {}", reply.text().await);
    let admission = server.shard.last_admission();
    (admission.token_ids, admission.sampling)
}

#[tokio::test]
async fn an_unusable_value_counts_as_absent_in_the_tgi_dialect() {
    let server = start_with(TEMPLATE, "").await;
    for path in [
        CHAT,
        "/v1/completions",
        "/invocations",
        "/vertex",
        "/chat_tokenize",
    ] {
        let plain = admitted(&server, path, asking("user", "a".into())).await;
        for (field, value) in unusable() {
            assert_eq!(admitted(&server, path, asking(&field, value)).await, plain);
        }
    }
    let plain = admitted(&server, CHAT, history("name", Value::Null)).await;
    for (field, value) in [
        ("reasoning", json!({"text": "x"})),
        ("reasoning", json!([{"text": "x"}])),
        ("refusal", json!(false)),
        ("function_call", json!({"name": 1})),
    ] {
        assert_eq!(admitted(&server, CHAT, history(field, value)).await, plain);
    }
}

#[tokio::test]
async fn only_the_unusable_values_are_dropped_and_each_field_is_logged_once() {
    let mut server = start_with(TEMPLATE, "").await;
    let mut body = asking("min_p", 0.5.into());
    for (field, value) in [("top_k", json!(-2)), ("truncation", json!(true))] {
        body[field] = value;
        assert_eq!(server.post(CHAT, body.clone()).await.status, 200);
        assert_eq!(
            server.shard.last_admission().sampling.unwrap().min_p,
            Some(0.5)
        );
    }
    body["min_tokens"] = (-1).into();
    body["temperature"] = (-1).into();
    let (_, _, message) = server.post(CHAT, body).await.error().await;
    assert_eq!(
        message,
        "Input validation error: `temperature` must be strictly positive"
    );
    for field in ["`top_k`", "`truncation`", "`min_tokens`"] {
        let line = server
            .wait_for_log("/v1/chat/completions cannot use a request's ")
            .await;
        assert!(line.starts_with(field), "{line}");
    }
}

#[tokio::test]
async fn an_unusable_value_is_refused_by_name_in_the_openai_dialect() {
    let server = start_with(TEMPLATE, "--api-dialect openai").await;
    for (field, value) in unusable() {
        let body = asking(&field, value);
        let error = server.post(CHAT, body.clone()).await.json().await["error"].take();
        assert!(
            error["param"].as_str().unwrap().starts_with(&field),
            "{error}"
        );
        let (status, _, message) = server.post("/invocations", body).await.error().await;
        assert_eq!(json!([status, message]), json!([422, error["message"]]));
        assert!(!message.contains("JSON"), "{message}");
    }
}

#[tokio::test]
async fn both_dialects_take_whole_floats_and_ignore_what_is_left_of_the_older_tools() {
    let tools = asking(
        "tools",
        json!([{"type": "function", "function": {"name": "f"}}]),
    );
    let with_tools = |field: &str, value| {
        let mut body = tools.clone();
        body[field] = value;
        body
    };
    let no_call = history("name", Value::Null);
    for flags in ["", "--api-dialect openai"] {
        let server = start_with(TEMPLATE, flags).await;
        for (body, same) in [
            (asking("top_k", 40.0.into()), &asking("top_k", 40.into())),
            (
                asking("min_tokens", 1.0.into()),
                &asking("min_tokens", 1.into()),
            ),
            (
                asking("stop_token_ids", json!([1.0])),
                &asking("stop_token_ids", json!([1])),
            ),
            (
                asking("thinking_token_budget", 1.0.into()),
                &asking("thinking_token_budget", 1.into()),
            ),
            (with_tools("functions", json!([{"name": "g"}])), &tools),
            (with_tools("function_call", "none".into()), &tools),
            (history("function_call", json!({})), &no_call),
            (
                history("function_call", json!({"name": "", "arguments": ""})),
                &no_call,
            ),
        ] {
            let expected = admitted(&server, CHAT, same.clone()).await;
            assert_eq!(admitted(&server, CHAT, body).await, expected);
        }
    }
}

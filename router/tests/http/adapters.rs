use serde_json::{Value, json};

use crate::fake_shard::State;
use crate::server::Server;

/// Each route, with a body that names `model` in the route's own way.
fn requests(model: Option<&str>) -> [(&'static str, Value); 3] {
    let parameters = json!({"adapter_id": model, "max_new_tokens": 1});
    let messages = json!([{"role": "user", "content": "a"}]);
    [
        (
            "/generate",
            json!({"inputs": "a", "parameters": parameters}),
        ),
        (
            "/v1/completions",
            json!({"model": model, "prompt": "a", "max_tokens": 1}),
        ),
        (
            "/v1/chat/completions",
            json!({"model": model, "messages": messages, "max_tokens": 1}),
        ),
    ]
}

async fn start(flags: &str) -> Server {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("config.json");
    let content = json!({"eos_token": "</s>", "chat_template": "{{ messages[0].content }}"});
    std::fs::write(&config, content.to_string()).unwrap();
    let flags = format!("--tokenizer-config-path {} {flags}", config.display());
    let state = State {
        adapters: vec!["sql".to_owned(), "org/poems".to_owned()],
        ..State::default()
    };
    Server::with_shard(state, &flags).await
}

#[tokio::test]
async fn every_route_chooses_an_adapter_by_name_and_openai_s_name_it() {
    let server = start("").await;
    for (model, number, reported) in [
        (Some("sql"), 1, "sql"),
        (None, 0, "alphabet"),
        (Some("org/poems"), 2, "org/poems"),
        (Some("tgi"), 0, "alphabet"),
        (Some("alphabet"), 0, "alphabet"),
    ] {
        for (path, body) in requests(model) {
            let reply = server.post(path, body).await;
            assert_eq!(reply.status, 200, "{path} {model:?}");
            assert_eq!(server.shard.last_admission().adapter, number);
            if path != "/generate" {
                assert_eq!(reply.json().await["model"], reported);
            }
        }
    }
    let models = server.get("/v1/models").await.json().await;
    let ids = models["data"].as_array().unwrap().iter();
    let ids: Vec<_> = ids.map(|model| model["id"].as_str().unwrap()).collect();
    assert_eq!(ids, ["alphabet", "sql", "org/poems"]);
}

#[tokio::test]
async fn an_unknown_name_is_refused_with_the_known_ones() {
    let server = start("").await;
    let message = "Input validation error: the adapter `SQL` is not loaded; \
                   choose `sql`, `org/poems`, or `alphabet` for the base model";
    for (path, body) in requests(Some("SQL")) {
        let error = server.post(path, body).await.error().await;
        assert_eq!(error, (422, "validation".to_owned(), message.to_owned()));
    }
}

#[tokio::test]
async fn an_unknown_name_is_a_404_in_openai_s_and_anthropic_s_errors() {
    let server = start("--api-dialect openai").await;
    let [_, _, (chat, body)] = requests(Some("other"));
    for (reply, field, value) in [
        (
            server.post(chat, body.clone()).await,
            "code",
            "model_not_found",
        ),
        (
            server.get("/v1/models/other").await,
            "code",
            "model_not_found",
        ),
        (
            server.post("/v1/messages", body).await,
            "type",
            "not_found_error",
        ),
    ] {
        assert_eq!(reply.status, 404);
        assert_eq!(reply.json().await["error"][field], value);
    }
}

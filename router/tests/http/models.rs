use serde_json::json;

use crate::fake_shard::{CONTEXT, FakeShard, State};
use crate::server::{Server, command};

async fn start(flags: &str) -> Server {
    let state = State {
        adapters: vec!["org/poems".to_owned()],
        ..State::default()
    };
    Server::with_shard(state, flags).await
}

#[tokio::test]
async fn a_model_is_found_by_any_of_its_names() {
    let server = start("--served-model-name /data/my-model").await;
    let listed = server.get("/v1/models").await.json().await["data"].take();
    assert_eq!(listed[0]["id"], "/data/my-model");
    assert_eq!(listed[0]["max_model_len"], CONTEXT);
    for (name, index) in [
        ("/data/my-model", 0),
        ("alphabet", 0),
        ("org/poems", 1),
        ("org%2Fpoems", 1),
    ] {
        let found = server.get(&format!("/v1/models/{name}")).await;
        assert_eq!(found.json().await, listed[index], "{name}");
    }
    for name in ["org", "%ff"] {
        let reply = server.get(&format!("/v1/models/{name}")).await;
        assert_eq!(reply.status, 404);
        assert!(reply.text().await.contains("GET /v1/models lists"));
    }
}

#[tokio::test]
async fn the_served_name_and_the_id_both_choose_the_base_model() {
    let server = start("--served-model-name mine").await;
    for model in [None, Some("mine"), Some("alphabet")] {
        let body = json!({"model": model, "prompt": "z"});
        let response = server.post("/v1/completions", body).await.json().await;
        assert_eq!(response["model"], "mine");
        assert_eq!(server.shard.last_admission().adapter, 0);
    }
    assert_eq!(
        server.get("/info").await.json().await["model_id"],
        "alphabet"
    );
}

#[tokio::test]
async fn the_served_name_cannot_hide_an_adapter() {
    let dir = tempfile::tempdir().unwrap();
    let shard = FakeShard::start(dir.path(), 1);
    (shard.state).send_modify(|state| state.adapters.push("sql".to_owned()));
    let output = command(dir.path(), "--served-model-name sql")
        .output()
        .await
        .unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stdout).contains("also an adapter's name"));
}

//! What the server tells its operator about requests.

use serde_json::json;

use crate::server::{HANG, Server, command};

#[tokio::test]
async fn each_generation_and_each_refusal_counts_once() {
    let server = Server::start("--max-concurrent-requests 2").await;
    let best_of = |count| json!({"best_of": count, "do_sample": true});
    server.generate("y", best_of(2)).await;
    server.stream("y", json!({})).await.events().await;
    server.post("/v1/completions", json!({"prompt": "y"})).await;

    server.generate("y", best_of(0)).await;
    server.stream("", json!({})).await.events().await;
    let chat = json!({"messages": [{"role": "user", "content": "y"}]});
    server.post("/v1/chat/completions", chat.clone()).await;
    server.generate("?", json!({})).await;
    // These two ask for no generation.
    server.post("/tokenize", json!({"inputs": "y"})).await;
    server.post("/chat_tokenize", chat).await;

    server.shard.pause_after(0);
    let leaver = server.stream("1", json!({})).await;
    server.generate("y", best_of(2)).await;
    drop(leaver);
    let once_it_has_left = async {
        loop {
            let metrics = server.get("/metrics").await.text().await;
            if metrics.contains(r#"tgi_request_failure{err="dropped"} 1"#) {
                break metrics;
            }
        }
    };
    let metrics = tokio::time::timeout(HANG, once_it_has_left).await.unwrap();
    for line in [
        "tgi_request_count 10",
        "tgi_request_success 4",
        r#"tgi_request_failure{err="validation"} 2"#,
        r#"tgi_request_failure{err="template"} 1"#,
        r#"tgi_request_failure{err="generation"} 1"#,
        r#"tgi_request_failure{err="overloaded"} 1"#,
        "tgi_request_duration_count 4",
        "tgi_request_generated_tokens_sum 8",
    ] {
        assert!(metrics.lines().any(|of| of == line), "{line}\n{metrics}");
    }
}

#[tokio::test]
async fn listening_beyond_loopback_without_a_key_is_warned_of() {
    // With no shard, the router ends before it opens the port.
    let dir = tempfile::tempdir().unwrap();
    for (hostname, flags, warns) in [
        ("0.0.0.0", "", true),
        ("0.0.0.0", "--api-key k", false),
        ("127.0.0.1", "", false),
    ] {
        let mut router = command(dir.path(), flags);
        let output = router.env("HOSTNAME", hostname).output().await.unwrap();
        let log = String::from_utf8(output.stdout).unwrap();
        assert_eq!(log.contains("set --api-key"), warns, "{log}");
    }
}

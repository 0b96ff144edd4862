//! Shards that come back with other files, or with less memory.

use std::collections::HashMap;

use serde_json::json;
use tokio::time::timeout;

use crate::fake_shard::State;
use crate::server::{HANG, Reply, Server};

const SMALL: &str = "--max-total-tokens 40";

/// A stream of 30 ones, which is paused after its third.
async fn paused_stream(server: &Server) -> Reply {
    server.shard.pause_after(3);
    let stream = server.stream("1", json!({"max_new_tokens": 30})).await;
    server.shard.wait_until_paused().await;
    stream
}

async fn assert_is_whole(stream: Reply) {
    let events = timeout(HANG, stream.events()).await.unwrap();
    assert_eq!(events.last().unwrap()["generated_text"], "1".repeat(30));
}

#[tokio::test]
async fn other_files_end_the_streams_and_the_router_with_the_cause() {
    let parts = ["weights", "tokenizer", "adapter sql"];
    for (part, digest) in [
        ("weights", Some("new")),
        ("tokenizer", Some("new")),
        ("adapter sql", None),
        ("config", Some("new")),
    ] {
        let state = State {
            fingerprints: HashMap::from(parts.map(|part| (part.into(), "old".into()))),
            ..State::default()
        };
        let mut server = Server::with_shard(state, SMALL).await;
        let stream = paused_stream(&server).await;
        server.shard.restart(|state| {
            state.fingerprints.remove(part);
            (state.fingerprints).extend(digest.map(|digest| (part.into(), digest.into())));
        });

        let cause = format!("changed on disk since the server started ({part})");
        let events = stream.events().await;
        assert_eq!(events.len(), 4);
        assert!(events[3]["error"].as_str().unwrap().contains(&cause));
        assert!(server.wait_for_log("Cannot go on").await.contains(&cause));
        assert_eq!(server.process.wait().await.unwrap().code(), Some(1));
    }
}

#[tokio::test]
async fn a_smaller_cache_that_holds_the_longest_request_is_used_as_it_is() {
    let server = Server::start(SMALL).await;
    let first = paused_stream(&server).await;
    let second = server.stream("1", json!({"max_new_tokens": 30})).await;
    server.shard.restart(|state| state.max_blocks = Some(10));
    assert_is_whole(first).await;
    assert_is_whole(second).await;
    let metrics = server.get("/metrics").await.text().await;
    assert!(metrics.contains("\ntgi_batch_max_total_tokens 40\n"));
    assert!(metrics.contains("\nshardline_recoveries 1\n"));
}

#[tokio::test]
async fn a_cache_that_is_too_small_is_never_used_and_requests_wait_for_memory() {
    let mut server = Server::start(SMALL).await;
    let stream = paused_stream(&server).await;
    server.shard.restart(|state| state.max_blocks = Some(3));
    let problem = server.wait_for_log("The restarted shards").await;
    assert!(problem.contains("12 tokens, but requests may have 40"));

    let mut state = server.shard.state.subscribe();
    let retried = state.wait_for(|state| state.warmups.len() >= 3);
    assert_eq!(timeout(HANG, retried).await.unwrap().unwrap().num_steps, 4);
    assert_eq!(server.get("/health").await.status, 503);

    (server.shard.state).send_modify(|state| state.max_blocks = None);
    assert_is_whole(stream).await;
    assert_eq!(server.get("/health").await.status, 200);
}

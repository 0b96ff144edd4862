//! What the router reports to a launcher. A file stands in for the pipe.

use std::fs;

use serde_json::{Value, json};

use crate::server::{Server, command_after};

#[tokio::test]
async fn readiness_and_a_fatal_error_are_reported_with_the_log_off() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("status");
    let setup = format!(
        "exec 3>'{}'; export SHARDLINE_STATUS_FD=3 LOG_LEVEL=off",
        path.display()
    );
    let report = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();

    Server::in_shell(&setup, "").await;
    assert_eq!(report(), json!("ready"));

    let mut without_shard = command_after(&setup, dir.path(), "");
    assert_eq!(without_shard.output().await.unwrap().status.code(), Some(1));
    let report = report();
    let cause = report["fatal"].as_str().unwrap();
    assert!(cause.contains("no shard answers"), "{cause}");
}

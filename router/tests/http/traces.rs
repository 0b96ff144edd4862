//! Collectors that are of no use. The integration tests have one that works.

use serde_json::json;
use tokio::net::TcpListener;

use crate::server::Server;

/// The spans that fill a batch, which is then sent at once. A request makes two.
const BATCH: usize = 512;

async fn generate(server: &Server, requests: usize) {
    for _ in 0..requests {
        let reply = server.generate("w", json!({})).await;
        assert_eq!(reply.json().await["generated_text"], "xyz");
    }
}

async fn collector_and_server() -> (TcpListener, Server) {
    let collector = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flags = format!("--otlp-endpoint {}", collector.local_addr().unwrap());
    (collector, Server::start(&flags).await)
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit() {
    let (collector, mut server) = collector_and_server().await;
    generate(&server, BATCH / 2).await;
    let _unanswered = collector.accept().await.unwrap();
    generate(&server, 1).await;

    server.signal("TERM").await;
    server.wait_for_log("The last traces were not sent").await;
    assert!(server.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_collector_that_hangs_up_is_reported() {
    let (collector, mut server) = collector_and_server().await;
    tokio::spawn(async move { while collector.accept().await.is_ok() {} });
    generate(&server, BATCH / 2).await;
    server.wait_for_log("Traces are being lost").await;
    generate(&server, 1).await;
}

#[tokio::test]
async fn an_endpoint_that_cannot_be_used_costs_only_the_traces() {
    generate(
        &Server::start("--otlp-endpoint https://127.0.0.1:1").await,
        1,
    )
    .await;
}

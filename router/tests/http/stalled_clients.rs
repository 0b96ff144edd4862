//! Clients that stop sending or reading. They are dropped, and never hold up a shutdown.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::server::{HANG, Server};

const SHORT_TIMEOUT: &str = "--client-timeout-milliseconds 500";
const LARGE_EVENTS: &str = "--max-top-n-tokens 20";

pub fn head(path: &str, content_length: usize) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n\
         content-length: {content_length}\r\n\r\n"
    )
}

pub async fn send(server: &Server, bytes: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut connection = (socket.connect(server.address.parse().unwrap()).await).unwrap();
    connection.write_all(bytes.as_bytes()).await.unwrap();
    connection
}

/// All that the server sends before it closes the connection.
pub async fn response(mut connection: TcpStream) -> String {
    let mut response = String::new();
    let read = timeout(HANG, connection.read_to_string(&mut response));
    read.await.unwrap().unwrap();
    response
}

/// Starts a stream that is larger than the buffers on its way, and reads only its first byte.
async fn never_read(server: &Server) -> TcpStream {
    let body = json!({"inputs": "1", "parameters": {"top_n_tokens": 20}}).to_string();
    let mut connection = send(server, &(head("/generate_stream", body.len()) + &body)).await;
    connection.read_u8().await.unwrap();
    connection
}

#[tokio::test]
async fn a_request_that_does_not_arrive_in_time_is_dropped() {
    let server = Server::start(&format!("{SHORT_TIMEOUT} --keep-alive-timeout 1")).await;
    let silent = send(&server, "").await;
    let half_a_head = send(&server, "POST /generate HTTP/1.1\r\nhost").await;
    let half_a_body = send(&server, &(head("/generate", 99) + "{")).await;

    assert_eq!(response(silent).await, "");
    assert_eq!(response(half_a_head).await, "");
    let refusal = response(half_a_body).await;
    assert!(refusal.starts_with("HTTP/1.1 408"), "{refusal}");
    assert!(refusal.ends_with(r#""error_type":"timeout"}"#), "{refusal}");
}

#[tokio::test]
async fn waiting_for_the_model_is_not_stalling() {
    let server = Server::start(&format!("{SHORT_TIMEOUT} --keep-alive-timeout 1")).await;
    server.shard.pause_after(0);
    let (reply, ()) = tokio::join!(server.generate("y", json!({})), async {
        // A connection that opens later is dropped, so the limit has passed.
        for _ in 0..2 {
            response(send(&server, "").await).await;
        }
        server.shard.resume();
    });
    assert_eq!(reply.json().await["generated_text"], "z");
}

#[tokio::test]
async fn a_request_that_is_too_large_gets_its_refusal_however_it_is_sent() {
    let server = Server::start("--payload-limit 64").await;
    let chunked = "POST /generate HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n\
                   transfer-encoding: chunked\r\n\r\n80\r\n";
    let long_header = format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(70_000));
    for (request, status) in [
        (head("/generate", 1 << 40), 413),
        (head("/generate", 8 << 20) + &" ".repeat(8 << 20), 413),
        (chunked.to_owned() + &" ".repeat(128) + "\r\n", 413),
        (long_header, 431),
    ] {
        let refusal = response(send(&server, &request).await).await;
        assert!(
            refusal.starts_with(&format!("HTTP/1.1 {status}")),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_reader_that_never_reads_loses_its_permit() {
    let flags = format!("{SHORT_TIMEOUT} {LARGE_EVENTS} --max-concurrent-requests 1");
    let server = Server::start(&flags).await;
    let stalled = never_read(&server).await;

    let place_is_free = async {
        while server.generate("y", json!({})).await.status == 429 {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(HANG, place_is_free).await.unwrap();
    let rest = response(stalled).await;
    assert!(rest.contains(r#""index":1,"#) && !rest.contains(r#""generated_text":""#));
}

#[tokio::test]
async fn no_stalled_client_holds_up_a_shutdown() {
    let flags = format!("{LARGE_EVENTS} --client-timeout-milliseconds 9999999");
    let mut server = Server::start(&flags).await;
    let _stalled = [
        send(&server, "").await,
        send(&server, "POST /generate HTTP/1.1\r\nhost").await,
        send(&server, &(head("/generate", 99) + "{")).await,
        never_read(&server).await,
    ];

    server.signal("TERM").await;
    let exit = timeout(HANG, server.process.wait()).await;
    assert!(exit.unwrap().unwrap().success());
}

#[tokio::test]
async fn an_idle_connection_outlasts_the_limit_on_a_stalled_one() {
    let server = Server::start(SHORT_TIMEOUT).await;
    let mut idle = send(&server, "GET /health HTTP/1.1\r\nhost: test\r\n\r\n").await;
    for _ in 0..2 {
        response(send(&server, &(head("/generate", 99) + "{")).await).await;
    }
    let again = b"GET /health HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n";
    idle.write_all(again).await.unwrap();
    assert_eq!(response(idle).await.matches("HTTP/1.1 200").count(), 2);
}

#[tokio::test]
async fn at_the_limit_on_open_files_waiting_clients_make_room_and_streams_stay() {
    let patient = "--keep-alive-timeout 9999 --client-timeout-milliseconds 9999999";
    let mut server = Server::in_shell("ulimit -Sn 32; ulimit -Hn 100", patient).await;
    server.shard.pause_after(0);
    let stream = server.stream("w", json!({})).await;
    let mut waiting = Vec::new();
    for bytes in [String::new(), head("/generate", 99) + "{"] {
        for _ in 0..110 {
            waiting.push(send(&server, &bytes).await);
        }
        let health = timeout(HANG, server.get("/health")).await;
        assert_eq!(health.unwrap().status, 200);
    }
    // There are this many only if the soft limit was raised, and 34 descriptors are kept back.
    server.wait_for_log("All 66 connections are in use").await;
    server.shard.resume();
    assert_eq!(stream.events().await[3]["generated_text"], "xyz");
}

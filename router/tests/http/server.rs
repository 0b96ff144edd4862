//! Starts a router, and talks to it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::request::Builder;
use axum::http::{HeaderMap, Request, Response};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::fake_shard::{FakeShard, State};

/// Only a server that waits for ever takes this long.
pub const HANG: Duration = Duration::from_secs(120);

pub struct Server {
    pub shard: FakeShard,
    pub process: Child,
    pub address: String,
    log: Lines<BufReader<ChildStdout>>,
    _dir: TempDir,
}

/// The router's command line, for a shard in `dir`.
pub fn command(dir: &Path, flags: &str) -> Command {
    command_after(":", dir, flags)
}

/// The same, in a shell that first runs `setup`.
pub fn command_after(setup: &str, dir: &Path, flags: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!(r#"{setup}; exec "$0" "$@""#)]);
    command.arg(env!("CARGO_BIN_EXE_text-generation-router"));
    command
        .env_clear()
        .env("HOSTNAME", "localhost")
        .env("PORT", "0")
        .env("MASTER_SHARD_UDS_PATH", dir.join("shard-0"));
    command.args(["--model-id", "alphabet", "--json-output"]);
    command.args(flags.split_whitespace()).kill_on_drop(true);
    command
}

impl Server {
    pub async fn start(flags: &str) -> Self {
        Self::with_steps_in_flight(1, flags).await
    }

    pub async fn with_steps_in_flight(steps: u32, flags: &str) -> Self {
        Self::launch(":", steps, State::default(), flags).await
    }

    pub async fn with_shard(state: State, flags: &str) -> Self {
        Self::launch(":", 1, state, flags).await
    }

    pub async fn in_shell(setup: &str, flags: &str) -> Self {
        Self::launch(setup, 1, State::default(), flags).await
    }

    async fn launch(setup: &str, steps: u32, state: State, flags: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let shard = FakeShard::start(dir.path(), steps);
        shard.state.send_replace(state);
        let mut process = command_after(setup, dir.path(), flags)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut server = Self {
            shard,
            process,
            address: String::new(),
            log,
            _dir: dir,
        };
        server.wait_for_log("Connected").await;
        server.address = server.wait_for_log("Listening on http://").await;
        server
    }

    /// Returns the rest of the next message that starts with `prefix`.
    pub async fn wait_for_log(&mut self, prefix: &str) -> String {
        let record = self.wait_for_record(prefix).await;
        record["message"].as_str().unwrap()[prefix.len()..].to_owned()
    }

    /// Returns the next line whose message starts with `prefix`.
    pub async fn wait_for_record(&mut self, prefix: &str) -> Value {
        loop {
            let line = self
                .log
                .next_line()
                .await
                .unwrap()
                .expect("the router is running");
            let record: Value = serde_json::from_str(&line).unwrap();
            if record["message"].as_str().unwrap().starts_with(prefix) {
                return record;
            }
        }
    }

    pub async fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id().unwrap());
        let status = Command::new("sh").args(["-c", &kill]).status().await;
        assert!(status.unwrap().success());
    }

    pub fn request(&self, method: &str, path: &str) -> Builder {
        Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
    }

    pub fn json_request(&self, path: &str) -> Builder {
        self.request("POST", path)
            .header("content-type", "application/json")
    }

    pub async fn get(&self, path: &str) -> Reply {
        send(self.request("GET", path), "").await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        send(self.json_request(path), &body.to_string()).await
    }

    pub async fn generate(&self, inputs: &str, parameters: Value) -> Reply {
        self.post(
            "/generate",
            json!({"inputs": inputs, "parameters": parameters}),
        )
        .await
    }

    /// Starts a native stream, and returns once the router has queued it.
    pub async fn stream(&self, inputs: &str, parameters: Value) -> Reply {
        self.post(
            "/generate_stream",
            json!({"inputs": inputs, "parameters": parameters}),
        )
        .await
    }
}

/// Returns when the headers have come.
pub async fn send(request: Builder, body: &str) -> Reply {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let response = client
        .request(request.body(Body::from(body.to_owned())).unwrap())
        .await;
    let (parts, body) = Response::into_parts(response.unwrap());
    Reply {
        status: parts.status.as_u16(),
        headers: parts.headers,
        body: Body::new(body),
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    body: Body,
}

impl Reply {
    pub async fn text(self) -> String {
        String::from_utf8(to_bytes(self.body, usize::MAX).await.unwrap().into()).unwrap()
    }

    pub async fn json(self) -> Value {
        serde_json::from_str(&self.text().await).unwrap()
    }

    /// The status, `error_type` and `error`.
    pub async fn error(self) -> (u16, String, String) {
        let (status, body) = (self.status, self.json().await);
        let field = |name| body[name].as_str().unwrap().to_owned();
        (status, field("error_type"), field("error"))
    }

    /// The data of every event, in a stream that names each event after its `type`.
    pub async fn named_events(self) -> Vec<Value> {
        assert_eq!(self.status, 200);
        let parse = |event: &str| {
            let (name, data) = event.split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
            data
        };
        (self.text().await.split_terminator("\n\n").map(parse)).collect()
    }

    /// The data of every event. What is not JSON becomes a string.
    pub async fn events(self) -> Vec<Value> {
        assert_eq!(self.status, 200);
        (self.text().await.split_terminator("\n\n"))
            .map(|event| event.strip_prefix("data: ").unwrap())
            .map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into()))
            .collect()
    }
}

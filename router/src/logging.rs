//! Sends the log to standard output, filtered by `LOG_LEVEL`, and spans to the OTLP collector.

use std::io::{IsTerminal, stdout};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use text_generation_common::LogWriter;
use tracing::warn;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::Args;
use crate::telemetry::traces::Traces;

/// The target of the lines that users' scripts wait for. No log level hides them.
pub const READY: &str = "ready";
/// How long the exit waits for a reader of standard output.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this sends the last traces and writes the last lines.
pub struct Logging {
    traces: Option<Traces>,
    writer: Arc<LogWriter>,
}

impl Drop for Logging {
    fn drop(&mut self) {
        drop(self.traces.take());
        self.writer.flush(FLUSH_TIMEOUT);
    }
}

/// Installs the global logger: text, or one flat JSON object per line. Traces are sent for as long
/// as the result is kept. An unusable setting is logged as a warning, and the server starts anyway.
pub fn init(args: &Args) -> Logging {
    let setting = std::env::var("LOG_LEVEL").unwrap_or_default();
    let (filter, bad_filter) = match filter(&setting) {
        Ok(filter) => (filter, None),
        Err(problem) => (EnvFilter::new("info"), Some(problem)),
    };
    let is_json = args.json_output;
    let writer = LogWriter::start(move |count| describe_gap(count, is_json));
    let writer = writer.expect("a new process has room for a descriptor and a thread");
    let layer = fmt::layer().with_writer(Arc::clone(&writer));
    let log = if is_json {
        let json = layer.json().flatten_event(true);
        json.with_current_span(false).with_span_list(false).boxed()
    } else {
        layer.with_ansi(stdout().is_terminal()).boxed()
    };
    let endpoint = args.otlp_endpoint.as_ref().filter(|url| !url.is_empty());
    let traces = endpoint.map(|url| Traces::start(url, &args.otlp_service_name));
    let subscriber = tracing_subscriber::registry()
        .with(traces.iter().flatten().next().map(Traces::layer))
        .with(log.with_filter(filter));
    // Unlike `init`, this ignores the `log` crate, through which the tokenizer logs prompts.
    tracing::subscriber::set_global_default(subscriber).expect("the log is set up once");

    if let Some(problem) = bad_filter {
        warn!("LOG_LEVEL={setting} is not a level or a filter ({problem}); using info");
    }
    let traces = traces.and_then(|traces| {
        (traces.inspect_err(|problem| warn!("No traces will be sent: {problem}"))).ok()
    });
    Logging { traces, writer }
}

/// The writer's own thread makes this line, so it cannot go through `tracing` and the full queue.
fn describe_gap(count: usize, is_json: bool) -> String {
    let message = format!("{count} log lines were dropped, because nothing read them");
    let time = jiff::Timestamp::now().to_string();
    let target = module_path!();
    if is_json {
        let fields =
            json!({"timestamp": time, "level": "WARN", "message": message, "target": target});
        format!("{fields}\n")
    } else {
        format!("{time}  WARN {target}: {message}\n")
    }
}

fn filter(setting: &str) -> Result<EnvFilter, impl std::error::Error + use<>> {
    let setting = if setting.is_empty() { "info" } else { setting };
    // A bare level applies only to this crate: at `debug`, the HTTP/2 library logs every frame.
    let scoped = |directive: &str| match directive.parse::<LevelFilter>() {
        Ok(level) => format!("{}={level}", env!("CARGO_CRATE_NAME")),
        Err(_) => directive.to_owned(),
    };
    let directives: Vec<_> = setting.split(',').map(scoped).collect();
    EnvFilter::try_new(format!("error,{},{READY}=info", directives.join(",")))
}

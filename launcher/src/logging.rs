//! One log on standard output for the launcher and its children, as text or as JSON lines.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anstream::adapter::strip_str;
use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use log::{Level, LevelFilter};
use serde_json::{Map, Value};
use text_generation_common::LogWriter;

const LAUNCHER: &str = "launcher";

/// How long the exit waits for a reader of standard output, and then of standard error.
const STDOUT_TIMEOUT: Duration = Duration::from_secs(3);
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);

static LOGGER: OnceLock<Logger> = OnceLock::new();

pub fn init(level: LevelFilter, json: bool) -> io::Result<FlushGuard> {
    let format = match AutoStream::choice(&io::stdout()) {
        _ if json => Format::Json,
        ColorChoice::Never => Format::Plain,
        _ => Format::Coloured,
    };
    let logger = Logger {
        format,
        writer: LogWriter::start(move |count| format.render(LAUNCHER, &LogLine::dropped(count)))?,
        last_line: Mutex::new(Instant::now()),
        last_own_line: Mutex::default(),
    };
    log::set_logger(LOGGER.get_or_init(|| logger)).expect("the log is set up once");
    log::set_max_level(level);
    Ok(FlushGuard)
}

/// Dropping this writes out the lines that still wait, unless nobody reads them.
pub struct FlushGuard;

impl Drop for FlushGuard {
    fn drop(&mut self) {
        let logger = logger();
        let unwritten = logger.writer.flush(STDOUT_TIMEOUT);
        if unwritten == 0 {
            return;
        }
        // The launcher's last line is the cause of the exit, so it is repeated on standard error.
        let notice = logger.format.render(LAUNCHER, &LogLine::dropped(unwritten));
        let text = notice + &lock(&logger.last_own_line);
        // Standard error may be the same full pipe, so this write is not waited for either.
        let (done, wait) = mpsc::channel();
        let write = move || done.send(io::stderr().write_all(text.as_bytes()));
        if thread::Builder::new().spawn(write).is_ok() {
            let _ = wait.recv_timeout(STDERR_TIMEOUT);
        }
    }
}

/// Logs a child's line. The child has already applied the log level.
pub fn relay(source: &str, line: &LogLine) {
    logger().write(source, line);
}

/// The time since the last line from any process.
pub fn time_since_last_line() -> Duration {
    lock(&logger().last_line).elapsed()
}

fn logger() -> &'static Logger {
    LOGGER.get().expect("the log is set up first")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder can panic")
}

/// A level for every process, and `target=level` filters that only the router understands.
#[derive(Clone)]
pub struct LogLevel {
    pub level: LevelFilter,
    filters: Vec<String>,
}

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut level, mut filters) = (LevelFilter::Info, Vec::new());
        for directive in text.split(',').map(str::trim) {
            if directive.contains('=') {
                filters.push(directive.to_owned());
            } else {
                level = parse_level(directive)
                    .ok_or("expected error, warn, info, debug, trace or TARGET=LEVEL")?
                    .to_level_filter();
            }
        }
        Ok(Self { level, filters })
    }
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.level.as_str().to_lowercase())?;
        self.filters
            .iter()
            .try_for_each(|filter| write!(f, ",{filter}"))
    }
}

/// Accepts Python's level names as well as Rust's.
fn parse_level(name: &str) -> Option<Level> {
    match name.to_lowercase().as_str() {
        "warning" => Some(Level::Warn),
        "critical" => Some(Level::Error),
        other => other.parse().ok(),
    }
}

pub struct LogLine {
    pub level: Level,
    pub message: String,
    /// The other keys of a child's JSON line.
    fields: Map<String, Value>,
}

impl LogLine {
    pub fn new(level: Level, message: String) -> Self {
        Self {
            level,
            message,
            fields: Map::new(),
        }
    }

    fn dropped(count: usize) -> Self {
        let message = format!(
            "Dropped {count} log lines that standard output did not take; \
             check the program or the disk that receives the log"
        );
        Self::new(Level::Warn, message)
    }

    /// Whether this is an error about the process itself, and not about one request.
    pub fn is_process_error(&self) -> bool {
        self.level == Level::Error && !self.fields.contains_key("request_id")
    }

    /// Reads what a child writes under `--json-output`.
    pub fn from_json(text: &str) -> Option<Self> {
        let mut fields: Map<String, Value> = serde_json::from_str(text).ok()?;
        let level = parse_level(fields.remove("level")?.as_str()?)?;
        let message = fields.remove("message")?.as_str()?.to_owned();
        fields.remove("timestamp");
        // Removing a key may have shuffled the rest.
        fields.sort_keys();
        Some(Self {
            level,
            message,
            fields,
        })
    }

    fn to_json(&self, timestamp: &str, source: &str) -> String {
        let mut object = self.fields.clone();
        object.insert("timestamp".into(), timestamp.into());
        object.insert("level".into(), self.level.as_str().into());
        object.insert("source".into(), source.into());
        object.insert("message".into(), self.message.as_str().into());
        Value::Object(object).to_string()
    }

    fn to_text(&self, timestamp: &str, source: &str) -> String {
        let Self {
            level,
            message,
            fields,
        } = self;
        let dim = Style::new().dimmed();
        let colour = match level {
            Level::Error => AnsiColor::Red,
            Level::Warn => AnsiColor::Yellow,
            Level::Info => AnsiColor::Green,
            Level::Debug | Level::Trace => AnsiColor::Blue,
        }
        .on_default();
        let mut text = format!(
            "{dim}{timestamp}{dim:#} {colour}{level:>5}{colour:#} {dim}{source:<8}{dim:#} {message}"
        );
        for (key, value) in fields.iter().filter(|(key, _)| *key != "target") {
            let _ = match value {
                Value::String(value) if is_one_word(value) => {
                    write!(text, " {dim}{key}={dim:#}{value}")
                }
                // A client chooses some values, and must not be able to forge a field or a line.
                Value::String(value) => write!(text, " {dim}{key}={dim:#}{value:?}"),
                value => write!(text, " {dim}{key}={dim:#}{value}"),
            };
        }
        text
    }
}

fn is_one_word(text: &str) -> bool {
    let is_special = |c: char| c.is_whitespace() || c.is_control() || c == '"';
    !text.is_empty() && !text.contains(is_special)
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Plain,
    Coloured,
}

impl Format {
    fn render(self, source: &str, line: &LogLine) -> String {
        let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let text = match self {
            Self::Json => line.to_json(&timestamp, source),
            Self::Plain => strip_str(&line.to_text(&timestamp, source)).to_string(),
            Self::Coloured => line.to_text(&timestamp, source),
        };
        text + "\n"
    }
}

struct Logger {
    format: Format,
    writer: Arc<LogWriter>,
    last_line: Mutex<Instant>,
    last_own_line: Mutex<String>,
}

impl Logger {
    fn write(&self, source: &str, line: &LogLine) {
        *lock(&self.last_line) = Instant::now();
        let text = self.format.render(source, line);
        let is_own = source == LAUNCHER;
        if is_own {
            lock(&self.last_own_line).clone_from(&text);
        }
        let is_important = is_own || line.is_process_error();
        self.writer.send(text, is_important);
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.write(
                LAUNCHER,
                &LogLine::new(record.level(), record.args().to_string()),
            );
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_level_always_gives_the_router_a_default() {
        let normalized = |text: &str| text.parse::<LogLevel>().map(|level| level.to_string());
        assert_eq!(normalized("WARNING").unwrap(), "warn");
        assert_eq!(normalized("h2=debug").unwrap(), "info,h2=debug");
        assert_eq!(normalized("h2=off, debug").unwrap(), "debug,h2=off");
        assert!(normalized("verbose").is_err());
    }

    #[test]
    fn a_text_line_keeps_a_childs_fields() {
        let json = r#"{"level":"WARN","message":"Slow","target":"http","ms":12,"route":"/info"}"#;
        let text = LogLine::from_json(json).unwrap().to_text("12:00", "router");
        let plain = strip_str(&text).to_string();
        assert_eq!(plain, "12:00  WARN router   Slow ms=12 route=/info");
    }

    #[test]
    fn other_json_is_not_a_log_line() {
        for text in [
            "[1]",
            r#"{"level":"INFO"}"#,
            r#"{"level":"LOUD","message":""}"#,
        ] {
            assert!(LogLine::from_json(text).is_none(), "{text}");
        }
    }
}

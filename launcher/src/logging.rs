//! One log on standard output for the launcher and its children, as text or as JSON lines.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anstyle::{AnsiColor, Style};
use log::{Level, LevelFilter};
use serde_json::{Map, Value};

static LOGGER: OnceLock<Logger> = OnceLock::new();

pub fn init(level: LevelFilter, json: bool) {
    let last_line = Mutex::new(Instant::now());
    log::set_logger(LOGGER.get_or_init(|| Logger { json, last_line }))
        .expect("the log is set up once");
    log::set_max_level(level);
}

/// Logs a child's line. The child has already applied the log level.
pub fn relay(source: &str, line: &Line) {
    logger().write(source, line);
}

/// The time since the last line from any process.
pub fn silence() -> Duration {
    logger().last_line().elapsed()
}

fn logger() -> &'static Logger {
    LOGGER.get().expect("the log is set up first")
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

/// Takes Python's names as well as Rust's.
fn parse_level(name: &str) -> Option<Level> {
    match name.to_lowercase().as_str() {
        "warning" => Some(Level::Warn),
        "critical" => Some(Level::Error),
        other => other.parse().ok(),
    }
}

pub struct Line {
    pub level: Level,
    pub message: String,
    /// The other keys of a child's JSON line.
    fields: Map<String, Value>,
}

impl Line {
    pub fn new(level: Level, message: String) -> Self {
        Self {
            level,
            message,
            fields: Map::new(),
        }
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
                Value::String(value) => write!(text, " {dim}{key}={dim:#}{value}"),
                value => write!(text, " {dim}{key}={dim:#}{value}"),
            };
        }
        text
    }
}

struct Logger {
    json: bool,
    last_line: Mutex<Instant>,
}

impl Logger {
    fn last_line(&self) -> MutexGuard<'_, Instant> {
        self.last_line.lock().expect("no holder can panic")
    }

    fn write(&self, source: &str, line: &Line) {
        *self.last_line() = Instant::now();
        let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let render = if self.json {
            Line::to_json
        } else {
            Line::to_text
        };
        let text = render(line, &timestamp, source);
        // anstream drops the colours unless this is a terminal. A closed log must not stop the
        // server, so the result is not looked at.
        let _ = writeln!(anstream::stdout(), "{text}");
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.write(
                "launcher",
                &Line::new(record.level(), record.args().to_string()),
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
        let text = Line::from_json(json).unwrap().to_text("12:00", "router");
        let plain = anstream::adapter::strip_str(&text).to_string();
        assert_eq!(plain, "12:00  WARN router   Slow ms=12 route=/info");
    }

    #[test]
    fn other_json_is_not_a_log_line() {
        for text in [
            "[1]",
            r#"{"level":"INFO"}"#,
            r#"{"level":"LOUD","message":""}"#,
        ] {
            assert!(Line::from_json(text).is_none(), "{text}");
        }
    }
}

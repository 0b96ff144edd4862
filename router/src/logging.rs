//! Logs on standard output, filtered by `LOG_LEVEL`.

use std::io::{IsTerminal, stdout};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// The target of the lines that the launcher and scripts wait for. No level hides them.
pub const READY: &str = "ready";

/// Installs the global logger: text, or one flat JSON object per line.
pub fn init(json: bool) {
    let setting = std::env::var("LOG_LEVEL").unwrap_or_default();
    let (filter, problem) = match filter(&setting) {
        Ok(filter) => (filter, None),
        Err(problem) => (EnvFilter::new("info"), Some(problem)),
    };
    let logger = tracing_subscriber::fmt().with_env_filter(filter);
    if json {
        logger.json().flatten_event(true).init();
    } else {
        logger.with_ansi(stdout().is_terminal()).init();
    }
    if let Some(problem) = problem {
        tracing::warn!("LOG_LEVEL={setting} is not a level or a filter ({problem}); using info");
    }
}

fn filter(setting: &str) -> Result<EnvFilter, impl std::error::Error + use<>> {
    let setting = if setting.is_empty() { "info" } else { setting };
    // A bare level is for our own lines: at `debug`, the HTTP/2 library logs every frame.
    let scoped = |directive: &str| match directive.parse::<LevelFilter>() {
        Ok(level) => format!("{}={level}", env!("CARGO_CRATE_NAME")),
        Err(_) => directive.to_owned(),
    };
    let directives: Vec<_> = setting.split(',').map(scoped).collect();
    EnvFilter::try_new(format!("error,{},{READY}=info", directives.join(",")))
}

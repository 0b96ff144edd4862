//! The status pipe, on which a child reports to the launcher with one JSON value per line.
//!
//! The pipe is separate from the log, so neither the log level nor a full log queue can hide a
//! report. `utils/status.py` is the Python writer.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// The environment variable that gives a child the file descriptor of its pipe.
pub const FD_VARIABLE: &str = "SHARDLINE_STATUS_FD";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The shard or the router accepts connections.
    Ready,
    /// The shard has loaded the model, and its interpreter still runs.
    Heartbeat,
    /// The download resolved each `ID@REVISION` to these commits.
    Commits(BTreeMap<String, String>),
    /// The child is about to exit because of this error.
    Fatal(String),
}

static PIPE: LazyLock<Option<File>> = LazyLock::new(|| {
    let fd = std::env::var(FD_VARIABLE).ok()?.parse().ok()?;
    // SAFETY: the launcher sets the variable to a descriptor that it left open for this purpose
    // alone. Nothing else in the process takes it, and a static is never dropped.
    Some(unsafe { File::from_raw_fd(fd) })
});

impl Status {
    /// Sends this to the launcher. It does nothing in a process that was started by hand.
    pub fn report(&self) {
        if let Some(mut pipe) = PIPE.as_ref() {
            let line = serde_json::to_string(self).expect("a status is JSON") + "\n";
            // The write fails only if the launcher is gone.
            pipe.write_all(line.as_bytes()).ok();
        }
    }
}

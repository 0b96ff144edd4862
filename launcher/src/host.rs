//! `--env`: the facts that a bug report needs.

use std::env::consts::{ARCH, OS};
use std::time::Duration;

use log::info;
use tokio::process::Command;

/// A faulty driver can hang `nvidia-smi`.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn log_facts() {
    let profile = if cfg!(debug_assertions) {
        "debug"
    } else {
        "release"
    };
    info!(
        "Build: version {}, {profile}, for {ARCH} {OS}",
        env!("CARGO_PKG_VERSION")
    );
    if let Ok(cores) = std::thread::available_parallelism() {
        info!("CPU cores available: {cores}");
    }
    info!(
        "GPUs: {}",
        gpus()
            .await
            .as_deref()
            .unwrap_or("none found by nvidia-smi")
    );
}

async fn gpus() -> Option<String> {
    let query = Command::new("nvidia-smi")
        .args([
            "--query-gpu=name,memory.total,driver_version",
            "--format=csv,noheader",
        ])
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(QUERY_TIMEOUT, query)
        .await
        .ok()?
        .ok()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    output
        .status
        .success()
        .then(|| listing.trim().replace('\n', "; "))
}

//! The machine's GPUs and resource limits.

use std::env;
use std::env::consts::{ARCH, OS};
use std::time::Duration;

use log::{info, warn};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use tokio::process::Command;

use crate::spawn::die_with_launcher;

/// A faulty driver can hang `nvidia-smi`.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// Logs the facts that a bug report needs, for `--env`.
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
    match query_gpus("name,memory.total,driver_version").await {
        gpus if gpus.is_empty() => info!("GPUs: none found by nvidia-smi"),
        gpus => info!("GPUs: {}", gpus.join("; ")),
    }
}

/// Each connection takes a file descriptor, and the usual soft limit is only 1,024. The children
/// inherit the raised limit.
pub fn raise_open_file_limit() {
    let files = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(files).and_then(|(_, hard)| setrlimit(files, hard, hard)) {
        warn!("Cannot raise the limit on open files: {error}. Raise it with `ulimit -n`");
    }
}

/// The `ulimit` flag and the MiB of each limit on memory that the children inherit.
pub fn memory_limits() -> Vec<(char, u64)> {
    let limit = |(flag, resource)| {
        let (soft, _) = getrlimit(resource).ok()?;
        (soft != RLIM_INFINITY).then_some((flag, soft >> 20))
    };
    let resources = [('v', Resource::RLIMIT_AS), ('d', Resource::RLIMIT_DATA)];
    resources.into_iter().filter_map(limit).collect()
}

/// How many GPUs a child can use.
pub async fn visible_gpus() -> usize {
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        return count_devices(&list);
    }
    // A container's runtime reads this variable. Its keywords (all, none, void) list no devices.
    match env::var("NVIDIA_VISIBLE_DEVICES").map(|list| count_devices(&list)) {
        Ok(count @ 1..) => count,
        _ => query_gpus("index").await.len(),
    }
}

/// The name of the first GPU that a child can use, such as `NVIDIA A10G`.
pub async fn first_gpu_name() -> Option<String> {
    let list = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0".into());
    let id = (count_devices(&list) > 0)
        .then(|| list.split(',').next())??
        .trim();
    query_gpus("index,uuid,name").await.iter().find_map(|gpu| {
        let (index, rest) = gpu.split_once(", ")?;
        let (uuid, name) = rest.split_once(", ")?;
        (index == id || uuid.starts_with(id)).then(|| name.to_owned())
    })
}

/// CUDA reads indices and UUIDs up to the first entry that is neither, such as -1.
fn count_devices(list: &str) -> usize {
    let is_device =
        |id: &&str| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    list.split(',').map(str::trim).take_while(is_device).count()
}

/// A line for each GPU, or none if `nvidia-smi` is absent or fails.
async fn query_gpus(fields: &str) -> Vec<String> {
    let mut query = Command::new("nvidia-smi");
    query
        .args([&format!("--query-gpu={fields}"), "--format=csv,noheader"])
        .kill_on_drop(true);
    die_with_launcher(&mut query);
    match tokio::time::timeout(QUERY_TIMEOUT, query.output()).await {
        Ok(Ok(output)) if output.status.success() => {
            let listing = String::from_utf8_lossy(&output.stdout);
            listing.lines().map(String::from).collect()
        }
        _ => Vec::new(),
    }
}

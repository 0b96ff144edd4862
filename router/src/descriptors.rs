//! How many connections the limit on open files leaves room for.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

/// These descriptors are for the event loop, the log, traces and reconnecting to shards.
const RESERVED: usize = 32;
/// A connection may hold a 64 KiB buffer, so there is a limit even where open files have none.
const USUAL_MAX_CONNECTIONS: usize = 4096;
/// Clients that are refused or idle need connections too.
const CONNECTIONS_PER_REQUEST: usize = 4;

/// Raises the soft limit on open files to the hard one, and returns how many clients may connect.
pub fn max_connections(max_concurrent_requests: usize, num_shards: usize) -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let raised = Rlimit {
        current: maximum,
        maximum,
    };
    if let Err(error) = setrlimit(Resource::Nofile, raised) {
        warn!("Cannot raise the limit on open files: {error}");
    }
    let limit = (getrlimit(Resource::Nofile).current).map_or(usize::MAX, |limit| limit as usize);
    let room = limit.saturating_sub(RESERVED + 2 * num_shards).max(1);
    let wanted = max_concurrent_requests.saturating_mul(CONNECTIONS_PER_REQUEST);
    if room < wanted {
        warn!(
            "The limit of {limit} open files leaves room for only {room} connections; \
             raise it with `ulimit -Hn`, or LimitNOFILE under systemd"
        );
    }
    room.min(wanted.max(USUAL_MAX_CONNECTIONS))
}

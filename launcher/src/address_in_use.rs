//! Waits for a port or a socket that an exiting process still holds.
//!
//! When a launcher is killed, its children die with it, but the kernel closes their sockets only
//! after it has freed their memory. A supervisor can start the next launcher before that.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use log::info;
use tokio::time::sleep;

/// Freeing memory takes about a tenth of a second for each gigabyte.
const TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Repeats `attempt` while it fails with `AddrInUse`, up to the timeout, and returns its last result.
pub async fn retry<T>(
    address: impl Display,
    mut attempt: impl AsyncFnMut() -> io::Result<T>,
) -> io::Result<T> {
    let is_in_use = |result: &io::Result<T>| {
        (result.as_ref()).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    };
    let start = Instant::now();
    let mut result = attempt().await;
    if is_in_use(&result) {
        let seconds = TIMEOUT.as_secs();
        info!("{address} is in use; waiting up to {seconds} s in case its owner is exiting");
    }
    while is_in_use(&result) && start.elapsed() < TIMEOUT {
        sleep(POLL_INTERVAL).await;
        result = attempt().await;
    }
    result
}

//! The signals that ask the launcher to stop.

use std::time::Duration;

use log::info;
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::sleep;

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hangup: unix::Signal,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hangup: unix::signal(SignalKind::hangup())?,
        })
    }

    pub async fn next(&mut self) {
        let signal = tokio::select! {
            _ = self.terminate.recv() => Signal::SIGTERM,
            _ = self.interrupt.recv() => Signal::SIGINT,
            _ = self.hangup.recv() => Signal::SIGHUP,
        };
        info!("Received {signal}; stopping");
    }

    /// Waits for `grace` or Ctrl-C, and says which it was.
    pub async fn out_of_patience(&mut self, grace: Duration) -> String {
        tokio::select! {
            () = sleep(grace) => format!("it is still running {} s after SIGTERM", grace.as_secs()),
            _ = self.interrupt.recv() => "interrupted while stopping".to_owned(),
        }
    }
}

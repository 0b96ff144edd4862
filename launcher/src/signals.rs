//! The signals that ask the launcher to stop.

use std::mem::MaybeUninit;
use std::time::Duration;
use std::{io, ptr};

use log::info;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::sleep;

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    /// There is no listener under `nohup`.
    hangup: Option<unix::Signal>,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let hangup = if is_ignored(Signal::SIGHUP)? {
            // The children inherit the mask, which protects even one that installs a handler.
            SigSet::from(Signal::SIGHUP).thread_block()?;
            None
        } else {
            Some(unix::signal(SignalKind::hangup())?)
        };
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hangup,
        })
    }

    pub async fn next(&mut self) {
        let signal = tokio::select! {
            _ = self.terminate.recv() => Signal::SIGTERM,
            _ = self.interrupt.recv() => Signal::SIGINT,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Signal::SIGHUP,
        };
        info!("Received {signal}; stopping");
    }

    /// Waits until `grace` has passed or Ctrl-C is pressed, and returns the reason for the log.
    pub async fn grace_period_end(&mut self, grace: Duration) -> String {
        tokio::select! {
            () = sleep(grace) => format!("it is still running {} s after SIGTERM", grace.as_secs()),
            _ = self.interrupt.recv() => "interrupted while stopping".to_owned(),
        }
    }
}

fn is_ignored(signal: Signal) -> io::Result<bool> {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action the call only writes the current one to `action`, which has
    // room for it. The struct is plain data, so any bytes that the call leaves zero are valid.
    let action = unsafe {
        Errno::result(libc::sigaction(
            signal as i32,
            ptr::null(),
            action.as_mut_ptr(),
        ))?;
        action.assume_init()
    };
    Ok(action.sa_sigaction == libc::SIG_IGN)
}

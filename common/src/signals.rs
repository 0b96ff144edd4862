//! The signals that ask the launcher or the router to stop.

use std::mem::MaybeUninit;
use std::{io, ptr};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals {
    terminate: Signal,
    pub interrupt: Signal,
    /// This is `None` if the process was started with SIGHUP ignored, as under `nohup`.
    pub hangup: Option<Signal>,
}

impl StopSignals {
    /// Installs the handlers at once, so that no signal is lost before the first wait.
    pub fn listen() -> io::Result<Self> {
        let hangup = (!is_sighup_ignored()).then(|| signal(SignalKind::hangup()));
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: hangup.transpose()?,
        })
    }

    /// Waits for any of the signals, and returns its name. Safe to cancel.
    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
            Some(()) = async { self.hangup.as_mut()?.recv().await } => "SIGHUP",
        }
    }
}

fn is_sighup_ignored() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action the call only writes the current one to `action`, which has
    // room for it. The struct is plain data, so any bytes that the call leaves zero are valid.
    unsafe {
        libc::sigaction(libc::SIGHUP, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

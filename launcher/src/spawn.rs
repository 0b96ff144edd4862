//! What a child process is given between fork and exec.

use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use text_generation_common::status;
use tokio::process::Command;

/// Gives the child the write end of its status pipe. The launcher's copy closes with `command`.
pub fn pass_status_pipe(command: &mut Command, pipe: PipeWriter) {
    command.env(status::FD_VARIABLE, pipe.as_raw_fd().to_string());
    let keep_open = move || -> io::Result<()> {
        // SAFETY: the closure owns the descriptor, and the call only clears its close-on-exec flag.
        Errno::result(unsafe { libc::fcntl(pipe.as_raw_fd(), libc::F_SETFD, 0) })?;
        Ok(())
    };
    // SAFETY: the closure makes one system call. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
}

/// Has the kernel kill the child when the launcher dies, even by SIGKILL.
#[cfg(target_os = "linux")]
pub fn die_with_launcher(command: &mut Command) {
    use nix::sys::{prctl, signal::Signal};
    use nix::unistd::Pid;

    let launcher = Pid::this();
    let request = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The launcher may have died before the request took effect.
        if Pid::parent() != launcher {
            return Err(Errno::ESRCH.into());
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes two system calls, prctl and getppid. It
    // neither allocates nor takes a lock.
    unsafe { command.pre_exec(request) };
}

#[cfg(not(target_os = "linux"))]
pub fn die_with_launcher(_: &mut Command) {}

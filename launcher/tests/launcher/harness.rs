//! Installs the launcher beside stand-in children, runs it, and reads its log.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

const ROLES: [&str; 3] = ["download", "shard", "router"];

/// A launcher that is about to be started.
pub struct Setup {
    command: Command,
    bin: TempDir,
    scratch: TempDir,
}

impl Setup {
    /// `flags` are split at spaces. The launcher sees none of this process's variables but PATH.
    pub fn new(flags: &str) -> Self {
        // A hard link, because the launcher would see through a symbolic one.
        let bin = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let launcher = bin.path().join("text-generation-launcher");
        fs::hard_link(env!("CARGO_BIN_EXE_text-generation-launcher"), &launcher).unwrap();
        let stand_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/launcher/stand_in.py");
        for program in ["text-generation-server", "text-generation-router"] {
            symlink(&stand_in, bin.path().join(program)).unwrap();
        }

        let scratch = TempDir::new().unwrap();
        let mut command = Command::new(launcher);
        command
            .args(flags.split_whitespace())
            .current_dir(scratch.path())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOSTNAME", "127.0.0.1")
            .env("PORT", "0")
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("TMPDIR", scratch.path())
            .env("STAND_IN_DIRECTORY", scratch.path());
        Self {
            command,
            bin,
            scratch,
        }
        // The tests themselves may run under `nohup`.
        .on_sighup(SigHandler::SigDfl)
    }

    /// Starts the launcher as `nohup` does.
    pub fn nohup(self) -> Self {
        self.on_sighup(SigHandler::SigIgn)
    }

    fn on_sighup(mut self, handler: SigHandler) -> Self {
        // SAFETY: the closure makes only system calls, and `handler` is never a function.
        unsafe {
            self.command.pre_exec(move || {
                signal(Signal::SIGHUP, handler)?;
                Ok(SigSet::from(Signal::SIGHUP).thread_unblock()?)
            });
        }
        self
    }

    pub fn open_file_limits(mut self, soft: u64, hard: u64) -> Self {
        let limit = move || Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?);
        // SAFETY: the closure makes one system call.
        unsafe { self.command.pre_exec(limit) };
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    /// Has the stand-in for `role` run this Python.
    pub fn script(self, role: &str, python: &str) -> Self {
        self.env(&format!("STAND_IN_{}", role.to_uppercase()), python)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.bin.path().join(name)
    }

    /// A path in the launcher's working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn start(self) -> Launch {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut launch = self.start_unread(writer.try_clone().unwrap(), writer);
        launch.read_from(reader);
        launch
    }

    /// Nothing reads the log until [`Launch::read_from`].
    pub fn start_unread(
        mut self,
        stdout: impl Into<OwnedFd>,
        stderr: impl Into<OwnedFd>,
    ) -> Launch {
        self.command
            .stdin(Stdio::null())
            .stdout(stdout.into())
            .stderr(stderr.into());
        Launch {
            process: self.command.process_group(0).spawn().unwrap(),
            lines: mpsc::channel().1,
            log: Vec::new(),
            _bin: self.bin,
            scratch: self.scratch,
        }
    }

    /// Starts it and waits until it serves.
    pub fn serve(self) -> Launch {
        let mut launch = self.start();
        launch.wait_for("Connected");
        launch
    }

    /// Expects a clean exit with status 1 before any child starts, and returns the last line.
    pub fn refusal(self) -> String {
        let mut launch = self.start();
        let last_line = launch.finish(1);
        assert!(
            launch.try_child("download").is_none(),
            "the download started"
        );
        last_line
    }
}

/// A launcher that has been started.
pub struct Launch {
    process: Child,
    lines: Receiver<String>,
    /// The lines read so far.
    pub log: Vec<String>,
    _bin: TempDir,
    scratch: TempDir,
}

impl Launch {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn read_from(&mut self, reader: impl Read + Send + 'static) {
        let (sender, lines) = mpsc::channel();
        self.lines = lines;
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
    }

    /// A path in the launcher's working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Lets a stand-in past its `wait_for(name)`.
    pub fn release(&self, name: &str) {
        fs::write(self.file(name), "").unwrap();
    }

    pub fn wait_for(&mut self, text: &str) {
        self.wait_for_count(text, 1);
    }

    pub fn wait_for_count(&mut self, text: &str, count: usize) {
        let mut found = self.count(text);
        while found < count {
            assert!(
                self.read_line(),
                "the log ended without `{text}`: {:#?}",
                self.log
            );
            found += usize::from(self.log.last().is_some_and(|line| line.contains(text)));
        }
    }

    /// How many lines contain `text`.
    pub fn count(&self, text: &str) -> usize {
        self.log.iter().filter(|line| line.contains(text)).count()
    }

    /// The first line that contains `text`, and its number.
    pub fn find(&self, text: &str) -> (usize, &str) {
        let found = self.log.iter().position(|line| line.contains(text));
        let number = found.unwrap_or_else(|| panic!("no `{text}` in {:#?}", self.log));
        (number, &self.log[number])
    }

    /// Expects an exit with `code` that leaves no child and no socket, and returns the last line.
    pub fn finish(&mut self, code: i32) -> String {
        while self.read_line() {}
        assert_eq!(
            self.process.wait().unwrap().code(),
            Some(code),
            "{:#?}",
            self.log
        );
        for child in ROLES.iter().filter_map(|role| self.try_child(role)) {
            assert!(!is_running(child.pid), "{} is still running", child.program);
        }
        for entry in fs::read_dir(self.scratch.path()).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(!name.starts_with("shardline-"), "{name} was left behind");
        }
        self.log.last().cloned().unwrap_or_default()
    }

    /// How the stand-in for `role` was started.
    pub fn child(&self, role: &str) -> Started {
        self.try_child(role)
            .unwrap_or_else(|| panic!("no {role} was started"))
    }

    pub fn try_child(&self, role: &str) -> Option<Started> {
        let record = fs::read(self.scratch.path().join(format!("{role}.json"))).ok()?;
        let mut record: Value = serde_json::from_slice(&record).unwrap();
        let argv: Vec<String> = serde_json::from_value(record["argv"].take()).unwrap();
        Some(Started {
            pid: Pid::from_raw(serde_json::from_value(record["pid"].take()).unwrap()),
            program: argv[0].clone(),
            arguments: argv[1..].join(" "),
            env: record["env"].take(),
        })
    }

    fn read_line(&mut self) -> bool {
        match self.lines.recv_timeout(TIMEOUT) {
            Ok(line) => self.log.push(line),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("the launcher hangs: {:#?}", self.log),
        }
        true
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub struct Started {
    pub pid: Pid,
    pub program: String,
    pub arguments: String,
    pub env: Value,
}

impl Started {
    /// The word after `flag`.
    pub fn option(&self, flag: &str) -> Option<&str> {
        self.arguments
            .split(' ')
            .skip_while(|word| *word != flag)
            .nth(1)
    }
}

/// One flag in `--help`.
pub struct HelpEntry {
    pub heading: String,
    pub flag: String,
    pub short: Option<String>,
    pub value_name: Option<String>,
    /// The description, followed by notes such as `[default: 1]`.
    pub text: String,
}

impl HelpEntry {
    pub fn note(&self, label: &str) -> Option<&str> {
        let (_, rest) = self.text.split_once(&format!("[{label}: "))?;
        rest.split(']').next()
    }
}

/// Every flag in `--help` but `--help` and `--version`.
pub fn help() -> Vec<HelpEntry> {
    let mut launch = Setup::new("--help").start();
    launch.finish(0);
    let (mut entries, mut heading) = (Vec::<HelpEntry>::new(), "");
    for line in &launch.log {
        if !line.starts_with(' ') {
            heading = line.trim_end_matches(':');
        } else if line.find("--") == Some(6) {
            // The description starts on this line or on the next.
            let (usage, text) = line[6..].split_once("  ").unwrap_or((&line[6..], ""));
            let mut words = usage.split(' ');
            entries.push(HelpEntry {
                heading: heading.into(),
                flag: words.next().unwrap().into(),
                short: line[..6].trim().strip_suffix(',').map(String::from),
                value_name: words
                    .next()
                    .map(|name| name.trim_matches(['<', '>']).into()),
                text: text.trim().into(),
            });
        } else {
            entries.last_mut().unwrap().text.push_str(line.trim());
        }
    }
    assert!(entries.len() > 50, "{:#?}", launch.log);
    entries.retain(|entry| entry.flag != "--help" && entry.flag != "--version");
    entries
}

/// The environment variable that stands for `flag`.
pub fn variable(flag: &str) -> String {
    flag.trim_start_matches('-')
        .to_uppercase()
        .replace('-', "_")
}

/// A zombie has ended, even if nothing has collected it.
pub fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "it never came true");
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in `{text}`");
}

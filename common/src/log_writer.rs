//! Writes the log to standard output from a thread of its own.
//!
//! A write to a full pipe or a paused terminal blocks. The event loop must not block with it, so
//! lines wait in a bounded queue and the excess is dropped. tracing-appender does the same, but
//! blocks on a full pipe at exit.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

/// How many bytes of ordinary lines may wait. Important lines may take as much again.
const CAPACITY: usize = 4 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const NO_PANIC: &str = "no holder of the lock can panic";

#[derive(Debug, PartialEq)]
enum Entry {
    Line(String),
    /// This many lines were dropped here.
    Gap(usize),
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// The lines that the writer has not finished with, dropped ones included.
    unwritten: usize,
}

impl Queue {
    fn push(&mut self, line: String, is_important: bool) {
        self.unwritten += 1;
        match self.entries.back_mut() {
            _ if is_important && self.bytes < 2 * CAPACITY => self.keep(line),
            // A gap lasts until the queue is half empty, so that there are few gaps.
            Some(Entry::Gap(count)) if self.bytes > CAPACITY / 2 => *count += 1,
            _ if self.bytes >= CAPACITY => self.entries.push_back(Entry::Gap(1)),
            _ => self.keep(line),
        }
    }

    fn keep(&mut self, line: String) {
        self.bytes += line.len();
        self.entries.push_back(Entry::Line(line));
    }

    fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        if let Entry::Line(line) = &entry {
            self.bytes -= line.len();
        }
        Some(entry)
    }
}

#[derive(Default)]
pub struct LogWriter {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl LogWriter {
    /// `describe_gap` makes the line that stands in for a number of dropped ones.
    pub fn start(describe_gap: impl Fn(usize) -> String + Send + 'static) -> io::Result<Arc<Self>> {
        // A `File` is unbuffered, so a write says exactly how much of a line went out.
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let writer = Arc::new(Self::default());
        let for_thread = Arc::clone(&writer);
        thread::Builder::new()
            .spawn(move || for_thread.write_forever(Blocking(stdout), describe_gap))?;
        Ok(writer)
    }

    /// Never waits for the reader. `line` includes its newline.
    pub fn send(&self, line: String, is_important: bool) {
        self.queue().push(line, is_important);
        self.changed.notify_all();
    }

    /// Waits until everything is written, or for `timeout`. Returns how many lines were not.
    pub fn flush(&self, timeout: Duration) -> usize {
        let is_busy = |queue: &mut Queue| queue.unwritten > 0;
        let waited = (self.changed).wait_timeout_while(self.queue(), timeout, is_busy);
        waited.expect(NO_PANIC).0.unwritten
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect(NO_PANIC)
    }

    fn next(&self) -> Entry {
        let mut queue = self.queue();
        loop {
            match queue.pop() {
                Some(entry) => return entry,
                None => queue = self.changed.wait(queue).expect(NO_PANIC),
            }
        }
    }

    /// A closed pipe or a full disk must not stop the server, so a failed write is one more gap.
    fn write_forever(&self, mut stdout: impl Write, describe_gap: impl Fn(usize) -> String) {
        let mut write = |text: &str| stdout.write_all(text.as_bytes()).is_ok();
        let mut dropped = 0;
        loop {
            let (line, count) = match self.next() {
                Entry::Line(line) => (Some(line), 1),
                Entry::Gap(count) => {
                    dropped += count;
                    (None, count)
                }
            };
            if dropped > 0 && write(&describe_gap(dropped)) {
                dropped = 0;
            }
            if line.is_some_and(|line| !write(&line)) {
                dropped += 1;
            }
            self.queue().unwritten -= count;
            self.changed.notify_all();
        }
    }
}

/// Each call of `write` must be one whole line, as it is from tracing's formatter.
impl Write for &LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.send(String::from_utf8_lossy(line).into_owned(), false);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks even if the parent made the pipe non-blocking, so that no line is cut short.
struct Blocking(File);

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    thread::sleep(RETRY_INTERVAL)
                }
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn important_lines_outlast_the_others_but_are_bounded_too() {
        let (mut queue, long) = (Queue::default(), "x".repeat(CAPACITY));
        for is_important in [false, false, false, true, true, false] {
            queue.push(long.clone(), is_important);
        }
        let gaps: Vec<_> = std::iter::from_fn(|| queue.pop())
            .map(|entry| match entry {
                Entry::Line(_) => None,
                Entry::Gap(count) => Some(count),
            })
            .collect();
        assert_eq!(gaps, [None, Some(2), None, Some(2)]);

        queue.push("again".into(), false);
        assert_eq!(queue.pop(), Some(Entry::Line("again".into())));
    }
}

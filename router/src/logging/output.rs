//! Writes the log from a thread of its own, because a write to a full pipe would block the event
//! loop. tracing-appender does the same, but blocks on that pipe at exit.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

const MAX_WAITING_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const NO_PANIC: &str = "no holder of the lock can panic";

pub struct Output {
    lines: SyncSender<Vec<u8>>,
    num_dropped: AtomicUsize,
    num_unwritten: Mutex<usize>,
    written: Condvar,
}

impl Output {
    pub fn start() -> Arc<Self> {
        let (lines, queue) = mpsc::sync_channel(MAX_WAITING_LINES);
        let output = Arc::new(Self {
            lines,
            num_dropped: AtomicUsize::new(0),
            num_unwritten: Mutex::new(0),
            written: Condvar::new(),
        });
        let writer = Arc::clone(&output);
        std::thread::spawn(move || writer.write_forever(queue));
        output
    }

    /// Waits until every line is written, unless nobody reads them.
    pub fn flush(&self) {
        let unwritten = self.num_unwritten.lock().expect(NO_PANIC);
        drop((self.written).wait_timeout_while(unwritten, FLUSH_TIMEOUT, |count| *count > 0));
    }

    fn write_forever(&self, queue: Receiver<Vec<u8>>) {
        for line in queue {
            // A closed pipe must not stop the server, and there is nowhere to report it.
            io::stdout().write_all(&line).ok();
            let mut unwritten = self.num_unwritten.lock().expect(NO_PANIC);
            *unwritten -= 1;
            if *unwritten == 0 {
                drop(unwritten);
                if let count @ 1.. = self.num_dropped.swap(0, Ordering::Relaxed) {
                    tracing::warn!("{count} log lines were dropped, because nothing read them");
                }
                self.written.notify_all();
            }
        }
    }
}

/// The formatter writes a whole line in each call.
impl Write for &Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut unwritten = self.num_unwritten.lock().expect(NO_PANIC);
        match self.lines.try_send(line.to_vec()) {
            Ok(()) => *unwritten += 1,
            Err(_) => drop(self.num_dropped.fetch_add(1, Ordering::Relaxed)),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

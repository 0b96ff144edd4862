//! Slow work on text, kept off the thread that carries every stream.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::RequestError;

/// A number of threads, and a bounded line of jobs for them.
pub struct Workers {
    threads: Arc<Semaphore>,
    line: Semaphore,
}

impl Workers {
    pub fn new(num_threads: usize, max_waiting: usize) -> Self {
        Self {
            threads: Arc::new(Semaphore::new(num_threads)),
            line: Semaphore::new(max_waiting),
        }
    }

    /// A job whose caller leaves before its turn never runs. One that panics fails its request.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, RequestError> {
        let waiting = (self.line.try_acquire()).map_err(|_| RequestError::Overloaded)?;
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        drop(waiting);
        let result = tokio::task::spawn_blocking(move || {
            // Held by the job and not by its caller, who may leave first.
            let _thread = thread;
            job()
        });
        (result.await).map_err(|panic| RequestError::Generation(panic.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_full_line_refuses_and_a_job_that_is_left_never_runs() {
        let workers = Workers::new(1, 1);
        let (release, held) = mpsc::channel();
        let mut running = pin!(workers.run(move || held.recv()));
        assert!((&mut running).now_or_never().is_none());

        let (ran, runs) = mpsc::channel();
        let mut waiting = Box::pin(workers.run(move || ran.send(())));
        assert!((&mut waiting).now_or_never().is_none());
        let refused = workers.run(|| ()).await;
        assert!(matches!(refused, Err(RequestError::Overloaded)));

        drop(waiting);
        release.send(()).unwrap();
        assert!(running.await.is_ok() && workers.run(|| ()).await.is_ok());
        assert_eq!(runs.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}

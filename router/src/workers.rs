//! Thread pools for work whose cost the client decides, such as parsing and tokenizing. On the
//! event loop that work would stall every stream.

use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;
use tokio::task::JoinError;

/// A thread at this niceness gets about a tenth of a core that the model is using, and all of an
/// idle one.
const NICENESS_OF_LARGE_JOBS: i32 = 10;

/// The inputs of the first two pools of [`Workers`] have at most this many bytes.
const SIZE_CLASSES: [usize; 2] = [16 << 10, 256 << 10];

/// Runs a limited number of jobs at once, in order of arrival.
#[derive(Clone)]
pub struct Pool {
    threads: Arc<Semaphore>,
    runtime: Handle,
}

impl Pool {
    fn new(num_threads: usize) -> Self {
        Self::start(num_threads, "worker", || ())
    }

    /// The pool's threads are niced, so that they yield to the model's.
    pub fn low_priority(num_threads: usize, niceness: i32) -> Self {
        Self::start(num_threads, "low-priority", move || {
            // On Linux, niceness belongs to the calling thread.
            if let Err(error) = rustix::process::nice(niceness) {
                tracing::warn!("Slow requests will compete with the model for the CPU: {error}");
            }
        })
    }

    /// The threads belong to a runtime of their own, which lasts as long as the process. Pools
    /// share none, because an unprivileged thread cannot raise its priority again, and because
    /// every thread that has tokenized keeps a cache of 10,000 words.
    fn start(num_threads: usize, name: &str, set_up: impl Fn() + Send + Sync + 'static) -> Self {
        let runtime = Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(num_threads)
            .on_thread_start(set_up)
            .build()
            .expect("a runtime without drivers needs no resources");
        Self {
            threads: Arc::new(Semaphore::new(num_threads)),
            runtime: Box::leak(Box::new(runtime)).handle().clone(),
        }
    }

    /// If this is cancelled before the job's turn, the job never runs. An error is the job's panic.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        let running = self.runtime.spawn_blocking(move || {
            // The job holds the permit, because its caller may be cancelled while it runs.
            let _thread = thread;
            job()
        });
        running.await
    }
}

/// A pool for each size of input, so that small jobs overtake large ones and neither starves.
pub struct Workers([Pool; 3]);

impl Workers {
    pub fn new(threads_per_pool: usize) -> Self {
        Self([
            Pool::new(threads_per_pool),
            Pool::new(threads_per_pool),
            Pool::low_priority(threads_per_pool, NICENESS_OF_LARGE_JOBS),
        ])
    }

    pub fn for_size(&self, input_bytes: usize) -> &Pool {
        &self.0[SIZE_CLASSES.partition_point(|&most| most < input_bytes)]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::pin::pin;
    use std::sync::mpsc;
    use std::thread;

    use futures_util::FutureExt;
    use futures_util::future::try_join_all;
    use rustix::process::getpriority_process;

    use super::*;

    #[tokio::test]
    async fn small_jobs_overtake_a_large_one_and_a_job_that_is_left_never_runs() {
        let workers = Workers::new(1);
        let large = workers.for_size(2_000_000);
        let (release, held) = mpsc::channel();
        let mut running = pin!(large.run(move || held.recv()));
        assert!((&mut running).now_or_never().is_none());

        let (ran, runs) = mpsc::channel();
        let mut waiting = Box::pin(large.run(move || ran.send(())));
        assert!((&mut waiting).now_or_never().is_none());
        for size in [2, 100_000] {
            assert!(workers.for_size(size).run(|| ()).await.is_ok());
        }

        drop(waiting);
        release.send(()).unwrap();
        assert!(running.await.is_ok() && large.run(|| ()).await.is_ok());
        assert_eq!(runs.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }

    #[tokio::test]
    async fn a_pool_keeps_to_its_own_threads() {
        let workers = Workers::new(2);
        let threads_of = async |size| {
            let jobs = (0..200).map(|_| workers.for_size(size).run(|| thread::current().id()));
            HashSet::<_>::from_iter(try_join_all(jobs).await.unwrap())
        };
        let (small, medium) = (threads_of(2).await, threads_of(100_000).await);
        assert!(small.len() <= 2 && small.is_disjoint(&medium));
    }

    #[tokio::test]
    async fn only_the_largest_jobs_have_a_low_priority() {
        let niceness = || getpriority_process(None).unwrap();
        let (workers, own) = (Workers::new(1), niceness());
        let of_size = async |size| workers.for_size(size).run(niceness).await.unwrap();
        assert_eq!(of_size(2_000_000).await, (own + 10).min(19));
        assert_eq!((of_size(2).await, niceness()), (own, own));
    }
}

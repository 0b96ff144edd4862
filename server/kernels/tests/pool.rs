//! The thread pool on real threads.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use text_generation_kernels::pool::Pool;

#[test]
fn every_task_runs_once_and_after_the_phase_before() {
    let counts = [1, 7, 0, 64, 2, 1, 33];
    for (threads, jobs) in [(1, 1), (2, 200), (5, 200), (21, 20), (64, 10)] {
        let mut pool = Pool::new(threads).unwrap();
        for _ in 0..jobs {
            let order = Mutex::new(Vec::new());
            pool.run(&counts, &|phase, index| {
                order.lock().unwrap().push((phase, index))
            });
            let mut order = order.into_inner().unwrap();
            assert!(order.is_sorted_by_key(|&(phase, _)| phase));
            order.sort_unstable();
            let phases = counts.iter().enumerate();
            let expected = phases.flat_map(|(phase, &n)| (0..n).map(move |i| (phase, i)));
            assert_eq!(order, expected.collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
    let mut pool = Pool::new(3).unwrap();
    let failing = |phase, index| assert!((phase, index) != (0, 5));
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(&[9, 9], &failing))).is_err());

    let calls = AtomicUsize::new(0);
    pool.run(&[9, 9], &|_, _| _ = calls.fetch_add(1, Relaxed));
    assert_eq!(calls.into_inner(), 18);
}

/// Runs `task` once on every thread of the pool. It never returns if a worker stays asleep.
fn on_every_thread(pool: &mut Pool, task: impl Fn() + Sync) {
    let all = Barrier::new(pool.threads());
    pool.run(&[pool.threads()], &|_, _| {
        all.wait();
        task();
    });
}

#[test]
fn a_job_wakes_every_worker_of_a_large_pool() {
    let mut pool = Pool::new(37).unwrap();
    for _ in 0..3 {
        let threads = Mutex::new(BTreeSet::new());
        on_every_thread(&mut pool, || {
            let name = thread::current().name().map(str::to_owned);
            threads.lock().unwrap().insert(name);
        });
        assert_eq!(threads.into_inner().unwrap().len(), 37);
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_pinned_pool_has_a_thread_on_each_core_and_gives_the_caller_its_mask_back() {
    let allowed = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mut lines = status.lines();
        let list = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        list.unwrap().trim().to_owned()
    };
    let before = allowed();
    let processors: Vec<_> = before.split([',', '-']).collect();
    let mut ends = [processors[0], processors[processors.len() - 1]];
    let cores = ends.map(|processor| vec![processor.parse().unwrap()]);

    let (mut pool, seen) = (Pool::pinned(&cores).unwrap(), Mutex::new(Vec::new()));
    on_every_thread(&mut pool, || seen.lock().unwrap().push(allowed()));
    let mut seen = seen.into_inner().unwrap();
    seen.sort();
    ends.sort();
    assert_eq!(seen, ends);
    assert_eq!(allowed(), before);
}

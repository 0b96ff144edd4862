//! The thread pool on real threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use text_generation_kernels::pool::Pool;

#[test]
fn every_task_runs_once_and_after_the_phase_before() {
    let counts = [1, 7, 0, 64, 2, 1, 33];
    for threads in [1, 2, 5] {
        let mut pool = Pool::new(threads).unwrap();
        for _ in 0..200 {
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

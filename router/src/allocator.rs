//! Makes glibc give freed memory back to the system.
//!
//! glibc has a malloc arena for each thread, and each arena would stay at its peak size. After a
//! few large requests on different workers, that is hundreds of megabytes.

use std::time::Duration;

/// Larger allocations get their own `mmap`. By default glibc raises this threshold up to 32 MiB,
/// and lets each arena keep twice that much free memory.
const MMAP_THRESHOLD: i32 = 1 << 20;
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Call it before any other thread starts.
pub fn keep_trimmed() {
    // SAFETY: the call takes no pointers, and no other thread is allocating yet.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD) };
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(TRIM_INTERVAL);
            // SAFETY: it locks each arena, and releases only pages that are wholly free.
            unsafe { libc::malloc_trim(0) };
        }
    });
}

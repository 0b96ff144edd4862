//! Gives llguidance's compiler a stack that suits the grammar.
//!
//! It recurses once for each rule in a chain of them, so a long grammar needs a very large stack.
//! Only the pages used cost memory, but all of them count against `ulimit -d` and `ulimit -v`.

use std::thread;

// A rule takes under 3 KiB of stack, and at least 7 bytes of source. An overflow would abort the
// router, so these leave more than twice the room needed, also for the most rules that are allowed.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 1024;
const MIN_STACK_BYTES: usize = 8 << 20;
const MAX_STACK_BYTES: usize = 512 << 20;

/// Runs `compile` on a thread of its own. If none can be started, the server is at fault and not
/// the grammar, so this panics, which fails the request with a server error.
pub fn with_room_for<T: Send>(
    source_bytes: usize,
    compile: impl FnOnce() -> Result<T, String> + Send,
) -> Result<T, String> {
    let size = (source_bytes * STACK_BYTES_PER_SOURCE_BYTE).clamp(MIN_STACK_BYTES, MAX_STACK_BYTES);
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(size)
            .spawn_scoped(scope, compile)
            .expect("cannot start the grammar compiler; raise the limits on memory and threads")
            .join()
            .unwrap_or_else(|_| Err("the compiler failed on it; simplify it".to_owned()))
    })
}

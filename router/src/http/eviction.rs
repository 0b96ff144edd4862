//! When connections or memory run out, evicts the client that has kept the server waiting longest.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::watch;

/// Tells a task to give up what it holds.
#[derive(Clone, Default)]
pub struct Eviction(watch::Sender<bool>);

impl Eviction {
    /// Runs `task` unless it is evicted first. Then `task` is dropped before the evictor goes on.
    pub async fn guard<T>(&self, task: impl Future<Output = T>) -> Option<T> {
        let mut signal = self.0.subscribe();
        tokio::select! {
            biased;
            _ = signal.wait_for(|&is_evicted| is_evicted) => None,
            result = task => Some(result),
        }
    }
}

/// The tasks that are waiting for their clients, oldest first.
#[derive(Clone, Default)]
pub struct EvictionQueue(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    next_key: u64,
    by_key: BTreeMap<u64, (Instant, Eviction)>,
}

/// A task may be evicted for as long as this lives.
pub struct Evictable {
    queue: EvictionQueue,
    key: u64,
}

impl EvictionQueue {
    pub fn enter(&self, eviction: &Eviction) -> Evictable {
        let mut entries = self.entries();
        let key = entries.next_key;
        entries.next_key += 1;
        (entries.by_key).insert(key, (Instant::now(), eviction.clone()));
        let queue = self.clone();
        Evictable { queue, key }
    }

    /// Ends the oldest task if it has waited for `min_age`, and says whether there was one.
    pub async fn evict_oldest(&self, min_age: Duration) -> bool {
        let oldest = (self.entries().by_key.first_entry())
            .filter(|entry| entry.get().0.elapsed() >= min_age)
            .map(|entry| entry.remove());
        let Some((_, Eviction(signal))) = oldest else {
            return false;
        };
        signal.send_replace(true);
        signal.closed().await;
        true
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().expect("no holder of the lock can panic")
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        self.queue.entries().by_key.remove(&self.key);
    }
}

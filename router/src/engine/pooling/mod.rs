//! The engine's loop for a model that embeds or reranks: whole inputs out, and vectors back.
//!
//! The shard keeps nothing between batches, so recovery only has to send those in flight again.

mod queue;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::sleep;

use super::recovery::{self, MAX_OUTAGE, ModelChanged, RECONNECT_INTERVAL};
use super::{Command, metrics};
use crate::pb;
use crate::shards::{ShardError, Shards};
use queue::Queue;
pub use queue::{BatchLimits, EncoderInput, Reply, Vectors};

/// A shard that has been warmed up, and what it takes to warm up its successor.
#[derive(Clone)]
pub struct PoolingShard {
    pub shards: Shards,
    pub warmup: pb::WarmupRequest,
    /// Its `Info` at start-up.
    pub loaded: Vec<pb::InfoResponse>,
}

pub struct PoolingLoop {
    shard: PoolingShard,
    queue: Queue,
    inbox: UnboundedReceiver<Command>,
    is_serving: Arc<AtomicBool>,
    may_recover: bool,
}

impl PoolingLoop {
    pub(super) fn new(
        shard: PoolingShard,
        limits: BatchLimits,
        inbox: UnboundedReceiver<Command>,
        is_serving: Arc<AtomicBool>,
    ) -> Self {
        Self {
            shard,
            queue: Queue::new(limits),
            inbox,
            is_serving,
            may_recover: true,
        }
    }

    /// Runs until the engine is gone.
    pub async fn run(mut self) -> Result<(), ModelChanged> {
        while let Err(error) = self.serve().await {
            tracing::error!("Encoding is interrupted: {error}");
            self.is_serving.store(false, Ordering::Relaxed);
            self.queue.crash(&recovery::poison_reason(&error));
            if !self.recover(&error).await? {
                break;
            }
            self.is_serving.store(true, Ordering::Relaxed);
            metrics::record_recovery();
            tracing::info!("The shard is encoding again");
        }
        Ok(())
    }

    async fn serve(&mut self) -> Result<(), ShardError> {
        let (shards, mut in_flight) = (self.shard.shards.clone(), FuturesOrdered::new());
        loop {
            while let Ok(command) = self.inbox.try_recv() {
                self.apply(command);
            }
            while let Some(batch) = self.queue.next_batch() {
                in_flight.push_back(metrics::record_batch(
                    batch.lengths.len(),
                    shards.encode(batch),
                ));
            }
            metrics::record_queue(self.queue.num_waiting());
            tokio::select! {
                Some(response) = in_flight.next() => {
                    if !self.queue.complete(&response?) {
                        return Err(ShardError::Contract("gave vectors of another size".into()));
                    }
                }
                command = self.inbox.recv() => match command {
                    Some(command) => self.apply(command),
                    None => return Ok(()),
                },
            }
        }
    }

    fn apply(&mut self, command: Command) {
        match command {
            Command::Encode(inputs, reply) => self.queue.add(inputs, reply),
            Command::StopRecovering => self.may_recover = false,
            // The routes that generate refuse such a model, and it has no cache to flush.
            Command::Submit(..) | Command::CancelDropped | Command::Flush(_) => {}
        }
    }

    /// Keeps the requests, and takes new ones, until the shard is back. False if the engine is gone.
    async fn recover(&mut self, cause: &ShardError) -> Result<bool, ModelChanged> {
        let last_error = watch::Sender::new(cause.to_string());
        let mut reconnected = std::pin::pin!(self.shard.clone().reconnect(&last_error));
        let lost_at = Instant::now();
        loop {
            let time_left = MAX_OUTAGE.saturating_sub(lost_at.elapsed());
            if time_left.is_zero() || !self.may_recover {
                let reason = format!("the model is not running: {}", *last_error.borrow());
                self.queue.fail_all(&reason);
            }
            self.queue.drop_abandoned();
            tokio::select! {
                outcome = &mut reconnected => {
                    outcome.inspect_err(|changed| self.queue.fail_all(&changed.to_string()))?;
                    return Ok(true);
                }
                command = self.inbox.recv() => match command {
                    Some(command) => self.apply(command),
                    None => return Ok(false),
                },
                () = sleep(time_left), if !time_left.is_zero() => {}
            }
        }
    }
}

impl PoolingShard {
    /// Retries until the shard is warm. `last_error` gets each error from a shard that is running.
    async fn reconnect(self, last_error: &watch::Sender<String>) -> Result<(), ModelChanged> {
        loop {
            // The model is compared last, since only the shard that was warmed up takes a batch.
            let warmed = self.shards.warm_up(&self.warmup).await;
            let infos = self.shards.infos().await;
            if let Ok(now) = &infos {
                recovery::require_same_model(&self.loaded, now)?;
            }
            match warmed.and(infos) {
                Ok(_) => return Ok(()),
                Err(ShardError::Disconnected) => {}
                Err(problem) => recovery::log_if_new(problem.to_string(), last_error),
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }
}

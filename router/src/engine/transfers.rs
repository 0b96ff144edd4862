//! Runs the scheduler's transfers to and from the prefix cache on disk, beside the steps.

use std::future::pending;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use metrics::counter;
use tokio::time::{Instant, timeout_at};

use crate::pb::TransferResponse;
use crate::pb::transfer_request::Kind as TransferKind;
use crate::scheduler::Scheduler;
use crate::shards::{ShardError, Shards};

/// After this long without an answer from the disk, requests compute their prompts instead.
const MAX_WAIT: Duration = Duration::from_secs(60);

type Outcome = (TransferKind, Result<TransferResponse, ShardError>);

pub struct Transfers {
    shards: Shards,
    stream_id: u64,
    in_flight: FuturesUnordered<BoxFuture<'static, Outcome>>,
    /// When each transfer that a request waits for is overdue, oldest first.
    deadlines: Vec<(TransferKind, Instant)>,
}

impl Transfers {
    pub fn new(shards: Shards, stream_id: u64) -> Self {
        Self {
            shards,
            stream_id,
            in_flight: FuturesUnordered::new(),
            deadlines: Vec::new(),
        }
    }

    /// Starts all that are due. They make progress while [`Self::next`] is polled.
    pub fn start(&mut self, scheduler: &mut Scheduler) {
        while let Some(mut request) = scheduler.next_transfer() {
            request.stream_id = self.stream_id;
            let (kind, shards) = (request.kind(), self.shards.clone());
            if kind != TransferKind::Save {
                self.deadlines.push((kind, Instant::now() + MAX_WAIT));
            }
            let transfer = async move { (kind, shards.transfer(&request).await) };
            self.in_flight.push(Box::pin(transfer));
        }
    }

    /// Waits for a transfer to return, or with `None` for one to be overdue. Cancel safe.
    pub async fn next(&mut self) -> Option<Outcome> {
        if self.in_flight.is_empty() {
            return pending().await;
        }
        match self.deadlines.first() {
            Some(&(_, deadline)) => timeout_at(deadline, self.in_flight.next()).await.ok()?,
            None => self.in_flight.next().await,
        }
    }

    /// Applies what [`Self::next`] has returned.
    pub fn complete(
        &mut self,
        outcome: Option<Outcome>,
        scheduler: &mut Scheduler,
    ) -> Result<(), ShardError> {
        let Some((kind, response)) = outcome else {
            tracing::warn!(
                "The disk of --prefix-cache-dir has not answered for {} s; \
                 prompts are computed until it does",
                MAX_WAIT.as_secs()
            );
            self.deadlines.clear();
            scheduler.stop_waiting_for_disk();
            return Ok(());
        };
        let response = response?;
        self.deadlines.retain(|&(other, _)| other != kind);
        let direction = match kind {
            TransferKind::Save => "written",
            TransferKind::Find | TransferKind::Load => "read",
        };
        counter!("shardline_disk_cache_bytes", "direction" => direction).increment(response.bytes);
        scheduler.complete_transfer(kind, &response);
        Ok(())
    }
}

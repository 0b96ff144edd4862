//! A stream of steps, with the scheduler that knows the state of its slots.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Instant;

use super::metrics::{self, Method};
use crate::limits::{LimitError, Plan};
use crate::pb;
use crate::scheduler::{Capacity, Request, RequestId, Scheduler, Update};
use crate::shards::{ShardError, Shards, StepStream};

/// The id of the request that proves a new stream. Clients' ids are higher.
pub const PROBE_ID: RequestId = 0;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("Cannot start the model: {0}")]
    Shard(#[from] ShardError),
    #[error(transparent)]
    Limits(#[from] LimitError),
}

pub struct Pipeline {
    pub scheduler: Scheduler,
    pub capacity: Capacity,
    steps: StepStream,
    /// The steps in flight, and when the shards could begin on each.
    in_flight: VecDeque<(Method, Instant)>,
    /// The rows of the newest step that wait for masks. No other step is sent before these.
    unmasked: Vec<(RequestId, u32)>,
}

impl Pipeline {
    /// Has the shards allocate their cache, settles the plan on it, and opens a stream.
    pub async fn warm_up(shards: &Shards, plan: &mut Plan) -> Result<Self, StartError> {
        let cache = shards.warm_up(plan.warmup()).await?;
        Ok(Self::open(shards, plan.settle(&cache)?).await?)
    }

    /// Opens a stream, and proves that it works by generating one token.
    pub(super) async fn open(shards: &Shards, capacity: Capacity) -> Result<Self, ShardError> {
        let mut scheduler = Scheduler::new(capacity);
        let probe = Request {
            prompt: vec![0],
            max_new_tokens: 1,
            ..Request::default()
        };
        scheduler.add(PROBE_ID, probe, false);
        let first = scheduler.schedule().expect("there is room for one token");
        let sent = Instant::now();
        let mut steps = shards.open_steps(first.message).await?;
        scheduler.complete(&steps.receive().await?, sent.elapsed())?;
        Ok(Self {
            scheduler,
            capacity,
            steps,
            in_flight: VecDeque::new(),
            unmasked: Vec::new(),
        })
    }

    /// Sends the next step if there can be one, and returns the requests that start in it.
    pub(super) fn send_step(&mut self) -> Option<Vec<RequestId>> {
        if !self.unmasked.is_empty() {
            return None;
        }
        let planning = Instant::now();
        let mut step = self.scheduler.schedule()?;
        let method = metrics::record_sent(&step, &self.scheduler, planning);
        self.in_flight.push_back((method, Instant::now()));
        self.unmasked = take(&mut step.masked);
        self.steps.send(step.message);
        Some(step.started)
    }

    /// The rows whose masks can be computed now, since all the tokens before them have returned.
    pub(super) fn rows_to_mask(&self) -> Option<&[(RequestId, u32)]> {
        (self.in_flight.len() == 1 && !self.unmasked.is_empty()).then_some(&self.unmasked)
    }

    pub(super) fn send_masks(&mut self, masks: pb::Masks) {
        self.unmasked.clear();
        self.steps.send_masks(masks);
    }

    /// Waits for the oldest step in flight, or for the stream to fail. Cancel safe.
    pub(super) async fn receive(&mut self) -> Result<(Vec<Update>, metrics::Returned), ShardError> {
        let response = self.steps.receive().await?;
        let returned = Instant::now();
        let (method, begun) =
            (self.in_flight.front().copied()).unwrap_or((Method::Decode, returned));
        let updates = self.scheduler.complete(&response, returned - begun)?;
        self.in_flight.pop_front();
        for (_, begun) in &mut self.in_flight {
            *begun = returned;
        }
        let timing = metrics::record_returned(method, begun, returned, &updates);
        Ok((updates, timing))
    }

    /// Ends the stream after a failure. The scheduler is left with every request that goes on, and
    /// the rest are returned.
    pub(super) fn crash(mut self) -> (Scheduler, Capacity, Vec<RequestId>) {
        metrics::record_crash(self.in_flight.iter().map(|&(method, _)| method));
        let culprits = self.scheduler.crash();
        (self.scheduler, self.capacity, culprits)
    }
}

//! One `Step` stream to the shards, with the scheduler that tracks their slots and blocks.

use std::collections::VecDeque;
use std::mem::take;
use std::time::{Duration, Instant};

use super::masks::GrammarMasks;
use super::metrics::{self, Method};
use crate::limits::{CapacityPlan, LimitError};
use crate::pb::step_input::Kind as InputKind;
use crate::scheduler::{Capacity, Request, RequestId, Scheduler, Update};
use crate::shards::{ShardError, Shards, StepStream};

/// The id of the request that tests a new stream. Clients' ids are higher.
pub const PROBE_ID: RequestId = 0;

/// The step time is the shortest of this many recent steps, since prefills and waits lengthen some.
const TIMED_STEPS: usize = 8;
/// A thread can take this long to wake, however quick the steps are.
const MIN_MASK_WAIT: Duration = Duration::from_millis(2);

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
    pub stream_id: u64,
    steps: StepStream,
    /// The steps in flight, each with the earliest time at which the shards could start it.
    in_flight: VecDeque<(Method, Instant)>,
    /// The rows of the newest step that wait for masks. No other step is sent before the masks are.
    unmasked: Vec<(RequestId, u32)>,
    step_times: [Duration; TIMED_STEPS],
}

impl Pipeline {
    /// Asks the shards to allocate their KV cache, fits the limits to it, and opens a stream.
    pub async fn warm_up(shards: &Shards, plan: &mut CapacityPlan) -> Result<Self, StartError> {
        let cache = shards.warm_up(plan.warmup()).await?;
        Ok(Self::open(shards, plan.settle(&cache)?).await?)
    }

    /// Opens a stream, and checks that it works by generating one token.
    pub(super) async fn open(shards: &Shards, capacity: Capacity) -> Result<Self, ShardError> {
        let mut scheduler = Scheduler::new(capacity);
        let probe = Request {
            prompt: vec![0],
            max_new_tokens: 1,
            ..Request::default()
        };
        scheduler.add(PROBE_ID, probe, false);
        let mut first = scheduler.schedule().expect("there is room for one token");
        let stream_id = fastrand::u64(1..);
        first.message.stream_id = stream_id;
        let sent = Instant::now();
        let mut steps = shards.open_steps(first.message).await?;
        scheduler.complete(&steps.receive().await?, sent.elapsed())?;
        Ok(Self {
            scheduler,
            capacity,
            stream_id,
            steps,
            in_flight: VecDeque::new(),
            unmasked: Vec::new(),
            step_times: [sent.elapsed(); TIMED_STEPS],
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
        self.steps.send(InputKind::Step(step.message));
        Some(step.started)
    }

    /// About how long a step without prompts takes at the present load.
    pub(super) fn step_time(&self) -> Duration {
        self.step_times.into_iter().min().unwrap_or_default()
    }

    /// When the shards will need the masks of the step that they are running, if it awaits any.
    pub(super) fn mask_deadline(&self) -> Option<Instant> {
        let &(_, begun) = self.in_flight.front()?;
        (self.in_flight.len() == 1 && !self.unmasked.is_empty())
            .then(|| begun + self.step_time().max(MIN_MASK_WAIT))
    }

    /// Sends that step's masks if all are ready or its deadline has passed, and says whether it
    /// did. Every token that has returned must have been pushed to `masks`.
    pub(super) fn send_masks(&mut self, masks: &GrammarMasks) -> bool {
        let is_time = (self.mask_deadline())
            .is_some_and(|deadline| masks.has_all(&self.unmasked) || deadline <= Instant::now());
        if is_time {
            let message = masks.collect(&take(&mut self.unmasked), &mut self.scheduler);
            self.steps.send(InputKind::Masks(message));
        }
        is_time
    }

    /// Waits for the oldest step in flight, or for the stream to fail. Cancel safe.
    pub(super) async fn receive(
        &mut self,
    ) -> Result<(Vec<Update>, metrics::StepTiming), ShardError> {
        let response = self.steps.receive().await?;
        let returned = Instant::now();
        let (method, begun) =
            (self.in_flight.front().copied()).unwrap_or((Method::Decode, returned));
        let updates = self.scheduler.complete(&response, returned - begun)?;
        self.in_flight.pop_front();
        self.step_times.rotate_right(1);
        self.step_times[0] = returned - begun;
        for (_, begun) in &mut self.in_flight {
            *begun = returned;
        }
        let timing = metrics::record_returned(method, begun, returned, &updates);
        Ok((updates, timing))
    }

    /// Ends the stream after a failure. Returns a scheduler with the surviving requests in its
    /// queue, the cache's capacity, and the poison requests.
    pub(super) fn crash(mut self) -> (Scheduler, Capacity, Vec<RequestId>) {
        metrics::record_crash(self.in_flight.iter().map(|&(method, _)| method));
        let poison_requests = self.scheduler.crash();
        (self.scheduler, self.capacity, poison_requests)
    }
}

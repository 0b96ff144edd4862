//! Computes grammars' token masks on other threads, while the shards run the step that needs them.
//!
//! No grammar may slow the other requests down. A step waits for a mask only until a deadline, and
//! a row whose mask is late samples nothing in it. A grammar that is slow on average moves to
//! low-priority threads, and its row joins a step only once its mask is there.

use std::collections::HashMap;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::task::{AbortHandle, JoinSet};

use crate::pb;
use crate::scheduler::{RequestId, Scheduler};
use crate::workers::Pool;

/// A mask takes tens of microseconds, so one job computes several to be worth waking a thread.
const MASKS_PER_THREAD: usize = 8;
/// A grammar is slow if its average mask takes more than this share of a step.
const SLOW_SHARE_OF_STEP: f64 = 0.125;
/// The weight of the latest mask in that moving average.
const AVERAGE_WEIGHT: f64 = 0.125;
/// Slow grammars together get one thread for this many cores.
const CORES_PER_SLOW_THREAD: usize = 4;
/// This is the lowest priority, because preempting one of the model's threads stalls them all.
const SLOW_NICENESS: i32 = 19;

/// Decides which tokens a request may sample.
pub trait Constraint: Send {
    /// Takes the tokens generated since the last call, which may be none, and returns the mask for
    /// the next one. An empty mask allows any token. An error fails the request.
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String>;
}

/// The mask for one request's next token.
enum NextMask {
    /// The request is new, or has sampled a token since its last mask.
    Due(Box<dyn Constraint>, Option<u32>),
    /// A job has the constraint. A slow grammar's job may wait long, so it can be aborted.
    Computing(Option<AbortHandle>),
    /// The mask is kept until a token has been sampled with it, because a crash can lose a step.
    Ready(Box<dyn Constraint>, Vec<u8>),
}

struct ConstrainedRequest {
    next: NextMask,
    num_generated: usize,
    /// This is CPU time, so that waiting for a core does not make a grammar look slow.
    average_cost: Duration,
    is_slow: bool,
}

/// A job's result for one request, which also gives the constraint back.
pub struct ComputedMask {
    request: RequestId,
    constraint: Box<dyn Constraint>,
    allowed: Result<Vec<u8>, String>,
    cost: Duration,
}

pub struct GrammarMasks {
    requests: HashMap<RequestId, ConstrainedRequest>,
    due: Vec<RequestId>,
    jobs: JoinSet<Vec<ComputedMask>>,
    slow_pool: Pool,
}

impl GrammarMasks {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            requests: HashMap::new(),
            due: Vec::new(),
            jobs: JoinSet::new(),
            slow_pool: Pool::low_priority(cores.div_ceil(CORES_PER_SLOW_THREAD), SLOW_NICENESS),
        }
    }

    pub fn add(&mut self, id: RequestId, constraint: Box<dyn Constraint>) {
        let request = ConstrainedRequest {
            next: NextMask::Due(constraint, None),
            num_generated: 0,
            average_cost: Duration::ZERO,
            is_slow: false,
        };
        self.requests.insert(id, request);
        self.due.push(id);
    }

    pub fn remove(&mut self, id: RequestId) {
        let next = self.requests.remove(&id).map(|request| request.next);
        if let Some(NextMask::Computing(Some(job))) = next {
            job.abort();
        }
    }

    pub fn push(&mut self, id: RequestId, token: u32) {
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        let NextMask::Ready(constraint, _) = request.take_next() else {
            unreachable!("a row samples only with its mask");
        };
        request.next = NextMask::Due(constraint, Some(token));
        request.num_generated += 1;
        self.due.push(id);
    }

    /// Starts on the masks of the requests that were added or pushed to since the last call.
    pub fn start_due(&mut self) {
        let mut quick = Vec::new();
        for id in take(&mut self.due) {
            let Some(request) = self.requests.get_mut(&id) else {
                continue;
            };
            let NextMask::Due(constraint, token) = request.take_next() else {
                unreachable!("a request is listed once for each mask");
            };
            let job = move || compute(id, constraint, token);
            if request.is_slow {
                let pool = self.slow_pool.clone();
                let computed = async move { Vec::from_iter(pool.run(job).await) };
                request.next = NextMask::Computing(Some(self.jobs.spawn(computed)));
            } else {
                quick.push(job);
            }
        }
        while !quick.is_empty() {
            let jobs = quick.split_off(quick.len().saturating_sub(MASKS_PER_THREAD));
            self.jobs
                .spawn_blocking(|| jobs.into_iter().map(|job| job()).collect());
        }
    }

    /// Waits for any job, or gives `None` if there is none. Cancel safe.
    pub async fn next_computed(&mut self) -> Option<Vec<ComputedMask>> {
        // A job catches its panics, so an error means that its request has ended.
        Some(self.jobs.join_next().await?.unwrap_or_default())
    }

    /// Stores a job's masks, and returns the requests whose grammars failed.
    pub fn store(
        &mut self,
        masks: Vec<ComputedMask>,
        step_time: Duration,
        scheduler: &mut Scheduler,
    ) -> Vec<(RequestId, String)> {
        let mut failures = Vec::new();
        for mask in masks {
            let Some(request) = self.requests.get_mut(&mask.request) else {
                continue;
            };
            match mask.allowed {
                Ok(allowed) => request.next = NextMask::Ready(mask.constraint, allowed),
                Err(reason) => failures.push((mask.request, reason)),
            }
            request.average_cost = request.average_cost.mul_f64(1.0 - AVERAGE_WEIGHT)
                + mask.cost.mul_f64(AVERAGE_WEIGHT);
            request.is_slow = request.average_cost > step_time.mul_f64(SLOW_SHARE_OF_STEP);
            let count = request.is_slow.then_some(request.num_generated + 1);
            scheduler.set_masks_ready(mask.request, count);
        }
        failures
    }

    /// Whether every one of these rows has its mask, or needs none because its request has ended.
    pub fn has_all(&self, rows: &[(RequestId, u32)]) -> bool {
        (rows.iter().filter_map(|(id, _)| self.requests.get(id)))
            .all(|request| matches!(request.next, NextMask::Ready(..)))
    }

    /// Collects the masks of these requests and slots, and defers the samples of late ones.
    pub fn collect(&self, rows: &[(RequestId, u32)], scheduler: &mut Scheduler) -> pb::Masks {
        let mut masks = pb::Masks::default();
        for &(id, slot) in rows {
            match self.requests.get(&id).map(|request| &request.next) {
                Some(NextMask::Ready(_, allowed)) if allowed.is_empty() => {}
                Some(NextMask::Ready(_, allowed)) => {
                    masks.slots.push(slot);
                    masks.allowed.push(allowed.clone());
                }
                Some(_) => {
                    masks.late_slots.push(slot);
                    scheduler.defer_sample(id);
                }
                None => {}
            }
        }
        masks
    }
}

impl ConstrainedRequest {
    fn take_next(&mut self) -> NextMask {
        std::mem::replace(&mut self.next, NextMask::Computing(None))
    }
}

fn compute(
    request: RequestId,
    mut constraint: Box<dyn Constraint>,
    token: Option<u32>,
) -> ComputedMask {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let before = cpu_time();
    let allowed = catch_unwind(AssertUnwindSafe(|| {
        constraint.allowed_after(token.as_slice())
    }));
    ComputedMask {
        request,
        constraint,
        allowed: allowed
            .unwrap_or_else(|_| Err("the grammar engine failed; simplify the grammar".into())),
        cost: cpu_time().saturating_sub(before),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::scheduler::{Capacity, Request};

    /// Gives each mask only when the test sends it.
    impl Constraint for mpsc::Receiver<Vec<u8>> {
        fn allowed_after(&mut self, _: &[u32]) -> Result<Vec<u8>, String> {
            self.recv().map_err(|error| error.to_string())
        }
    }

    /// Answers the oldest step with the token 1 for these slots.
    fn respond(scheduler: &mut Scheduler, slots: &[u32]) {
        let response = pb::StepResponse {
            slots: slots.to_vec(),
            token_ids: vec![1; slots.len()],
            logprobs: vec![0.0; slots.len()],
            ..Default::default()
        };
        scheduler.complete(&response, Duration::ZERO).unwrap();
    }

    fn step(scheduler: &mut Scheduler, slots: &[u32]) {
        assert_eq!(scheduler.schedule().unwrap().message.slots, slots);
        respond(scheduler, slots);
    }

    #[tokio::test]
    async fn steps_go_on_without_a_row_whose_mask_is_late_or_slow() {
        let mut scheduler = Scheduler::new(Capacity::ROOMY);
        for (id, masked) in [(0, false), (1, true)] {
            let request = Request {
                prompt: vec![5],
                max_new_tokens: 20,
                ..Request::default()
            };
            scheduler.add(id, request, masked);
        }
        let (mut grammar_masks, (masks, constraint)) = (GrammarMasks::new(), mpsc::channel());
        grammar_masks.add(1, Box::new(constraint));
        grammar_masks.start_due();

        let rows = scheduler.schedule().unwrap().masked;
        assert!(!grammar_masks.has_all(&rows));
        assert_eq!(grammar_masks.collect(&rows, &mut scheduler).late_slots, [1]);
        respond(&mut scheduler, &[0]);
        step(&mut scheduler, &[0]);

        // Beside a step of no time the grammar is slow, and beside one of an hour it is quick.
        for (step_seconds, next_slots) in [(0, &[0][..]), (3600, &[0, 1])] {
            masks.send(vec![7]).unwrap();
            let computed = grammar_masks.next_computed().await.unwrap();
            grammar_masks.store(computed, Duration::from_secs(step_seconds), &mut scheduler);
            assert_eq!(grammar_masks.collect(&rows, &mut scheduler).allowed, [[7]]);
            step(&mut scheduler, &[0, 1]);
            grammar_masks.push(1, 1);
            grammar_masks.start_due();
            step(&mut scheduler, next_slots);
        }
    }
}

//! Computes what grammars allow, on other threads and while the shards run the step that needs it.

use std::collections::HashMap;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;

use crate::pb;
use crate::scheduler::RequestId;

/// Masks take tens of microseconds, so a thread is woken for several.
const MASKS_PER_THREAD: usize = 8;

/// Decides which tokens a request may sample.
pub trait Constraint: Send {
    /// Takes the tokens generated since the last call, which may be none, and returns the mask for
    /// the next one. An error fails the request.
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String>;
}

struct Guide {
    constraint: Arc<Mutex<Box<dyn Constraint>>>,
    new_tokens: Vec<u32>,
}

struct Mask {
    request: RequestId,
    slot: u32,
    allowed: Result<Vec<u8>, String>,
}

/// One step's masks, and the requests that could not be given one.
pub type Computed = (pb::Masks, Vec<(RequestId, String)>);

#[derive(Default)]
pub struct Masker {
    guides: HashMap<RequestId, Guide>,
    jobs: JoinSet<Vec<Mask>>,
    /// What the jobs have given so far; `None` between steps.
    computed: Option<Computed>,
}

impl Masker {
    pub fn add(&mut self, id: RequestId, constraint: Box<dyn Constraint>) {
        let guide = Guide {
            constraint: Arc::new(Mutex::new(constraint)),
            new_tokens: Vec::new(),
        };
        self.guides.insert(id, guide);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.guides.remove(&id);
    }

    pub fn push(&mut self, id: RequestId, token: u32) {
        if let Some(guide) = self.guides.get_mut(&id) {
            guide.new_tokens.push(token);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.computed.is_some()
    }

    /// Starts on the masks of these requests and slots. All their tokens must have been pushed.
    pub fn start(&mut self, rows: &[(RequestId, u32)]) {
        self.computed = Some(Computed::default());
        for rows in rows.chunks(MASKS_PER_THREAD) {
            let jobs: Vec<_> = rows.iter().filter_map(|&row| self.job(row)).collect();
            self.jobs
                .spawn_blocking(|| jobs.into_iter().map(|job| job()).collect());
        }
    }

    /// Waits for the masks that were started, or gives `None` if none were. Cancel safe.
    pub async fn finish(&mut self) -> Option<Computed> {
        let (masks, failures) = self.computed.as_mut()?;
        while let Some(job) = self.jobs.join_next().await {
            for mask in job.expect("a job catches its panics") {
                match mask.allowed {
                    Ok(allowed) => {
                        masks.slots.push(mask.slot);
                        masks.allowed.push(allowed);
                    }
                    Err(reason) => failures.push((mask.request, reason)),
                }
            }
        }
        self.computed.take()
    }

    /// `None` for a request that has ended since its row was sent.
    fn job(&mut self, (request, slot): (RequestId, u32)) -> Option<impl FnOnce() -> Mask + use<>> {
        let guide = self.guides.get_mut(&request)?;
        let (constraint, new_tokens) = (Arc::clone(&guide.constraint), take(&mut guide.new_tokens));
        let compute = move || Some(constraint.lock().ok()?.allowed_after(&new_tokens));
        Some(move || {
            let allowed = catch_unwind(AssertUnwindSafe(compute)).ok().flatten();
            Mask {
                request,
                slot,
                allowed: allowed
                    .unwrap_or(Err("the grammar engine failed; simplify the grammar".into())),
            }
        })
    }
}

//! Reconnects to shards after a crash, provided that they still have the same model.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::pipeline::{Pipeline, StartError};
use crate::limits::{CapacityPlan, LimitError};
use crate::pb;
use crate::scheduler::{CRASHES_BEFORE_ISOLATION, Capacity};
use crate::shards::{ShardError, Shards};

/// How long requests wait for lost shards, which have to load the model again.
pub const MAX_OUTAGE: Duration = Duration::from_secs(600);
pub const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);
/// This is longer, because each warm-up allocates a cache and runs the model.
const WARM_UP_INTERVAL: Duration = Duration::from_secs(2);

/// Open streams, the router's tokenizer and `/info` all belong to the model that was loaded first.
#[derive(Debug, thiserror::Error)]
#[error(
    "the model has changed on disk since the server started ({0}), so the restarted shards would \
     give other answers; start the server again to serve the new files"
)]
pub struct ModelChanged(String);

#[derive(Clone)]
pub struct Recovery {
    pub shards: Shards,
    pub plan: CapacityPlan,
    /// Each shard's `Info` at start-up.
    pub loaded: Vec<pb::InfoResponse>,
}

enum Failure {
    Changed(ModelChanged),
    NotYet(StartError),
}

impl Recovery {
    /// Retries until it has a stream. `last_error` gets each error from shards that are running.
    pub(super) async fn reconnect(
        mut self,
        capacity: Capacity,
        last_error: &watch::Sender<String>,
    ) -> Result<Pipeline, ModelChanged> {
        let mut old_cache = Some(capacity);
        loop {
            let problem = match self.attempt(&mut old_cache).await {
                Ok(pipeline) => return Ok(pipeline),
                Err(Failure::Changed(changed)) => return Err(changed),
                Err(Failure::NotYet(problem)) => problem,
            };
            let (problem, pause) = match problem {
                StartError::Shard(ShardError::Disconnected) => {
                    sleep(RECONNECT_INTERVAL).await;
                    continue;
                }
                StartError::Limits(LimitError::TotalOverCache { total, cache }) => {
                    let problem = format!(
                        "The restarted shards have memory for a KV cache of {cache} tokens, but \
                         requests may have {total}; free some memory, or start the server again \
                         with a lower --max-total-tokens"
                    );
                    (problem, WARM_UP_INTERVAL)
                }
                problem => (problem.to_string(), RECONNECT_INTERVAL),
            };
            log_if_new(problem, last_error);
            sleep(pause).await;
        }
    }

    /// `old_cache` is the cache that the shards may still have. A warm-up replaces that cache even
    /// if its result is refused, so it is forgotten before one is asked for.
    async fn attempt(&mut self, old_cache: &mut Option<Capacity>) -> Result<Pipeline, Failure> {
        self.require_same_model().await?;
        // Shards that only failed a step still have their cache. Restarted ones refuse a stream.
        let reopened = match *old_cache {
            Some(capacity) => Pipeline::open(&self.shards, capacity).await.ok(),
            None => None,
        };
        let pipeline = match reopened {
            Some(pipeline) => pipeline,
            None => {
                *old_cache = None;
                let warmed = Pipeline::warm_up(&self.shards, &mut self.plan).await;
                warmed.map_err(Failure::NotYet)?
            }
        };
        // The stream may have reached shards that were restarted once more since the first check.
        self.require_same_model().await?;
        Ok(pipeline)
    }

    async fn require_same_model(&self) -> Result<(), Failure> {
        let now = (self.shards.infos().await).map_err(|error| Failure::NotYet(error.into()))?;
        require_same_model(&self.loaded, &now).map_err(Failure::Changed)
    }
}

/// What the client of a poison request is told.
pub fn poison_reason(cause: &ShardError) -> String {
    format!(
        "the model failed {} times while computing this request, which was given up to \
         protect the others; the last time, {cause}",
        CRASHES_BEFORE_ISOLATION + 1
    )
}

pub fn log_if_new(problem: String, last_error: &watch::Sender<String>) {
    if last_error.send_replace(problem.clone()) != problem {
        tracing::error!("{problem}");
    }
}

/// Compares each shard's `Info` at start-up with its present one.
pub fn require_same_model(
    loaded: &[pb::InfoResponse],
    now: &[pb::InfoResponse],
) -> Result<(), ModelChanged> {
    let pairs = loaded.iter().zip(now);
    let parts = BTreeSet::from_iter(pairs.flat_map(|(old, new)| changed_parts(old, new)));
    if parts.is_empty() {
        return Ok(());
    }
    Err(ModelChanged(Vec::from_iter(parts).join(", ")))
}

fn changed_parts<'a>(
    old: &'a pb::InfoResponse,
    new: &'a pb::InfoResponse,
) -> impl Iterator<Item = &'a str> {
    let settings = [
        ("commit", old.model_sha != new.model_sha),
        ("dtype", old.dtype != new.dtype),
        ("list of adapters", old.adapters != new.adapters),
        ("draft model", old.proposer != new.proposer),
        ("vision tower", old.vision != new.vision),
        ("pooling", old.pooling != new.pooling),
    ];
    let files = (old.fingerprints.keys().chain(new.fingerprints.keys())).map(|part| {
        let differs = old.fingerprints.get(part) != new.fingerprints.get(part);
        (part.as_str(), differs)
    });
    (settings.into_iter().chain(files)).filter_map(|(part, differs)| differs.then_some(part))
}

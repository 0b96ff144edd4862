//! Embedding and reranking as the routes see them: whole inputs in, and a vector for each out.

mod inputs;
mod limits;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::{EncoderInput, Engine};
use crate::error::{RequestError, ValidationError};
use crate::generation::RequestMetrics;
use crate::limits::Limits;
use crate::pb::pooling::Task;
use crate::telemetry::request_log::RequestLog;
use crate::text::Tokenizer;
use crate::usage::Usage;
use crate::{Args, pb};
pub use limits::PoolingPlan;

const NOT_FINITE: &str = "The model produced NaN or infinite values. Its weights may be damaged; \
                          if its values overflow 16 bits, serve it with --dtype float32";

pub struct Pooler {
    pub model: pb::Pooling,
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    /// Whether an over-long input is cut when its request does not say.
    truncates: bool,
    /// One permit for each of `--max-concurrent-requests`, however many inputs a request has.
    permits: Arc<Semaphore>,
}

/// A request's place under the concurrency limit. It is held until the vectors have been sent.
pub type Permit = OwnedSemaphorePermit;

impl Pooler {
    pub fn new(
        args: &Args,
        model: pb::Pooling,
        engine: Engine,
        tokenizer: Arc<Tokenizer>,
        limits: Limits,
    ) -> Self {
        Self {
            model,
            engine,
            tokenizer,
            limits,
            truncates: args.auto_truncate,
            permits: Arc::new(Semaphore::new(limits.max_concurrent_requests)),
        }
    }

    pub fn is_reranker(&self) -> bool {
        self.model.task() == Task::Rerank
    }

    /// Call this before tokenizing. `field` is the list that has the `given` inputs.
    pub fn admit(&self, field: &'static str, given: usize) -> Result<Permit, RequestError> {
        let max = self.limits.max_client_batch_size;
        if !(1..=max).contains(&given) {
            return Err(ValidationError::Inputs { field, max, given }.into());
        }
        (Arc::clone(&self.permits).try_acquire_owned()).map_err(|_| RequestError::Overloaded)
    }

    /// The inputs' vectors, end to end and not yet normalized.
    pub async fn encode(
        &self,
        inputs: Vec<EncoderInput>,
        log: &RequestLog,
    ) -> Result<(Vec<f32>, Usage), RequestError> {
        let lengths = Vec::from_iter(inputs.iter().map(|input| input.token_ids.len()));
        let (mut metrics, queued) = (RequestMetrics::start_pooling(&lengths), Instant::now());
        let vectors = self.engine.encode(inputs).await.and_then(|vectors| {
            match vectors.values.iter().all(|value| value.is_finite()) {
                true => Ok(vectors),
                false => Err(NOT_FINITE.to_owned()),
            }
        });
        let vectors =
            (vectors.map_err(RequestError::Generation)).inspect_err(|of| metrics.fail(of))?;
        let usage = Usage {
            prompt_tokens: lengths.iter().sum(),
            validation: queued - log.arrived,
            queue: vectors.scheduled - queued,
            inference: vectors.scheduled.elapsed(),
            ..Usage::default()
        };
        metrics.succeed_with(&usage);
        log.add(&usage);
        Ok((vectors.values, usage))
    }
}

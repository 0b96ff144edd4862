//! The limits of a model that embeds or reranks. It has no KV cache that they would depend on.

use std::num::NonZeroUsize;

use crate::engine::BatchLimits;
use crate::limits::{LimitError, Limits};
use crate::{Args, pb};

/// As many as OpenAI takes, which is the batch size of several of its clients.
const MAX_INPUTS_PER_REQUEST: usize = 2048;

pub struct PoolingPlan {
    pub limits: Limits,
    pub batch: BatchLimits,
}

impl PoolingPlan {
    pub fn new(
        args: &Args,
        model: &pb::InfoResponse,
        pooling: &pb::Pooling,
    ) -> Result<Self, LimitError> {
        let context = model.max_position_embeddings as usize;
        let default = model.default_positions.map_or(context, |of| of as usize);
        let flags = [
            ("--max-input-tokens", args.max_input_tokens),
            ("--max-total-tokens", args.max_total_tokens),
        ];
        let given = (flags.into_iter()).filter_map(|(flag, value)| Some((value?.get(), flag)));
        let longest = match given.min() {
            Some((tokens, flag)) if tokens > context => {
                return Err(LimitError::InputOverContext {
                    flag,
                    tokens,
                    context,
                });
            }
            given => given.map_or(default, |(tokens, _)| tokens),
        };
        for (flag, is_set) in [
            (
                "--max-batch-total-tokens",
                args.max_batch_total_tokens.is_some(),
            ),
            ("--speculate", args.speculate.is_some_and(|count| count > 0)),
        ] {
            if is_set {
                tracing::warn!("{flag} has no effect on a model that does not generate");
            }
        }

        let mut limits = Limits::new(args, longest);
        limits.max_input_tokens = longest;
        limits.max_client_batch_size = args.max_client_batch_size.unwrap_or(MAX_INPUTS_PER_REQUEST);
        let tokens = (args.max_batch_prefill_tokens)
            .map_or(model.preferred_step_tokens as usize, NonZeroUsize::get);
        let inputs = args.max_batch_size.unwrap_or(args.max_concurrent_requests);
        let batch = BatchLimits {
            tokens,
            inputs: inputs.get().min(tokens),
            dimensions: pooling.dimensions as usize,
        };
        Ok(Self { limits, batch })
    }

    pub fn warmup(&self) -> pb::WarmupRequest {
        let tokens = self.batch.tokens.max(self.limits.max_input_tokens);
        pb::WarmupRequest {
            max_step_tokens: tokens.try_into().unwrap_or(u32::MAX),
            num_slots: self.batch.inputs.try_into().unwrap_or(u32::MAX),
            max_total_tokens: Some(self.limits.max_input_tokens as u32),
            ..pb::WarmupRequest::default()
        }
    }
}

//! The token limits, derived from the flags, the model and the cache that warm-up allocates.

use std::num::NonZeroUsize;

use crate::scheduler::Capacity;
use crate::{Args, pb};

#[derive(Debug, thiserror::Error)]
pub enum LimitError {
    #[error(
        "--max-total-tokens is {total}, but the model's context is {context} tokens; \
         lower it or leave it unset"
    )]
    TotalOverContext { total: usize, context: usize },
    #[error(
        "--max-total-tokens is {total}, but the KV cache holds {cache} tokens; \
         lower it, raise --max-batch-total-tokens or free some memory"
    )]
    TotalOverCache { total: usize, cache: usize },
    #[error(
        "--max-input-tokens ({input}) must be less than --max-total-tokens ({total}), \
         to leave room for an answer; lower the first or raise the second"
    )]
    InputOverTotal { input: usize, total: usize },
}

/// What one request may ask for. `/info` reports these.
#[derive(Clone, Copy, serde::Serialize, utoipa::ToSchema)]
pub struct Limits {
    pub max_concurrent_requests: usize,
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: u32,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_client_batch_size: usize,
    pub validation_workers: usize,
}

/// The limits as far as they are known before warm-up has sized the cache.
pub struct Plan<'a> {
    args: &'a Args,
    model: &'a pb::InfoResponse,
    total_tokens: usize,
    cache_tokens: usize,
    step_tokens: usize,
    num_slots: usize,
}

impl<'a> Plan<'a> {
    pub fn new(
        args: &'a Args,
        model: &'a pb::InfoResponse,
        tokenizer_max_length: Option<usize>,
    ) -> Result<Self, LimitError> {
        let context = model.max_position_embeddings as usize;
        let total_tokens = or(
            args.max_total_tokens,
            context.min(tokenizer_max_length.unwrap_or(context)),
        );
        if total_tokens > context {
            return Err(LimitError::TotalOverContext {
                total: total_tokens,
                context,
            });
        }
        let num_slots = or(args.max_batch_size, usize::MAX).min(args.max_concurrent_requests.get());
        // No cache is of use beyond a full context in every slot.
        let cache_tokens = total_tokens
            .next_multiple_of(model.block_size as usize)
            .saturating_mul(num_slots)
            .min(or(args.max_batch_total_tokens, usize::MAX));
        let step_tokens = or(
            args.max_batch_prefill_tokens,
            model.preferred_step_tokens as usize,
        )
        .min(cache_tokens);

        let plan = Self {
            args,
            model,
            total_tokens,
            cache_tokens,
            step_tokens,
            num_slots,
        };
        // Flags that contradict each other are reported without waiting for warm-up.
        plan.limits(cache_tokens)?;
        Ok(plan)
    }

    pub fn warmup(&self, num_token_ids: u32, unused_token_ids: Vec<u32>) -> pb::WarmupRequest {
        pb::WarmupRequest {
            max_step_tokens: self.step_tokens.try_into().unwrap_or(u32::MAX),
            num_slots: self.num_slots.try_into().unwrap_or(u32::MAX),
            max_cache_tokens: self.cache_tokens as u64,
            num_token_ids,
            unused_token_ids,
            max_step_guesses: 0,
        }
    }

    /// Fixes the limits, given the blocks that the shards could allocate.
    pub fn settle(&self, num_blocks: u32) -> Result<(Limits, Capacity), LimitError> {
        let block_size = self.model.block_size as usize;
        let cache_tokens = self.cache_tokens.min(num_blocks as usize * block_size);
        let limits = self.limits(cache_tokens)?;
        let capacity = Capacity {
            step_tokens: self.step_tokens.min(cache_tokens),
            steps_in_flight: self.model.max_steps_in_flight as usize,
            num_slots: self.num_slots,
            num_blocks: cache_tokens.div_ceil(block_size),
            block_size,
        };
        tracing::info!(
            "Limits: max_input_tokens={} max_total_tokens={} max_batch_prefill_tokens={} \
             max_batch_total_tokens={cache_tokens} max_batch_size={}",
            limits.max_input_tokens,
            limits.max_total_tokens,
            capacity.step_tokens,
            capacity.num_slots,
        );
        Ok((limits, capacity))
    }

    fn limits(&self, cache: usize) -> Result<Limits, LimitError> {
        let args = self.args;
        let total = or(args.max_total_tokens, self.total_tokens.min(cache));
        if total > cache {
            return Err(LimitError::TotalOverCache { total, cache });
        }
        let input = or(args.max_input_tokens, total.saturating_sub(1).max(1));
        if input >= total {
            return Err(LimitError::InputOverTotal { input, total });
        }
        Ok(Limits {
            max_concurrent_requests: args.max_concurrent_requests.get(),
            max_best_of: args.max_best_of,
            max_stop_sequences: args.max_stop_sequences,
            max_top_n_tokens: args.max_top_n_tokens,
            max_input_tokens: input,
            max_total_tokens: total,
            max_client_batch_size: args.max_client_batch_size,
            validation_workers: args.validation_workers.get(),
        })
    }
}

fn or(flag: Option<NonZeroUsize>, default: usize) -> usize {
    flag.map_or(default, NonZeroUsize::get)
}

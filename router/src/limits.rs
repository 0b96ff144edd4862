//! The token limits, derived from the flags, the model and the cache that warm-up allocates.

use std::num::NonZeroUsize;
use std::time::Duration;

use text_generation_common::ApiDialect;

use crate::scheduler::{Capacity, DiskPolicy, PoolSize, ProposerInfo, Window};
use crate::text::Tokenizer;
use crate::{Args, pb};

/// Each draft token costs a row of logits, and in a step this large speculation saves little.
const MAX_STEP_DRAFT_TOKENS: usize = 128;

/// The default of `--speculate` where the shards have a proposer. Few drafts are worth going further.
const PROPOSER_DRAFT_TOKENS: usize = 7;

/// With recurrent states, a request computes fewer than this many tokens of a cached prefix again.
const CHECKPOINT_GRID_TOKENS: usize = 128;

/// A shorter sequence is computed too quickly to be worth its files. They are written in batches of
/// this size too.
const MIN_DISK_TOKENS: usize = 256;
/// A request that lacks fewer tokens computes them without asking the disk.
const MIN_DISK_MISSING_TOKENS: usize = 32;

/// The longest stop string. Each choice builds a table of eight bytes for each of its bytes.
pub const MAX_STOP_BYTES: usize = 16 << 10;

// The limits that apply where no flag sets them.
const TGI_STOP_SEQUENCES: usize = 4;
const TGI_TOP_N_TOKENS: u32 = 5;
const TGI_CLIENT_BATCH_SIZE: usize = 4;
const OPENAI_STOP_SEQUENCES: usize = 256;
const OPENAI_TOP_LOGPROBS: u32 = 20;

#[derive(Debug, thiserror::Error)]
pub enum LimitError {
    #[error(
        "--max-total-tokens is {total}, but the model's context is {context} tokens; \
         lower it, leave it unset, or stretch the context with --rope-factor"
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
    #[error(
        "{flag} is {tokens}, but the model has {context} positions; lower it or leave it unset"
    )]
    InputOverContext {
        flag: &'static str,
        tokens: usize,
        context: usize,
    },
    #[error("--prefix-cache-dir needs --prefix-caching, which is off; leave one of them out")]
    DiskWithoutPrefixCaching,
}

/// What one request may ask for. `/info` reports those of the native routes.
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
    /// All of a request's stop strings together.
    #[serde(skip)]
    pub max_stop_bytes: usize,
    #[serde(skip)]
    openai: OpenAiLimits,
}

/// The limits whose defaults are higher for OpenAI's clients.
#[derive(Clone, Copy)]
struct OpenAiLimits {
    max_stop_sequences: usize,
    max_top_n_tokens: u32,
    max_client_batch_size: usize,
}

impl Limits {
    pub fn new(args: &Args, total: usize) -> Self {
        let max_concurrent_requests = args.max_concurrent_requests.get();
        let max_stop_sequences = args.max_stop_sequences.unwrap_or(TGI_STOP_SEQUENCES);
        Self {
            max_concurrent_requests,
            max_best_of: args.max_best_of,
            max_stop_sequences,
            max_top_n_tokens: args.max_top_n_tokens.unwrap_or(TGI_TOP_N_TOKENS),
            max_input_tokens: total - 1,
            max_total_tokens: total,
            max_client_batch_size: args.max_client_batch_size.unwrap_or(TGI_CLIENT_BATCH_SIZE),
            validation_workers: args.validation_workers.get(),
            max_stop_bytes: max_stop_sequences.saturating_mul(MAX_STOP_BYTES),
            openai: OpenAiLimits {
                max_stop_sequences: args.max_stop_sequences.unwrap_or(OPENAI_STOP_SEQUENCES),
                max_top_n_tokens: args.max_top_n_tokens.unwrap_or(OPENAI_TOP_LOGPROBS),
                max_client_batch_size: (args.max_client_batch_size)
                    .unwrap_or(max_concurrent_requests),
            },
        }
    }

    /// The limits of a route under `/v1` in this dialect, or with `None` of a native route.
    pub fn under(mut self, dialect: Option<ApiDialect>) -> Self {
        if dialect.is_some() {
            self.max_top_n_tokens = self.openai.max_top_n_tokens;
        }
        if dialect == Some(ApiDialect::OpenAi) {
            self.max_stop_sequences = self.openai.max_stop_sequences;
            self.max_client_batch_size = self.openai.max_client_batch_size;
        }
        self
    }
}

/// What to ask of the shards, and how to use the cache that they allocate.
#[derive(Clone)]
pub struct CapacityPlan {
    warmup: pb::WarmupRequest,
    /// What the shards answered last.
    allocated: pb::WarmupResponse,
    capacity: Capacity,
    limits: Limits,
    /// A step may exceed its budget by this much, and a row its window, to keep an image whole.
    image_tokens: usize,
    /// A limit is fixed once a flag sets it, or the first warm-up has promised it to clients.
    /// Until then it shrinks to fit the cache.
    fixed_total: Option<usize>,
    fixed_input: Option<usize>,
}

impl CapacityPlan {
    pub fn new(
        args: &Args,
        model: &pb::InfoResponse,
        tokenizer: &Tokenizer,
    ) -> Result<Self, LimitError> {
        let context = model.max_position_embeddings as usize;
        let default = (model.default_positions).map_or(context, |positions| positions as usize);
        let total = or(
            args.max_total_tokens,
            default.min(tokenizer.max_length.unwrap_or(default)),
        );
        if total > context {
            return Err(LimitError::TotalOverContext { total, context });
        }
        if model.has_disk_cache && !args.prefix_caching {
            return Err(LimitError::DiskWithoutPrefixCaching);
        }
        let block_size = model.block_size as usize;
        let num_slots = or(args.max_batch_size, usize::MAX).min(args.max_concurrent_requests.get());
        // Running requests have no use for more than a full context in every slot.
        let cache_tokens = (total.next_multiple_of(block_size))
            .saturating_mul(num_slots)
            .min(or(args.max_batch_total_tokens, usize::MAX));
        let preferred = model.preferred_step_tokens as usize;
        let step_tokens = or(args.max_batch_prefill_tokens, preferred).min(cache_tokens);
        let proposer = model.proposer.as_ref().map(|proposer| ProposerInfo {
            max_positions: proposer.max_positions as usize,
            relative_cost: proposer.relative_cost.into(),
            catches_up: proposer.catches_up,
        });
        let speculate = (args.speculate).unwrap_or(proposer.map_or(0, |_| PROPOSER_DRAFT_TOKENS));
        let step_draft_tokens = (speculate.saturating_mul(num_slots))
            .min(MAX_STEP_DRAFT_TOKENS)
            .min(step_tokens - 1);
        let image_tokens = (model.vision.as_ref()).map_or(0, |of| of.max_run_tokens as usize);
        let step_milliseconds = model.preferred_step_milliseconds;
        let promised = or(
            args.max_total_tokens,
            or(args.max_input_tokens, 0).saturating_add(1),
        );

        let mut plan = Self {
            warmup: pb::WarmupRequest {
                max_step_tokens: (step_tokens + image_tokens).try_into().unwrap_or(u32::MAX),
                num_slots: num_slots.try_into().unwrap_or(u32::MAX),
                max_cache_tokens: cache_tokens as u64,
                num_token_ids: tokenizer.num_ids(),
                unused_token_ids: tokenizer.unused_ids(),
                max_step_draft_tokens: step_draft_tokens as u32,
                max_total_tokens: Some(total.min(cache_tokens) as u32),
                max_row_draft_tokens: speculate.min(step_draft_tokens) as u32,
                min_cache_tokens: promised as u64,
                prefix_caching: args.prefix_caching,
                allows_window_pool: true,
            },
            allocated: pb::WarmupResponse::default(),
            capacity: Capacity {
                step_tokens,
                step_time: step_milliseconds.map(|time| Duration::from_millis(time.into())),
                steps_in_flight: model.max_steps_in_flight as usize,
                row_draft_tokens: speculate,
                step_draft_tokens,
                always_draft: args.always_draft,
                proposer,
                num_slots,
                num_blocks: cache_tokens.div_ceil(block_size),
                block_size,
                prefix_caching: args.prefix_caching,
                max_idle_blocks: usize::MAX,
                window: None,
                all_layers_slide: false,
                checkpoints: None,
                grid_tokens: CHECKPOINT_GRID_TOKENS,
                disk: model.has_disk_cache.then(|| DiskPolicy {
                    min_blocks: MIN_DISK_TOKENS.div_ceil(block_size),
                    min_missing_blocks: MIN_DISK_MISSING_TOKENS.div_ceil(block_size),
                    batch_blocks: MIN_DISK_TOKENS.div_ceil(block_size),
                }),
            },
            limits: Limits::new(args, total),
            image_tokens,
            fixed_total: args.max_total_tokens.map(NonZeroUsize::get),
            fixed_input: args.max_input_tokens.map(NonZeroUsize::get),
        };
        // Flags that contradict each other are reported without waiting for warm-up.
        plan.fit_requests_in(cache_tokens)?;
        Ok(plan)
    }

    pub fn warmup(&self) -> &pb::WarmupRequest {
        &self.warmup
    }

    pub fn allocated(&self) -> &pb::WarmupResponse {
        &self.allocated
    }

    /// The limits are final once [`Self::settle`] has run.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Fixes the limits, given the cache that the shards could allocate. After a restart that may
    /// be smaller than before, as long as the longest request still fits.
    pub fn settle(&mut self, cache: &pb::WarmupResponse) -> Result<Capacity, LimitError> {
        let block_size = self.capacity.block_size;
        let allocated = cache.num_blocks as usize * block_size;
        let cache_tokens = allocated.min(self.warmup.max_cache_tokens as usize);
        let tokens = cache.window as usize;
        let window = (cache.window_blocks).map(|pool| (Window { tokens, block_size }, size(pool)));
        // A pool that is smaller than one window limits a request's length.
        let image_blocks = self.image_tokens.div_ceil(block_size);
        let narrow = window.filter(|(window, pool)| pool.size < window.num_blocks() + image_blocks);
        let longest = narrow.map_or(usize::MAX, |(_, pool)| pool.size * block_size);
        self.fit_requests_in(cache_tokens.min(longest))?;
        self.fixed_total = Some(self.limits.max_total_tokens);
        self.warmup.min_cache_tokens = self.limits.max_total_tokens as u64;
        self.allocated = *cache;
        let num_blocks = cache_tokens.div_ceil(block_size);
        let (num_slots, checkpoints) = (cache.states)
            .map(|pool| self.divide_states(pool, num_blocks))
            .unzip();
        let capacity = Capacity {
            num_slots: num_slots.unwrap_or(self.capacity.num_slots),
            window,
            checkpoints,
            step_tokens: self.capacity.step_tokens.min(cache_tokens),
            num_blocks,
            all_layers_slide: cache.all_layers_slide,
            max_idle_blocks: idle_limit(cache.max_idle_blocks),
            ..self.capacity
        };
        tracing::debug!(
            "Limits: max_input_tokens={} max_total_tokens={} max_batch_prefill_tokens={} \
             max_batch_total_tokens={cache_tokens} max_batch_size={}",
            self.limits.max_input_tokens,
            self.limits.max_total_tokens,
            capacity.step_tokens,
            capacity.num_slots,
        );
        Ok(capacity)
    }

    /// Each slot needs a recurrent state, and the prefix cache gets half of them, or more if
    /// they are spare. It has no use for more than one to a block.
    fn divide_states(&self, states: pb::Pool, num_blocks: usize) -> (usize, PoolSize) {
        let mut pool = size(states);
        let reserved = usize::from(self.capacity.prefix_caching) * num_blocks.min(pool.size / 2);
        let num_slots = self.capacity.num_slots.min(pool.size - reserved);
        if num_slots < self.capacity.num_slots {
            tracing::warn!(
                "There is memory for the recurrent states of {num_slots} requests at once, not {}; \
                 further requests wait in the queue",
                self.capacity.num_slots
            );
        }
        pool.size -= num_slots;
        (num_slots, pool)
    }

    fn fit_requests_in(&mut self, cache: usize) -> Result<(), LimitError> {
        let total = (self.fixed_total).unwrap_or(self.limits.max_total_tokens.min(cache));
        if total > cache {
            return Err(LimitError::TotalOverCache { total, cache });
        }
        let input = self.fixed_input.unwrap_or(total.saturating_sub(1).max(1));
        if input >= total {
            return Err(LimitError::InputOverTotal { input, total });
        }
        (self.limits.max_input_tokens, self.limits.max_total_tokens) = (input, total);
        Ok(())
    }
}

fn size(pool: pb::Pool) -> PoolSize {
    PoolSize {
        size: pool.size as usize,
        max_idle: idle_limit(pool.max_idle),
    }
}

fn idle_limit(limit: Option<u32>) -> usize {
    limit.map_or(usize::MAX, |count| count as usize)
}

fn or(flag: Option<NonZeroUsize>, default: usize) -> usize {
    flag.map_or(default, NonZeroUsize::get)
}

//! A request that was just admitted waits while the disk is searched, and what it has is loaded.
//!
//! Loaded blocks join the prefix cache, where the request finds them like any others.

use std::iter::{repeat_with, zip};

use metrics::counter;

use super::{ResumePoint, TransferKind};
use crate::pb::{TransferRequest, TransferResponse};
use crate::scheduler::cache::Cache;
use crate::scheduler::prefix::PrefixId;
use crate::scheduler::running::RunningRequest;
use crate::scheduler::{RequestId, Scheduler};

/// A request has no rows until it is `Done`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoadStage {
    Wanted,
    Finding,
    Found { point: usize },
    Loading { num_blocks: usize },
    Done,
}

impl LoadStage {
    /// How many of the blocks that the request needs are held by its transfer.
    pub fn num_blocks(self) -> usize {
        match self {
            Self::Loading { num_blocks } => num_blocks,
            _ => 0,
        }
    }
}

#[derive(Default)]
pub struct Loads {
    finding: Option<RequestId>,
    loading: Option<Load>,
    /// The message of `loading`, until it is sent.
    unsent: Option<TransferRequest>,
    /// Whether a transfer in flight is overdue, so that no request should wait behind it.
    is_stalled: bool,
}

struct Load {
    request: RequestId,
    /// The prefix that `blocks` follow, and its length in blocks.
    parent: PrefixId,
    first_block: usize,
    tokens: Vec<u32>,
    blocks: Vec<u32>,
    resume_point: Option<ResumePoint>,
}

impl Scheduler {
    /// Lets every request compute its prompt, until the transfers in flight have returned.
    pub fn stop_waiting_for_disk(&mut self) {
        let loads = &mut self.transfers.loads;
        loads.is_stalled = loads.finding.is_some() || loads.loading.is_some();
        for running in &mut self.running {
            running.load_stage = LoadStage::Done;
        }
    }

    /// The first stage of a request that has taken what the prefix cache has in memory.
    pub(in crate::scheduler) fn first_load_stage(&self, admitted: &RunningRequest) -> LoadStage {
        let num_blocks = loadable_blocks(admitted, self.capacity.block_size);
        let is_worth_a_look = self.capacity.disk.is_some_and(|policy| {
            num_blocks >= policy.min_blocks
                && num_blocks >= admitted.prefixes.len() + policy.min_missing_blocks
        });
        match is_worth_a_look && !self.transfers.loads.is_stalled {
            true => LoadStage::Wanted,
            false => LoadStage::Done,
        }
    }

    pub(super) fn next_load(&mut self) -> Option<TransferRequest> {
        let loads = &mut self.transfers.loads;
        if loads.unsent.is_some() || loads.finding.is_some() {
            return loads.unsent.take();
        }
        let running = (self.running.iter_mut()).find(|of| of.load_stage == LoadStage::Wanted)?;
        running.load_stage = LoadStage::Finding;
        loads.finding = Some(running.sequence.id);
        let block_size = self.capacity.block_size;
        let num_blocks = loadable_blocks(running, block_size);
        Some(TransferRequest {
            kind: TransferKind::Find.into(),
            adapter: running.sequence.adapter(),
            token_ids: running.sequence.tokens[..num_blocks * block_size].to_vec(),
            first_block: running.prefixes.len().min(num_blocks) as u32,
            ..TransferRequest::default()
        })
    }

    pub(super) fn complete_find(&mut self, found: &TransferResponse) {
        let id = self.transfers.loads.finding.take();
        let running = (id.and_then(|id| self.index_of(id))).map(|index| &mut self.running[index]);
        if let Some(running) = running.filter(|of| of.load_stage == LoadStage::Finding) {
            let wanted = loadable_blocks(running, self.capacity.block_size);
            let num_matched = wanted.min(found.num_blocks as usize);
            let point = match self.cache.resumes_at_any_block() {
                true => num_matched,
                false => (found.resume_points.last()).map_or(0, |&of| num_matched.min(of as usize)),
            };
            let num_held = running.prefixes.len();
            if point.max(num_held) < num_matched && num_matched < wanted {
                running.branch_points.fork = Some(num_matched);
            }
            running.load_stage = match point > num_held {
                true => LoadStage::Found { point },
                false => {
                    record_lookup(0);
                    LoadStage::Done
                }
            };
        }
        self.plan_load();
    }

    pub(super) fn complete_load(&mut self, loaded: &TransferResponse) {
        let load = self.transfers.loads.loading.take();
        let load = load.expect("only a transfer that was sent returns");
        let num_blocks = load.num_usable(loaded);
        record_lookup(num_blocks * self.capacity.block_size);
        load.cache(num_blocks, self.capacity.block_size, &mut self.cache);
        // Other requests may be waiting for the same tokens.
        for running in (self.running.iter_mut()).filter(|of| of.load_stage != LoadStage::Done) {
            running.skip_cached(&mut self.cache);
            if running.sequence.id == load.request && running.load_stage.num_blocks() > 0 {
                running.load_stage = LoadStage::Done;
            }
        }
        load.release(&mut self.cache);
        self.plan_load();
    }

    /// Plans a load for the oldest request that has blocks left to load, and room for them.
    fn plan_load(&mut self) {
        let loads = &mut self.transfers.loads;
        loads.is_stalled &= loads.finding.is_some() || loads.loading.is_some();
        for index in 0..self.running.len() {
            if let LoadStage::Found { point } = self.running[index].load_stage
                && self.transfers.loads.loading.is_none()
            {
                self.running[index].load_stage = self.start_load(index, point);
            }
        }
    }

    fn start_load(&mut self, index: usize, point: usize) -> LoadStage {
        let reserved_window_blocks = self.window_blocks_needed();
        let (running, cache) = (&self.running[index], &mut self.cache);
        let first_block = running.prefixes.len();
        let num_blocks = point.saturating_sub(first_block);
        let in_window = (cache.window).map_or(0, |window| point - window.first_block_at(point));
        let num_window_blocks = in_window.min(num_blocks);
        let is_recurrent = cache.first_checkpoint.is_some();
        if !(1..=cache.blocks.num_free()).contains(&num_blocks)
            || num_window_blocks + reserved_window_blocks > cache.window_blocks.num_free()
            || usize::from(is_recurrent) > cache.checkpoints.num_free()
        {
            return LoadStage::Done;
        }

        let blocks: Vec<_> = (repeat_with(|| cache.allocate_block()).take(num_blocks)).collect();
        let resume_point = (!cache.resumes_at_any_block()).then(|| ResumePoint {
            point,
            window_blocks: repeat_with(|| cache.window_blocks.allocate().0)
                .take(num_window_blocks)
                .collect(),
            checkpoint: is_recurrent.then(|| cache.checkpoints.allocate().0),
        });
        let tokens = &running.sequence.tokens[..point * self.capacity.block_size];
        self.transfers.loads.unsent = Some(TransferRequest {
            kind: TransferKind::Load.into(),
            adapter: running.sequence.adapter(),
            token_ids: tokens.to_vec(),
            first_block: first_block as u32,
            blocks: blocks.clone(),
            resume_point: resume_point.as_ref().map(|of| of.message(cache)),
            ..TransferRequest::default()
        });
        self.transfers.loads.loading = Some(Load {
            request: running.sequence.id,
            parent: running.prefix(),
            first_block,
            tokens: tokens[first_block * self.capacity.block_size..].to_vec(),
            blocks,
            resume_point,
        });
        LoadStage::Loading { num_blocks }
    }
}

impl Load {
    /// How many of the blocks every shard has loaded, up to a point where a request can resume.
    fn num_usable(&self, loaded: &TransferResponse) -> usize {
        let count = (loaded.num_blocks as usize).saturating_sub(self.first_block);
        match &self.resume_point {
            Some(_) if loaded.resume_points.is_empty() || count < self.blocks.len() => 0,
            _ => count.min(self.blocks.len()),
        }
    }

    fn cache(&self, num_blocks: usize, block_size: usize, cache: &mut Cache) {
        let mut prefix = self.parent;
        let blocks = zip(self.tokens.chunks(block_size), &self.blocks[..num_blocks]);
        let prefixes = Vec::from_iter(blocks.map(|(tokens, &block)| {
            prefix = cache.cache_block(prefix, tokens, block);
            prefix
        }));
        if let Some(resume_point) = self.resume_point.as_ref().filter(|_| num_blocks > 0) {
            let window_blocks = resume_point.window_blocks.iter().rev();
            for (&prefix, &block) in zip(prefixes.iter().rev(), window_blocks) {
                cache.window_blocks.cache(prefix, block);
            }
            if let Some(checkpoint) = resume_point.checkpoint {
                cache.checkpoints.cache(prefix, checkpoint);
            }
        }
    }

    fn release(self, cache: &mut Cache) {
        cache.release_blocks(&self.blocks);
        if let Some(resume_point) = self.resume_point {
            for &block in resume_point.window_blocks.iter().rev() {
                cache.window_blocks.release(block);
            }
            if let Some(checkpoint) = resume_point.checkpoint {
                cache.checkpoints.release(checkpoint);
            }
        }
    }
}

fn loadable_blocks(running: &RunningRequest, block_size: usize) -> usize {
    let reusable = running.sequence.reusable_tokens().len() / block_size;
    reusable.min(running.sequence.max_disk_blocks(block_size))
}

fn record_lookup(num_tokens: usize) {
    let outcome = if num_tokens > 0 { "hit" } else { "miss" };
    counter!("shardline_disk_cache_lookups", "outcome" => outcome).increment(1);
    counter!("shardline_disk_cache_hit_tokens").increment(num_tokens as u64);
}

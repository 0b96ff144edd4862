//! What requests have computed is saved in the background, a few blocks at a time.
//!
//! A queued job holds nothing. If the blocks that it names have been evicted when its turn comes,
//! they are not saved, so a slow disk costs later hits and never memory.

use std::collections::VecDeque;

use super::{DiskPolicy, ResumePoint, TransferKind};
use crate::pb::{TransferRequest, TransferResponse};
use crate::scheduler::cache::Cache;
use crate::scheduler::pool::Pool;
use crate::scheduler::prefix::PrefixId;
use crate::scheduler::{RequestId, Scheduler};

/// Beyond this many, the oldest job is dropped, whose blocks are the likeliest to be gone.
const MAX_JOBS: usize = 256;

#[derive(Default)]
pub struct Saves {
    queue: VecDeque<Job>,
    saving: Option<Save>,
}

struct Job {
    request: RequestId,
    adapter: u32,
    tokens: Vec<u32>,
    /// One for each block of `tokens`.
    prefixes: Vec<PrefixId>,
    /// How many blocks the disk has. Until the shards have answered once, this is a guess.
    num_stored: usize,
    has_answer: bool,
    /// The resume points that are left to save, in rising order.
    points: VecDeque<usize>,
}

/// A job's next part, whose pieces are pinned.
struct Save {
    job: Job,
    blocks: Vec<u32>,
    resume_point: Option<ResumePoint>,
}

impl Scheduler {
    /// Whether anything is being saved, or will be when a request's last row has returned.
    pub fn has_more_to_save(&self) -> bool {
        self.transfers.saves.saving.is_some()
            || (self.capacity.disk.is_some() && !self.running.is_empty())
    }

    /// Queues what a request has computed, if that completes a batch, its prompt or the request.
    pub(in crate::scheduler) fn queue_save(&mut self, index: usize, is_leaving: bool) {
        let Some(policy) = self.capacity.disk else {
            return;
        };
        let running = &mut self.running[index];
        let most = running.sequence.max_disk_blocks(self.capacity.block_size);
        let (num_queued, num_blocks) =
            (running.num_blocks_queued, running.prefixes.len().min(most));
        let prompt_end = running.branch_points.prompt_length / self.capacity.block_size;
        let is_due = is_leaving
            || num_blocks >= num_queued + policy.batch_blocks
            || (num_queued + 1..=num_blocks).contains(&prompt_end);
        if !is_due || num_blocks < policy.min_blocks {
            return;
        }
        running.num_blocks_queued = num_blocks;

        let queue = &mut self.transfers.saves.queue;
        let request = running.sequence.id;
        let earlier = queue.iter().position(|job| job.request == request);
        let earlier = earlier.and_then(|index| queue.remove(index));
        let (num_stored, mut points) = earlier.map_or((num_queued, VecDeque::new()), |of| {
            (of.num_stored, of.points)
        });
        if !self.cache.resumes_at_any_block() {
            // The last point is offered again, since its checkpoint may have come a row later.
            let first = num_queued.max(policy.min_blocks);
            points.retain(|&point| point < first);
            points.extend((first..=num_blocks).filter(|&point| {
                (is_leaving && point == num_blocks)
                    || (running.branch_points).is_worth_a_file(point, policy.min_blocks)
            }));
        }
        if queue.len() == MAX_JOBS {
            queue.pop_front();
        }
        queue.push_back(Job {
            request,
            adapter: running.sequence.adapter(),
            tokens: running.sequence.tokens[..num_blocks * self.capacity.block_size].to_vec(),
            prefixes: running.prefixes[..num_blocks].to_vec(),
            num_stored: num_stored.min(num_blocks),
            has_answer: false,
            points,
        });
    }

    pub(super) fn next_save(&mut self, policy: DiskPolicy) -> Option<TransferRequest> {
        while self.transfers.saves.saving.is_none() {
            let job = self.transfers.saves.queue.pop_front()?;
            let save = self.pin_next_part(job, policy);
            // A job asks at least once, which marks its files as used and finds any that are gone.
            if !save.job.has_answer || !save.blocks.is_empty() || save.resume_point.is_some() {
                let message = save.message(&self.cache);
                self.transfers.saves.saving = Some(save);
                return Some(message);
            }
        }
        None
    }

    pub(super) fn complete_save(&mut self, stored: &TransferResponse) {
        let save = self.transfers.saves.saving.take();
        let save = save.expect("only a transfer that was sent returns");
        save.unpin(&mut self.cache);

        let mut job = save.job;
        let num_stored = job.prefixes.len().min(stored.num_blocks as usize);
        let was_wrong_guess = !job.has_answer && num_stored < job.num_stored;
        if num_stored < job.num_stored + save.blocks.len() && !was_wrong_guess {
            // The disk is full or failing, or the prefix is longer than the limit allows.
            job.prefixes.truncate(num_stored);
        }
        (job.num_stored, job.has_answer) = (num_stored, true);
        job.points.retain(|&point| {
            point <= job.prefixes.len() && !stored.resume_points.contains(&(point as u32))
        });
        self.transfers.saves.queue.push_front(job);
    }

    /// A resume point goes first once its blocks are saved, since it may not stay long in memory.
    fn pin_next_part(&mut self, mut job: Job, policy: DiskPolicy) -> Save {
        let mut resume_point = None;
        while job.has_answer
            && resume_point.is_none()
            && let Some(&point) = job.points.front().filter(|&&of| of <= job.num_stored)
        {
            job.points.pop_front();
            resume_point = self.pin_resume_point(&job.prefixes[..point]);
        }
        let unsaved = &job.prefixes[job.num_stored..];
        let batch = &unsaved[..unsaved.len().min(policy.batch_blocks)];
        let reserved = self.blocks_needed();
        Save {
            blocks: pin_leading(&mut self.cache.blocks, batch, reserved),
            job,
            resume_point,
        }
    }

    fn pin_resume_point(&mut self, prefixes: &[PrefixId]) -> Option<ResumePoint> {
        let (point, last) = (prefixes.len(), *prefixes.last()?);
        let reserved = self.window_blocks_needed();
        let cache = &mut self.cache;
        let is_recurrent = cache.first_checkpoint.is_some();
        if is_recurrent && !cache.checkpoints.contains(last) {
            return None;
        }
        let in_window = &prefixes[cache.window.map_or(point, |of| of.first_block_at(point))..];
        let window_blocks = pin_leading(&mut cache.window_blocks, in_window, reserved);
        if window_blocks.len() < in_window.len() {
            (window_blocks.iter()).for_each(|&block| cache.window_blocks.unpin(block));
            return None;
        }
        Some(ResumePoint {
            point,
            window_blocks,
            checkpoint: is_recurrent.then(|| cache.checkpoints.share(last)),
        })
    }
}

impl Save {
    fn message(&self, cache: &Cache) -> TransferRequest {
        TransferRequest {
            kind: TransferKind::Save.into(),
            adapter: self.job.adapter,
            token_ids: self.job.tokens.clone(),
            first_block: self.job.num_stored as u32,
            blocks: self.blocks.clone(),
            resume_point: self.resume_point.as_ref().map(|of| of.message(cache)),
            ..TransferRequest::default()
        }
    }

    fn unpin(&self, cache: &mut Cache) {
        (self.blocks.iter()).for_each(|&block| cache.blocks.unpin(block));
        if let Some(resume_point) = &self.resume_point {
            (resume_point.window_blocks.iter()).for_each(|&block| cache.window_blocks.unpin(block));
            (resume_point.checkpoint.iter()).for_each(|&of| cache.checkpoints.unpin(of));
        }
    }
}

/// Holds the pieces of `prefixes` up to the first that is gone, or that the running requests need:
/// `reserved` of the free pieces are left to them.
fn pin_leading(pool: &mut Pool, prefixes: &[PrefixId], reserved: usize) -> Vec<u32> {
    let pinned = prefixes.iter().map_while(|&prefix| {
        let is_spare = pool.contains(prefix) && pool.num_free() > reserved;
        (pool.is_held(prefix) || is_spare).then(|| pool.share(prefix))
    });
    pinned.collect()
}

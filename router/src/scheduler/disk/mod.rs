//! Plans the transfers between the pools and the shards' prefix cache on disk.
//!
//! Transfers run beside the steps, at most one of each kind at a time. Each holds the blocks and
//! checkpoints that it names until it has returned, whatever becomes of its request meanwhile. The
//! router keeps no index of the files, since other servers may write and evict them too.

mod load;
mod save;

use super::Scheduler;
use super::cache::Cache;
use crate::pb::transfer_request::Kind as TransferKind;
use crate::pb::{self, TransferRequest, TransferResponse};
pub use load::LoadStage;

#[derive(Clone, Copy, Debug)]
pub struct DiskPolicy {
    /// A sequence with fewer blocks is neither saved nor looked up.
    pub min_blocks: usize,
    /// A request that lacks fewer blocks computes them without waiting for the disk.
    pub min_missing_blocks: usize,
    /// One transfer saves at most this many blocks, so that it keeps few from being reused.
    pub batch_blocks: usize,
}

#[derive(Default)]
pub struct Transfers {
    loads: load::Loads,
    saves: save::Saves,
}

/// What a request needs besides the blocks to resume after `point` of them.
struct ResumePoint {
    point: usize,
    /// These are consecutive, and end at the point.
    window_blocks: Vec<u32>,
    checkpoint: Option<u32>,
}

impl ResumePoint {
    fn message(&self, cache: &Cache) -> pb::ResumePoint {
        let state = self.checkpoint.zip(cache.first_checkpoint);
        pb::ResumePoint {
            point: self.point as u32,
            window_blocks: self.window_blocks.clone(),
            state: state.map(|(checkpoint, first)| first + checkpoint),
        }
    }
}

impl Scheduler {
    /// The next transfer to start. Call it after [`Self::schedule`], until it returns `None`.
    pub fn next_transfer(&mut self) -> Option<TransferRequest> {
        let policy = self.capacity.disk?;
        self.next_load().or_else(|| self.next_save(policy))
    }

    /// Applies what all shards have answered to the transfer of this kind.
    pub fn complete_transfer(&mut self, kind: TransferKind, response: &TransferResponse) {
        match kind {
            TransferKind::Find => self.complete_find(response),
            TransferKind::Load => self.complete_load(response),
            TransferKind::Save => self.complete_save(response),
        }
    }
}

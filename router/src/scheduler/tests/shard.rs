//! A shard without a model, which asserts every rule of the contract.
//!
//! In place of keys and values its cache holds a hash of the adapter and the tokens up to each
//! position. So it knows when a row reads a block that is unfilled, overwritten, or made after
//! other tokens or by another adapter. Layers with a sliding window have a second such cache.

use std::collections::HashMap;

use super::proposer::Proposer;
use super::recurrent::States;
use crate::pb;
use crate::scheduler::Capacity;

pub const EOS: u32 = 0;
/// A request fails at the position that holds this token.
pub const FAILING: u32 = 99;
/// The whole shard crashes at the position that holds this token.
pub const POISON: u32 = 98;
/// After a prompt with this token the model counts from 1 to 3, over and over.
pub const COUNTING: u32 = 97;
/// After a prompt with this token the model hardly ever repeats one.
pub const INVENTING: u32 = 96;

pub fn mix(hash: u64, token: u32) -> u64 {
    (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn hash(adapter: u32, context: &[u32]) -> u64 {
    context
        .iter()
        .copied()
        .fold(7 + (u64::from(adapter) << 32), mix)
}

/// There are few tokens, so that prefixes meet and draft tokens are sometimes accepted.
pub fn next_token(adapter: u32, context: &[u32]) -> u32 {
    if context.contains(&COUNTING) {
        return context.len() as u32 % 3 + 1;
    }
    if context.contains(&INVENTING) {
        return 100 + (hash(adapter, context) >> 40) as u32;
    }
    match hash(adapter, context) >> 59 {
        0 => EOS,
        1..8 => 1,
        _ => 2,
    }
}

struct Slot {
    admission: pb::Admission,
    block_table: Vec<u32>,
    /// An entry is `None` if the router never sent it.
    window_table: Vec<Option<u32>>,
    failed: bool,
}

/// The hash at each offset of each block.
#[derive(Default)]
pub struct Blocks(HashMap<u32, HashMap<usize, u64>>);

impl Blocks {
    pub fn poison(&mut self, blocks: &[u32]) {
        for block in blocks {
            self.0.remove(block);
        }
    }

    pub fn access(&mut self, block: u32, offset: usize, value: u64, writes: bool) {
        let block = self.0.entry(block).or_default();
        if writes {
            block.insert(offset, value);
        }
        assert_eq!(block.get(&offset), Some(&value), "read a wrong block");
    }
}

pub struct Crashed;

pub struct ModelShard {
    capacity: Capacity,
    slots: HashMap<u32, Slot>,
    pub blocks: Blocks,
    pub window_blocks: Blocks,
    pub states: States,
    pub proposer: Proposer,
    /// The slots that sample nothing in the next step, because their masks are late.
    pub late_slots: Vec<u32>,
}

impl ModelShard {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            slots: HashMap::new(),
            blocks: Blocks::default(),
            window_blocks: Blocks::default(),
            states: States::default(),
            proposer: Proposer::default(),
            late_slots: Vec::new(),
        }
    }

    pub fn step(&mut self, step: pb::StepRequest) -> Result<pb::StepResponse, Crashed> {
        let proposed = step.proposals.iter().map(|of| of.min_chance_to_draft.len());
        let num_draft_tokens = step.draft_tokens.len() + proposed.sum::<usize>();
        let num_tokens = step.lengths.iter().sum::<u32>() as usize + num_draft_tokens;
        assert!(num_tokens <= self.capacity.step_tokens);
        assert!(num_draft_tokens <= self.capacity.step_draft_tokens);
        for slot in &step.released_slots {
            assert!(self.slots.remove(slot).is_some(), "released a free slot");
            self.states.poison(*slot);
        }
        for admission in step.admissions.iter().cloned() {
            let number = admission.slot;
            assert!((number as usize) < self.capacity.num_slots);
            let slot = Slot {
                admission,
                block_table: Vec::new(),
                window_table: Vec::new(),
                failed: false,
            };
            assert!(self.slots.insert(number, slot).is_none(), "a slot in use");
        }
        let mut new_blocks = step.new_blocks.iter().copied();
        for (slot, &count) in step.slots.iter().zip(&step.new_block_counts) {
            let block_table = &mut self.slots.get_mut(slot).unwrap().block_table;
            block_table.extend(new_blocks.by_ref().take(count as usize));
            assert!(
                block_table
                    .iter()
                    .all(|&block| (block as usize) < self.capacity.num_blocks)
            );
        }
        assert_eq!(new_blocks.next(), None);
        self.extend_window_tables(&step);

        let mut response = pb::StepResponse::default();
        let mut drafts = self.run_proposer(&step, &mut response);
        let mut draft_tokens = step.draft_tokens.iter().copied();
        for (row, &slot) in step.slots.iter().enumerate() {
            assert!(!step.slots[..row].contains(&slot), "two rows for one slot");
            let num_draft_tokens = step
                .draft_counts
                .get(row)
                .map_or(0, |&count| count as usize);
            let mut of_row = drafts.remove(&slot).unwrap_or_default();
            assert!(of_row.is_empty() || num_draft_tokens == 0, "two drafts");
            of_row.extend(draft_tokens.by_ref().take(num_draft_tokens));
            assert!(of_row.len() <= self.capacity.row_draft_tokens);
            let start = step.starts[row] as usize;
            let positions = start..start + step.lengths[row] as usize;
            self.run_row(slot, positions, &of_row, &step, &mut response)?;
        }
        assert!(drafts.is_empty(), "a proposal without a row");
        self.late_slots.clear();
        Ok(response)
    }

    fn run_proposer(
        &mut self,
        step: &pb::StepRequest,
        out: &mut pb::StepResponse,
    ) -> HashMap<u32, Vec<u32>> {
        self.proposer.passes.clear();
        let drafts = step.proposals.iter().map(|proposal| {
            let Slot {
                admission,
                block_table,
                ..
            } = &self.slots[&proposal.slot];
            let draft = (self.proposer).run(proposal, admission, block_table, &self.capacity, out);
            (proposal.slot, draft)
        });
        let drafts = drafts.collect();
        assert!((self.proposer.passes.iter()).all(|&of| of <= self.capacity.step_tokens));
        drafts
    }

    fn extend_window_tables(&mut self, step: &pb::StepRequest) {
        let (_, pool) = self.capacity.window.unzip();
        let rows = pool.map_or(0, |_| step.slots.len());
        assert_eq!(step.new_window_block_counts.len(), rows);
        let mut new_blocks = step.new_window_blocks.iter().copied();
        assert!((new_blocks.clone()).all(|block| (block as usize) < pool.unwrap().size));
        for (slot, &count) in step.slots.iter().zip(&step.new_window_block_counts) {
            let slot = self.slots.get_mut(slot).unwrap();
            let first_new = slot.block_table.len() - count as usize;
            assert!(slot.window_table.len() <= first_new);
            slot.window_table.resize(first_new, None);
            (slot.window_table).extend(new_blocks.by_ref().take(count as usize).map(Some));
        }
        assert_eq!(new_blocks.next(), None);
    }

    fn run_row(
        &mut self,
        number: u32,
        positions: std::ops::Range<usize>,
        draft_tokens: &[u32],
        step: &pb::StepRequest,
        out: &mut pb::StepResponse,
    ) -> Result<(), Crashed> {
        let mut slot = self.slots.remove(&number).unwrap();
        let tokens = &slot.admission.token_ids;
        if slot.failed {
        } else if tokens[positions.clone()].contains(&POISON) {
            return Err(Crashed);
        } else if tokens[positions.clone()].contains(&FAILING) {
            slot.failed = true;
            out.failures.push(pb::Failure {
                slot: number,
                message: "failed".to_owned(),
            });
        } else {
            let context = [&tokens[..positions.end], draft_tokens].concat();
            self.attend(&slot, &context, positions.start);
            if self.capacity.checkpoints.is_some() {
                let awaits_mask = slot.admission.masked && positions.end == tokens.len();
                let firm = positions.start..positions.end - usize::from(awaits_mask);
                self.states.advance(&slot.admission, &context, firm, step);
            }
            let is_late = self.late_slots.contains(&number);
            answer(&mut slot.admission, positions, draft_tokens, is_late, out);
        }
        self.slots.insert(number, slot);
        Ok(())
    }

    /// Reads `context` up to `start`, and writes the rest.
    fn attend(&mut self, slot: &Slot, context: &[u32], start: usize) {
        let (block_table, block_size) = (&slot.block_table, self.capacity.block_size);
        assert!(start < context.len());
        assert!(
            block_table.len()
                <= (context.len() + self.capacity.row_draft_tokens).div_ceil(block_size),
            "blocks are taken as tokens come"
        );
        let window = self.capacity.window.map_or(0, |(window, _)| window.tokens);
        let mut value = hash(slot.admission.adapter, &[]);
        for (position, &token) in context.iter().enumerate() {
            value = mix(value, token);
            let (index, offset) = (position / block_size, position % block_size);
            let (block, writes) = (block_table[index], position >= start);
            let is_shared = || {
                self.slots
                    .values()
                    .any(|of| of.block_table.contains(&block))
            };
            assert!(!(writes && is_shared()), "wrote a shared block");
            self.blocks.access(block, offset, value, writes);
            if window > 0 && position + window > start {
                let block = slot.window_table[index].expect("a window block is missing");
                self.window_blocks.access(block, offset, value, writes);
            }
        }
    }
}

fn answer(
    request: &mut pb::Admission,
    positions: std::ops::Range<usize>,
    draft_tokens: &[u32],
    is_late: bool,
    out: &mut pb::StepResponse,
) {
    let (slot, tokens) = (request.slot, &mut request.token_ids);
    if request.prompt_logprobs {
        let prompt = &tokens[..request.prompt_length as usize];
        let scored = prompt
            .iter()
            .skip(positions.start + 1)
            .take(positions.len());
        out.prompt_logprobs.push(pb::PromptLogprobs {
            slot,
            logprobs: scored.map(|&token| -(token as f32)).collect(),
            top_tokens: Vec::new(),
        });
    }
    if positions.end < tokens.len() || is_late {
        assert!(
            draft_tokens.is_empty(),
            "draft tokens in a row that does not sample"
        );
        return;
    }
    for index in 0.. {
        let token = next_token(request.adapter, tokens);
        tokens.push(token);
        out.slots.push(slot);
        out.token_ids.push(token);
        out.logprobs.push(0.0);
        if draft_tokens.get(index) != Some(&token) {
            break;
        }
    }
}

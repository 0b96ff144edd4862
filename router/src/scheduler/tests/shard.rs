//! A shard without a model, which asserts every rule of the contract.
//!
//! In place of keys and values its cache holds a hash of the adapter and the tokens up to each
//! position. So it knows when a row reads a block that is unfilled, overwritten, or made after
//! other tokens or by another adapter.

use std::collections::HashMap;

use crate::pb;
use crate::scheduler::Capacity;

pub const EOS: u32 = 0;
/// A request fails at the position that holds this token.
pub const FAILING: u32 = 99;
/// The whole shard crashes at the position that holds this token.
pub const POISON: u32 = 98;
/// After a prompt with this token the model counts from 1 to 3, over and over.
pub const COUNTING: u32 = 97;

fn hash(adapter: u32, context: &[u32]) -> u64 {
    let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    context.iter().fold(7 + (u64::from(adapter) << 32), mix)
}

/// There are few tokens, so that prefixes meet and draft tokens are sometimes accepted.
pub fn next_token(adapter: u32, context: &[u32]) -> u32 {
    if context.contains(&COUNTING) {
        return context.len() as u32 % 3 + 1;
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
    failed: bool,
}

pub struct Crashed;

pub struct ModelShard {
    capacity: Capacity,
    slots: HashMap<u32, Slot>,
    cache: HashMap<(u32, usize), u64>,
    /// The slots that sample nothing in the next step, because their masks are late.
    pub late_slots: Vec<u32>,
}

impl ModelShard {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            slots: HashMap::new(),
            cache: HashMap::new(),
            late_slots: Vec::new(),
        }
    }

    pub fn step(&mut self, step: pb::StepRequest) -> Result<pb::StepResponse, Crashed> {
        let num_tokens = step.lengths.iter().sum::<u32>() as usize + step.draft_tokens.len();
        assert!(num_tokens <= self.capacity.step_tokens);
        assert!(step.draft_tokens.len() <= self.capacity.step_draft_tokens);
        for slot in &step.released_slots {
            assert!(self.slots.remove(slot).is_some(), "released a free slot");
        }
        for admission in step.admissions {
            let number = admission.slot;
            assert!((number as usize) < self.capacity.num_slots);
            let slot = Slot {
                admission,
                block_table: Vec::new(),
                failed: false,
            };
            assert!(self.slots.insert(number, slot).is_none(), "a slot in use");
        }
        let mut new_blocks = step.new_blocks.into_iter();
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

        let mut response = pb::StepResponse::default();
        let mut draft_tokens = step.draft_tokens.into_iter();
        for (row, &slot) in step.slots.iter().enumerate() {
            assert!(!step.slots[..row].contains(&slot), "two rows for one slot");
            let num_draft_tokens = step
                .draft_counts
                .get(row)
                .map_or(0, |&count| count as usize);
            assert!(num_draft_tokens <= self.capacity.row_draft_tokens);
            let draft_tokens: Vec<_> = draft_tokens.by_ref().take(num_draft_tokens).collect();
            let start = step.starts[row] as usize;
            let positions = start..start + step.lengths[row] as usize;
            self.run_row(slot, positions, &draft_tokens, &mut response)?;
        }
        self.late_slots.clear();
        Ok(response)
    }

    fn run_row(
        &mut self,
        number: u32,
        positions: std::ops::Range<usize>,
        draft_tokens: &[u32],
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
        for position in 0..context.len() {
            let cell = (block_table[position / block_size], position % block_size);
            let value = hash(slot.admission.adapter, &context[..=position]);
            if position < start {
                assert_eq!(self.cache.get(&cell), Some(&value), "read a wrong block");
            } else {
                let shared = self
                    .slots
                    .values()
                    .any(|of| of.block_table.contains(&cell.0));
                assert!(!shared, "wrote a shared block");
                self.cache.insert(cell, value);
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

//! A shard without a model, which asserts every rule of the contract.
//!
//! Its cache holds tokens in place of keys and values, and it samples a hash of what it reads
//! there. So a block that is shared, lost or read unfilled shows as a wrong token.

use std::collections::HashMap;

use crate::pb;
use crate::scheduler::Capacity;

pub const EOS: u32 = 0;
/// A request fails at the position that holds this token.
pub const POISON: u32 = 99;

pub fn next_token(context: &[u32]) -> u32 {
    context
        .iter()
        .fold(7, |hash, token| (hash * 31 + token) % 1009)
        % 23
}

struct Slot {
    admission: pb::Admission,
    table: Vec<u32>,
    num_computed: usize,
    failed: bool,
}

pub struct ModelShard {
    capacity: Capacity,
    slots: HashMap<u32, Slot>,
    cache: HashMap<(u32, usize), u32>,
}

impl ModelShard {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            slots: HashMap::new(),
            cache: HashMap::new(),
        }
    }

    pub fn step(&mut self, step: pb::StepRequest) -> pb::StepResponse {
        assert!(step.lengths.iter().sum::<u32>() as usize <= self.capacity.step_tokens);
        for slot in &step.released_slots {
            assert!(self.slots.remove(slot).is_some(), "released a free slot");
        }
        for admission in step.admissions {
            let number = admission.slot;
            assert!((number as usize) < self.capacity.num_slots);
            let slot = Slot {
                admission,
                table: Vec::new(),
                num_computed: 0,
                failed: false,
            };
            assert!(
                self.slots.insert(number, slot).is_none(),
                "admitted to a slot in use"
            );
        }

        let mut response = pb::StepResponse::default();
        let mut new_blocks = step.new_blocks.into_iter();
        for (row, &slot) in step.slots.iter().enumerate() {
            assert!(!step.slots[..row].contains(&slot), "two rows for one slot");
            for block in new_blocks
                .by_ref()
                .take(step.new_block_counts[row] as usize)
            {
                assert!((block as usize) < self.capacity.num_blocks);
                assert!(
                    self.slots
                        .values()
                        .all(|other| !other.table.contains(&block))
                );
                self.slots.get_mut(&slot).unwrap().table.push(block);
            }
            self.run_row(
                slot,
                step.starts[row] as usize,
                step.lengths[row] as usize,
                &mut response,
            );
        }
        assert_eq!(new_blocks.next(), None);
        response
    }

    fn run_row(&mut self, number: u32, start: usize, length: usize, out: &mut pb::StepResponse) {
        let slot = self.slots.get_mut(&number).unwrap();
        if slot.failed {
            return;
        }
        let (end, block_size) = (start + length, self.capacity.block_size);
        assert!(length > 0);
        assert_eq!(start, slot.num_computed);
        assert_eq!(
            slot.table.len(),
            end.div_ceil(block_size),
            "blocks are taken as tokens come"
        );
        slot.num_computed = end;

        let tokens = &mut slot.admission.token_ids;
        if tokens[start..end].contains(&POISON) {
            slot.failed = true;
            out.failures.push(pb::Failure {
                slot: number,
                message: "poisoned".to_owned(),
            });
            return;
        }
        let cell = |position: usize| (slot.table[position / block_size], position % block_size);
        self.cache
            .extend((start..end).map(|position| (cell(position), tokens[position])));

        if slot.admission.prompt_logprobs {
            let prompt = &tokens[..slot.admission.prompt_length as usize];
            let scored = prompt.iter().skip(start + 1).take(length);
            let logprobs = scored.map(|&token| -(token as f32)).collect();
            out.prompt_logprobs.push(pb::PromptLogprobs {
                slot: number,
                logprobs,
                top_tokens: Vec::new(),
            });
        }
        if end == tokens.len() {
            let context: Vec<_> = (0..end)
                .map(|position| self.cache[&cell(position)])
                .collect();
            tokens.push(next_token(&context));
            out.slots.push(number);
            out.token_ids.push(tokens[end]);
            out.logprobs.push(0.0);
        }
    }
}

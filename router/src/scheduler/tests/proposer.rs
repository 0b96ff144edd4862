//! A draft model without weights. Its cache holds hashes too, so a stale block cannot go unseen.

use super::shard::{Blocks, hash, mix, next_token};
use crate::pb;
use crate::scheduler::Capacity;

#[derive(Default)]
pub struct Proposer {
    pub blocks: Blocks,
    /// Of every 16 draft tokens, about this many are wrong.
    pub misses: u64,
    /// The tokens of each pass in the latest step.
    pub passes: Vec<usize>,
}

impl Proposer {
    /// Returns the draft tokens to verify.
    pub fn run(
        &mut self,
        proposal: &pb::Proposal,
        request: &pb::Admission,
        block_table: &[u32],
        capacity: &Capacity,
        out: &mut pb::StepResponse,
    ) -> Vec<u32> {
        let info = capacity.proposer.expect("a proposal without a proposer");
        let (mut start, end) = (proposal.start as usize, proposal.start + proposal.length);
        assert!(proposal.length > 0 && !request.masked);
        assert!(info.catches_up || proposal.length == 1);
        // A slot that has failed may lack its last token.
        let known = request.token_ids.iter().copied().take(end as usize);
        let mut context: Vec<_> = known.collect();
        let limit = match context.len() == end as usize {
            true => proposal.min_chance_to_draft.len(),
            false => 0,
        };
        assert!(limit == 0 || context.len() == request.token_ids.len());

        let (mut draft, mut chance) = (pb::Draft::default(), 1.0);
        for depth in 0.. {
            assert!(context.len() <= info.max_positions);
            self.passes.resize(self.passes.len().max(depth + 1), 0);
            self.passes[depth] += context.len() - start;
            if info.catches_up {
                self.attend(&context, start, block_table, capacity.block_size);
            }
            if limit == 0 {
                return Vec::new();
            }
            let (token, probability) = self.next_token(request.adapter, &context);
            draft.token_ids.push(token);
            draft.probabilities.push(probability);
            chance *=
                proposal.acceptance[(probability * proposal.acceptance.len() as f32) as usize];
            if chance < proposal.min_chance_to_verify[depth] {
                break;
            }
            draft.num_verified += 1;
            if depth + 1 == limit || chance < proposal.min_chance_to_draft[depth + 1] {
                break;
            }
            start = context.len();
            context.push(token);
        }
        let verified = draft.token_ids[..draft.num_verified as usize].to_vec();
        draft.slot = proposal.slot;
        out.drafts.push(draft);
        verified
    }

    /// It is unsure of half of its wrong tokens.
    fn next_token(&self, adapter: u32, context: &[u32]) -> (u32, f32) {
        let (right, dice) = (next_token(adapter, context), mix(hash(9, context), 0) >> 59);
        match dice / 2 < self.misses {
            true => (right + 1, [0.2, 0.9][dice as usize % 2]),
            false => (right, 0.9),
        }
    }

    fn attend(&mut self, context: &[u32], start: usize, block_table: &[u32], block_size: usize) {
        let mut value = hash(0, &[]);
        for (position, &token) in context.iter().enumerate() {
            value = mix(value, token);
            let (block, offset) = (block_table[position / block_size], position % block_size);
            self.blocks.access(block, offset, value, position >= start);
        }
    }
}

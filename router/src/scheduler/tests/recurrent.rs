//! The model shard's recurrent states. Each is a hash of the tokens that it has taken in.

use std::collections::HashMap;
use std::ops::Range;

use super::shard::{hash, mix};
use crate::pb;

#[derive(Clone)]
struct State {
    hash: u64,
    position: usize,
    /// The tokens after `position` that may still be accepted.
    ring: Vec<u32>,
}

#[derive(Default)]
pub struct States(HashMap<u32, State>);

impl States {
    pub fn poison(&mut self, number: u32) {
        self.0.remove(&number);
    }

    /// Asserts that a checkpoint has taken in `context`, or makes it so.
    pub fn access(&mut self, number: u32, adapter: u32, context: &[u32], writes: bool) {
        let (hash, position) = (hash(adapter, context), context.len());
        if writes {
            let ring = Vec::new();
            self.0.insert(
                number,
                State {
                    hash,
                    position,
                    ring,
                },
            );
        }
        let found = self.0.get(&number).map(|state| state.hash);
        assert_eq!(found, Some(hash), "saved a wrong state");
    }

    /// Runs the positions of `context` from `firm.start` on. Those past `firm` stay in the ring.
    pub fn advance(
        &mut self,
        request: &pb::Admission,
        context: &[u32],
        firm: Range<usize>,
        step: &pb::StepRequest,
    ) {
        let restore = step.restores.iter().find(|of| of.slot == request.slot);
        let mut state = match restore {
            Some(restore) => self
                .0
                .get(&restore.state)
                .expect("a poisoned checkpoint")
                .clone(),
            None if firm.start == 0 => State {
                hash: hash(request.adapter, &[]),
                position: 0,
                ring: Vec::new(),
            },
            None => self
                .0
                .get(&request.slot)
                .expect("no state to go on from")
                .clone(),
        };
        assert!(restore.is_none_or(|of| of.position as usize == firm.start));
        let replayed = firm
            .start
            .checked_sub(state.position)
            .expect("rewound a state");
        let tokens = [&state.ring[..replayed], &context[firm.clone()]].concat();
        state.ring.clear();

        let mut saves = step
            .saves
            .iter()
            .filter(|of| of.slot == request.slot)
            .peekable();
        for token in tokens {
            (state.hash, state.position) = (mix(state.hash, token), state.position + 1);
            if let Some(save) = saves.next_if(|of| of.position as usize == state.position) {
                self.0.insert(save.state, state.clone());
            }
        }
        assert_eq!(
            saves.next(),
            None,
            "a checkpoint that the state does not pass"
        );
        assert_eq!(
            state.hash,
            hash(request.adapter, &context[..firm.end]),
            "a wrong state"
        );
        state.ring = context[firm.end..].to_vec();
        self.0.insert(request.slot, state);
    }
}

//! Constraints that decide where an output may end, around any other constraint.

use std::sync::Arc;

use crate::engine::Constraint;

/// Makes a grammar treat stop tokens as it treats EOS: they are allowed only at a full match.
/// Where the grammar allows nothing but a stop token, that token ends the output short of a match.
pub struct StopTokens {
    pub grammar: Box<dyn Constraint>,
    pub eos_ids: Arc<[u32]>,
    pub stop_ids: Arc<[u32]>,
}

impl Constraint for StopTokens {
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        let mut mask = self.grammar.allowed_after(new_tokens)?;
        if !self.eos_ids.iter().any(|&id| allows(&mask, id)) {
            return Ok(without(mask, &self.stop_ids));
        }
        for &id in self.stop_ids.iter() {
            mask[id as usize / 8] |= bit(id);
        }
        Ok(mask)
    }
}

/// Bans the tokens that would end the output, until it has `min_tokens` tokens.
pub struct MinTokens {
    pub inner: Option<Box<dyn Constraint>>,
    pub num_missing: usize,
    pub end_ids: Arc<[u32]>,
    pub num_ids: u32,
}

impl Constraint for MinTokens {
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        self.num_missing = self.num_missing.saturating_sub(new_tokens.len());
        let mut mask = match &mut self.inner {
            Some(inner) => inner.allowed_after(new_tokens)?,
            None => Vec::new(),
        };
        if self.num_missing == 0 {
            return Ok(mask);
        }
        if mask.is_empty() {
            mask = vec![u8::MAX; self.num_ids.div_ceil(8) as usize];
        }
        Ok(without(mask, &self.end_ids))
    }
}

fn bit(id: u32) -> u8 {
    1 << (id % 8)
}

fn allows(mask: &[u8], id: u32) -> bool {
    (mask.get(id as usize / 8)).is_some_and(|byte| byte & bit(id) != 0)
}

/// Bans `ids`, unless the mask allows nothing else.
fn without(mask: Vec<u8>, ids: &[u32]) -> Vec<u8> {
    let mut rest = mask.clone();
    for &id in ids {
        if let Some(byte) = rest.get_mut(id as usize / 8) {
            *byte &= !bit(id);
        }
    }
    if rest.iter().any(|&byte| byte != 0) {
        rest
    } else {
        mask
    }
}

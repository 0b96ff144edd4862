//! Closes a thought that has used up its budget, by allowing only the tokens of the closing mark.

use std::sync::Arc;

use super::expectation::Expectation;
use super::parser::Parser;
use super::syntax::Symbol;
use crate::engine::Constraint;
use crate::text::{TokenDecoder, Tokenizer};

/// The model may be writing the closing mark itself, so it gets this many more tokens to finish it.
const GRACE_TOKENS: usize = 16;

#[derive(Clone)]
pub struct ThinkingBudget {
    num_tokens: usize,
    closing_ids: Arc<[u32]>,
    tokenizer: Arc<Tokenizer>,
    parser: Parser,
}

struct BudgetState {
    budget: ThinkingBudget,
    grammar: Option<Box<dyn Constraint>>,
    decoder: TokenDecoder,
    is_inside_character: bool,
    num_spent: usize,
    /// How many tokens of the closing mark have been forced.
    num_forced: usize,
}

impl ThinkingBudget {
    /// Returns `None` if the model cannot think.
    pub fn new(
        num_tokens: u32,
        expectation: &Expectation,
        tokenizer: &Arc<Tokenizer>,
    ) -> Option<tokenizers::Result<Self>> {
        let closing_ids = tokenizer.encode_bare(&expectation.thought()?.close.to_string());
        Some(closing_ids.map(|ids| Self {
            num_tokens: num_tokens as usize,
            closing_ids: ids.into(),
            tokenizer: Arc::clone(tokenizer),
            parser: Parser::new(expectation.clone(), Arc::default(), false),
        }))
    }

    pub fn around(&self, grammar: Option<Box<dyn Constraint>>) -> Box<dyn Constraint> {
        Box::new(BudgetState {
            budget: self.clone(),
            grammar,
            decoder: TokenDecoder::default(),
            is_inside_character: false,
            num_spent: 0,
            num_forced: 0,
        })
    }
}

impl BudgetState {
    fn push(&mut self, id: u32) {
        let ThinkingBudget {
            tokenizer, parser, ..
        } = &mut self.budget;
        self.num_spent += usize::from(parser.is_thinking());
        let symbols = match tokenizer.is_special(id) {
            true => vec![Symbol::Token(id)],
            false => Vec::from_iter(
                self.decoder
                    .push(id, false, tokenizer)
                    .chars()
                    .map(Symbol::Char),
            ),
        };
        self.is_inside_character = symbols.is_empty();
        // Only a call can fail to parse, and this parser has no tools.
        parser.push(symbols, false, &mut Vec::new()).ok();
    }

    fn must_close(&self) -> bool {
        let ThinkingBudget {
            num_tokens, parser, ..
        } = &self.budget;
        let is_busy = parser.is_undecided() || self.is_inside_character;
        let limit = num_tokens + if is_busy { GRACE_TOKENS } else { 0 };
        parser.is_thinking() && (self.num_forced > 0 || self.num_spent >= limit)
    }
}

impl Constraint for BudgetState {
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        new_tokens.iter().for_each(|&id| self.push(id));
        let mask = match &mut self.grammar {
            Some(grammar) => grammar.allowed_after(new_tokens)?,
            None => Vec::new(),
        };
        let next = self
            .budget
            .closing_ids
            .get(self.num_forced)
            .filter(|_| self.must_close());
        let next = next.map(|&id| (id as usize / 8, 1 << (id % 8)));
        match next.filter(|&(byte, bit)| mask.is_empty() || mask[byte] & bit != 0) {
            Some((byte, bit)) => {
                let mut forced = vec![0; self.budget.tokenizer.num_ids().div_ceil(8) as usize];
                forced[byte] = bit;
                self.num_forced += 1;
                Ok(forced)
            }
            None => {
                self.num_forced = 0;
                Ok(mask)
            }
        }
    }
}

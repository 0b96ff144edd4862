//! Follows a compiled grammar token by token, in bounded memory.
//!
//! llguidance builds its lexer's DFA lazily and never forgets a state. For a regular expression
//! such as `[a-z]*a[a-z]{24}`, each mask adds a megabyte of states that are never needed again. So
//! a parser whose lexer has grown too much is replaced by a fresh copy, which replays the output.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;

use super::describe;

/// How much a lexer may grow, by llguidance's estimate, unless it was larger than this to begin
/// with. Then it may double.
const MAX_LEXER_GROWTH: usize = 4 << 20;

/// A grammar that is ready for any number of generations.
pub struct CompiledGrammar(Arc<TokenParser>);

impl CompiledGrammar {
    pub(super) fn new(mut parser: TokenParser) -> Result<Self, String> {
        parser.start_without_prompt();
        // Much of the work is lazy, so some faults show only in the first mask.
        advance(&mut parser, &[])?;
        Ok(Self(Arc::new(parser)))
    }

    /// It copies nothing until the first mask is asked for.
    pub fn start(&self) -> GrammarState {
        GrammarState {
            compiled: Arc::clone(&self.0),
            parser: None,
            max_lexer_bytes: 0,
            tokens: Vec::new(),
        }
    }
}

/// How far one generation has come in its grammar. It has a lexer of its own, so that whether a
/// mask is within the limits on work never depends on the timing of another choice.
pub struct GrammarState {
    compiled: Arc<TokenParser>,
    parser: Option<Box<TokenParser>>,
    max_lexer_bytes: usize,
    tokens: Vec<u32>,
}

impl GrammarState {
    /// The mask has every EOS id at a full match, and nothing else once no text can follow.
    pub fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        self.tokens.extend(new_tokens);
        if self.lexer_bytes() > self.max_lexer_bytes {
            self.parser = None;
        }
        let allowed = match &mut self.parser {
            Some(parser) => advance(parser, new_tokens),
            None => {
                let parser = self.parser.insert(Box::new(self.compiled.deep_clone()));
                let allowed = advance(parser, &self.tokens);
                allowed.inspect(|_| {
                    let needed = self.lexer_bytes();
                    self.max_lexer_bytes = needed + needed.max(MAX_LEXER_GROWTH);
                })
            }
        };
        allowed.map_err(|cause| format!("the grammar cannot be followed: {cause}"))
    }

    pub(super) fn lexer_bytes(&self) -> usize {
        (self.parser.as_ref()).map_or(0, |of| of.parser.lexer_stats().num_bytes)
    }
}

/// Consumes `tokens`, and returns the mask for the next one.
fn advance(parser: &mut TokenParser, tokens: &[u32]) -> Result<Vec<u8>, String> {
    // The library's own wrapper keeps a panic's message, which may quote the grammar, off stderr.
    let allowed = catch_unwind(AssertUnwindSafe(|| {
        for &id in tokens {
            if !parser.stopped() {
                parser.consume_token(id)?;
                parser.check_stop()?;
            }
        }
        if parser.stopped() {
            return Ok(parser.token_env.tok_trie().eos_token_set());
        }
        parser.compute_mask()
    }));
    let allowed = allowed.map_err(describe)?;
    let words = allowed.as_slice().iter();
    Ok(words.flat_map(|word| word.to_le_bytes()).collect())
}

//! Runs one of llguidance's parsers token by token, in bounded memory.
//!
//! llguidance builds its lexer's DFA lazily and never forgets a state. For a regular expression
//! such as `[a-z]*a[a-z]{24}`, each mask adds a megabyte of states that are never needed again. So
//! a parser whose lexer has grown too much is replaced by a fresh copy, which replays the output.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};

use llguidance::TokenParser;
use llguidance::earley::CGrammar;
use llguidance::panic_utils::catch_unwind;

use super::errors::describe;

// These sizes are llguidance's estimates, which are about a third of the memory in use.

/// After a rebuild, a lexer may grow by this much or double in size, whichever is more.
const MAX_GROWTH: usize = 4 << 20;
/// Memory is under pressure while all lexers together have grown by more than this.
const MAX_TOTAL_GROWTH: usize = 128 << 20;
/// Under pressure, a lexer that has grown by more than this is dropped after every mask.
const GROWTH_UNDER_PRESSURE: usize = 1 << 20;

/// About what a compiled grammar allocates for each symbol, and for each place in a rule.
const SYMBOL_BYTES: usize = 512;
const RULE_ITEM_BYTES: usize = 64;

/// How far the lexers of all generations have grown beyond their compiled grammars.
pub type TotalGrowth = Arc<AtomicUsize>;

/// A parser that is ready for any number of generations.
#[derive(Clone)]
pub struct CompiledParser {
    parser: Arc<TokenParser>,
    pub first_mask: Arc<[u8]>,
    lexer_bytes: usize,
    total_growth: TotalGrowth,
}

impl CompiledParser {
    pub fn new(mut parser: TokenParser, total_growth: TotalGrowth) -> Result<Self, String> {
        parser.start_without_prompt();
        // llguidance compiles lazily, so some errors show only in the first mask.
        let first_mask = advance(&mut parser, &[])?.into();
        Ok(Self {
            first_mask,
            lexer_bytes: lexer_bytes(&parser),
            parser: Arc::new(parser),
            total_growth,
        })
    }

    /// An estimate of the bytes that it keeps allocated.
    pub fn memory(&self) -> usize {
        3 * self.lexer_bytes + rule_bytes(self.parser.parser.grammar()) + self.first_mask.len()
    }

    /// This is cheap: the state copies the parser only when it computes its first mask.
    pub fn start(&self) -> ParserState {
        ParserState {
            compiled: self.clone(),
            parser: None,
            growth: 0,
            max_lexer_bytes: 0,
            tokens: Vec::new(),
        }
    }
}

/// How far one generation has come in one parser. It has a lexer of its own, so that the choices
/// of a request never wait for each other.
pub struct ParserState {
    compiled: CompiledParser,
    parser: Option<Box<TokenParser>>,
    /// This lexer's share of [`TotalGrowth`], in bytes.
    growth: usize,
    max_lexer_bytes: usize,
    tokens: Vec<u32>,
}

impl ParserState {
    /// Consumes `new_tokens` and returns the next token's bitmask. The mask allows every EOS id at
    /// a full match, and only those once no more text can follow.
    pub fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        self.tokens.extend(new_tokens);
        let is_rebuilt = self.parser.is_none();
        let (mut parser, unread) = match self.parser.take() {
            Some(parser) => (parser, new_tokens),
            None => (
                Box::new(self.compiled.parser.deep_clone()),
                &self.tokens[..],
            ),
        };
        let allowed = advance(&mut parser, unread)
            .map_err(|cause| format!("the grammar cannot be followed: {cause}"))?;

        let bytes = lexer_bytes(&parser);
        if is_rebuilt {
            self.max_lexer_bytes = bytes + bytes.max(MAX_GROWTH);
        }
        self.set_growth(bytes.saturating_sub(self.compiled.lexer_bytes));
        if bytes > self.max_lexer_bytes || self.must_make_room() {
            self.set_growth(0);
        } else {
            self.parser = Some(parser);
        }
        Ok(allowed)
    }

    fn must_make_room(&self) -> bool {
        static WARNING: Once = Once::new();
        let total = self.compiled.total_growth.load(Ordering::Relaxed);
        let must = self.growth > GROWTH_UNDER_PRESSURE && total > MAX_TOTAL_GROWTH;
        if must {
            WARNING.call_once(|| {
                tracing::warn!(
                    "The grammars in use have filled their memory, so the largest ones will be \
                     slower; send simpler ones, or fewer at once"
                );
            });
        }
        must
    }

    fn set_growth(&mut self, growth: usize) {
        let total = &self.compiled.total_growth;
        total.fetch_add(growth, Ordering::Relaxed);
        total.fetch_sub(
            std::mem::replace(&mut self.growth, growth),
            Ordering::Relaxed,
        );
    }
}

impl Drop for ParserState {
    fn drop(&mut self) {
        self.set_growth(0);
    }
}

fn lexer_bytes(parser: &TokenParser) -> usize {
    parser.parser.lexer_stats().num_bytes
}

/// The source's length says little here, because a repetition with bounds becomes many rules.
fn rule_bytes(grammar: &CGrammar) -> usize {
    let (mut seen, mut unvisited) = (HashSet::from([grammar.start()]), vec![grammar.start()]);
    let mut num_items = 0;
    while let Some(symbol) = unvisited.pop() {
        for &rule in grammar.rules_of(symbol) {
            let (symbols, ..) = grammar.rule_rhs(rule);
            num_items += symbols.len() + 1;
            unvisited.extend(symbols.iter().filter(|&&symbol| seen.insert(symbol)));
        }
    }
    seen.len() * SYMBOL_BYTES + num_items * RULE_ITEM_BYTES
}

/// Consumes `tokens`, and returns the mask for the next one.
fn advance(parser: &mut TokenParser, tokens: &[u32]) -> Result<Vec<u8>, String> {
    // The library's own wrapper keeps a panic's message, which may quote the grammar, off stderr.
    let allowed = catch_unwind(AssertUnwindSafe(|| {
        for (index, &id) in tokens.iter().enumerate() {
            if parser.stopped() {
                break;
            }
            if index > 0 {
                renew_fuel(parser);
            }
            parser.consume_token(id)?;
            parser.check_stop()?;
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

/// The lexer's fuel, its limit on work, is meant for one token, and only computing a mask resets
/// it. So a replay asks for the mask under a prefix that no token has, which costs nothing.
fn renew_fuel(parser: &mut TokenParser) {
    (parser.parser).compute_bias(&*parser.bias_computer, &[0xff, 0xff]);
}

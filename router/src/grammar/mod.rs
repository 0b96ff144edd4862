//! Structured output: compiles grammars with llguidance, and computes each step's token mask.

mod cache;
mod errors;
mod fallback;
mod lark;
mod limits;
mod parser;
mod schema;
mod stack;
mod state;
#[cfg(test)]
pub mod tests;
mod types;

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::Value;

use crate::text::Tokenizer;
use cache::GrammarCache;
use errors::describe;
use fallback::Mode;

pub use lark::{LarkBuilder, Notation, Quote, literal};
pub use limits::Budget;
use limits::{MAX_GRAMMAR_BYTES, MAX_ITEMS_IN_ROW, MAX_LARK_BYTES};
use parser::CompiledParser;
pub use schema::Schema;
pub use state::{CompiledGrammar, GrammarState};
pub use types::Types;

/// A grammar's source. Schemas stay text, because a parsed one takes 60 times the memory and many
/// may be waiting for the compiler.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    Regex(String),
    JsonSchema(String),
    /// llguidance's dialect of Lark. A [`LarkBuilder`] writes it: clients cannot send one.
    Lark(String),
    /// The output fits at least one of these. Each has a parser of its own, so their lexemes cannot
    /// collide.
    AnyOf(Vec<Grammar>),
    /// The first of these, unless it cannot be compiled. The second enforces less of the tools.
    OrElse(Box<[Grammar; 2]>),
}

impl Grammar {
    pub fn of_schema(schema: Value) -> Self {
        Self::JsonSchema(schema.to_string())
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Regex(text) | Self::JsonSchema(text) | Self::Lark(text) => text.len(),
            Self::AnyOf(options) => options.iter().map(Self::size).sum(),
            Self::OrElse(options) => options[0].size(),
        }
    }

    pub fn check_size(&self) -> Result<(), String> {
        match self {
            Self::Regex(text) | Self::JsonSchema(text) => {
                limits::check_size(text.len(), MAX_GRAMMAR_BYTES)
            }
            Self::Lark(text) => limits::check_size(text.len(), MAX_LARK_BYTES),
            Self::AnyOf(options) => options.iter().try_for_each(Self::check_size),
            Self::OrElse(options) => options[1].check_size(),
        }
    }
}

pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    /// The factory holds several tries of the vocabulary, so it is built on first use.
    factory: OnceLock<Result<ParserFactory, String>>,
    total_growth: parser::TotalGrowth,
    cache: GrammarCache,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self {
            tokenizer,
            factory: OnceLock::new(),
            total_growth: Arc::default(),
            cache: cache::new(),
        }
    }

    /// Call this on a worker thread. The error says what is wrong with the grammar.
    pub fn compile(&self, grammar: &Grammar) -> Result<CompiledGrammar, String> {
        if let Some(compiled) = self.cache.get(grammar) {
            return Ok(compiled);
        }
        let factory = self.factory.get_or_init(|| factory(&self.tokenizer));
        let compiled = CompiledGrammar::new(self.parsers(grammar, factory.as_ref()?)?.into())?;
        self.cache.insert(grammar.clone(), compiled.clone());
        Ok(compiled)
    }

    /// Returns a parser for each option.
    fn parsers(
        &self,
        grammar: &Grammar,
        factory: &ParserFactory,
    ) -> Result<Vec<CompiledParser>, String> {
        grammar.check_size()?;
        let lark = match grammar {
            Grammar::Regex(_) | Grammar::JsonSchema(_) => {
                let mut builder = LarkBuilder::default();
                let start = builder.embed(grammar)?;
                builder.source(&start)
            }
            Grammar::Lark(lark) => lark.clone(),
            Grammar::AnyOf(options) => {
                let parsers = options.iter().map(|option| self.parsers(option, factory));
                return Ok(parsers
                    .collect::<Result<Vec<_>, _>>()?
                    .into_iter()
                    .flatten()
                    .collect());
            }
            Grammar::OrElse(options) => {
                let what = "a schema that is too costly to compile";
                let first = Mode::Lenient.tolerate(self.parsers(&options[0], factory), what)?;
                return first.map_or_else(|| self.parsers(&options[1], factory), Ok);
            }
        };
        let parser = stack::with_room_for(lark.len(), || {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(lark));
            CompiledParser::new(parser.map_err(describe)?, Arc::clone(&self.total_growth))
        })?;
        Ok(vec![parser])
    }
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let mut eos_ids = tokenizer.eos_ids.to_vec();
    eos_ids.retain(|&id| tokenizer.has_id(id));
    let &first_eos = (eos_ids.first()).ok_or("the model has no end-of-sequence token to end it")?;
    // llguidance never allows a token without bytes, and never matches one that starts with the
    // marker against text.
    let token_bytes: Vec<_> = (0..tokenizer.num_ids())
        .map(|id| match tokenizer.bytes(id) {
            bytes if tokenizer.is_special(id) || eos_ids.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], &bytes[..]].concat()
            }
            bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes,
        })
        .collect();
    let trie = TokTrie::from(
        &TokRxInfo::new(tokenizer.num_ids(), first_eos),
        &token_bytes,
    );
    // "Approximate" means only that the masks allow any tokenization of a matching text.
    let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&eos_ids)));
    let mut factory = ParserFactory::new_simple(&vocabulary).map_err(describe)?;
    // Without `quiet`, llguidance prints the client's grammar and output.
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // These two fit the widest object that `limits` allows, with every property optional.
    limits.max_items_in_row = MAX_ITEMS_IN_ROW;
    limits.step_max_items = 200_000;
    // This fits the longest grammar that schemas may be translated into.
    limits.initial_lexer_fuel = 3_000_000;
    // This fits a new DFA state at every byte of every token, which takes 200,000 steps in a
    // vocabulary of 49,152. Such a slow mask delays only its own request.
    limits.step_lexer_fuel = 500_000;
    Ok(factory)
}

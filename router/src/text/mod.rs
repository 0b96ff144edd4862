//! Text to tokens, and tokens back to text.

mod config;
mod conversation;
mod detokenizer;
mod escaping;
mod files;
mod grammar;
mod prompt;
mod spelling;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;
mod transcriber;
mod windows;

pub use conversation::{ChatPrompt, Conversation, Message};
pub use detokenizer::Detokenizer;
pub use escaping::Input;
pub use files::LoadError;
pub use grammar::{CompiledGrammar, Grammar, GrammarCompiler, GrammarState};
pub use prompt::Overflow;
use stop::StopScanner;
pub use tokenizer::{Span, Tokenizer};
pub use tools::{CallParser, Offer, Piece, Tool, ToolChoice};
pub use transcriber::Transcriber;
pub use windows::{WINDOW_BYTES, Windows};

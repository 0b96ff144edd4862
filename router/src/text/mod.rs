//! Text to tokens, and tokens back to text.

mod config_override;
mod conversation;
mod detokenizer;
mod escaping;
mod grammar;
mod prepared;
mod prompt;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod token_bytes;
mod tokenizer;
mod tools;
mod transcriber;
mod windows;

pub use conversation::{ChatPrompt, Conversation, Message};
pub use detokenizer::Detokenizer;
pub use escaping::Input;
pub use grammar::{CompiledGrammar, Grammar, GrammarCompiler, GrammarState};
pub use prepared::LoadError;
pub use prompt::Overflow;
use stop::StopScanner;
pub use tokenizer::{TokenSpan, Tokenizer};
pub use tools::{CallParser, Offer, Piece, Tool, ToolChoice};
pub use transcriber::Transcriber;
pub use windows::{WINDOW_BYTES, Windows};

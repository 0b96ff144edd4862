//! Text to tokens, and tokens back to text.

mod config;
mod conversation;
mod detokenizer;
mod files;
mod grammar;
mod spelling;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;
mod transcriber;

pub use conversation::{Conversation, Message};
pub use detokenizer::Detokenizer;
pub use files::LoadError;
pub use grammar::{Grammar, GrammarCompiler, GrammarState};
use stop::StopScanner;
pub use tokenizer::Tokenizer;
pub use tools::{CallParser, Offer, Piece, Tool, ToolChoice};
pub use transcriber::Transcriber;

//! Text to tokens, and tokens back to text.

mod config;
mod detokenizer;
mod grammar;
mod spelling;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;
mod transcriber;

pub use config::LoadError;
pub use detokenizer::Detokenizer;
pub use grammar::{Grammar, GrammarCompiler, GrammarState};
use stop::StopScanner;
pub use tokenizer::Tokenizer;
pub use transcriber::Transcriber;

//! Text to tokens, and tokens back to text.

mod config;
mod detokenizer;
mod escaping;
mod files;
mod prompt;
mod spelling;
mod stop;
mod template;
#[cfg(test)]
pub mod tests;
mod tokenizer;
mod windows;

pub use detokenizer::{IncrementalDetokenizer, TokenDecoder};
pub use escaping::{Escaper, Input};
pub use files::LoadError;
pub use prompt::Overflow;
pub use template::{Abilities, Template, dumps};
pub use tokenizer::{Span, Tokenizer};
pub use windows::{WINDOW_BYTES, Windows};

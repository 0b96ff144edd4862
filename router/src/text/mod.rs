//! Text to tokens, and tokens back to text.

mod config_override;
mod detokenizer;
mod escaping;
mod prepared;
mod prompt;
mod stop;
mod template;
#[cfg(test)]
pub mod tests;
mod token_bytes;
mod tokenizer;
mod windows;

pub use detokenizer::{IncrementalDetokenizer, TokenDecoder};
pub use escaping::{Escaper, Input};
pub use prepared::{LoadError, SamplingDefaults};
pub use prompt::Overflow;
pub use template::{RenderError, Template, dumps};
pub use tokenizer::{TokenSpan, Tokenizer};
pub use windows::{WINDOW_BYTES, Windows};

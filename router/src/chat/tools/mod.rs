//! Tool calls with any model. One [`ToolSyntax`] describes how the model writes them, and gives
//! both the grammar that constrains the output and the parser that reads it.

mod config;
mod grammar;
mod json_call;
mod parser;
mod syntax;
#[cfg(test)]
mod tests;

pub use config::{Tool, ToolChoice, ToolConfig};
pub use parser::ToolCallParser;
pub use syntax::ToolSyntax;

//! Turns a tool syntax into the Lark grammar of a whole output.

use serde_json::Value;

use super::config::ToolConfig;
use super::json_call::CALL_START;
use super::syntax::{Delimiters, ToolSyntax};
use crate::grammar::Grammar;
use crate::text::Tokenizer;

/// Without delimiters, an output is a call if it opens like one, and text otherwise.
const TEXT_OR_BARE_CALL: &str = r#"
start: PROSE? | OPENING call
OPENING: /[ \t\r\n]*/ "{" /[ \t\r\n]*/ "\"name\""
PROSE: /(?s:.+)/ & ~(OPENING /(?s:.*)/)
"#;

impl ToolSyntax {
    pub fn grammar(&self, config: &ToolConfig, tokenizer: &Tokenizer) -> Result<Grammar, String> {
        let mut lark = match &self.delimiters {
            Some(delimiters) => delimited_rules(delimiters, config, tokenizer),
            None if config.allows_text => TEXT_OR_BARE_CALL.to_owned(),
            None => format!("start: {} call\n", Value::from(CALL_START)),
        };
        let rules = Vec::from_iter((0..config.tools.len()).map(|index| format!("call_{index}")));
        lark += &format!("call: {}\n", rules.join(" | "));
        for (tool, rule) in config.tools.iter().zip(rules) {
            lark += &format!("{rule}: {}\n", self.call_rule(tool)?);
        }
        Ok(Grammar::Lark(lark))
    }
}

/// Every rule but `call`.
fn delimited_rules(delimiters: &Delimiters, config: &ToolConfig, tokenizer: &Tokenizer) -> String {
    let terminal = |text: &&str| match tokenizer.special_id(text) {
        Some(id) => format!("<[{id}]>"),
        None => Value::from(*text).to_string(),
    };
    let terminals = |texts: &[&str]| Vec::from_iter(texts.iter().map(terminal)).join(" ");
    let start = Value::from(CALL_START);
    let more = if config.allows_parallel {
        format!("({} {start} call)*", terminals(delimiters.between))
    } else {
        String::new()
    };
    let (before, after) = (terminals(delimiters.before), terminals(delimiters.after));
    let calls = format!("calls: {before} {start} call {more} {after}\n");
    let marker = terminal(&delimiters.marker);
    if !config.allows_text {
        return format!("start: {marker} calls\n{calls}");
    }
    // The parser sees only text, so a marker spelled with ordinary tokens must open calls too.
    let as_token = match tokenizer.special_id(delimiters.marker) {
        Some(_) => format!("| PROSE? {marker} calls"),
        None => String::new(),
    };
    format!(
        "start: PROSE? | opening calls {as_token}\n\
         opening[lazy]: PROSE? {}\n\
         PROSE: /(?s:.+)/\n{calls}",
        Value::from(delimiters.marker)
    )
}

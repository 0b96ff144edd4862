//! Writes a grammar in llguidance's dialect of Lark, one definition at a time.

use serde_json::Value;

use super::schema::Schema;
use super::{Grammar, prepare_schema, regex_as_lark};

pub enum Notation {
    Json,
    Python,
    Gemma { quote: Quote },
}

pub enum Quote {
    Token(u32),
    Text(String),
}

#[derive(Default)]
pub struct LarkBuilder {
    source: String,
    num_names: usize,
}

impl LarkBuilder {
    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        self.num_names += 1;
        let name = format!("{prefix}{}", self.num_names);
        self.source += &format!("{name}{attributes}: {body}\n");
        name
    }

    pub fn rule(&mut self, body: String) -> String {
        self.define("r", "", &body)
    }

    pub fn lazy_rule(&mut self, body: String) -> String {
        self.define("r", "[lazy]", &body)
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.define("T", "", &body)
    }

    pub fn value(&mut self, schema: &Schema, notation: &Notation) -> Result<String, String> {
        let string = match notation {
            Notation::Json => return Ok(self.rule(format!("%json {}", schema.0))),
            Notation::Python => r#"/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"#.to_owned(),
            Notation::Gemma {
                quote: Quote::Token(id),
            } => format!("<[{id}]> /(?s:.+)/? <[{id}]>"),
            Notation::Gemma {
                quote: Quote::Text(text),
            } => {
                let quote = Value::from(text.as_str());
                self.lazy_rule(format!("{quote} /(?s:.*)/ {quote}"))
            }
        };
        let value = format!("r{}", self.num_names + 1);
        let member = format!(r#"({string} | /[\w.+-]+/) / ?: ?/ {value}"#);
        Ok(self.rule(format!(
            r#"{string} | /[\w.+-]+/ | "[" ({value} (/, ?/ {value})*)? "]" | "{{" ({member} (/, ?/ {member})*)? "}}""#
        )))
    }

    pub fn any_order(
        &mut self,
        members: &[(String, bool)],
        other: Option<&str>,
        separator: &str,
    ) -> String {
        let members = members
            .iter()
            .map(|(member, _)| member.as_str())
            .chain(other);
        let members = Vec::from_iter(members.map(|member| format!("({member})"))).join(" | ");
        if members.is_empty() {
            return self.rule("\"\"".to_owned());
        }
        let member = self.rule(members);
        self.rule(format!("({member} ({separator} {member})*)?"))
    }

    pub fn embed(&mut self, grammar: &Grammar) -> Result<String, String> {
        match grammar {
            Grammar::Regex(regex) => {
                Ok(self.rule(regex_as_lark(regex)?.replacen("start: ", "", 1)))
            }
            Grammar::JsonSchema(json) => {
                let schema = serde_json::from_str(json).map_err(super::describe)?;
                self.value(&Schema(prepare_schema(schema)?), &Notation::Json)
            }
            _ => Err("only a client's grammar can be embedded".to_owned()),
        }
    }

    pub fn finish(self, start: &str) -> Grammar {
        Grammar::Lark(format!("start: {start}\n{}", self.source))
    }
}

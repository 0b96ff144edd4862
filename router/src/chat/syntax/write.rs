//! Writes calls as the model would, for a template that cannot.

use serde_json::{Map, Value};

use super::{Arguments, Atom, CallSyntax, Hole, Pattern, Tags};
use crate::chat::ToolCall;
use crate::text::dumps;

impl CallSyntax {
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let mut text = String::new();
        for (index, call) in calls.iter().enumerate() {
            let fill = |pattern: &Pattern| fill(pattern, &call.name, &index.to_string());
            match self.next.first() {
                _ if index == 0 => text += fill(&self.first[0]).trim_start(),
                Some(next) => text += &fill(next),
                None => text += &format!("{}\n{}", fill(&self.last[0]), fill(&self.first[0])),
            }
            match (&self.arguments, &call.arguments) {
                (Arguments::Json, _) if text.ends_with(':') => text += " ",
                (Arguments::Json, _) if text.ends_with("```json") => text += "\n",
                _ => {}
            }
            text += &match &call.arguments {
                Value::Object(fields) => self.arguments.write(fields),
                other => json(other),
            };
        }
        text + &fill(&self.last[0], "", "0")
    }
}

impl Arguments {
    fn write(&self, fields: &Map<String, Value>) -> String {
        let field = |(key, value): (&String, &Value)| {
            let tagged = |tags: &Tags, text: &str| {
                let [open, close] = [&tags.open, &tags.close].map(|tag| fill(tag, key, "object"));
                format!("{open}{}{text}{close}", tags.padding)
            };
            match (self, value) {
                (Self::Tagged { strings, .. }, Value::String(text)) => tagged(&strings[0], text),
                (Self::Tagged { others, .. }, _) => tagged(others, &json(value)),
                (
                    Self::Literals {
                        key: open,
                        quote: Some(quote),
                        ..
                    },
                    Value::String(text),
                ) => {
                    format!(
                        "{}{quote}{text}{quote}",
                        fill(open, key, ""),
                        quote = quote.text()
                    )
                }
                (Self::Literals { key: open, .. }, _) => fill(open, key, "") + &json(value),
                (Self::Json, _) => unreachable!("JSON is written as a whole"),
            }
        };
        let join = |separator: &Pattern| {
            Vec::from_iter(fields.iter().map(field)).join(&separator.to_string())
        };
        match self {
            Self::Json => json(&fields.clone().into()),
            Self::Tagged { separator, .. } => join(separator),
            Self::Literals { separator, .. } => join(separator).trim_start().to_owned(),
        }
    }
}

/// Puts `name` in place of a name or key, and `word` in any other hole.
fn fill(pattern: &Pattern, name: &str, word: &str) -> String {
    let mut text = String::new();
    for (index, piece) in pattern.iter().enumerate() {
        text += &piece.space;
        match piece.atom {
            Atom::Hole(Hole::Name | Hole::Key) => text += &pattern.spell(index, name),
            Atom::Hole(_) => text += word,
            _ => text += piece.text(),
        }
    }
    text
}

/// JSON as templates write it, with a space after each comma and colon.
fn json(value: &Value) -> String {
    dumps(value).unwrap_or_else(|_| value.to_string())
}

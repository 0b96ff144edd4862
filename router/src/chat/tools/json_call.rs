//! A call written as `{"name": "…", "arguments": {…}}`: its text, its grammar rule and its parser.

use std::mem::take;

use serde_json::{Value, json};

use super::config::{Tool, ToolConfig};
use super::syntax::ToolSyntax;
use crate::chat::event::Event;

/// Every call begins with this text.
pub const CALL_START: &str = r#"{"name""#;
/// Clients send call ids back, and Mistral's templates accept only nine letters or digits.
const CALL_ID_LENGTH: usize = 9;

impl ToolSyntax {
    /// An earlier call, for a template that cannot write one.
    pub fn call_json(&self, name: &str, arguments: &Value) -> Value {
        json!({"name": name, self.arguments_key: arguments})
    }

    /// Tells the model how to call a tool, for a template that does not.
    pub fn instruction(&self, config: &ToolConfig) -> String {
        let key = self.arguments_key;
        let call = format!(r#"{{"name": <function name>, "{key}": <JSON object>}}"#);
        if config.allows_text {
            format!("To call a function, answer only with {call}. If none is needed, just answer.")
        } else {
            format!("Answer with a function call, in the form {call}.")
        }
    }

    /// The Lark expression for a call of `tool`, from the end of [`CALL_START`] on.
    pub(super) fn call_rule(&self, tool: &Tool) -> Result<String, String> {
        let name = Value::from(tool.name.as_str());
        let head = Value::from(format!(r#": {name}, "{}": "#, self.arguments_key));
        let schema = (tool.arguments_schema())
            .map_err(|cause| format!("in the parameters of {name}, {cause}"))?;
        Ok(format!(r#"{head} %json {schema} "}}""#))
    }
}

/// Reads a run of calls, and skips the delimiters between them. It validates nothing, because the
/// grammar has enforced their shape.
#[derive(Clone, Default)]
pub struct JsonCallParser {
    /// The number of open braces: 1 inside a call, and more inside its arguments.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The current call's text up to its arguments.
    head: String,
    has_call: bool,
}

impl JsonCallParser {
    /// Whether there has been a call, and the last one is closed.
    pub fn is_complete(&self) -> bool {
        self.has_call && self.depth == 0
    }

    pub fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        for character in text.chars() {
            let before = self.depth;
            self.track_depth(character);
            match (before, self.depth) {
                (_, 0) => self.head.clear(),
                (0 | 1, 1) => self.head.push(character),
                (1, _) => {
                    self.has_call = true;
                    events.push(call_start(&take(&mut self.head)));
                    events.push(Event::ToolCallArguments(character.into()));
                }
                _ => match events.last_mut() {
                    Some(Event::ToolCallArguments(arguments)) => arguments.push(character),
                    _ => events.push(Event::ToolCallArguments(character.into())),
                },
            }
        }
    }

    fn track_depth(&mut self, character: char) {
        match character {
            _ if take(&mut self.escaped) => {}
            '\\' => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

/// `head` is `{"name": "…", "arguments": `, which a dummy value and a brace make valid JSON.
fn call_start(head: &str) -> Event {
    let call: Value = serde_json::from_str(&format!("{head}0}}")).unwrap_or_default();
    Event::ToolCallStart {
        id: (0..CALL_ID_LENGTH)
            .map(|_| fastrand::alphanumeric())
            .collect(),
        name: call["name"].as_str().unwrap_or_default().to_owned(),
    }
}

//! Messages as a template's variables. Templates disagree on the details of that JSON.

use serde_json::{Value, json};

use crate::chat::syntax::Marks;
use crate::chat::{Message, ToolCall};
use crate::text::dumps;

#[derive(Clone, Default)]
pub struct InputFormat {
    /// Whether content must be a list of parts, as in the templates of vision models.
    pub content_parts: bool,
    /// Whether a message that has only calls needs `null` for its content, rather than `""`.
    pub null_content: bool,
    /// Whether a call's arguments must be a string of JSON, rather than an object.
    pub string_arguments: bool,
    /// Whether the assistant's messages need a thought, even an empty one.
    pub requires_thought: bool,
    pub thoughts: ThoughtInput,
}

/// How an earlier thought reaches the template.
#[derive(Clone, Default)]
pub enum ThoughtInput {
    #[default]
    Field,
    /// As a part of the content with the type `thinking`, as in Mistral's API.
    Part,
    /// In the content, between these marks.
    Inline(Marks),
}

impl InputFormat {
    pub fn messages(&self, messages: &[Message]) -> Value {
        messages.iter().map(|each| self.message(each)).collect()
    }

    fn message(&self, message: &Message) -> Value {
        let text = message.content.as_deref().unwrap_or_default();
        let mut json = json!({"role": message.role, "content": text});
        if self.content_parts {
            json["content"] = json!([{"type": "text", "text": text}]);
        }
        if !message.tool_calls.is_empty() {
            if self.null_content && text.trim().is_empty() {
                json["content"] = Value::Null;
            }
            json["tool_calls"] = message.tool_calls.iter().map(|of| self.call(of)).collect();
        }
        for (key, value) in [
            ("name", &message.name),
            ("tool_call_id", &message.tool_call_id),
        ] {
            if let Some(value) = value {
                json[key] = value.as_str().into();
            }
        }
        let required = (self.requires_thought && message.role == "assistant").then_some("");
        let Some(thought) = message.reasoning.as_deref().or(required) else {
            return json;
        };
        match &self.thoughts {
            ThoughtInput::Part if !thought.is_empty() => {
                json["content"] = json!([
                    {"type": "thinking", "thinking": thought},
                    {"type": "text", "text": text},
                ]);
            }
            ThoughtInput::Inline(Marks { open, close })
                if !thought.is_empty()
                    && !self.content_parts
                    && !text.contains(close.to_string().trim()) =>
            {
                json["content"] = format!("{open}\n{thought}{close}\n{text}").into();
            }
            // Templates know the field by any of these names.
            _ => ["thinking", "reasoning_content", "reasoning"]
                .into_iter()
                .for_each(|key| json[key] = thought.into()),
        }
        json
    }

    fn call(&self, call: &ToolCall) -> Value {
        let arguments = match &call.arguments {
            object @ Value::Object(_) if self.string_arguments => {
                dumps(object).unwrap_or_else(|_| object.to_string()).into()
            }
            arguments => arguments.clone(),
        };
        let mut json = json!({});
        if let Some(id) = &call.id {
            json["id"] = id.as_str().into();
        }
        json["type"] = "function".into();
        json["function"] = json!({"name": call.name, "arguments": arguments});
        json
    }
}

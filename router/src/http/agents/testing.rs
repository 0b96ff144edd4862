//! Drives an encoder in tests.

use serde_json::{Value, json};

use super::Encoder;
use crate::chat::{Event, FinishReason, Message, ToolCall};
use crate::generation::Usage;

/// Returns the JSON of the stream's events, and of the whole answer.
pub fn encode(mut encoder: impl Encoder, events: Vec<Event>) -> (Vec<Value>, Value) {
    let mut sent = encoder.start();
    sent.extend(events.into_iter().flat_map(|event| encoder.push(event)));
    let sent = sent.iter().map(|event| json!(event)).collect();
    (sent, json!(encoder.into_answer()))
}

pub fn call(id: &str, name: &str) -> Event {
    Event::ToolCallStart {
        id: id.to_owned(),
        name: name.to_owned(),
    }
}

pub fn arguments(json: &str) -> Event {
    Event::ToolCallArguments(json.to_owned())
}

/// The prompt has 10 tokens, of which 4 are cached. The output has 7, of which 2 are thought.
pub fn end(reason: FinishReason) -> Event {
    Event::End {
        reason,
        usage: Usage {
            prompt_tokens: 10,
            cached_tokens: 4,
            generated_tokens: 7,
            ..Usage::default()
        },
        reasoning_tokens: 2,
        stop_sequence: None,
    }
}

/// Each message as its role, thought, content, calls and the id of the call that it answers.
pub fn outline(messages: &[Message]) -> Value {
    let call = |of: &ToolCall| json!([of.id, of.name, of.arguments]);
    let message = |of: &Message| {
        let calls = Vec::from_iter(of.tool_calls.iter().map(call));
        json!([of.role, of.reasoning, of.content, calls, of.tool_call_id])
    };
    messages.iter().map(message).collect()
}

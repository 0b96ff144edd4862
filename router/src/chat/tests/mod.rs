mod families;
mod history;
mod model;
mod output;
mod reasoning;

use serde_json::{Value, json};

use super::{
    Capabilities, ChatPrompt, Conversation, Message, Renderer, Tool, ToolCall, ToolChoice,
    ToolConfig,
};
use crate::text::Tokenizer;

pub fn prompt(conversation: &Conversation, tokenizer: &Tokenizer) -> ChatPrompt {
    let template = tokenizer.chat_templates.select(None, false).unwrap();
    let renderer = Renderer {
        conversation,
        tokenizer,
        capabilities: &Capabilities::of(&template, tokenizer),
        template,
        allows_special_tokens: false,
    };
    renderer.render(&conversation.messages).unwrap()
}

/// The names begin alike, so that a parser has to wait for the end of one.
fn tools(choice: ToolChoice, parallel: bool) -> Option<ToolConfig> {
    let parameters = json!({"type": "object", "required": ["text"], "properties": {
        "count": {"type": "integer"},
        "text": {"type": "string"},
        "texts": {"type": "array", "items": {"type": "string"}},
        "mode": {"enum": ["on", "off"]},
        "note": {"type": ["string", "null"]},
        "options": {"type": "object", "properties": {}},
    }});
    let tools = vec![
        Tool::new("put".to_owned(), None, Some(parameters), true),
        Tool::new("put_off".to_owned(), None, None, true),
    ];
    ToolConfig::new(tools, choice, parallel).unwrap()
}

fn question(tools: Option<ToolConfig>) -> Conversation {
    Conversation {
        messages: vec![Message::new("user", "Well?")],
        tools,
        ..Conversation::default()
    }
}

fn assistant(thought: &str, text: &str, calls: &[(&str, Value)]) -> Message {
    let call = |(name, arguments): &(&str, Value)| ToolCall {
        id: Some("abcdefghi".to_owned()),
        name: (*name).to_owned(),
        arguments: arguments.clone(),
    };
    Message {
        reasoning: Some(thought.to_owned()).filter(|thought| !thought.is_empty()),
        tool_calls: calls.iter().map(call).collect(),
        ..Message::new("assistant", text)
    }
}

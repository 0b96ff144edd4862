//! Tells a model about its tools, as far as its template does not.

use serde_json::{Value, json};

use crate::chat::template::Capabilities;
use crate::chat::{Message, ToolCall};
use crate::text::dumps;

/// The list and the instruction go in the system turn, and do not depend on `tool_choice`. So every
/// turn of a conversation has the same prefix. A client's `tool_prompt` goes after the last input.
pub fn explain_tools(
    messages: &mut Vec<Message>,
    tools: &Value,
    is_listed: bool,
    tool_prompt: Option<&str>,
    capabilities: &Capabilities,
) -> Result<(), String> {
    let mut paragraphs = Vec::new();
    if !is_listed {
        let list = dumps(tools).map_err(|error| error.to_string())?;
        paragraphs.push(format!("You have these functions: {list}"));
    }
    if let Some(tool_prompt) = tool_prompt {
        let last_input = messages.iter_mut().rfind(|of| of.role != "assistant");
        let missing = "`tool_prompt` needs a message that is not the assistant's";
        last_input.ok_or(missing)?.append(tool_prompt);
    } else if !(is_listed && capabilities.has_call_syntax) {
        paragraphs.push(instruction(capabilities));
    }
    if !paragraphs.is_empty() && !messages.first().is_some_and(Message::is_system) {
        messages.insert(0, Message::new("system", ""));
    }
    paragraphs.iter().for_each(|text| messages[0].append(text));
    Ok(())
}

fn instruction(capabilities: &Capabilities) -> String {
    let call = match capabilities.has_call_syntax {
        true => capabilities.syntax.calls.write(&[ToolCall {
            id: None,
            name: "FUNCTION_NAME".to_owned(),
            arguments: json!({"PARAMETER": "VALUE"}),
        }]),
        false => r#"{"name": <function name>, "arguments": <JSON object>}"#.to_owned(),
    };
    format!("To call a function, answer only with {call}. If none is needed, just answer.")
}

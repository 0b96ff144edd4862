//! Renders a conversation with the chat template. What the template does not support, such as tools
//! or their results, is written into the messages as text.

use serde_json::{Value, json};

use super::conversation::{Conversation, Message, ToolCall};
use super::tools::{ToolCallParser, ToolConfig, ToolSyntax};
use crate::error::{RequestError, ValidationError};
use crate::grammar::Grammar;
use crate::text::{Abilities, Escaper, Input, Template, Tokenizer, dumps};

/// The application or the model wrote these messages, so special tokens in them are intended.
const TRUSTED_ROLES: [&str; 3] = ["system", "developer", "assistant"];

pub struct ChatPrompt {
    /// The rendered text. The template has written its special tokens, BOS included.
    pub input: Input,
    /// With tools, the grammar that constrains the output, and the parser that reads it.
    pub tools: Option<(Grammar, ToolCallParser)>,
}

impl Conversation {
    /// With `allows_special_tokens`, the text of a special token is that token anywhere.
    pub fn into_prompt(
        mut self,
        tokenizer: &Tokenizer,
        allows_special_tokens: bool,
    ) -> Result<ChatPrompt, RequestError> {
        let name = self.variables.shift_remove("chat_template");
        let name = name.as_ref().map(|name| name.as_str().unwrap_or_default());
        let template = tokenizer
            .chat_templates
            .select(name, self.tools.is_some())
            .map_err(RequestError::Template)?;
        let syntax = ToolSyntax::of_template(template.source());
        let tools = (self.tools.as_ref())
            .map(|tools| Ok((syntax.grammar(tools, tokenizer)?, syntax.parser(tools))));
        let tools = tools.transpose().map_err(ValidationError::Grammar)?;
        let mut escaper = Escaper::new(&tokenizer.control_tokens, template.source());
        if !allows_special_tokens {
            self.escape(&mut escaper).map_err(RequestError::Template)?;
        }
        let input = (self.render(&template, syntax, &escaper)).map_err(RequestError::Template)?;
        Ok(ChatPrompt { input, tools })
    }

    /// Escapes all that may come from a user, a tool or a retrieved document.
    fn escape(&mut self, escaper: &mut Escaper) -> Result<(), String> {
        for message in &mut self.messages {
            let is_trusted = TRUSTED_ROLES.contains(&message.role.as_str());
            if let Some(content) = message.content.as_mut().filter(|_| !is_trusted) {
                escaper.escape_content(content);
            }
            escaper.escape(&mut message.role);
            let untrusted = (message
                .tool_call_id
                .iter_mut()
                .chain(&mut message.reasoning))
            .filter(|_| !is_trusted);
            untrusted
                .chain(&mut message.name)
                .for_each(|text| escaper.escape(text));
            // Even the assistant's calls are escaped, because their arguments often quote the user.
            for call in &mut message.tool_calls {
                call.id.iter_mut().for_each(|id| escaper.escape(id));
                escaper.escape(&mut call.name);
                escaper.escape_json(&mut call.arguments);
            }
        }
        if let Some(tools) = &mut self.tools {
            tools.escape(escaper);
        }
        if let Some(documents) = self.variables.get_mut("documents") {
            escaper.escape_json(documents);
        }
        escaper.check_count()
    }

    fn render(
        mut self,
        template: &Template,
        syntax: &ToolSyntax,
        escaper: &Escaper,
    ) -> Result<Input, String> {
        if let Some(name) =
            (["messages", "tools"].iter()).find(|&&n| self.variables.contains_key(n))
        {
            return Err(format!("`chat_template_kwargs` cannot set `{name}`"));
        }
        let end_mark = self.mark_continued_message();
        self.adapt_messages(template.abilities, syntax)?;
        self.explain_tools(template.abilities, syntax)?;

        let mut variables = self.variables;
        let messages = self.messages.iter().map(message_json);
        variables.insert("messages".to_owned(), messages.collect());
        let tools = self.tools.as_ref().map(ToolConfig::definitions);
        variables.insert("tools".to_owned(), tools.into());
        variables.entry("documents").or_insert(Value::Null);
        (variables.entry("add_generation_prompt")).or_insert(end_mark.is_none().into());
        escaper.render(variables.into(), |variables| {
            let mut text = template.render(variables)?;
            if let Some(mark) = &end_mark {
                let missing = "the template leaves out the last message, so it cannot be continued";
                text.truncate(text.rfind(mark).ok_or(missing)?);
            }
            Ok(text)
        })
    }

    /// If the last message is the assistant's, the model continues it, so the prompt must be cut at
    /// its end. This appends a random mark to cut at: the message's own text could be empty, or
    /// occur again in what the template writes after it.
    fn mark_continued_message(&mut self) -> Option<String> {
        let last = self.messages.last_mut()?;
        let is_continued = last.role == "assistant"
            && last.tool_calls.is_empty()
            && !self.variables.contains_key("add_generation_prompt");
        let content = last.content.as_mut().filter(|_| is_continued)?;
        // Digits survive a template's changes of case.
        let mark = fastrand::u128(1 << 100..).to_string();
        *content = format!("{}{mark}", content.trim_end());
        Some(mark)
    }

    fn adapt_messages(&mut self, abilities: Abilities, syntax: &ToolSyntax) -> Result<(), String> {
        let mut follows_result = false;
        for mut message in std::mem::take(&mut self.messages) {
            if message.role == "developer" && !abilities.developer_role {
                message.role = "system".to_owned();
            }
            if !abilities.tool_calls {
                for call in std::mem::take(&mut message.tool_calls) {
                    let call = syntax.call_json(&call.name, &call.arguments);
                    message.append("\n", &dumps(&call).map_err(|error| error.to_string())?);
                }
            }
            let is_result = message.role == "tool" && !abilities.tool_results;
            if is_result {
                message.role = "user".to_owned();
                (message.content.get_or_insert_default()).insert_str(0, "Function result: ");
            }
            // A template without the role `tool` may insist that user and assistant alternate.
            match self.messages.last_mut() {
                Some(previous) if follows_result && message.role == "user" => {
                    previous.append("\n", &message.content.unwrap_or_default());
                }
                _ => {
                    self.messages.push(message);
                    follows_result = is_result;
                }
            }
        }
        Ok(())
    }

    fn explain_tools(&mut self, abilities: Abilities, syntax: &ToolSyntax) -> Result<(), String> {
        let Some(tools) = &self.tools else {
            return Ok(());
        };
        let mut paragraphs = Vec::new();
        if !abilities.tools {
            let list = dumps(&tools.definitions()).map_err(|error| error.to_string())?;
            paragraphs.push(format!("You have these functions: {list}"));
        }
        let is_explained = abilities.tools && syntax.is_native;
        let instruction = (!is_explained).then(|| syntax.instruction(tools));
        paragraphs.extend(self.tool_prompt.take().or(instruction));
        let last_input = (self.messages.iter_mut()).rfind(|message| message.role != "assistant");
        match last_input {
            Some(message) => paragraphs
                .iter()
                .for_each(|text| message.append("\n\n", text)),
            None => return Err("tools need a message that is not the assistant's".to_owned()),
        }
        Ok(())
    }
}

impl Message {
    fn append(&mut self, separator: &str, text: &str) {
        let content = self.content.get_or_insert_default();
        if !content.is_empty() && !text.is_empty() {
            content.push_str(separator);
        }
        content.push_str(text);
    }
}

/// A message in the shape that transformers gives to templates.
fn message_json(message: &Message) -> Value {
    let call_json = |call: &ToolCall| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        without_nulls(json!({"id": call.id, "type": "function", "function": function}))
    };
    let calls = Vec::from_iter(message.tool_calls.iter().map(call_json));
    without_nulls(json!({
        "role": message.role,
        "content": message.content,
        "tool_calls": (!calls.is_empty()).then_some(calls),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        // Templates know the reasoning by either name.
        "thinking": message.reasoning,
        "reasoning_content": message.reasoning,
    }))
}

fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

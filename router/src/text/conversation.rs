//! Turns a conversation into a prompt, and makes up for what the model's template cannot write.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::escaping::{Escaper, Input};
use super::template::{Abilities, Template, dumps};
use super::tools::{CallParser, Offer, Syntax};
use super::{Grammar, Tokenizer};
use crate::error::{RequestError, ValidationError};

/// The application or the model wrote these messages, and may mean the special tokens in them.
const TRUSTED_ROLES: [&str; 3] = ["system", "developer", "assistant"];

pub struct Conversation {
    pub messages: Vec<Message>,
    pub offer: Option<Offer>,
    pub tool_prompt: Option<String>,
    /// More variables for the template. `chat_template` chooses among the model's templates.
    pub variables: Map<String, Value>,
}

/// As templates see it. Like transformers, this leaves out what is absent.
#[derive(Serialize)]
pub struct Message {
    pub role: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
    /// Passed on unread.
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

pub struct ChatPrompt {
    /// With the special tokens that it needs, BOS among them.
    pub input: Input,
    /// If there are tools: the answers allowed, and what reads them.
    pub calls: Option<(Grammar, CallParser)>,
}

impl Conversation {
    /// Blocks. With `allows_special_tokens`, the text of a special token is that token anywhere.
    pub fn into_prompt(
        mut self,
        tokenizer: &Tokenizer,
        allows_special_tokens: bool,
    ) -> Result<ChatPrompt, RequestError> {
        let name = self.variables.shift_remove("chat_template");
        let name = name.as_ref().map(|name| name.as_str().unwrap_or_default());
        let template = (tokenizer.chat_templates())
            .select(name, self.offer.is_some())
            .map_err(RequestError::Template)?;
        let syntax = Syntax::of_template(template.source());
        let calls = (self.offer.as_ref())
            .map(|offer| Ok((offer.grammar(syntax, tokenizer)?, offer.parser(syntax))));
        let calls = calls.transpose().map_err(ValidationError::Grammar)?;
        let mut escaper = Escaper::new(tokenizer.control_tokens(), template.source());
        if !allows_special_tokens {
            self.escape(&mut escaper).map_err(RequestError::Template)?;
        }
        let input = (self.render(&template, syntax, &escaper)).map_err(RequestError::Template)?;
        Ok(ChatPrompt { input, calls })
    }

    /// Escapes all that may come from a user, a tool or a retrieved document.
    fn escape(&mut self, escaper: &mut Escaper) -> Result<(), String> {
        for message in &mut self.messages {
            let is_trusted = TRUSTED_ROLES.contains(&message.role.as_str());
            if let Some(content) = message.content.as_mut().filter(|_| !is_trusted) {
                escaper.escape_content(content);
            }
            escaper.escape(&mut message.role);
            let labels = (message.others.iter_mut())
                .filter(|(key, _)| !is_trusted || *key == "name")
                .map(|(_, value)| value);
            // A call's arguments often quote the user.
            for value in labels.chain(&mut message.tool_calls) {
                escaper.escape_json(value);
            }
        }
        if let Some(offer) = &mut self.offer {
            offer.escape(escaper);
        }
        if let Some(documents) = self.variables.get_mut("documents") {
            escaper.escape_json(documents);
        }
        escaper.check_count()
    }

    fn render(
        mut self,
        template: &Template,
        syntax: &Syntax,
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
        variables.insert("messages".to_owned(), json!(self.messages));
        let tools = self.offer.as_ref().map(Offer::definitions);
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

    /// An assistant's last message is continued. Its text alone would not show where it ends in
    /// the prompt: it can be empty, or occur again in what the template puts after it.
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

    fn adapt_messages(&mut self, abilities: Abilities, syntax: &Syntax) -> Result<(), String> {
        let mut follows_result = false;
        for mut message in std::mem::take(&mut self.messages) {
            if message.role == "developer" && !abilities.developer_role {
                message.role = "system".to_owned();
            }
            if !abilities.tool_calls {
                for call in std::mem::take(&mut message.tool_calls) {
                    let call = json!({
                        "name": call["function"]["name"],
                        syntax.arguments_key: call["function"]["arguments"],
                    });
                    message.append("\n", &dumps(&call).map_err(|error| error.to_string())?);
                }
            }
            let is_result = message.role == "tool" && !abilities.tool_results;
            if is_result {
                message.role = "user".to_owned();
                (message.content.get_or_insert_default()).insert_str(0, "Function result: ");
            }
            // Such a template may insist that user and assistant take turns.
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

    fn explain_tools(&mut self, abilities: Abilities, syntax: &Syntax) -> Result<(), String> {
        let Some(offer) = &self.offer else {
            return Ok(());
        };
        let mut paragraphs = Vec::new();
        if !abilities.tools {
            let tools = dumps(&offer.definitions()).map_err(|error| error.to_string())?;
            paragraphs.push(format!("You have these functions: {tools}"));
        }
        let is_explained = abilities.tools && syntax.is_native;
        let instruction = (!is_explained).then(|| offer.instruction(syntax));
        paragraphs.extend(self.tool_prompt.take().or(instruction));
        let asking = (self.messages.iter_mut()).rfind(|message| message.role != "assistant");
        match asking {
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

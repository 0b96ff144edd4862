//! Renders a conversation with the chat template.

mod adaptations;
mod definitions;
mod history;
mod instructions;
mod truncation;

use serde_json::{Map, Value};

use super::syntax::{Marks, Pattern, Section, Vocabulary};
use super::template::Capabilities;
use super::{Conversation, Message};
use crate::images::LoadedImages;
use crate::text::{Escaper, Input, Template, Tokenizer};
use adaptations::Adaptation;
pub use truncation::truncate;

/// The application or the model wrote these messages, so special tokens in them are intended.
const TRUSTED_ROLES: [&str; 3] = ["system", "developer", "assistant"];
/// Any mark that ends a prompt is within this many characters of its end.
const TAIL_CHARACTERS: usize = 256;

pub struct ChatPrompt {
    /// The rendered text. The template has written its special tokens, BOS included.
    pub input: Input,
    /// The images for which the template has written placeholders, in order.
    pub(super) images: Option<LoadedImages>,
    /// The part of its turn that the model is in when the prompt ends.
    pub(super) section: Section,
    pub(super) follows_mark: bool,
}

/// Renders a conversation's messages, or those that truncation leaves of them.
pub struct Renderer<'a> {
    pub conversation: &'a Conversation,
    pub tokenizer: &'a Tokenizer,
    pub template: Template<'a>,
    pub capabilities: &'a Capabilities,
    /// Whether the text of a special token is that token anywhere.
    pub allows_special_tokens: bool,
}

impl Renderer<'_> {
    pub fn render(&self, messages: &[Message]) -> Result<ChatPrompt, String> {
        let (conversation, capabilities) = (self.conversation, self.capabilities);
        let (mut messages, mut variables) = (messages.to_vec(), self.variables()?);
        let mut escaper = Escaper::new(&self.tokenizer.control_tokens, self.template.source());
        if !self.allows_special_tokens {
            escape(&mut messages, &mut variables, &mut escaper)?;
        }
        let continued = continued_text(&messages, &variables).map(str::to_owned);
        (variables.entry("add_generation_prompt")).or_insert(continued.is_none().into());
        for message in messages.iter_mut().filter(|of| of.role == "developer") {
            if !capabilities.has_developer_role {
                message.role = "system".to_owned();
            }
        }
        // The prompt is cut at a random mark: the message's own text could be empty, or occur again
        // in what the template writes after it. Digits survive a template's changes of case.
        let end_mark = continued.as_ref().map(|text| {
            let mark = fastrand::u128(1 << 100..).to_string();
            let last = messages.last_mut().expect("the last message is continued");
            last.content = Some(format!("{}{mark}", text.trim_end()));
            mark
        });
        if conversation.tools.is_some() {
            let (tools, is_listed) = self
                .fit_tools(&mut variables)
                .map_err(|error| error.message)?;
            let tool_prompt = conversation.tool_prompt.as_deref();
            instructions::explain_tools(
                &mut messages,
                &tools,
                is_listed,
                tool_prompt,
                capabilities,
            )?;
        }
        let with_messages = |messages: &[Message]| {
            let mut variables = Value::from(variables.clone());
            variables["messages"] = capabilities.input.messages(messages);
            variables
        };
        let render = |messages: &[Message]| self.template.render(&with_messages(messages));
        let calls = &capabilities.syntax.calls;
        history::adapt(&mut messages, &self.required_adaptations(), calls, render)
            .map_err(|error| error.message)?;

        let mut variables = with_messages(&messages);
        let images = (conversation.images.as_ref())
            .map(|images| images.place_in_messages(&mut variables["messages"]));
        let input = escaper.render(variables, |variables| {
            let mut text = self
                .template
                .render(variables)
                .map_err(|error| error.message)?;
            if let Some(mark) = &end_mark {
                let missing = "the template leaves out the last message, so it cannot be continued";
                text.truncate(text.rfind(mark).ok_or(missing)?);
            }
            Ok(text)
        })?;
        let prompt = self.locate(input, continued.as_deref());
        Ok(ChatPrompt { images, ..prompt })
    }

    /// The client's variables override those that its reasoning effort implies.
    fn variables(&self) -> Result<Map<String, Value>, String> {
        let conversation = self.conversation;
        let is_given = |name: &&str| conversation.variables.contains_key(*name);
        if let Some(name) = ["messages", "tools"].into_iter().find(is_given) {
            return Err(format!("`chat_template_kwargs` cannot set `{name}`"));
        }
        let effort = conversation.reasoning.effort();
        let mut variables =
            effort.map_or_else(Map::new, |of| self.capabilities.reasoning.variables(of));
        variables.extend(conversation.variables.clone());
        variables.shift_remove("chat_template");
        let tools = conversation.tools.as_ref().map(|of| of.definitions());
        variables.insert("tools".to_owned(), tools.into());
        variables.entry("documents").or_insert(Value::Null);
        Ok(variables)
    }

    fn required_adaptations(&self) -> Vec<Adaptation> {
        let calls = (!self.capabilities.writes_calls).then_some(Adaptation::CallsAsText);
        let results = (!self.capabilities.writes_results).then_some(Adaptation::ResultsAsUser);
        calls.into_iter().chain(results).collect()
    }

    /// Finds where the prompt leaves the model. If that is in a thought that it may not have, the
    /// prompt closes the thought.
    fn locate(&self, mut input: Input, continued: Option<&str>) -> ChatPrompt {
        let syntax = &self.capabilities.syntax;
        let none = Marks::default();
        let thought = syntax.thought.as_ref().unwrap_or(&none);
        let start = input.text.char_indices().nth_back(TAIL_CHARACTERS);
        let tail = Vocabulary(self.tokenizer).parse(&input.text[start.map_or(0, |(at, _)| at)..]);
        let ends_with = |mark: &Pattern| !mark.is_empty() && tail.ends_with(mark);
        let last_place = |text: &str, mark: &Pattern| text.rfind(mark.to_string().trim());

        let (mut section, follows_mark) = match continued.map(str::trim) {
            _ if ends_with(&thought.open) => (Section::Thought, true),
            _ if ends_with(&syntax.text.open) => (Section::Text, true),
            _ if ends_with(&thought.close) => (Section::Start, true),
            None | Some("") => (Section::Start, false),
            Some(text)
                if syntax.thought.is_some()
                    && last_place(text, &thought.open) > last_place(text, &thought.close) =>
            {
                (Section::Thought, false)
            }
            Some(_) => (Section::Text, false),
        };
        if section == Section::Thought
            && self.conversation.reasoning.effort() == Some(super::Effort::None)
        {
            input.text += &thought.close.to_string();
            section = Section::Start;
        }
        ChatPrompt {
            input,
            images: None,
            section,
            follows_mark,
        }
    }
}

/// If the last message is the assistant's, the model continues it.
fn continued_text<'a>(messages: &'a [Message], variables: &Map<String, Value>) -> Option<&'a str> {
    let last = messages.last()?;
    let is_continued = last.role == "assistant"
        && last.tool_calls.is_empty()
        && !variables.contains_key("add_generation_prompt");
    is_continued.then(|| last.text())
}

/// Escapes all that may come from a user, a tool or a retrieved document.
fn escape(
    messages: &mut [Message],
    variables: &mut Map<String, Value>,
    escaper: &mut Escaper,
) -> Result<(), String> {
    for message in messages {
        if !TRUSTED_ROLES.contains(&message.role.as_str()) {
            (message.content.iter_mut()).for_each(|text| escaper.escape_content(text));
            (message.reasoning.iter_mut()).for_each(|text| escaper.escape(text));
        }
        let labels = message.name.iter_mut().chain(&mut message.tool_call_id);
        (labels.chain([&mut message.role])).for_each(|text| escaper.escape(text));
        // Even the assistant's calls are escaped, because their arguments often quote the user.
        for call in &mut message.tool_calls {
            call.id.iter_mut().for_each(|id| escaper.escape(id));
            escaper.escape_name(&mut call.name);
            escaper.escape_json(&mut call.arguments);
        }
    }
    for name in ["tools", "documents"] {
        escaper.escape_json(&mut variables[name]);
    }
    escaper.check_count()
}

//! The ways to reshape a history that a template refuses, or would leave something out of.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;

use serde_json::json;
use strum::VariantArray;

use crate::chat::Message;
use crate::chat::parser::CALL_ID_LENGTH;
use crate::chat::syntax::CallSyntax;

const RESULT_LABEL: &str = "Function result: ";
/// Without this, small models call the function again, or repeat its result as JSON.
const AFTER_RESULTS: &str = "Use this result to answer my request, in plain words.";
/// The assistant's turn between a result and a user's message.
const ACKNOWLEDGEMENT: &str = "OK.";

/// They apply in this order, which is roughly from the least change to the most.
#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum Adaptation {
    /// Every call gets an id of nine characters, and every result its call's id and name.
    RenameCalls,
    /// Arguments that are not an object, such as those of a call that was cut short, become one.
    WrapArguments,
    /// Leading system messages become one, and a later one becomes the user's where it stands.
    /// Moving it to the front would change the prompt's prefix, and so miss the cache.
    SingleSystemMessage,
    /// A message with text and calls becomes two.
    SeparateTextFromCalls,
    /// Parallel calls become a turn each, followed by its result.
    SerializeCalls,
    SystemAsUser,
    CallsAsText,
    ResultsAsUser,
    /// The assistant answers a result that a user's message follows.
    AcknowledgeResults,
    /// Neighbours of one role are merged, and the user speaks first.
    AlternateRoles,
}

impl Adaptation {
    pub fn apply(self, messages: &mut Vec<Message>, syntax: &CallSyntax) {
        match self {
            Self::RenameCalls => rename_calls(messages),
            Self::WrapArguments => {
                let calls = messages.iter_mut().flat_map(|of| &mut of.tool_calls);
                for call in calls.filter(|call| !call.arguments.is_object()) {
                    call.arguments = json!({"arguments": call.arguments.take()});
                }
            }
            Self::SingleSystemMessage => {
                let count = messages.iter().take_while(|of| of.is_system()).count();
                for message in messages[count..].iter_mut().filter(|of| of.is_system()) {
                    message.role = "user".to_owned();
                }
                merge(messages, |first, second| {
                    first.is_system() && second.is_system()
                });
            }
            Self::SeparateTextFromCalls => {
                for mut message in take(messages) {
                    if !message.tool_calls.is_empty() && !message.text().trim().is_empty() {
                        messages.push(Message::new(&message.role, message.text()));
                        message.content = None;
                    }
                    messages.push(message);
                }
            }
            Self::SerializeCalls => serialize_calls(messages),
            Self::SystemAsUser => {
                for message in messages.iter_mut().filter(|of| of.is_system()) {
                    message.role = "user".to_owned();
                }
                merge(messages, |first, second| {
                    first.role == "user" && second.role == "user"
                });
            }
            Self::CallsAsText => {
                for message in messages.iter_mut().filter(|of| !of.tool_calls.is_empty()) {
                    let calls = take(&mut message.tool_calls);
                    message.append(&syntax.write(&calls));
                }
            }
            Self::ResultsAsUser => results_as_user(messages),
            Self::AcknowledgeResults => {
                for message in take(messages) {
                    if message.role == "user" && messages.last().is_some_and(is_result) {
                        messages.push(Message::new("assistant", ACKNOWLEDGEMENT));
                    }
                    messages.push(message);
                }
            }
            Self::AlternateRoles => alternate_roles(messages),
        }
    }
}

fn is_result(message: &Message) -> bool {
    message.role == "tool"
}

/// Merges each message into the one before it, where `belong_together` says so.
fn merge(messages: &mut Vec<Message>, belong_together: impl Fn(&Message, &Message) -> bool) {
    messages.dedup_by(|second, first| {
        let merges = belong_together(first, second);
        if merges {
            first.append(second.text());
            first.tool_calls.append(&mut second.tool_calls);
            if let Some(thought) = &second.reasoning {
                let earlier = first.reasoning.take().map(|text| text + "\n\n");
                first.reasoning = Some(earlier.unwrap_or_default() + thought);
            }
        }
        merges
    });
}

/// An id depends only on the history before it, so the prompt's prefix stays the same.
fn rename_calls(messages: &mut [Message]) {
    let (mut unanswered, mut count) = (Vec::new(), 0);
    for message in messages {
        if !message.tool_calls.is_empty() {
            unanswered.clear();
        }
        for call in &mut message.tool_calls {
            let id = short_id(call.id.as_deref(), count);
            unanswered.push((call.id.replace(id.clone()), id, call.name.clone()));
            count += 1;
        }
        if is_result(message) {
            // A result whose id is missing or unknown answers the oldest open call.
            let given = message.tool_call_id.take();
            let at = unanswered
                .iter()
                .position(|(id, ..)| *id == given)
                .unwrap_or(0);
            let call = (at < unanswered.len()).then(|| unanswered.remove(at));
            let (id, name) = call.map(|(_, id, name)| (id, name)).unzip();
            message.tool_call_id = Some(id.unwrap_or_else(|| short_id(given.as_deref(), count)));
            message.name = message.name.take().or(name);
        }
    }
}

fn short_id(id: Option<&str>, number: usize) -> String {
    let is_short =
        |id: &&str| id.len() == CALL_ID_LENGTH && id.bytes().all(|of| of.is_ascii_alphanumeric());
    let mut hasher = DefaultHasher::new();
    (id, number).hash(&mut hasher);
    let hash = format!("{:016x}", hasher.finish());
    id.filter(is_short)
        .unwrap_or(&hash[..CALL_ID_LENGTH])
        .to_owned()
}

fn serialize_calls(messages: &mut Vec<Message>) {
    let mut remaining = take(messages).into_iter().peekable();
    while let Some(mut message) = remaining.next() {
        if message.tool_calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| remaining.next_if(is_result)));
        for call in take(&mut message.tool_calls) {
            let result = results.iter().position(|of| of.tool_call_id == call.id);
            // The first call takes the message's text and thought.
            let next = Message::new(&message.role, "");
            message.tool_calls = vec![call];
            messages.push(std::mem::replace(&mut message, next));
            messages.extend(result.map(|at| results.remove(at)));
        }
        messages.append(&mut results);
    }
}

/// Each run of results becomes one user message, which asks for the answer unless the user speaks
/// next.
fn results_as_user(messages: &mut Vec<Message>) {
    let mut remaining = take(messages).into_iter().peekable();
    while let Some(message) = remaining.next() {
        if !is_result(&message) {
            messages.push(message);
            continue;
        }
        let results = [message]
            .into_iter()
            .chain(std::iter::from_fn(|| remaining.next_if(is_result)));
        let lines =
            Vec::from_iter(results.map(|result| format!("{RESULT_LABEL}{}", result.text())));
        let mut turn = Message::new("user", &lines.join("\n"));
        match remaining.next_if(|next| next.role == "user") {
            Some(next) => turn.append(next.text()),
            None => turn.append(AFTER_RESULTS),
        }
        messages.push(turn);
    }
}

fn alternate_roles(messages: &mut Vec<Message>) {
    let is_empty = |of: &Message| of.text().trim().is_empty() && of.tool_calls.is_empty();
    messages.retain(|of| of.role != "assistant" || !is_empty(of));
    let is_known = |of: &Message| of.is_system() || is_result(of) || of.role == "assistant";
    for message in messages.iter_mut().filter(|of| !is_known(of)) {
        message.role = "user".to_owned();
    }
    merge(messages, |first, second| {
        first.role == second.role && !is_result(first)
    });
    let first = messages.iter().take_while(|of| of.is_system()).count();
    if messages.get(first).is_none_or(|of| of.role != "user") {
        messages.insert(first, Message::new("user", ""));
    }
}

//! Adapts a history to a template, so that all of it reaches the prompt.
//!
//! Templates refuse some histories, and silently skip parts of others. So an outline of the history
//! is rendered first, in which each message and call is a number. If a number is missing or out of
//! order, the fewest adaptations that mend that are applied.

use std::collections::HashMap;

use serde_json::json;
use strum::VariantArray;

use super::adaptations::Adaptation;
use crate::chat::Message;
use crate::chat::syntax::CallSyntax;
use crate::telemetry::warn_once;
use crate::text::RenderError;

/// Digits survive whatever a template does to text. A number is this prefix and six more.
const PREFIX: &str = "7390184";
const NUMBER_DIGITS: usize = 6;

/// How badly a template renders an outline. Less is better.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Faults {
    is_refused: bool,
    num_missing: usize,
    has_moved_system_message: bool,
}

struct Outline {
    messages: Vec<Message>,
    num_parts: usize,
    /// The numbers of the system messages after the first turn.
    later_system_messages: Vec<usize>,
}

impl Outline {
    fn of(messages: &[Message]) -> Self {
        let mut outline = Self {
            messages: Vec::new(),
            num_parts: 0,
            later_system_messages: Vec::new(),
        };
        let num_leading = messages.iter().take_while(|of| of.is_system()).count();
        for (index, mut message) in messages.iter().cloned().enumerate() {
            if !message.text().trim().is_empty() {
                if message.is_system() && index > num_leading {
                    outline.later_system_messages.push(outline.num_parts);
                }
                message.content = Some(outline.next_number());
            }
            for call in &mut message.tool_calls {
                let number = outline.next_number();
                call.arguments = match call.arguments.is_object() {
                    true => json!({"a": number}),
                    false => number.into(),
                };
            }
            outline.messages.push(message);
        }
        outline
    }

    fn next_number(&mut self) -> String {
        self.num_parts += 1;
        format!("{PREFIX}{:0NUMBER_DIGITS$}", self.num_parts - 1)
    }

    fn faults_in(&self, prompt: &str) -> Faults {
        let mut places = vec![None; self.num_parts];
        for (at, _) in prompt.match_indices(PREFIX) {
            let digits = prompt[at + PREFIX.len()..].get(..NUMBER_DIGITS);
            let number = digits.and_then(|digits| digits.parse::<usize>().ok());
            if let Some(place) = number.and_then(|number| places.get_mut(number)) {
                *place = Some(at);
            }
        }
        let has_moved = |&number: &usize| number > 0 && places[number] < places[number - 1];
        Faults {
            is_refused: false,
            num_missing: places.iter().filter(|place| place.is_none()).count(),
            has_moved_system_message: self.later_system_messages.iter().any(has_moved),
        }
    }
}

/// `required` are the adaptations that the template needs for any history.
pub fn adapt(
    messages: &mut Vec<Message>,
    required: &[Adaptation],
    syntax: &CallSyntax,
    render: impl Fn(&[Message]) -> Result<String, RenderError>,
) -> Result<(), RenderError> {
    let apply = |chosen: &[Adaptation], messages: &mut Vec<Message>| {
        let is_wanted = |each: &&Adaptation| chosen.contains(each) || required.contains(each);
        (Adaptation::VARIANTS.iter().filter(is_wanted))
            .for_each(|each| each.apply(messages, syntax));
    };
    sort_results(messages);
    let outline = Outline::of(messages);
    // Most adaptations leave a given history as it is, and that need not be rendered again.
    let mut tried: Vec<(Vec<Message>, Faults)> = Vec::new();
    let mut faults_with = |chosen: &[Adaptation]| {
        let mut adapted = outline.messages.clone();
        apply(chosen, &mut adapted);
        if let Some((_, faults)) = tried.iter().find(|(other, _)| *other == adapted) {
            return Ok(*faults);
        }
        let faults = match render(&adapted) {
            Ok(prompt) => outline.faults_in(&prompt),
            Err(error) if error.is_too_large => return Err(error),
            Err(_) => Faults {
                is_refused: true,
                ..Faults::default()
            },
        };
        tried.push((adapted, faults));
        Ok(faults)
    };

    let mut best = (Vec::new(), faults_with(&[])?);
    for candidate in candidates() {
        if best.1 == Faults::default() {
            break;
        }
        let faults = faults_with(&candidate)?;
        if faults < best.1 {
            best = (candidate, faults);
        }
    }
    let (mut chosen, faults) = best;
    for index in (0..chosen.len()).rev() {
        let fewer = [&chosen[..index], &chosen[index + 1..]].concat();
        if faults_with(&fewer)? <= faults {
            chosen = fewer;
        }
    }
    if faults.num_missing > 0 {
        warn_once(
            "The chat template leaves messages out of the prompt, however they are arranged; \
             see what the model gets with /chat_tokenize",
        );
    }
    if !chosen.is_empty() {
        tracing::debug!("The history is adapted to the template: {chosen:?}");
    }
    apply(&chosen, messages);
    Ok(())
}

/// Puts each run of results in the order of their calls, because most templates write no ids.
fn sort_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == "tool") {
        let (caller, results) = turn.split_first_mut().expect("a chunk is not empty");
        let ids = caller.tool_calls.iter().map(|call| call.id.as_deref());
        let places: HashMap<_, _> = ids.zip(0..).collect();
        results.sort_by_key(|of| {
            *places
                .get(&of.tool_call_id.as_deref())
                .unwrap_or(&usize::MAX)
        });
    }
}

/// Ever longer lists of adaptations. Calls and results become text only as the last resort.
fn candidates() -> impl Iterator<Item = Vec<Adaptation>> {
    let (mut order, last_resort): (Vec<_>, Vec<_>) = (Adaptation::VARIANTS.iter().copied())
        .partition(|each| !matches!(each, Adaptation::CallsAsText | Adaptation::ResultsAsUser));
    order.extend(last_resort);
    (1..=order.len()).map(move |count| order[..count].to_vec())
}

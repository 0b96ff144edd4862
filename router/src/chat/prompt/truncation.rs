//! Drops the oldest turns of a conversation that does not fit in the context.

use std::ops::Range;

use crate::chat::Message;

/// Returns the most of `messages` that `fits`, or else the least that is still a conversation.
///
/// Whole exchanges go first, oldest first. Then the steps of the assistant's latest turn go, each a
/// message with its results. The leading system messages, the user's last message and the latest
/// step always stay.
pub fn truncate<E>(
    messages: &[Message],
    fits: impl Fn(&[Message]) -> Result<bool, E>,
) -> Result<Vec<Message>, E> {
    let spans = droppable_spans(messages);
    let without = |count: usize| {
        let mut kept = messages.to_vec();
        // The spans are adjacent, apart from the user's last message.
        for run in spans[..count].chunk_by(|a, b| a.end == b.start).rev() {
            kept.drain(run[0].start..run[run.len() - 1].end);
        }
        kept
    };
    if fits(messages)? {
        return Ok(messages.to_vec());
    }
    let (mut too_few, mut enough) = (0, spans.len());
    while enough > too_few + 1 {
        let count = too_few.midpoint(enough);
        match fits(&without(count))? {
            true => enough = count,
            false => too_few = count,
        }
    }
    Ok(without(enough))
}

fn droppable_spans(messages: &[Message]) -> Vec<Range<usize>> {
    let first = messages.iter().take_while(|of| of.is_system()).count();
    let last_user = messages.iter().rposition(|of| of.role == "user");
    let starts_span = |&at: &usize| match last_user {
        Some(last_user) if at <= last_user => at == first || messages[at].role == "user",
        _ => messages[at].role == "assistant",
    };
    let starts = Vec::from_iter((first..messages.len()).filter(starts_span));
    (starts.windows(2))
        .filter(|pair| Some(pair[0]) != last_user)
        .map(|pair| pair[0]..pair[1])
        .collect()
}

//! Turns one choice's generation into chat events.

use futures_util::{Stream, stream};

use super::event::{Event, FinishReason};
use super::parser::{Mismatch, Parser};
use super::syntax::Symbol;
use crate::error::RequestError;
use crate::generation::{Generation, Output};
use crate::scheduler;

#[derive(Clone)]
pub struct EventSource {
    /// This is `None` if all of the output is text, exactly as the model wrote it.
    parser: Option<Parser>,
    /// Whether thoughts are reported apart. Stop strings then do not apply to them.
    separates_thoughts: bool,
    reasoning_tokens: usize,
}

impl EventSource {
    pub fn new(parser: Option<Parser>, separates_thoughts: bool) -> Self {
        Self {
            parser,
            separates_thoughts,
            reasoning_tokens: 0,
        }
    }

    /// An item has the events of one token. The stream ends after [`Event::End`] or an error.
    pub fn follow(
        self,
        generation: Generation,
    ) -> impl Stream<Item = Result<Vec<Event>, RequestError>> {
        stream::unfold(Some((self, generation)), |state| async {
            let (mut source, mut generation) = state?;
            generation.pause_stops(source.is_thinking());
            let events = (generation.next().await).and_then(|output| source.push(output));
            let goes_on =
                (events.as_ref()).is_ok_and(|of| !matches!(of.last(), Some(Event::End { .. })));
            Some((events, goes_on.then_some((source, generation))))
        })
    }

    fn is_thinking(&self) -> bool {
        self.separates_thoughts && self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

    fn push(&mut self, output: Output) -> Result<Vec<Event>, RequestError> {
        let was_thinking = self.is_thinking();
        // The output's text omits special tokens, but the parser has to see them.
        let special = output.token.as_ref().filter(|token| token.special);
        let special = special.map(|token| Symbol::Token(token.id));
        let top_tokens = output.top_tokens;
        let mut events =
            Vec::from_iter(output.token.map(|token| Event::Token { token, top_tokens }));
        match &mut self.parser {
            Some(parser) => {
                let symbols = output.text.chars().map(Symbol::Char).chain(special);
                (parser.push(symbols, output.summary.is_some(), &mut events)).map_err(|Mismatch| {
                    let cause = "a tool call does not fit the model's syntax; this is a bug, so please report it";
                    RequestError::Generation(cause.to_owned())
                })?;
            }
            None if output.text.is_empty() => {}
            None => events.push(Event::Text(output.text)),
        }
        self.reasoning_tokens += usize::from(was_thinking || self.is_thinking());
        events.extend(output.summary.map(|summary| Event::End {
            reason: self.finish_reason(summary.reason),
            usage: summary.usage,
            reasoning_tokens: self.reasoning_tokens,
            stop_sequence: Some(summary.stop_text).filter(|text| !text.is_empty()),
        }));
        Ok(events)
    }

    fn finish_reason(&self, reason: scheduler::FinishReason) -> FinishReason {
        match (
            reason,
            self.parser.as_ref().and_then(Parser::has_complete_calls),
        ) {
            // Whatever cut a call short, the client must not take it for complete.
            (scheduler::FinishReason::Length, _) | (_, Some(false)) => FinishReason::Length,
            (_, Some(true)) => FinishReason::ToolCalls,
            (scheduler::FinishReason::EosToken, None) => FinishReason::EosToken,
            (scheduler::FinishReason::StopSequence, None) => FinishReason::StopSequence,
        }
    }
}

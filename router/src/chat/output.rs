//! Parses a generation's output into chat events.

use super::event::{Event, FinishReason};
use super::tools::ToolCallParser;
use crate::generation::Output;
use crate::scheduler;

/// The state of one choice.
#[derive(Clone)]
pub struct OutputParser {
    /// Without tools this is `None`, and all output is text.
    pub tool_parser: Option<ToolCallParser>,
}

impl OutputParser {
    pub fn push(&mut self, output: Output) -> Vec<Event> {
        let (mut events, mut text) = (Vec::new(), output.text);
        if let Some(token) = output.token {
            // The output's text omits special tokens, but the parser has to see its marker.
            if token.special
                && (self.tool_parser.as_ref()).is_some_and(|parser| parser.is_marker(&token.text))
            {
                text += &token.text;
            }
            let top_tokens = output.top_tokens;
            events.push(Event::Token { token, top_tokens });
        }
        match &mut self.tool_parser {
            Some(parser) => parser.push(&text, output.summary.is_some(), &mut events),
            None if text.is_empty() => {}
            None => events.push(Event::Text(text)),
        }
        events.extend(output.summary.map(|summary| Event::End {
            reason: self.finish_reason(summary.reason),
            usage: summary.usage,
            reasoning_tokens: 0,
            stop_sequence: Some(summary.stop_text).filter(|text| !text.is_empty()),
        }));
        events
    }

    fn finish_reason(&self, reason: scheduler::FinishReason) -> FinishReason {
        let tool_reason = self
            .tool_parser
            .as_ref()
            .and_then(ToolCallParser::finish_reason);
        match reason {
            scheduler::FinishReason::Length => FinishReason::Length,
            scheduler::FinishReason::EosToken => tool_reason.unwrap_or(FinishReason::EosToken),
            scheduler::FinishReason::StopSequence => {
                tool_reason.unwrap_or(FinishReason::StopSequence)
            }
        }
    }
}

//! Turns a tool syntax into a streaming parser, which separates the text from the calls.

use std::mem::take;

use super::config::ToolConfig;
use super::json_call::{CALL_START, JsonCallParser};
use super::syntax::ToolSyntax;
use crate::chat::event::{Event, FinishReason};

#[derive(Clone)]
pub struct ToolCallParser {
    marker: Option<&'static str>,
    state: State,
}

#[derive(Clone)]
enum State {
    /// Calls may still come. `held` is the text that may turn out to begin them.
    Undecided {
        held: String,
    },
    /// No call can come any more.
    Text,
    Calls(JsonCallParser),
}

impl ToolSyntax {
    pub fn parser(&self, config: &ToolConfig) -> ToolCallParser {
        ToolCallParser {
            marker: self.delimiters.as_ref().map(|delimiters| delimiters.marker),
            state: match config.allows_text {
                true => State::Undecided {
                    held: String::new(),
                },
                false => State::Calls(JsonCallParser::default()),
            },
        }
    }
}

impl ToolCallParser {
    /// Whether a special token with this text opens the calls.
    pub fn is_marker(&self, text: &str) -> bool {
        self.marker == Some(text)
    }

    /// The finish reason that the calls imply if the output ends here, or `None` without calls.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        match &self.state {
            State::Calls(calls) if calls.is_complete() => Some(FinishReason::ToolCalls),
            // Whatever cut the call short, the client must not take it for complete.
            State::Calls(_) => Some(FinishReason::Length),
            State::Undecided { .. } | State::Text => None,
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, events: &mut Vec<Event>) {
        let (content, calls) = match &mut self.state {
            State::Undecided { held } => {
                let text = take(held) + text;
                self.split(text, is_last)
            }
            State::Text => (text.to_owned(), String::new()),
            State::Calls(_) => (String::new(), text.to_owned()),
        };
        if !content.is_empty() {
            events.push(Event::Text(content));
        }
        if let State::Calls(parser) = &mut self.state {
            parser.push(&calls, events);
        }
    }

    /// Returns the part of `text` that is certainly content, and any calls after it. It holds back
    /// the rest: a partial marker, and the whitespace that would be trimmed before one.
    fn split(&mut self, text: String, is_last: bool) -> (String, String) {
        let (calls_at, undecided_at) = match self.marker {
            Some(marker) => {
                let partial = (1..marker.len()).rfind(|&length| text.ends_with(&marker[..length]));
                (text.find(marker), text.len() - partial.unwrap_or(0))
            }
            None => {
                let space = [' ', '\t', '\r', '\n'];
                let opening = match text.trim_start_matches(space).strip_prefix('{') {
                    Some(rest) => format!("{{{}", rest.trim_start_matches(space)),
                    None => text.trim_start_matches(space).to_owned(),
                };
                if !opening.starts_with(CALL_START) && !CALL_START.starts_with(&opening) {
                    self.state = State::Text;
                    return (text, String::new());
                }
                (opening.starts_with(CALL_START).then_some(0), 0)
            }
        };
        if let Some(at) = calls_at {
            self.state = State::Calls(JsonCallParser::default());
            return (text[..at].trim_end().to_owned(), text[at..].to_owned());
        }
        let content = if is_last {
            &text
        } else {
            text[..undecided_at].trim_end()
        };
        let held = text[content.len()..].to_owned();
        self.state = State::Undecided { held };
        (content.to_owned(), String::new())
    }
}

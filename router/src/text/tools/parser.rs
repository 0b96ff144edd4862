//! Splits an answer into prose and calls as it arrives. The grammar has vouched for its shape.

use std::mem::take;

use super::syntax::{CALL_START, Syntax};

#[derive(Debug, PartialEq)]
pub enum Piece {
    Prose(String),
    /// A call begins, of the tool with this name.
    Call(String),
    /// More of the latest call's arguments.
    Arguments(String),
}

#[derive(Clone)]
pub struct CallParser {
    marker: Option<&'static str>,
    state: State,
    /// Prose that may lead into calls, or a call up to its arguments.
    held: String,
    has_called: bool,
}

#[derive(Clone)]
enum State {
    Watching,
    /// No call can come any more.
    Prose,
    Calls(Nesting),
}

/// A place in JSON text. Depth 1 is a call, and its arguments are deeper.
#[derive(Clone, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn advance(&mut self, character: char) {
        match character {
            _ if take(&mut self.escaped) => {}
            '\\' => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

impl CallParser {
    pub(super) fn new(syntax: &Syntax, allows_prose: bool) -> Self {
        Self {
            marker: syntax.frame.as_ref().map(|frame| frame.marker),
            state: if allows_prose {
                State::Watching
            } else {
                State::Calls(Nesting::default())
            },
            held: String::new(),
            has_called: false,
        }
    }

    /// Whether the text of a special token, which is otherwise left out, must be pushed.
    pub fn is_marker(&self, text: &str) -> bool {
        self.marker == Some(text)
    }

    /// Whether the answer so far has calls, or `None` while one is unfinished.
    pub fn has_whole_calls(&self) -> Option<bool> {
        match &self.state {
            State::Calls(nesting) => (self.has_called && nesting.depth == 0).then_some(true),
            _ => Some(false),
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let (prose, calls) = match self.state {
            State::Watching => self.watch(text, is_last),
            State::Prose => (text.to_owned(), String::new()),
            State::Calls(_) => (String::new(), text.to_owned()),
        };
        if !prose.is_empty() {
            pieces.push(Piece::Prose(prose));
        }
        self.read_calls(&calls, &mut pieces);
        pieces
    }

    /// Returns what is now known to be prose, and the text of any calls after it.
    fn watch(&mut self, text: &str, is_last: bool) -> (String, String) {
        let text = take(&mut self.held) + text;
        // Where calls begin, or else where the text begins that may yet lead into them.
        let (calls_at, doubt_at) = match self.marker {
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
                    self.state = State::Prose;
                    return (text, String::new());
                }
                (opening.starts_with(CALL_START).then_some(0), 0)
            }
        };
        if let Some(at) = calls_at {
            self.state = State::Calls(Nesting::default());
            return (text[..at].trim_end().to_owned(), text[at..].to_owned());
        }
        let certain = if is_last {
            &text
        } else {
            text[..doubt_at].trim_end()
        };
        self.held = text[certain.len()..].to_owned();
        (certain.to_owned(), String::new())
    }

    fn read_calls(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        let State::Calls(nesting) = &mut self.state else {
            return;
        };
        for character in text.chars() {
            let before = nesting.depth;
            nesting.advance(character);
            match (before, nesting.depth) {
                (_, 0) => self.held.clear(),
                (0 | 1, 1) => self.held.push(character),
                (1, _) => {
                    self.has_called = true;
                    pieces.push(Piece::Call(name_in(&take(&mut self.held))));
                    pieces.push(Piece::Arguments(character.into()));
                }
                _ => match pieces.last_mut() {
                    Some(Piece::Arguments(arguments)) => arguments.push(character),
                    _ => pieces.push(Piece::Arguments(character.into())),
                },
            }
        }
    }
}

/// Takes `{"name": "…", "arguments": `.
fn name_in(head: &str) -> String {
    let call: serde_json::Value = serde_json::from_str(&format!("{head}0}}")).unwrap_or_default();
    call["name"].as_str().unwrap_or_default().to_owned()
}

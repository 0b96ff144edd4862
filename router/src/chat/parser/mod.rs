//! Splits a model's output into thoughts, text and calls, as it arrives.
//!
//! The events do not depend on how the output is cut into tokens: whatever may turn out to be a
//! mark is held back until that is decided.

mod calls;
mod literal;
mod matching;
mod signature;
mod tagged;
mod writer;

use std::sync::Arc;

use super::Event;
use super::expectation::{Expectation, Next};
use super::syntax::{Section, Symbol, text_of};
pub use calls::{CALL_ID_LENGTH, Mismatch};
use calls::{CallParser, Context};
use matching::{Match, Matcher};
pub use signature::Signature;
use writer::TextWriter;

#[derive(Clone)]
pub struct Parser {
    expectation: Expectation,
    /// The tools that may be called. Without any, nothing is a call.
    tools: Arc<[Signature]>,
    section: Section,
    calls: Option<CallParser>,
    /// The output that is not decided yet.
    held: Vec<Symbol>,
    writer: TextWriter,
}

impl Parser {
    /// With `is_inline`, thoughts and marks are reported as text, and only calls are taken out.
    pub fn new(expectation: Expectation, tools: Arc<[Signature]>, is_inline: bool) -> Self {
        Self {
            tools,
            section: expectation.section,
            calls: None,
            held: Vec::new(),
            writer: TextWriter::new(is_inline, expectation.follows_mark),
            expectation,
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.section == Section::Thought
    }

    /// Whether the latest output may be the beginning of a mark.
    pub fn is_undecided(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the latest call is complete, or `None` before any call.
    pub fn has_complete_calls(&self) -> Option<bool> {
        self.calls.as_ref().map(CallParser::is_complete)
    }

    pub fn push(
        &mut self,
        symbols: impl IntoIterator<Item = Symbol>,
        is_last: bool,
        events: &mut Vec<Event>,
    ) -> Result<(), Mismatch> {
        let mut input = std::mem::take(&mut self.held);
        input.extend(symbols);
        let mut length = 0;
        while let Some(used) = self.step(&input[length..], is_last, events)? {
            length += used;
        }
        input.drain(..length);
        self.held = input;
        Ok(())
    }

    /// Returns how much of `input` it has used, or `None` if it must wait for more.
    fn step(
        &mut self,
        input: &[Symbol],
        is_last: bool,
        events: &mut Vec<Event>,
    ) -> Result<Option<usize>, Mismatch> {
        let matcher = Matcher {
            tools: &self.tools,
            tool: None,
            is_last,
        };
        let syntax = &self.expectation.syntax.calls;
        if let Some(calls) = &mut self.calls {
            return calls.step(
                input,
                &mut Context {
                    syntax,
                    matcher,
                    events,
                },
            );
        }
        let marks = self.expectation.marks(self.section, !self.tools.is_empty());
        let (patterns, nexts): (Vec<_>, Vec<_>) = marks.into_iter().unzip();
        let (start, found) = match self.section {
            Section::Start => (0, matcher.at_start(patterns.iter().copied(), input)),
            Section::Thought | Section::Text => matcher.search(&patterns, input),
        };
        self.writer
            .write(self.section, &text_of(&input[..start]), events);
        let found = match found {
            Match::Yes(found) => found,
            Match::No if self.section == Section::Start => {
                self.section = Section::Text;
                return Ok(Some(0));
            }
            Match::No | Match::Undecided => {
                if is_last || patterns.is_empty() {
                    self.writer.flush(self.section, events);
                }
                return Ok((start > 0).then_some(start));
            }
        };
        let length = found.length;
        match nexts[found.index] {
            Next::Section(section) => {
                self.writer
                    .mark(&text_of(&input[start..][..length]), events);
                self.section = section;
            }
            Next::Calls => {
                let mut context = Context {
                    syntax,
                    matcher,
                    events,
                };
                self.calls = Some(CallParser::start(found, &mut context));
            }
        }
        Ok(Some(start + length))
    }
}

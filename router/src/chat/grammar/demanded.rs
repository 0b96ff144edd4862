//! The grammar of a turn whose answer must fit a format, or be calls:
//!
//! ```text
//! start: (thought SPACE?)? answer
//! ```
//!
//! A model that is denied the prose it wants takes any way out. So it may think only once, and the
//! whitespace is the template's. With both tools and a format, a token that only one of the two grammars
//! allows decides between them, so they allow the same whitespace.

use super::Turn;
use super::calls::CallRules;
use super::patterns::{Phrase, spaces};
use crate::chat::syntax::{Pattern, Section};
use crate::grammar::Grammar;

const MAX_SPACE_AFTER_THOUGHT: usize = 4;

fn tight(pattern: &Pattern) -> Phrase<'_> {
    Phrase::new(pattern).after_space(0).exact()
}

impl Turn<'_> {
    pub(super) fn formatted(mut self, format: Grammar) -> Result<Grammar, String> {
        let syntax = &*self.expectation.syntax;
        let opens = Vec::from_iter(
            syntax
                .text_opens()
                .filter(|_| self.expectation.section != Section::Text),
        );
        let close = Some(&syntax.text.close).filter(|close| close.starts_with_token());
        if self.expectation.thought().is_none() && opens.is_empty() && close.is_none() {
            return Ok(format);
        }
        let mut answer = self.lark.embed(&format)?;
        if !opens.is_empty() {
            let opens = opens
                .into_iter()
                .map(|open| Phrase::new(open).expression(&mut self.lark));
            answer = format!("({})? {answer}", Vec::from_iter(opens).join(" | "));
        }
        if let Some(close) = close {
            answer += &format!(" ({})?", Phrase::new(close).expression(&mut self.lark));
        }
        Ok(self.after_any_thought(&answer, 0))
    }

    pub(super) fn calls(mut self, rules: &CallRules, is_beside_format: bool) -> Grammar {
        let syntax = &*self.expectation.syntax;
        let heads = Vec::from_iter(syntax.calls.first.iter().map(tight));
        let mut answer = rules.run(&syntax.calls, &heads, &mut self.lark);
        if self.expectation.section == Section::Text {
            let end_of_text = Phrase::new(&syntax.text_to_calls).expression(&mut self.lark);
            answer = format!("{end_of_text} {} {answer}", self.space(1));
        }
        let lead = if is_beside_format {
            0
        } else {
            self.expectation.space_before(&syntax.calls.first[0])
        };
        self.after_any_thought(&answer, lead)
    }

    /// `lead` is the most whitespace before an answer that follows no thought.
    fn after_any_thought(mut self, answer: &str, lead: usize) -> Grammar {
        let answer = self.lark.rule(answer.to_owned());
        let Some(marks) = self.expectation.thought() else {
            let start = format!("{} {answer}", self.space(lead));
            return self.lark.finish(&start);
        };
        let (rest, space) = (
            self.rest_of_thought(marks),
            self.space(MAX_SPACE_AFTER_THOUGHT),
        );
        let start = match self.expectation.section {
            Section::Thought => format!("{rest} {space} {answer}"),
            Section::Text => answer,
            Section::Start => {
                let [open, close] =
                    [&marks.open, &marks.close].map(|of| tight(of).expression(&mut self.lark));
                let before_thought = self.space(self.expectation.space_before(&marks.open));
                let thought = format!("({before_thought} {open} {rest} | {close}) {space}");
                format!("({thought} | {} \"\") {answer}", self.space(lead))
            }
        };
        self.lark.finish(&start)
    }

    /// An expression for up to `max` characters of whitespace.
    fn space(&mut self, max: usize) -> String {
        match max {
            0 => String::new(),
            _ => format!("{}?", self.lark.terminal(spaces(1, max))),
        }
    }
}

//! The part of a model's syntax that applies to one request.

use std::sync::Arc;

use super::prompt::ChatPrompt;
use super::syntax::{Marks, Pattern, Section, Syntax};
use super::tools::ToolConfig;
use crate::grammar::Grammar;

/// What the prompt and the request leave the model to write.
#[derive(Clone)]
pub struct Expectation {
    pub syntax: Arc<Syntax>,
    /// Where the prompt leaves off.
    pub section: Section,
    /// Whether the prompt ends in a mark, rather than in the middle of a section.
    pub follows_mark: bool,
    /// How much whitespace the prompt ends with.
    num_spaces: usize,
    may_think: bool,
    /// Whether the text has to fit a `response_format`. No mark is looked for inside such text.
    has_format: bool,
}

/// What a mark leads to.
#[derive(Clone, Copy)]
pub enum Next {
    Section(Section),
    Calls,
}

impl Expectation {
    pub fn new(
        syntax: &Arc<Syntax>,
        prompt: &ChatPrompt,
        tools: Option<&ToolConfig>,
        format: Option<&Grammar>,
    ) -> Self {
        // A regular expression that spells out the thought describes the whole output.
        let is_in_format = |marks: &Marks| matches!(format, Some(Grammar::Regex(regex)) if regex.contains(marks.close.to_string().trim()));
        let may_think = (syntax.thought.as_ref()).is_some_and(|marks| !is_in_format(marks));
        // Where no prose can come before a call, a continued message is over unless it has a mark.
        let ends_text = tools.is_some_and(|tools| !tools.allows_text || format.is_some())
            && syntax.text.open.is_empty();
        let (section, may_think) = match prompt.section {
            Section::Thought if !may_think => (Section::Start, false),
            Section::Text if ends_text => (Section::Start, false),
            section => (section, may_think),
        };
        Self {
            syntax: Arc::clone(syntax),
            section,
            follows_mark: prompt.follows_mark,
            num_spaces: prompt.input.text.len() - prompt.input.text.trim_end().len(),
            may_think,
            has_format: format.is_some(),
        }
    }

    pub fn thought(&self) -> Option<&Marks> {
        self.syntax.thought.as_ref().filter(|_| self.may_think)
    }

    /// How much of the template's whitespace before a turn's first mark is left to the model.
    pub fn space_before(&self, mark: &Pattern) -> usize {
        mark[0].space.len().saturating_sub(self.num_spaces)
    }

    /// The marks that count in a section. In [`Section::Start`], anything else begins the text.
    pub fn marks(&self, section: Section, has_tools: bool) -> Vec<(&Pattern, Next)> {
        let syntax = &*self.syntax;
        let [start, thought, text] =
            [Section::Start, Section::Thought, Section::Text].map(Next::Section);
        let mut marks = Vec::new();
        let opens_calls = match section {
            Section::Start => {
                // Some models skip a thought by writing only its end.
                let of_thought = self
                    .thought()
                    .map(|of| [(&of.open, thought), (&of.close, start)]);
                marks.extend(of_thought.into_iter().flatten());
                marks.extend(syntax.text_opens().map(|open| (open, text)));
                true
            }
            Section::Thought => {
                marks.extend(self.thought().map(|of| (&of.close, start)));
                false
            }
            Section::Text => {
                let is_token = |close: &&Pattern| close.starts_with_token() || !self.has_format;
                let closes = [&syntax.text.close, &syntax.text_to_calls].into_iter();
                marks.extend(closes.filter(is_token).map(|close| (close, start)));
                syntax.has_call_marker() && !self.has_format
            }
        };
        if opens_calls && has_tools {
            let variants = syntax
                .calls
                .variants
                .iter()
                .filter(|_| section == Section::Start && !self.has_format);
            marks.extend(
                syntax
                    .calls
                    .first
                    .iter()
                    .chain(variants)
                    .map(|of| (of, Next::Calls)),
            );
        }
        marks.retain(|(mark, _)| !mark.is_empty());
        marks
    }
}

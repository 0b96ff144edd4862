//! Turns a model's syntax into the grammar of its whole turn.
//!
//! The grammar leaves thoughts and prose free. It takes over only where the model has begun a call,
//! or where the request demands a call or a format.

mod calls;
mod patterns;

use super::expectation::Expectation;
use super::syntax::{Atom, Pattern, Section};
use super::tools::ToolConfig;
use crate::grammar::{Grammar, LarkBuilder, Schema};
use crate::text::Tokenizer;
use calls::CallRules;
pub use calls::in_tool;
use patterns::{ANY_TEXT, Phrase, SOME_TEXT, spaces};

/// The most whitespace before a mark. A model that is denied the prose it wants would write more.
const SPACE_IF_FORCED: usize = 4;
/// Where prose is allowed, the grammar has to recognize every mark that the parser does.
const SPACE_IF_FREE: usize = usize::MAX;

/// The tools that may be called, by name and schema, and the rules for calling them.
pub struct Tools<'a> {
    pub schemas: &'a [(&'a str, Schema)],
    pub config: &'a ToolConfig,
}

/// Returns `None` if the output is free.
pub fn turn_grammar(
    expectation: &Expectation,
    tools: Option<Tools>,
    format: Option<Grammar>,
    tokenizer: &Tokenizer,
) -> Result<Option<Grammar>, String> {
    let turn = |is_free| Turn {
        expectation,
        tokenizer,
        space: if is_free {
            SPACE_IF_FREE
        } else {
            SPACE_IF_FORCED
        },
        lark: LarkBuilder::default(),
    };
    Ok(Some(match (tools, format) {
        (None, None) => return Ok(None),
        (None, Some(format)) => turn(false).formatted(format)?,
        (Some(tools), _) if !tools.config.allows_text => turn(false).calls(&tools, false)?,
        (Some(tools), None) => turn(true).text_or_calls(&tools)?,
        (Some(tools), Some(format)) => Grammar::AnyOf(vec![
            turn(false).formatted(format)?,
            turn(false).calls(&tools, true)?,
        ]),
    }))
}

struct Turn<'a> {
    expectation: &'a Expectation,
    tokenizer: &'a Tokenizer,
    space: usize,
    lark: LarkBuilder,
}

impl<'a> Turn<'a> {
    fn mark(&self, pattern: &'a Pattern) -> Phrase<'a> {
        Phrase::new(pattern).spaced(self.space, 0)
    }

    fn formatted(mut self, format: Grammar) -> Result<Grammar, String> {
        let text = &self.expectation.syntax.text;
        if self.expectation.thought().is_none() && text.open.is_empty() && text.close.is_empty() {
            return Ok(format);
        }
        let mut answer = self.lark.embed(&format)?;
        if self.expectation.section != Section::Text && !text.open.is_empty() {
            answer = format!(
                "({})? {answer}",
                self.mark(&text.open).expression(&mut self.lark)
            );
        }
        if text.close.starts_with_token() {
            answer += &format!(
                " ({})?",
                Phrase::new(&text.close).expression(&mut self.lark)
            );
        }
        let answer = self.lark.rule(answer);
        let space = self.lark.terminal(spaces(1, SPACE_IF_FORCED));
        // Whitespace is allowed only after a thought, where the parser drops it.
        let start = match (self.thoughts(), self.expectation.section) {
            (None, _) => answer,
            (Some((thought, rest)), Section::Thought) => {
                format!("{rest} {thought}* {space}? {answer}")
            }
            (Some((thought, _)), _) => format!("({thought}+ {space}?)? {answer}"),
        };
        Ok(self.lark.finish(&start))
    }

    fn calls(mut self, tools: &Tools, has_variants: bool) -> Result<Grammar, String> {
        let calls = &self.expectation.syntax.calls;
        let rules = self.call_rules(tools)?;
        let before = match self.expectation.section {
            Section::Text => {
                Phrase::new(&self.expectation.syntax.text_to_calls).expression(&mut self.lark)
            }
            Section::Start | Section::Thought => self.before_answer(),
        };
        let variants = calls.variants.iter().filter(|_| has_variants);
        let head = |first| match before.is_empty() && !has_variants {
            true => Phrase::new(first),
            false => self.mark(first),
        };
        let heads = Vec::from_iter(calls.first.iter().chain(variants).map(head));
        let run = rules.run(calls, &heads, &mut self.lark);
        Ok(self.lark.finish(&format!("{before} {run}")))
    }

    fn text_or_calls(mut self, tools: &Tools) -> Result<Grammar, String> {
        let syntax = &*self.expectation.syntax;
        let rules = self.call_rules(tools)?;
        let heads = syntax.calls.first.iter().chain(&syntax.calls.variants);
        let heads = Vec::from_iter(heads.map(|head| self.mark(head)));
        let calls = (!syntax.has_call_marker()).then(|| {
            let run = rules.run(&syntax.calls, &heads, &mut self.lark);
            self.lark.rule(run)
        });
        let text = self.text(&rules, calls.as_deref(), "");
        if self.expectation.section == Section::Text {
            return Ok(self.lark.finish(&text));
        }
        // Text that has no opening mark must not begin like anything else.
        let text_opens = [&syntax.text.open, &syntax.preamble].map(|open| self.mark(open));
        let thought = (self.expectation.thought().into_iter()).flat_map(|of| [&of.open, &of.close]);
        let mut others = Vec::from_iter(thought.map(|mark| self.mark(mark)).chain(text_opens));
        for head in heads.iter().filter(|_| calls.is_some()) {
            others.extend(rules.names().map(|name| head.named(name)));
        }
        let others = Vec::from_iter(others.into_iter().filter_map(Phrase::as_text));
        let limit = match others.is_empty() {
            true => String::new(),
            false => format!("& ~({} {ANY_TEXT})", self.lark.terminal(others.join(" | "))),
        };
        let mut answers = vec![self.text(&rules, calls.as_deref(), &limit)];
        for open in text_opens.iter().filter(|open| !open.pattern.is_empty()) {
            answers.push(format!("{} {text}", open.expression(&mut self.lark)));
        }
        answers.extend(calls);
        let mut start = format!("{} ({})", self.before_answer(), answers.join(" | "));
        if let Some(unfinished) = self.unfinished_thought() {
            start += &format!(" | {unfinished}");
        }
        Ok(self.lark.finish(&start))
    }

    fn call_rules<'t>(&mut self, tools: &Tools<'t>) -> Result<CallRules<'t>, String> {
        let (calls, is_parallel) = (&self.expectation.syntax.calls, tools.config.allows_parallel);
        CallRules::new(calls, tools.schemas, is_parallel, &mut self.lark)
    }

    /// A rule for prose and all that may follow it. `calls` is the rule for calls without a marker.
    fn text(&mut self, rules: &CallRules, calls: Option<&str>, limit: &str) -> String {
        let (syntax, lark) = (&*self.expectation.syntax, &mut self.lark);
        let mut options = vec![format!(
            "{}?",
            lark.terminal(format!("{SOME_TEXT} {limit}"))
        )];
        for (close, then) in [(&syntax.text.close, None), (&syntax.text_to_calls, calls)] {
            if !close.is_empty() {
                let (text, rest) = Phrase::new(close)
                    .spaced(0, 2)
                    .after_text(ANY_TEXT, limit, lark);
                let then = then.map(|calls| format!("{calls}?")).unwrap_or_default();
                options.push(format!("{text} {} {then}", rest.expression(lark)));
            }
        }
        for first in syntax.calls.first.iter().filter(|_| calls.is_none()) {
            let (text, rest) = Phrase::new(first).after_text(ANY_TEXT, limit, lark);
            options.push(format!(
                "{text} {}",
                rules.run(&syntax.calls, &[rest], lark)
            ));
        }
        lark.rule(options.join(" | "))
    }

    /// An expression for the thoughts before the answer, which is empty if there can be none.
    fn before_answer(&mut self) -> String {
        match (self.thoughts(), self.expectation.section) {
            (None, _) => String::new(),
            (Some((thought, rest)), Section::Thought) => format!("{rest} {thought}*"),
            (Some((thought, _)), _) => format!("{thought}*"),
        }
    }

    /// Returns the rules for a whole thought, and for the rest of one that has been opened.
    fn thoughts(&mut self) -> Option<(String, String)> {
        let marks =
            (self.expectation.thought()).filter(|_| self.expectation.section != Section::Text)?;
        let body = self.thought_body(&marks.close);
        let (text, close) = Phrase::new(&marks.close).after_text(ANY_TEXT, "", &mut self.lark);
        let rest = format!("{body} {text} {}", close.expression(&mut self.lark));
        let rest = self.lark.rule(rest);
        let [open, close] = [&marks.open, &marks.close].map(|of| self.mark(of));
        let [open, close] = [open, close].map(|mark| mark.expression(&mut self.lark));
        Some((self.lark.rule(format!("{open} {rest} | {close}")), rest))
    }

    /// The model may end its turn inside a thought, if no answer is demanded.
    fn unfinished_thought(&mut self) -> Option<String> {
        let marks = self.expectation.thought()?;
        let open = match self.expectation.section {
            Section::Thought => String::new(),
            _ => self.mark(&marks.open).expression(&mut self.lark),
        };
        Some(format!(
            "{open} {} {SOME_TEXT}?",
            self.thought_body(&marks.close)
        ))
    }

    /// An expression for a thought up to its last special token. Any may be in it, such as the
    /// marker of a call that the model is only thinking about.
    fn thought_body(&self, close: &Pattern) -> String {
        let closing = close.iter().find_map(|piece| match piece.atom {
            Atom::Token(id, _) => Some(id),
            _ => None,
        });
        let is_free = |&id: &u32| Some(id) != closing && !self.tokenizer.eos_ids.contains(&id);
        let ids = self.tokenizer.special_ids().into_iter().filter(is_free);
        let ids = Vec::from_iter(ids);
        let range = |run: &[u32]| format!("{}-{}", run[0], run[run.len() - 1]);
        let ranges = Vec::from_iter(ids.chunk_by(|a, b| a + 1 == *b).map(range));
        match ranges.is_empty() {
            true => String::new(),
            false => format!("({SOME_TEXT}? <[{}]>)*", ranges.join(",")),
        }
    }
}

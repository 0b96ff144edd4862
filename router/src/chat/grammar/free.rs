//! The grammar of a turn in which the model may write prose, calls or both:
//!
//! ```text
//! start: (thought | OPEN? PROSE TEXT_TO_CALLS)* (OPEN? text | calls | unfinished_thought)
//! text:  PROSE? | PROSE? CLOSE | PROSE? calls
//! ```
//!
//! Most syntaxes have no `OPEN`, `CLOSE` or `TEXT_TO_CALLS`. Calls follow prose directly if they
//! have a marker, and otherwise come only where text would begin. This mirrors the marks that
//! [`Expectation::marks`](crate::chat::expectation::Expectation::marks) gives the parser.

use super::Turn;
use super::calls::CallRules;
use super::patterns::{ANY_TEXT, Padding, Phrase, SOME_TEXT, excluding};
use crate::chat::syntax::{Pattern, Section};
use crate::grammar::Grammar;

/// The parser skips any amount of whitespace before a mark, so the grammar has to as well.
fn spaced(pattern: &Pattern) -> Phrase<'_> {
    Phrase::new(pattern).after_space(usize::MAX)
}

impl Turn<'_> {
    pub(super) fn text_or_calls(mut self, rules: &CallRules) -> Grammar {
        let (syntax, thought) = (&*self.expectation.syntax, self.expectation.thought());
        let (mut parts, mut endings) = (Vec::new(), Vec::new());
        // Text that has no opening mark must not begin like any of these.
        let mut beginnings = Vec::new();

        let rest_of_thought =
            thought.map(|of| (self.rest_of_thought(of), self.unfinished_thought(of)));
        if let Some((marks, (rest, unfinished))) = thought.zip(rest_of_thought.as_ref()) {
            let phrases = [&marks.open, &marks.close].map(spaced);
            let [open, close] = phrases.map(|mark| mark.expression(&mut self.lark));
            parts.extend([format!("{open} {rest}"), close]);
            endings.push(format!("{open} {unfinished}"));
            beginnings.extend(phrases);
        }
        if !syntax.has_call_marker() {
            let heads = Vec::from_iter(
                syntax
                    .calls
                    .first
                    .iter()
                    .chain(&syntax.calls.variants)
                    .map(spaced),
            );
            endings.push(rules.run(&syntax.calls, &heads, &mut self.lark));
            beginnings.extend(
                heads
                    .iter()
                    .flat_map(|head| rules.names().map(|name| head.named(name))),
            );
        }
        let (text, closed_text) = (self.text(rules, None), self.closed_text(None));
        for open in syntax.text_opens().map(spaced) {
            beginnings.push(open);
            let open = open.expression(&mut self.lark);
            parts.extend(closed_text.iter().map(|text| format!("{open} {text}")));
            endings.push(format!("{open} {text}"));
        }
        let beginnings = Vec::from_iter(beginnings.into_iter().filter_map(Phrase::as_text));
        let excluded = (!beginnings.is_empty()).then(|| self.lark.terminal(beginnings.join(" | ")));
        parts.extend(self.closed_text(excluded.as_deref()));
        endings.push(self.text(rules, excluded.as_deref()));

        let parts = (!parts.is_empty()).then(|| format!("({})* ", parts.join(" | ")));
        let turn = (self.lark).rule(format!(
            "{}({})",
            parts.unwrap_or_default(),
            endings.join(" | ")
        ));
        let start = match (self.expectation.section, rest_of_thought, closed_text) {
            (Section::Thought, Some((rest, unfinished)), _) => {
                format!("{rest} {turn} | {unfinished}")
            }
            (Section::Text, _, Some(closed_text)) => format!("{text} | {closed_text} {turn}"),
            (Section::Text, _, None) => text,
            _ => turn,
        };
        self.lark.finish(&start)
    }

    /// A rule for prose that ends the turn, or that calls follow. It does not start with `excluded`.
    fn text(&mut self, rules: &CallRules, excluded: Option<&str>) -> String {
        let (syntax, lark) = (&*self.expectation.syntax, &mut self.lark);
        let mut options = vec![format!(
            "{}?",
            lark.terminal(excluding(SOME_TEXT, excluded))
        )];
        if !syntax.text.close.is_empty() {
            let close = Phrase::new(&syntax.text.close).padded(Padding::UpTo(1));
            let (prose, rest) = close.after_text(ANY_TEXT, excluded, lark);
            options.push(format!("{prose} {}", rest.expression(lark)));
        }
        for first in syntax
            .calls
            .first
            .iter()
            .filter(|_| syntax.has_call_marker())
        {
            let (prose, rest) = Phrase::new(first).after_text(ANY_TEXT, excluded, lark);
            options.push(format!(
                "{prose} {}",
                rules.run(&syntax.calls, &[rest], lark)
            ));
        }
        lark.rule(options.join(" | "))
    }

    /// An expression for prose as a message of its own, in a syntax that has such messages.
    fn closed_text(&mut self, excluded: Option<&str>) -> Option<String> {
        let close = Some(&self.expectation.syntax.text_to_calls).filter(|of| !of.is_empty())?;
        let (prose, rest) = Phrase::new(close).after_text(ANY_TEXT, excluded, &mut self.lark);
        Some(format!("{prose} {}", rest.expression(&mut self.lark)))
    }
}

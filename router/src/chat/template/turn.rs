//! Derives the marks around thoughts and text, and the token that ends a turn.

use serde_json::{Map, Value};

use super::calls;
use super::probe::{Probe, REPLY, assistant, result, string_argument, user_reply};
use crate::chat::Message;
use crate::chat::syntax::{self, CallSyntax, Hole, Marks, Pattern, Piece, Syntax};

/// Marks that models write although their templates never do, or only cut out of the history.
const COMMON_THOUGHT_MARKS: [(&str, &str); 4] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thinking>", "</thinking>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
];

/// The assistant's turns, without the header that the prompt supplies.
pub struct Turns<'a> {
    pub probe: &'a Probe<'a>,
    header: Pattern,
    /// What the generation prompt has after the header, with thinking on.
    prefill: Pattern,
}

/// Returns the syntax, and whether its calls are the model's own.
pub fn derive(
    probe: &Probe,
    prompt: &str,
    without_thinking: &Map<String, Value>,
) -> (Syntax, bool) {
    let turns = Turns::new(probe, without_thinking);
    let (thought, text_open) = turns.thought_and_text();
    let mut syntax = Syntax {
        thought,
        text: Marks {
            open: text_open,
            close: turns.text_tail().unwrap_or_default(),
        },
        text_variants: Vec::new(),
        text_to_calls: Pattern::default(),
        calls: syntax::plain_calls(probe.vocabulary),
        end_of_turn: Vec::new(),
    };
    // A model cannot write a call that has an EOS token inside.
    let is_possible = |calls: &CallSyntax| !calls.first[0].iter().any(|of| turns.is_eos(of));
    let written = calls::derive(&turns).filter(is_possible);
    let is_written = written.is_some();
    let native = written.or_else(|| syntax::taught_calls(probe.vocabulary, prompt));
    let is_native = native.is_some();
    if let Some(calls) = native {
        syntax.calls = calls;
    }
    if is_written {
        turns.strip_before_calls(&mut syntax);
        syntax.calls = syntax::with_bare_json_variants(syntax.calls, probe.vocabulary);
    }
    let text_tail = syntax.text.close.clone();
    turns.cut_text_tail(&mut syntax);
    if is_written {
        turns.cut_call_tail(&mut syntax, &text_tail);
    }
    (syntax, is_native)
}

impl<'a> Turns<'a> {
    /// The header is what every turn and every generation prompt starts with.
    fn new(probe: &'a Probe<'a>, without_thinking: &Map<String, Value>) -> Self {
        let answer = assistant(&[Hole::Text], &[]);
        let thinking = probe
            .generation_prompt(&probe.variables)
            .unwrap_or_default();
        let others = [
            probe.generation_prompt(without_thinking),
            probe.turn(std::slice::from_ref(&answer)),
            probe.turn(&[answer, user_reply()]),
            probe.turn(&[assistant(&[], &[string_argument()])]),
        ];
        // GLM switches thinking off by adding to the question, so that prompt has no such header.
        let others = others
            .iter()
            .flatten()
            .filter(|other| other.first() == thinking.first());
        let header = others.fold(thinking.clone(), |header, other| {
            header.common_prefix(other)
        });
        Self {
            probe,
            prefill: thinking.after(&header),
            header,
        }
    }

    pub fn parse(&self, turn_text: &str) -> Pattern {
        self.probe.vocabulary.parse(turn_text).after(&self.header)
    }

    pub fn turn(&self, messages: &[Message]) -> Option<Pattern> {
        Some(self.parse(&self.probe.turn_text(messages)?))
    }

    fn is_eos(&self, piece: &Piece) -> bool {
        let vocabulary = self.probe.vocabulary;
        (vocabulary.id(piece)).is_some_and(|id| vocabulary.0.eos_ids.contains(&id))
    }

    /// Returns the marks of a thought, and the opening mark of text.
    fn thought_and_text(&self) -> (Option<Marks>, Pattern) {
        let answer = self.turn(&[assistant(&[Hole::Text], &[])]);
        let (before_text, _) = answer
            .and_then(|turn| turn.split_once(Hole::Text))
            .unwrap_or_default();
        let Some(mut marks) = self.written_thought().or_else(|| self.common_thought()) else {
            return (None, before_text);
        };
        // A turn without a thought may still have both of its marks, or one.
        let text_open = before_text.after(&marks.open).after(&marks.close);
        if let Some(close) = marks.close.strip_suffix(&*text_open) {
            marks.close = close.into();
        }
        (Some(marks), text_open)
    }

    /// The closing mark includes whatever opens the text after it.
    fn written_thought(&self) -> Option<Marks> {
        let split = |message| self.turn(&[message])?.split_once(Hole::Thought);
        let (open, close) = match split(assistant(&[Hole::Thought, Hole::Text], &[])) {
            Some((open, rest)) => (open, rest.split_once(Hole::Text)?.0),
            None => {
                let (open, rest) = split(assistant(&[Hole::Thought], &[string_argument()]))?;
                (open, rest.get(..1)?.into())
            }
        };
        // If every turn and prompt opens a thought, the opening mark has become part of the header.
        let is_opening = |last: &&Piece| last.is_marker() && last.text().contains("think");
        let of_header = Pattern(Vec::from_iter(
            self.header.last().filter(is_opening).cloned(),
        ));
        let open = [open, self.prefill.clone(), of_header]
            .into_iter()
            .find(|open| !open.is_empty())?;
        close.starts_with_marker().then_some(Marks { open, close })
    }

    fn common_thought(&self) -> Option<Marks> {
        let vocabulary = self.probe.vocabulary;
        let source = self.probe.template.source();
        let (open, close) = COMMON_THOUGHT_MARKS.into_iter().find(|(open, close)| {
            source.contains(open) || source.contains(close) || vocabulary.0.has_token(close)
        })?;
        Some(Marks {
            open: vocabulary.parse(open),
            close: vocabulary.parse(&format!("\n{close}")),
        })
    }

    /// What follows an answer's text, whether or not the conversation goes on. If nothing does, the
    /// turn ends where the user's begins.
    fn text_tail(&self) -> Option<Pattern> {
        let answer = assistant(&[Hole::Text], &[]);
        let tail = |messages: &[Message]| Some(self.turn(messages)?.split_once(Hole::Text)?.1);
        let last = tail(std::slice::from_ref(&answer))?;
        let Some(followed) = tail(&[answer, user_reply()]) else {
            return Some(last);
        };
        Some(match last.common_prefix(&followed) {
            shared if !shared.is_empty() => shared,
            _ if !last.is_empty() => last,
            _ => self.leading_token(&followed),
        })
    }

    fn leading_token(&self, pieces: &[Piece]) -> Pattern {
        let is_token = |piece: &&Piece| self.probe.vocabulary.id(piece).is_some();
        Pattern(Vec::from_iter(pieces.first().filter(is_token).cloned()))
    }

    /// Removes the empty thought and the empty text that a template may write before calls.
    fn strip_before_calls(&self, syntax: &mut Syntax) {
        let thought = syntax.thought.clone().unwrap_or_default();
        let strip = |first: &Pattern| first.after(&thought.open).after(&thought.close);
        let mut first = Vec::from_iter(syntax.calls.first.iter().map(strip));
        if !syntax.text.open.is_empty() {
            let both = self.turn(&[assistant(&[Hole::Text], &[string_argument()])]);
            let (preamble, after_text) =
                (both.and_then(|turn| turn.split_once(Hole::Text))).unwrap_or_default();
            if strip(&preamble) != syntax.text.open && strip(&preamble) != thought.open {
                syntax.text_variants.push(strip(&preamble));
            }
            // Where a turn is several messages, text ends as a thought does.
            let starts_calls = |&at: &usize| after_text[at..].starts_with(&first[0][..1]);
            syntax.text_to_calls = match (0..after_text.len()).find(starts_calls) {
                Some(at) if thought.close.is_empty() || !after_text.starts_with(&thought.close) => {
                    after_text[..at].into()
                }
                _ => thought.close.clone(),
            };
            let empty_text = syntax.text.open.then(&syntax.text_to_calls);
            first = first.iter().map(|of| of.after(&empty_text)).collect();
        }
        syntax.calls.first = first;
    }

    /// The turn ends at the first token after the text that has no other use in the syntax.
    fn cut_text_tail(&self, syntax: &mut Syntax) {
        let thought = syntax.thought.iter().flat_map(|of| [&of.open, &of.close]);
        let elsewhere = Vec::from_iter(
            (thought.chain([&syntax.text.open, &syntax.text_to_calls]))
                .chain(syntax.calls.first.iter().chain(&syntax.calls.next)),
        );
        let is_end = |piece: &Piece| {
            self.is_eos(piece) || !elsewhere.iter().any(|pattern| pattern.contains(piece))
        };
        let id = |piece| self.probe.vocabulary.id(piece).filter(|_| is_end(piece));
        let tail = &syntax.text.close;
        let end = tail.iter().position(|piece| id(piece).is_some());
        let end_id = end.and_then(|at| id(&tail[at]));
        let close = Pattern::from(&tail[..end.unwrap_or(tail.len())]);
        syntax.end_of_turn.extend(end_id);
        // Plain words after the text are the next turn's header, which the model may mean as text.
        syntax.text.close = Some(close)
            .filter(Pattern::starts_with_marker)
            .unwrap_or_default();
    }

    /// Cuts `last` at the end of the turn, which may have a token of its own after calls.
    fn cut_call_tail(&self, syntax: &mut Syntax, text_tail: &Pattern) {
        let id = |piece: &Piece| self.probe.vocabulary.id(piece);
        let is_inside_calls =
            |piece: &Piece| syntax.calls.next.iter().any(|next| next.contains(piece));
        let is_end = |piece: &Piece| {
            let is_shared = text_tail.contains(piece) && !is_inside_calls(piece);
            self.is_eos(piece) || (is_shared && id(piece).is_some())
        };
        let whole = syntax.calls.last.last().cloned().unwrap_or_default();

        let end = match (whole.iter().find(|piece| is_end(piece)), whole.last()) {
            (Some(end), _) => Some(end.clone()),
            (None, Some(last)) if id(last).is_some() && !is_inside_calls(last) => {
                Some(last.clone())
            }
            _ => self.token_before_result(),
        };
        for last in &mut syntax.calls.last {
            let at = last.iter().position(|piece| Some(piece) == end.as_ref());
            last.0.truncate(at.unwrap_or(last.len()));
        }
        syntax.end_of_turn.extend(end.as_ref().and_then(id));
        syntax.end_of_turn.dedup();
        syntax.calls.num_trailing_spaces = end.map_or(0, |end| end.space.len());
        // An end of turn that is spelled out is optional, since the model may write EOS instead.
        let shorter = syntax.calls.last[0].strip_suffix(&*syntax.text.close);
        if let Some(shorter) = shorter.filter(|_| !syntax.text.close.is_empty()) {
            syntax.calls.last.insert(0, shorter.into());
        }
    }

    /// GLM's turns have no end: the model stops by beginning the result's turn.
    fn token_before_result(&self) -> Option<Piece> {
        let call = assistant(&[], &[string_argument()]);
        let alone = self.turn(std::slice::from_ref(&call))?;
        let text = self.probe.turn_text(&[call, result()])?;
        let answered = self.parse(text.split_once(REPLY)?.0);
        let header = answered.strip_prefix(&*alone)?;
        self.leading_token(header).first().cloned()
    }
}

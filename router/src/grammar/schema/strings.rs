//! Constraints on a string's text, before it is quoted and escaped.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use regex_syntax::hir::{Capture, Dot, Hir, HirKind, Look, Repetition};

use super::shape::Count;
use crate::grammar::errors::describe;

/// Lexer steps to find out whether any text fits.
const MAX_SEARCH_STEPS: u64 = 10_000;

/// The default is any string.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Strings {
    pub patterns: Vec<Pattern>,
    pub length: Count,
}

impl Strings {
    pub fn matching(patterns: Vec<Pattern>) -> Self {
        Self {
            patterns,
            length: Count::default(),
        }
    }

    pub fn and(mut self, other: &Self) -> Self {
        for pattern in &other.patterns {
            if !self.patterns.contains(pattern) {
                self.patterns.push(pattern.clone());
            }
        }
        self.length = self.length.and(other.length);
        self
    }

    /// A text fits if it matches each of these as a whole.
    pub fn regexes(&self) -> Vec<String> {
        let mut regexes = Vec::from_iter(
            self.patterns
                .iter()
                .map(|pattern| pattern.regex().to_owned()),
        );
        if self.length != Count::default() {
            let max = self.length.max.map(|max| max.to_string());
            regexes.push(format!(
                "(?s:.{{{},{}}})",
                self.length.min,
                max.unwrap_or_default()
            ));
        } else if regexes.is_empty() {
            regexes.push("(?s:.*)".to_owned());
        }
        regexes
    }

    /// An automaton for the texts that fit, apart from those that `except` matches.
    pub fn compile(&self, except: Vec<RegexAst>) -> Result<Regex, String> {
        let mut parts = Vec::from_iter(self.regexes().into_iter().map(RegexAst::Regex));
        parts.push(RegexAst::Not(Box::new(RegexAst::Or(except))));
        let mut builder = RegexBuilder::new();
        let regex = builder.mk(&RegexAst::And(parts)).map_err(describe)?;
        (builder.into_regex_limited(regex, MAX_SEARCH_STEPS))
            .map_err(|_| "a string's patterns and lengths are too complex together".to_owned())
    }
}

/// A `pattern`, rewritten to match a whole text. It has no anchors or other assertions.
#[derive(Clone)]
pub struct Pattern(Arc<(Hir, String)>);

impl Pattern {
    pub fn parse(pattern: &str) -> Result<Self, String> {
        // The rewrite below can double the depth, and llguidance's limit is 250.
        let mut parser = regex_syntax::ParserBuilder::new().nest_limit(120).build();
        // In JSON Schema's patterns, `\d` and `\w` are ASCII.
        let hir = (parser.parse(&regex_to_lark(pattern, "dw"))).map_err(describe)?;
        let hir = match_whole(&hir, Edge::Open, Edge::Open)?;
        let regex = hir.to_string();
        Ok(Self(Arc::new((hir, regex))))
    }

    pub fn hir(&self) -> &Hir {
        &self.0.0
    }

    pub fn regex(&self) -> &str {
        &self.0.1
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.regex() == other.regex()
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.regex().hash(state);
    }
}

/// What lies beyond one end of a part of a pattern.
#[derive(Clone, Copy, PartialEq)]
enum Edge {
    /// The pattern ends, and any text may be there.
    Open,
    /// The text ends.
    Anchored,
    /// More of the pattern.
    Inner,
}

/// A pattern may match anywhere in a text, so this adds `.*` at each end that has no anchor.
fn match_whole(hir: &Hir, mut start: Edge, mut end: Edge) -> Result<Hir, String> {
    let mut parts = match hir.kind() {
        HirKind::Concat(parts) => &parts[..],
        _ => std::slice::from_ref(hir),
    };
    while let [first, rest @ ..] = parts
        && start != Edge::Inner
        && *first.kind() == HirKind::Look(Look::Start)
    {
        (parts, start) = (rest, Edge::Anchored);
    }
    while let [rest @ .., last] = parts
        && end != Edge::Inner
        && *last.kind() == HirKind::Look(Look::End)
    {
        (parts, end) = (rest, Edge::Anchored);
    }
    let padding = |edge| match edge {
        Edge::Open => Hir::repetition(Repetition {
            min: 0,
            max: None,
            greedy: true,
            sub: Box::new(Hir::dot(Dot::AnyChar)),
        }),
        _ => Hir::empty(),
    };
    let rewrite = |(index, part): (usize, &Hir)| {
        let start = if index == 0 { start } else { Edge::Inner };
        let end = if index + 1 == parts.len() {
            end
        } else {
            Edge::Inner
        };
        let has_anchors = !part.properties().look_set().is_empty();
        let within = |start, end| match part.kind() {
            HirKind::Capture(group) => match_whole(&group.sub, start, end),
            HirKind::Alternation(options) => {
                let options = options.iter().map(|option| match_whole(option, start, end));
                Ok(Hir::alternation(options.collect::<Result<_, _>>()?))
            }
            HirKind::Repetition(repetition) => {
                // Without a group, `(a+)?` would be printed as `a+?`.
                let sub = Box::new(match_whole(&repetition.sub, Edge::Inner, Edge::Inner)?);
                let group = Hir::capture(Capture {
                    index: 1,
                    name: None,
                    sub,
                });
                Ok(Hir::repetition(repetition.with(group)))
            }
            HirKind::Look(_) => Err("a pattern cannot have word boundaries, or `^` or `$` \
                                     anywhere but at its ends"
                .to_owned()),
            _ => Ok(part.clone()),
        };
        match has_anchors {
            true => within(start, end),
            false => Ok(Hir::concat(vec![
                padding(start),
                within(Edge::Inner, Edge::Inner)?,
                padding(end),
            ])),
        }
    };
    match parts {
        [] => Ok(Hir::concat(vec![padding(start), padding(end)])),
        _ => (parts
            .iter()
            .enumerate()
            .map(rewrite)
            .collect::<Result<_, _>>())
        .map(Hir::concat),
    }
}

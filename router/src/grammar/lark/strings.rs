//! Strings and keys in each notation.

use std::collections::HashMap;

use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind};

use super::escapes::{Quoting, class, is_plain, spellings};
use super::{LarkBuilder, Notation, Quote, literal, regex, repeat};
use crate::grammar::schema::{Constant, Count, Pattern, Shape, Strings};

/// The keys that need no quotes in Gemma's notation.
const BARE_KEY: &str = r#"[^\s:,{}\[\]<"']([^\n:,{}\[\]<"']*[^\s:,{}\[\]<"'])?"#;

/// Python keeps the backslash before a character that it gives no meaning, as in `'\d+'`.
const UNKNOWN_ESCAPE: &str = r#"\\[^"'\\\/bfnrtuxU\x00-\x1f]"#;

/// A set of texts.
pub enum Texts<'a> {
    Literals(Vec<&'a str>),
    /// What fits the constraints, and is none of these names and matches none of these patterns.
    Except(&'a Strings, &'a [&'a str], &'a [&'a Pattern]),
}

/// A terminal expression for the unquoted text of the strings among these shapes.
pub fn raw_text<'a>(shapes: impl Iterator<Item = &'a Shape>) -> Option<String> {
    let mut options = Vec::new();
    for shape in shapes {
        match shape {
            Shape::String(strings) if *strings == Strings::default() => {
                return Some(regex("(?s:.*)"));
            }
            Shape::String(strings) => options.push(Texts::Except(strings, &[], &[]).raw()),
            Shape::Constants(values) => {
                options.extend(values.iter().filter_map(Constant::as_str).map(literal))
            }
            _ => {}
        }
    }
    (!options.is_empty()).then(|| format!("({})", options.join(" | ")))
}

impl Texts<'_> {
    fn raw(&self) -> String {
        match self {
            Self::Literals(texts) => Vec::from_iter(texts.iter().copied().map(literal)).join(" | "),
            Self::Except(strings, names, patterns) => {
                let allowed = Vec::from_iter(strings.regexes().iter().map(|text| regex(text)));
                let names = names.iter().copied().map(literal);
                let patterns = patterns.iter().map(|pattern| regex(pattern.regex()));
                match &Vec::from_iter(names.chain(patterns))[..] {
                    [] => allowed.join(" & "),
                    excluded => format!("{} & ~({})", allowed.join(" & "), excluded.join(" | ")),
                }
            }
        }
    }
}

/// The terminals for sets of characters, which are costly to work out.
pub type CharacterCache = HashMap<(Quoting, Vec<(char, char)>), String>;

/// Writes the strings of one notation.
pub struct StringWriter<'a> {
    pub builder: &'a mut LarkBuilder,
    pub notation: &'a Notation,
}

impl StringWriter<'_> {
    /// A rule for the texts with their quotes.
    pub fn string(&mut self, texts: &Texts) -> String {
        let quotings = match self.notation {
            Notation::Json => &[Quoting::Json][..],
            Notation::Python => &[
                Quoting::Python { quote: '"' },
                Quoting::Python { quote: '\'' },
            ],
            Notation::Gemma {
                quote: Quote::Token(id),
            } => {
                let quote = self.builder.rule(format!("<[{id}]>"));
                let text = self.builder.lexeme(texts.raw());
                return self.builder.rule(format!("{quote} {text} {quote}"));
            }
            Notation::Gemma {
                quote: Quote::Text(quote),
            } => {
                // `~""` is one or more bytes, so nothing can follow the first closing quote.
                let (quote, text) = (literal(quote), texts.raw());
                return (self.builder).lexeme(format!(
                    r#"{quote} (({text}) {quote} & ~(/(?s:.*)/ {quote} ~""))"#
                ));
            }
        };
        let options = quotings.iter().map(|&quoting| self.escaped(texts, quoting));
        let body = Vec::from_iter(options).join(" | ");
        self.builder.lexeme(body)
    }

    pub fn key(&mut self, texts: &Texts) -> String {
        let quoted = self.string(texts);
        let Notation::Gemma { .. } = self.notation else {
            return quoted;
        };
        let bare_key = self.builder.terminal(regex(BARE_KEY));
        let bare = self
            .builder
            .lexeme(format!("({}) & {bare_key}", texts.raw()));
        self.builder.rule(format!("{bare} | {quoted}"))
    }

    /// llguidance skips most of the vocabulary in a lexeme of the form `"CHAR*" & ~("a" | "b")`.
    fn escaped(&mut self, texts: &Texts, quoting: Quoting) -> String {
        let quote = literal(&quoting.quote().to_string());
        let quoted = |options: Vec<String>, operator| {
            format!("{quote} ({}) {quote}", options.join(operator))
        };
        let mut speller = Speller {
            writer: self,
            quoting,
            escapes_plain: false,
        };
        let (strings, names, patterns) = match texts {
            Texts::Literals(texts) => {
                return quoted(texts.iter().map(|text| speller.text(text)).collect(), " | ");
            }
            Texts::Except(strings, names, patterns) => (strings, names, patterns),
        };
        let mut allowed = Vec::from_iter(
            strings
                .patterns
                .iter()
                .map(|pattern| speller.regex(pattern.hir())),
        );
        if allowed.is_empty() || strings.length != Count::default() {
            let mut character = speller.character(&class(&[('\0', char::MAX)]));
            if quoting != Quoting::Json
                && **strings == Strings::default()
                && names.is_empty()
                && patterns.is_empty()
            {
                character = format!("({character} | /{UNKNOWN_ESCAPE}/)");
            }
            allowed.push(repeat(&character, strings.length));
        }
        // A key must not get around its own schema by an unusual spelling.
        speller.escapes_plain = true;
        let mut excluded = Vec::from_iter(names.iter().map(|name| speller.text(name)));
        excluded.extend(patterns.iter().map(|pattern| speller.regex(pattern.hir())));
        match excluded.is_empty() {
            true => quoted(allowed, " & "),
            false => format!(
                "{} & ~({})",
                quoted(allowed, " & "),
                quoted(excluded, " | ")
            ),
        }
    }
}

/// Turns texts into terminal expressions for how they are written between quotes.
struct Speller<'a, 'b> {
    writer: &'a mut StringWriter<'b>,
    quoting: Quoting,
    /// Whether there are escapes even where only plain characters fit.
    escapes_plain: bool,
}

impl Speller<'_, '_> {
    fn text(&mut self, mut text: &str) -> String {
        let mut parts = Vec::new();
        while let Some((index, character)) = text
            .char_indices()
            .find(|&(_, character)| self.escapes_plain || !is_plain(character))
        {
            parts.extend((index > 0).then(|| literal(&text[..index])));
            parts.push(self.character(&class(&[(character, character)])));
            text = &text[index + character.len_utf8()..];
        }
        parts.extend((!text.is_empty() || parts.is_empty()).then(|| literal(text)));
        parts.join(" ")
    }

    fn character(&mut self, characters: &ClassUnicode) -> String {
        let ranges = Vec::from_iter(characters.iter().map(|range| (range.start(), range.end())));
        let builder = &mut *self.writer.builder;
        if !self.escapes_plain
            && ranges
                .iter()
                .all(|&(first, last)| (first..=last).all(is_plain))
        {
            return builder.terminal(regex(
                &Hir::class(Class::Unicode(characters.clone())).to_string(),
            ));
        }
        let key = (self.quoting, ranges);
        if let Some(terminal) = builder.characters.get(&key) {
            return terminal.clone();
        }
        let terminal = builder.terminal(regex(&spellings(characters, self.quoting)));
        builder.characters.insert(key, terminal.clone());
        terminal
    }

    /// Groups become terminals, because Lark allows few levels of parentheses.
    fn regex(&mut self, hir: &Hir) -> String {
        let mut parts = |parts: &[Hir]| Vec::from_iter(parts.iter().map(|part| self.regex(part)));
        let body = match hir.kind() {
            HirKind::Empty | HirKind::Look(_) => literal(""),
            HirKind::Concat(sequence) => parts(sequence).join(" "),
            HirKind::Alternation(options) => parts(options).join(" | "),
            HirKind::Literal(text) => self.text(&String::from_utf8_lossy(&text.0)),
            HirKind::Capture(group) => return self.regex(&group.sub),
            HirKind::Class(Class::Unicode(characters)) => return self.character(characters),
            HirKind::Class(Class::Bytes(ascii)) => {
                return self
                    .character(&ascii.to_unicode_class().unwrap_or_else(ClassUnicode::empty));
            }
            HirKind::Repetition(repetition) => {
                // Lark counts in 31 bits, and no output is this long.
                let clamp = |count: u32| count.min(1 << 30) as usize;
                let count = Count {
                    min: clamp(repetition.min),
                    max: repetition.max.map(clamp),
                };
                repeat(&self.regex(&repetition.sub), count)
            }
        };
        self.writer.builder.terminal(body)
    }
}

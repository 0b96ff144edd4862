//! The grammar of a run of calls.

use super::patterns::{ANY_TEXT, Name, Padding, Phrase};

use crate::chat::syntax::{Arguments, Atom, CallSyntax, KEY, Pattern, Tags};
use crate::error::ValidationError;
use crate::grammar::{LarkBuilder, Notation, Quote, Schema, literal};

/// The rules of one request's calls, apart from their beginning.
pub struct CallRules<'a> {
    /// Each tool's name, and the rule for its arguments.
    tools: Vec<(&'a str, String)>,
    /// What follows the first call's arguments.
    rest: String,
}

impl<'a> CallRules<'a> {
    pub fn new(
        syntax: &CallSyntax,
        tools: &[(&'a str, Schema)],
        allows_parallel: bool,
        lark: &mut LarkBuilder,
    ) -> Result<Self, ValidationError> {
        let mut rules = Self {
            tools: Vec::new(),
            rest: String::new(),
        };
        for (name, schema) in tools {
            let arguments = lark.within_limits(schema, |lark, schema| {
                arguments_rule(&syntax.arguments, schema, lark)
            });
            let arguments = arguments.map_err(|cause| in_tool(name, cause))?;
            rules.tools.push((name, arguments));
        }

        if allows_parallel && !syntax.next.is_empty() {
            let next = Vec::from_iter(syntax.next.iter().map(Phrase::new));
            rules.rest = format!("{}* ", rules.call(syntax, &next, lark));
        }
        // One line break may lead to another call too, so it must not commit the model to that.
        let padding = Padding::UpTo(syntax.num_trailing_spaces.max(1));
        let last = |last| Phrase::new(last).padded(padding).expression(lark);
        let last = Vec::from_iter(syntax.last.iter().map(last));
        rules.rest += &format!("({})", last.join(" | "));
        Ok(rules)
    }

    pub fn names(&self) -> impl Iterator<Item = Name<'a>> {
        self.tools.iter().map(|&(name, _)| Name::Literal(name))
    }

    /// All the calls, of which the first begins with any of `heads`.
    pub fn run(&self, syntax: &CallSyntax, heads: &[Phrase], lark: &mut LarkBuilder) -> String {
        format!("{} {}", self.call(syntax, heads, lark), self.rest)
    }

    fn call(&self, syntax: &CallSyntax, heads: &[Phrase], lark: &mut LarkBuilder) -> String {
        let mut calls = Vec::new();
        for (name, arguments) in &self.tools {
            let head = |head: &Phrase| {
                let after = usize::from(matches!(syntax.arguments, Arguments::Json));
                (head.named(Name::Literal(name)).padded(Padding::UpTo(after))).expression(lark)
            };
            let heads = Vec::from_iter(heads.iter().map(head));
            calls.push(format!("({}) {arguments}", heads.join(" | ")));
        }
        lark.rule(calls.join(" | "))
    }
}

pub fn in_tool(name: &str, cause: String) -> ValidationError {
    let tool = name.to_owned();
    ValidationError::ToolSchema { tool, cause }
}

fn arguments_rule(
    syntax: &Arguments,
    schema: &Schema,
    lark: &mut LarkBuilder,
) -> Result<String, String> {
    let separator = match syntax {
        Arguments::Json => return lark.value(schema, &Notation::Json),
        Arguments::Tagged { separator, .. } | Arguments::Literals { separator, .. } => separator,
    };
    let properties = schema.properties();
    let mut members = Vec::new();
    for (key, schema, is_required) in &properties {
        members.push((
            field(syntax, Name::Literal(key), schema, lark)?,
            *is_required,
        ));
    }
    let listed = properties
        .iter()
        .map(|(key, ..)| format!(" & ~{}", literal(key)));
    let other_keys = format!("(/{KEY}/{})", String::from_iter(listed));
    let other = (schema.other_properties())
        .map(|schema| field(syntax, Name::Matching(&other_keys), &schema, lark))
        .transpose()?;
    let separator = Phrase::new(separator).expression(lark);
    Ok(lark.any_order(&members, other.as_deref(), &separator))
}

/// The rule for one argument with its key.
fn field(
    syntax: &Arguments,
    key: Name,
    schema: &Schema,
    lark: &mut LarkBuilder,
) -> Result<String, String> {
    // The padding is part of the opening lexeme, so that the lexemes of all values start together.
    let open = |pattern: &Pattern, padding: Padding, lark: &mut LarkBuilder| {
        (Phrase::new(pattern).named(key).padded(padding)).expression(lark)
    };
    let body = match syntax {
        Arguments::Literals { key, quote, .. } => {
            let notation = match quote.as_ref().map(|quote| (&quote.atom, quote.text())) {
                None => Notation::Python,
                Some((&Atom::Token(id, _), _)) => Notation::Gemma {
                    quote: Quote::Token(id),
                },
                Some((_, text)) => Notation::Gemma {
                    quote: Quote::Text(text.to_owned()),
                },
            };
            format!(
                "{} {}",
                open(key, Padding::UpTo(1), lark),
                lark.value(schema, &notation)?
            )
        }
        Arguments::Tagged {
            strings, others, ..
        } => {
            let mut forms = Vec::new();
            let raw = schema.raw_strings();
            for (tags, raw) in strings.iter().zip(raw.iter().cycle()) {
                forms.push(format!(
                    "{} {}",
                    open(&tags.open, Padding::Exactly(&tags.padding), lark),
                    raw_string(raw, tags, lark)
                ));
            }
            // Where any text is a string, the parser tells the other types apart.
            let is_covered = raw.as_deref() == Some(ANY_TEXT) && strings[0].open == others.open;
            if let Some(schema) = schema.without_strings().filter(|_| !is_covered) {
                let value = lark.value(&schema, &Notation::Python)?;
                let close = Phrase::new(&others.close).expression(lark);
                forms.push(format!(
                    "{} {value} {close}",
                    open(&others.open, Padding::Exactly(&others.padding), lark)
                ));
            }
            forms.join(" | ")
        }
        Arguments::Json => unreachable!("JSON is one value"),
    };
    Ok(lark.rule(body))
}

/// A string's text and its closing tag. `raw` is a terminal's expression.
fn raw_string(raw: &str, tags: &Tags, lark: &mut LarkBuilder) -> String {
    let close = Phrase::new(&tags.close);
    let text = match close.trigger() {
        _ if raw == ANY_TEXT => raw.to_owned(),
        (trigger, count) => {
            // The parser ends the string at the first closing tag, so it must not contain one.
            let is_tag = count > 0 && tags.close[count - 1].is_marker();
            let limit = is_tag.then(|| format!(" & ~({ANY_TEXT} {trigger} {ANY_TEXT})"));
            let raw = lark.terminal(format!("({raw}){}", limit.unwrap_or_default()));
            // The parser takes the padding off, so it cannot count as part of the string.
            match tags.close[0].space.as_str() {
                "" => raw,
                padding => {
                    let padding = literal(padding);
                    format!("({raw} {padding} | {raw} & ~({ANY_TEXT} {padding}))")
                }
            }
        }
    };
    let (text, rest) = close.after_text(&text, None, lark);
    format!("{text} {}", rest.expression(lark))
}

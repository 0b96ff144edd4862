//! Values as Python prints them: `str` and `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value};

use super::error::invalid;

/// The longest prompt that a template may render: about two million tokens.
pub const MAX_OUTPUT_BYTES: usize = 8 * 1024 * 1024;
/// This is deeper than a request's JSON can nest, so only a template's own values reach it.
const MAX_DEPTH: usize = 160;

pub fn to_str(state: &State, value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => {
            Printer::new(Dialect::Python).print(state, value)
        }
        _ => Ok(value.to_string()),
    }
}

/// transformers' `tojson`: unlike Jinja's, it escapes no HTML and keeps the order of keys.
pub fn to_json(state: &State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&args)?;
    let argument = |position: usize, name| -> Result<Value, Error> {
        let given = named.get::<Option<Value>>(name)?;
        let given = given.or_else(|| positional.get(position).cloned());
        Ok(given.unwrap_or(().into()))
    };
    let mut printer = Printer::new(Dialect::Json {
        ascii_only: argument(0, "ensure_ascii")?.is_true(),
    });
    let indent = argument(1, "indent")?;
    if !indent.is_none() {
        printer.item_separator = ",".to_owned();
        printer.indent = Some(match indent.as_str() {
            Some(text) => text.to_owned(),
            None => " ".repeat(i16::try_from(indent)?.max(0) as usize),
        });
    }
    let separators = argument(2, "separators")?;
    if !separators.is_none() {
        printer.item_separator = separators.get_item_by_index(0)?.to_string();
        printer.key_separator = separators.get_item_by_index(1)?.to_string();
    }
    printer.sort_keys = argument(3, "sort_keys")?.is_true();
    named.assert_all_used()?;
    printer.print(state, value)
}

/// `json.dumps` with its default spacing.
pub fn dumps(value: &impl serde::Serialize) -> Result<String, Error> {
    let mut printer = Printer::new(Dialect::Json { ascii_only: false });
    printer.value(&minijinja::value::Serde(value).into(), 0)?;
    Ok(printer.text)
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Python,
    Json { ascii_only: bool },
}

struct Printer {
    dialect: Dialect,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    text: String,
}

impl Printer {
    fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            indent: None,
            item_separator: ", ".to_owned(),
            key_separator: ": ".to_owned(),
            sort_keys: false,
            text: String::new(),
        }
    }

    fn print(mut self, state: &State, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        state.consume_fuel(self.text.len() as u64 / 8)?;
        Ok(self.text)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_OUTPUT_BYTES {
            return Err(invalid("a value is too large or too deep to print"));
        }
        match (value.kind(), self.dialect) {
            (ValueKind::Number, _) if value.is_integer() => write!(self.text, "{value}")?,
            (ValueKind::Number, _) => self.text += &float(f64::try_from(value.clone())?),
            (ValueKind::Map, _) => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys, depth, |printer, key| {
                    match printer.dialect {
                        Dialect::Python => printer.value(&key, depth + 1)?,
                        Dialect::Json { .. } => printer.value(&json_key(&key), depth + 1)?,
                    }
                    printer.text += &printer.key_separator;
                    printer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            (_, Dialect::Python) if value.is_tuple() => write!(self.text, "{value:?}")?,
            (ValueKind::Seq | ValueKind::Iterable, _) => {
                self.container(['[', ']'], value.try_iter()?, depth, |printer, item| {
                    printer.value(&item, depth + 1)
                })?;
            }
            (_, Dialect::Python) => write!(self.text, "{value:?}")?,
            (ValueKind::None, _) => self.text += "null",
            (ValueKind::Bool, _) => write!(self.text, "{}", value.is_true())?,
            (ValueKind::String, Dialect::Json { ascii_only }) => {
                let quoted = serde_json::Value::from(value.as_str()).to_string();
                for character in quoted.chars() {
                    if ascii_only && character > '~' {
                        for unit in character.encode_utf16(&mut [0; 2]) {
                            write!(self.text, "\\u{unit:04x}")?;
                        }
                    } else {
                        self.text.push(character);
                    }
                }
            }
            (kind, _) => return Err(invalid(format!("{kind} is not JSON serializable"))),
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: impl IntoIterator<Item = Value>,
        depth: usize,
        print_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.text += &self.item_separator;
            }
            self.new_line(depth + 1);
            print_item(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }
}

fn json_key(key: &Value) -> Value {
    match key.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => key.is_true().to_string().into(),
        _ => key.to_string().into(),
    }
}

/// Rust's `Debug` has Python's digits and its choice of notation, but a bare exponent.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match (text.split_once('e')).map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

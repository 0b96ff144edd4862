//! Translates one value to JSON as it arrives. It may be JSON already, or a literal of Python or of
//! Gemma 4. Nothing is validated, because the grammar has enforced the value's shape.

use std::mem::take;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::chat::syntax::Symbol;

#[derive(Clone, Default)]
pub struct LiteralParser {
    /// Gemma's quote. Its strings have no escapes, and its keys need no quotes.
    quote: Option<Vec<Symbol>>,
    /// The open brackets.
    brackets: Vec<char>,
    expects_key: bool,
    state: State,
    has_started: bool,
}

#[derive(Clone, Default, PartialEq)]
enum State {
    #[default]
    Between,
    /// A number, a constant or a bare key.
    Word(String),
    /// A string that this character closes.
    Quoted(char),
    RawString,
}

impl LiteralParser {
    pub fn new(quote: Option<Vec<Symbol>>) -> Self {
        Self {
            quote,
            ..Self::default()
        }
    }

    /// Returns the JSON of a whole literal, or `None` if `text` is not one.
    pub fn translate(text: &str) -> Option<String> {
        let (parser, json, is_whole) = Self::read(text);
        let is_valid = serde_json::from_str::<IgnoredAny>(&json).is_ok();
        (parser.is_complete() && is_whole && is_valid).then_some(json)
    }

    pub fn ends_in_string(text: &str) -> bool {
        matches!(Self::read(text).0.state, State::Quoted(_))
    }

    /// Also returns whether the literal reaches the end of `text`.
    fn read(text: &str) -> (Self, String, bool) {
        // The space ends a number.
        let input = Vec::from_iter(text.trim().chars().chain([' ']).map(Symbol::Char));
        let (mut parser, mut json) = (Self::default(), String::new());
        let length = parser.push(&input, &mut json);
        (parser, json, length + 1 >= input.len())
    }

    pub fn is_complete(&self) -> bool {
        self.has_started && self.brackets.is_empty() && self.state == State::Between
    }

    /// Appends to `json`, and returns how much of `input` it has used. The rest follows the value,
    /// or is the start of an escape or a quote and must come again.
    pub fn push(&mut self, input: &[Symbol], json: &mut String) -> usize {
        let mut length = 0;
        while length < input.len() && !self.is_complete() {
            match self.step(&input[length..], json) {
                Some(used) => length += used,
                None => break,
            }
        }
        length
    }

    fn step(&mut self, input: &[Symbol], json: &mut String) -> Option<usize> {
        if let (Some(quote), State::Between | State::RawString) = (&self.quote, &self.state) {
            if input.starts_with(quote) {
                let is_opening = self.state == State::Between;
                self.state = if is_opening {
                    State::RawString
                } else {
                    State::Between
                };
                self.has_started = true;
                json.push('"');
                return Some(quote.len());
            } else if quote.starts_with(input) {
                return None;
            }
        }
        let character = input[0].as_char();
        match (&mut self.state, character) {
            (State::Word(word), Some(character)) if continues(character, self.expects_key) => {
                word.push(character);
            }
            (State::Word(word), _) => {
                let word = take(word);
                *json += &match word.as_str() {
                    key if self.expects_key => Value::from(key.trim_end()).to_string(),
                    "True" | "False" => word.to_lowercase(),
                    "None" => "null".to_owned(),
                    _ => word,
                };
                self.state = State::Between;
                return Some(0);
            }
            (_, None) => {}
            (State::Quoted(_), Some('\\')) => return translate_escape(input, json),
            (State::Quoted(quote), Some(character)) if character == *quote => {
                self.state = State::Between;
                json.push('"');
            }
            (State::Quoted(_) | State::RawString, Some(character)) => {
                push_escaped(character.encode_utf8(&mut [0; 4]), json);
            }
            (State::Between, Some(character)) => self.between(character, json),
        }
        Some(1)
    }

    fn between(&mut self, character: char, json: &mut String) {
        if character.is_ascii_whitespace() {
            return json.extend(self.has_started.then_some(character));
        }
        self.has_started = true;
        match character {
            '"' | '\'' if self.quote.is_none() => {
                self.state = State::Quoted(character);
                return json.push('"');
            }
            '{' | '[' => self.brackets.push(character),
            '}' | ']' => drop(self.brackets.pop()),
            ',' | ':' => {}
            _ => return self.state = State::Word(character.into()),
        }
        self.expects_key = matches!(character, '{' | ',') && self.brackets.last() == Some(&'{');
        json.push(character);
    }
}

fn continues(character: char, is_key: bool) -> bool {
    match is_key {
        true => character != ':',
        false => character.is_ascii_alphanumeric() || "+-.".contains(character),
    }
}

/// Translates the escape that `input` starts with, and returns its length.
fn translate_escape(input: &[Symbol], json: &mut String) -> Option<usize> {
    match input.get(1)?.as_char() {
        Some('\'') => json.push('\''),
        // Two hexadecimal digits follow, or eight.
        Some('x') => *json += "\\u00",
        Some('U') => {
            let digits = String::from_iter(input.get(2..10)?.iter().filter_map(Symbol::as_char));
            let code = u32::from_str_radix(&digits, 16)
                .ok()
                .and_then(char::from_u32);
            push_escaped(
                &code.unwrap_or(char::REPLACEMENT_CHARACTER).to_string(),
                json,
            );
            return Some(10);
        }
        Some(letter) if "\"\\/bfnrtu".contains(letter) => json.extend(['\\', letter]),
        // Python keeps the backslash of an unknown escape.
        _ => {
            *json += "\\\\";
            return Some(1);
        }
    }
    Some(2)
}

/// Appends `text` as the inside of a JSON string.
pub fn push_escaped(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

//! Reads an argument's value between tags, where a string has no quotes and no escapes.

use super::literal::{LiteralParser, push_escaped};
use super::matching::{Match, Matcher};
use crate::chat::syntax::{Symbol, Tags, text_of};
use crate::grammar::Types;

/// Text that is longer than this, and has no bracket first, is not a number or a constant.
const MAX_SCALAR_BYTES: usize = 64;

/// A string is reported as it arrives. Any other value is reported once it is whole, because only
/// then is it known to be a literal.
#[derive(Clone)]
pub struct TaggedValue {
    tags: Tags,
    types: Types,
    /// The text that has not been reported.
    text: String,
    is_streaming: bool,
    pub is_complete: bool,
}

impl TaggedValue {
    pub fn new(tags: Tags, types: Types) -> Self {
        Self {
            tags,
            types,
            text: String::new(),
            is_streaming: false,
            is_complete: false,
        }
    }

    /// Appends to `json`, and returns how much of `input` it has used.
    pub fn push(&mut self, input: &[Symbol], matcher: Matcher, json: &mut String) -> usize {
        let (end, closing) = matcher.search(&[&self.tags.close], input);
        self.text += &text_of(&input[..end]);
        let Match::Yes(closing) = closing else {
            // The text so far may still be the padding after the opening tag.
            if self.is_streaming
                || !(self.may_be_literal() || self.tags.padding.starts_with(&self.text))
            {
                self.stream(json);
            }
            return end;
        };
        let literal = self
            .may_be_literal()
            .then(|| LiteralParser::translate(&self.text));
        match literal.flatten() {
            Some(literal) if self.types.has(Types::of_literal(&literal)) => *json += &literal,
            None if !self.types.has_string() && LiteralParser::ends_in_string(&self.text) => {
                // The closing tag is only text in a string of a list or an object.
                self.text += &text_of(&input[end..][..closing.length]);
                return end + closing.length;
            }
            _ => {
                self.stream(json);
                if self.text != self.tags.close[0].space {
                    push_escaped(&self.text, json);
                }
                json.push('"');
            }
        }
        self.is_complete = true;
        end + closing.length
    }

    fn may_be_literal(&self) -> bool {
        let others = self.types.without(Types::STRING);
        let has_bracket = self.text.trim_start().starts_with(['[', '{']);
        !self.is_streaming
            && others != Types::NONE
            && (others == self.types
                || self.text.len() <= MAX_SCALAR_BYTES
                || (has_bracket && others.has(Types::ARRAY.or(Types::OBJECT))))
    }

    /// Reports the text as a string, apart from an end that may be the closing tag's padding.
    fn stream(&mut self, json: &mut String) {
        if !self.is_streaming {
            self.is_streaming = true;
            json.push('"');
            if self.text.starts_with(&self.tags.padding) {
                self.text.drain(..self.tags.padding.len());
            }
        }
        let padding = &self.tags.close[0].space;
        let is_padding = |&length: &usize| self.text.ends_with(&padding[..length]);
        let held = (0..=padding.len()).rfind(is_padding).unwrap_or(0);
        push_escaped(self.text.drain(..self.text.len() - held).as_str(), json);
    }
}

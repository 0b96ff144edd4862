//! A template and a tokenizer, with the parser and the grammar that they give.

use std::sync::Arc;

use serde_json::{Value, json};

use super::families::{END, Family, HEADER};
use crate::chat::expectation::Expectation;
use crate::chat::grammar::constrain;
use crate::chat::parser::Parser;
use crate::chat::syntax::Symbol;
use crate::chat::template::Capabilities;
use crate::chat::{Conversation, Event, Message};
use crate::grammar::Grammar;
use crate::grammar::tests::Fixture;
use crate::text::tests::{BOS, EOS, byte_level_json, load};
use crate::text::{TokenDecoder, Tokenizer};

/// Whether a tokenizer has the markers as special tokens, as ordinary added ones, or not at all.
pub const MARKER_KINDS: [Option<bool>; 3] = [Some(true), Some(false), None];

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub capabilities: Capabilities,
    fixture: Fixture,
}

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub thought: String,
    pub text: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
}

impl Model {
    pub fn of(family: &Family, are_special: Option<bool>) -> Self {
        let markers = are_special
            .iter()
            .flat_map(|&special| family.markers.iter().map(move |of| (*of, special)));
        Self::new(&family.template(), markers)
    }

    pub fn new<'a>(template: &str, markers: impl IntoIterator<Item = (&'a str, bool)>) -> Self {
        let mut json = byte_level_json();
        let first_id = json["model"]["vocab"].as_object().unwrap().len();
        for ((marker, is_special), id) in [(END, true)].into_iter().chain(markers).zip(first_id..) {
            let mut token = json["added_tokens"][0].clone();
            (token["id"], token["content"], token["special"]) =
                (id.into(), marker.into(), is_special.into());
            json["added_tokens"].as_array_mut().unwrap().push(token);
        }
        let fields = json!({"tokenizer": json, "eos_token_ids": [EOS, BOS], "chat_templates": {"default": template}});
        let tokenizer = Arc::new(load(fields).unwrap());
        let template = tokenizer.chat_templates.select(None, false).unwrap();
        Self {
            capabilities: Capabilities::of(&template, &tokenizer),
            fixture: Fixture::new(json),
            tokenizer: Arc::clone(&tokenizer),
        }
    }

    /// The template's own rendering of the assistant's message, without its header and its end.
    pub fn turn(&self, message: Message) -> String {
        let template = self.tokenizer.chat_templates.select(None, false).unwrap();
        let messages = self.capabilities.input.messages(&[message]);
        let text = template
            .render(&json!({"messages": messages, "tools": []}))
            .ok()
            .unwrap();
        text.split_once(HEADER)
            .unwrap()
            .1
            .strip_suffix(END)
            .unwrap()
            .to_owned()
    }

    pub fn request(&self, mut conversation: Conversation) -> Request<'_> {
        let format = conversation.response_format.take();
        let prompt = super::prompt(&conversation, &self.tokenizer);
        let tools = conversation.tools.as_ref();
        let expectation =
            Expectation::new(&self.capabilities.syntax, &prompt, tools, format.as_ref());

        let (grammar, signatures) =
            constrain(&expectation, tools, format, &self.tokenizer).unwrap();
        Request {
            model: self,
            grammar,
            parser: Parser::new(
                expectation.clone(),
                signatures,
                conversation.reasoning.is_inline,
            ),
            expectation,
        }
    }
}

pub struct Request<'a> {
    model: &'a Model,
    pub expectation: Expectation,
    grammar: Option<Grammar>,
    parser: Parser,
}

impl Request<'_> {
    pub fn allows(&self, output: &str) -> bool {
        self.model
            .fixture
            .matches(self.grammar.as_ref().unwrap(), output)
    }

    /// Feeds the parser chunks of these lengths, over and over.
    pub fn parse(&self, output: &str, lengths: &[usize]) -> Parsed {
        let (tokenizer, mut decoder) = (&self.model.tokenizer, TokenDecoder::default());
        let mut symbols = Vec::new();
        for id in tokenizer.encode_bare(output).unwrap() {
            match tokenizer.is_special(id) {
                true => symbols.push(Symbol::Token(id)),
                false => {
                    symbols.extend(decoder.push(id, false, tokenizer).chars().map(Symbol::Char))
                }
            }
        }
        let (mut parser, mut events, mut rest) = (self.parser.clone(), Vec::new(), &symbols[..]);
        for &length in lengths.iter().cycle() {
            let chunk = rest.split_off(..length.min(rest.len())).unwrap();
            assert!(
                parser
                    .push(chunk.to_vec(), rest.is_empty(), &mut events)
                    .is_ok(),
                "{output}"
            );
            if rest.is_empty() {
                break;
            }
        }
        let mut parsed = Parsed::default();
        for event in events {
            match event {
                Event::Reasoning(text) => parsed.thought += &text,
                Event::Text(text) => parsed.text += &text,
                Event::ToolCallStart { name, .. } => parsed.calls.push((name, String::new())),
                Event::ToolCallArguments(json) => parsed.calls.last_mut().unwrap().1 += &json,
                Event::Token { .. } | Event::End { .. } => panic!("the parser sees only text"),
            }
        }
        assert_ne!(parser.has_complete_calls(), Some(false), "{output}");
        parsed
    }
}

impl Parsed {
    pub fn json_calls(&self) -> Vec<(&str, Value)> {
        let parse = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| panic!("{json}"));
        self.calls
            .iter()
            .map(|(name, json)| (name.as_str(), parse(json)))
            .collect()
    }
}

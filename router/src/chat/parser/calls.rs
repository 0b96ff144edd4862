//! Reads a run of calls, and reports their arguments as JSON, whatever syntax the model wrote.

use std::iter::once;

use serde_json::Value;

use super::literal::LiteralParser;
use super::matching::{Found, Match, Matcher};
use super::tagged::TaggedValue;
use crate::chat::Event;
use crate::chat::syntax::{Arguments, CallSyntax, Pattern, Symbol};
use crate::grammar::Types;

/// Clients send call ids back, and Mistral's templates accept only nine letters or digits.
pub const CALL_ID_LENGTH: usize = 9;

#[derive(Clone)]
pub struct CallParser {
    /// The tool being called, as an index into the signatures.
    tool: usize,
    num_fields: usize,
    state: State,
}

#[derive(Clone)]
enum State {
    /// The JSON of all the arguments, or the literal of one.
    Literal(LiteralParser),
    /// Another argument may begin.
    Fields,
    Tagged(TaggedValue),
    /// The call is complete, and another may follow.
    Between,
    Finished,
}

/// The output has left the syntax, which its grammar should have made impossible.
pub struct Mismatch;

/// One step's view of the parser's surroundings.
pub struct Context<'a> {
    pub syntax: &'a CallSyntax,
    pub matcher: Matcher<'a>,
    pub events: &'a mut Vec<Event>,
}

impl Context<'_> {
    fn write(&mut self, json: &str) {
        match self.events.last_mut() {
            _ if json.is_empty() => {}
            Some(Event::ToolCallArguments(arguments)) => *arguments += json,
            _ => self.events.push(Event::ToolCallArguments(json.to_owned())),
        }
    }
}

impl CallParser {
    /// Begins the call whose head has been found.
    pub fn start(head: Found, context: &mut Context) -> Self {
        let name = head.name.expect("a call's head has its name");
        let tool = context.matcher.tools.iter().position(|of| of.name == name);
        let id = (0..CALL_ID_LENGTH)
            .map(|_| fastrand::alphanumeric())
            .collect();
        context.events.push(Event::ToolCallStart { id, name });
        let state = match context.syntax.arguments {
            Arguments::Json => State::Literal(LiteralParser::default()),
            Arguments::Tagged { .. } | Arguments::Literals { .. } => {
                context.write("{");
                State::Fields
            }
        };
        Self {
            tool: tool.expect("only listed names match"),
            num_fields: 0,
            state,
        }
    }

    /// Whether the latest call's arguments are closed.
    pub fn is_complete(&self) -> bool {
        matches!(self.state, State::Between | State::Finished)
    }

    /// Returns how much of `input` it has used, or `None` if it must wait for more.
    pub fn step(
        &mut self,
        input: &[Symbol],
        context: &mut Context,
    ) -> Result<Option<usize>, Mismatch> {
        context.matcher.tool = Some(&context.matcher.tools[self.tool]);
        let (syntax, matcher) = (context.syntax, context.matcher);
        let endings = || matcher.at_start(syntax.next.iter().chain(&syntax.last), input);
        Ok(match &mut self.state {
            State::Literal(literal) => {
                let mut json = String::new();
                let length = literal.push(input, &mut json);
                context.write(&json);
                let is_complete = literal.is_complete();
                if is_complete {
                    self.state = match syntax.arguments {
                        Arguments::Json => State::Between,
                        _ => State::Fields,
                    };
                }
                (is_complete || length > 0).then_some(length)
            }
            State::Fields => match (self.match_field(input, context), endings()) {
                (Match::Yes(field), _) => Some(self.start_field(field, context)),
                (Match::Undecided, _) => None,
                (Match::No, Match::No) if matcher.is_last => None,
                (Match::No, Match::No) => return Err(Mismatch),
                (Match::No, _) => {
                    context.write("}");
                    self.state = State::Between;
                    Some(0)
                }
            },
            State::Tagged(value) => {
                let mut json = String::new();
                let length = value.push(input, matcher, &mut json);
                context.write(&json);
                if value.is_complete {
                    self.state = State::Fields;
                }
                (length > 0).then_some(length)
            }
            State::Between => match endings() {
                Match::Yes(head) if head.index < syntax.next.len() => {
                    let length = head.length;
                    *self = Self::start(head, context);
                    Some(length)
                }
                Match::Undecided => None,
                Match::Yes(_) | Match::No => {
                    self.state = State::Finished;
                    None
                }
            },
            State::Finished => (!input.is_empty()).then_some(input.len()),
        })
    }

    fn match_field(&self, input: &[Symbol], context: &Context) -> Match {
        let (separator, opens): (_, Vec<_>) = match &context.syntax.arguments {
            Arguments::Tagged {
                separator,
                strings,
                others,
            } => {
                let forms = strings.iter().chain(once(others));
                (separator, forms.map(|tags| &tags.open).collect())
            }
            Arguments::Literals { separator, key, .. } => (separator, vec![key]),
            Arguments::Json => unreachable!("JSON is one literal"),
        };
        let separated = |open: &Pattern| match self.num_fields {
            0 => open.clone(),
            _ => separator.then(open),
        };
        let opens = Vec::from_iter(opens.into_iter().map(separated));
        context.matcher.at_start(&opens, input)
    }

    fn start_field(&mut self, field: Found, context: &mut Context) -> usize {
        let key = field.name.expect("a field has its key");
        let comma = if self.num_fields > 0 { ", " } else { "" };
        context.write(&format!("{comma}{}: ", Value::from(key.as_str())));
        self.num_fields += 1;
        self.state = match &context.syntax.arguments {
            Arguments::Literals { quote, .. } => State::Literal(LiteralParser::new(
                quote.as_ref().map(|of| of.symbols().collect()),
            )),
            Arguments::Tagged {
                strings, others, ..
            } => {
                // The tags may name the type, and otherwise the schema tells it.
                let (tags, types) = match strings.get(field.index) {
                    None => (others, Types::ALL.without(Types::STRING)),
                    Some(tags) if tags.open != others.open => (tags, Types::STRING),
                    Some(tags) => (tags, context.matcher.tools[self.tool].types(&key)),
                };
                State::Tagged(TaggedValue::new(tags.clone(), types))
            }
            Arguments::Json => unreachable!("JSON is one literal"),
        };
        field.length
    }
}

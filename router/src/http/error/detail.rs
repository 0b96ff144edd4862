//! What OpenAI's and Anthropic's errors say beyond a status and a message.

use super::shorten;
use crate::error::ValidationError;

/// A field's path can have the client's own keys in it.
const MAX_FIELD_BYTES: usize = 256;

#[derive(Clone)]
pub enum Detail {
    /// The message is the field's name, in the client's own API, and then the complaint.
    Field {
        name: String,
        complaint: String,
    },
    Context(ContextOverflow),
    UnknownModel,
}

/// A prompt that is too long. All numbers count tokens.
#[derive(Clone, Copy)]
pub struct ContextOverflow {
    pub prompt: usize,
    /// The room that the answer needs within `max`.
    pub output: usize,
    pub max: usize,
    /// Whether tokenizing stopped early, so that the prompt has more than `prompt`.
    pub is_partial: bool,
}

impl Detail {
    pub fn field(name: &str, complaint: &str) -> Option<Self> {
        let (name, complaint) = (name.to_owned(), shorten(complaint.to_owned()));
        Some(Self::Field { name, complaint })
    }

    pub(super) fn of(error: &ValidationError) -> Option<Self> {
        let overflow = |prompt, output, max| {
            Some(Self::Context(ContextOverflow {
                prompt,
                output,
                max,
                is_partial: false,
            }))
        };
        match *error {
            ValidationError::InputTokens { max, given } => overflow(given, 0, max),
            ValidationError::TotalTokens { max, input, new } => overflow(input, new, max),
            ValidationError::PromptTooLong(ref cause) => match Self::of(cause)? {
                Self::Context(counted) => Some(Self::Context(ContextOverflow {
                    is_partial: true,
                    ..counted
                })),
                other => Some(other),
            },
            ValidationError::UnknownAdapter { .. } => Some(Self::UnknownModel),
            ValidationError::PromptType => Self::field(
                "prompt",
                "must be a string, a list of token ids, or a list of either",
            ),
            ValidationError::NoNewTokens(name) => Self::field(name, "must be strictly positive"),
            // The native routes take narrower ranges than the routes under `/v1`.
            ValidationError::NotPositive(name @ "temperature") => {
                Self::field(name, "must be >= 0.0")
            }
            ValidationError::NotPositive(name @ "top_k") => Self::field(name, "must be >= -1"),
            ValidationError::Probability(name) => Self::field(name, "must be >= 0.0 and <= 1.0"),
            _ => {
                let message = error.to_string();
                let (name, complaint) = message.strip_prefix('`')?.split_once("` ")?;
                Self::field(name, complaint)
            }
        }
    }

    /// Finds the field in a message of serde's: `…: tools[0].name: invalid type: …`.
    pub fn of_mistyped(message: &str) -> Option<Self> {
        let (_, cause) = message.split_once(": ")?;
        if let Some(rest) = cause.strip_prefix("missing field `") {
            return Self::field(rest.split_once('`')?.0, "is required");
        }
        let is_path = |path: &str| path.len() <= MAX_FIELD_BYTES && !path.contains(' ');
        let (path, cause) = cause.split_once(": ").filter(|(path, _)| is_path(path))?;
        // serde_json reports a number or a Boolean in place of an enum's word as a syntax error.
        match cause.starts_with("expected value") {
            true => Self::field(path, "must be a string"),
            false => Self::field(path, &format!("is not valid: {cause}")),
        }
    }
}

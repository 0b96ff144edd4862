//! What OpenAI's and Anthropic's errors say beyond a status and a message.

use crate::error::ValidationError;

/// A field's path can have the client's own keys in it.
const MAX_FIELD_BYTES: usize = 256;

#[derive(Clone)]
pub enum Detail {
    /// The field at fault, as the message spells it.
    Field(String),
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
            // A message about one field begins with that field's name.
            _ => {
                let message = error.to_string();
                let (field, _) = message.strip_prefix('`')?.split_once('`')?;
                Some(Self::Field(field.to_owned()))
            }
        }
    }

    /// Finds the field in a message of serde's: `…: tools[0].name: invalid type: …`.
    pub fn of_mistyped(message: &str) -> Option<Self> {
        let (_, cause) = message.split_once(": ")?;
        let (field, _) = match cause.strip_prefix("missing field `") {
            Some(rest) => rest.split_once('`')?,
            None => cause.split_once(": ")?,
        };
        let is_path = field.len() <= MAX_FIELD_BYTES && !field.contains(' ');
        is_path.then(|| Self::Field(field.to_owned()))
    }
}

//! The JSON of a Responses request, and the conversation that it stands for.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::encoder::OutputOptions;
use super::input::{AnyItem, into_messages, is_unfinished};
use super::tool_choice::ResponsesToolChoice;
use super::tools::{ResponsesTool, flatten, leave_out_hosted};
use super::wire::ResponseSettings;
use crate::chat::{Conversation, Effort, ReasoningConfig, ToolConfig};
use crate::error::{RequestError, ValidationError};
use crate::generation::SamplingParams;
use crate::grammar::Grammar;
use crate::http::agents::TextOr;
use crate::http::openai::CommonParameters;
use crate::images::RequestImages;
use crate::json::whole;

/// These are read, but for `reasoning.summary`, which cannot change an answer.
pub const NESTED_FIELDS: &[&str] = &[
    "reasoning.effort",
    "reasoning.summary",
    "text.format.name",
    "text.format.schema",
    "text.format.strict",
    "text.format.type",
    "tools.description",
    "tools.format",
    "tools.name",
    "tools.parameters",
    "tools.strict",
    "tools.tools",
    "tools.type",
];

#[derive(ToSchema)]
#[expect(
    dead_code,
    reason = "it only describes the body, whose halves are parsed apart"
)]
#[schema(examples(
    json!({"input": "Hello", "max_output_tokens": 20}),
    json!({
        "input": [{"role": "user", "content": "What time is it?"}], "max_output_tokens": 40,
        "tools": [{"type": "function", "name": "now"}], "tool_choice": "required", "stream": true,
    }),
))]
pub struct ResponsesRequest {
    #[serde(flatten)]
    #[schema(inline)]
    fields: ResponsesFields,
    #[serde(flatten)]
    common: CommonParameters,
}

#[derive(Deserialize, ToSchema)]
pub struct ResponsesFields {
    /// A user's message, or the whole history.
    #[schema(required, nullable = false)]
    input: Option<TextOr<AnyItem>>,
    /// A system message that comes before `input`.
    instructions: Option<String>,
    /// By default, the rest of the context.
    #[serde(default, deserialize_with = "whole")]
    pub max_output_tokens: Option<u32>,
    tools: Option<Vec<ResponsesTool>>,
    tool_choice: Option<ResponsesToolChoice>,
    parallel_tool_calls: Option<bool>,
    text: Option<TextConfig>,
    reasoning: Option<ReasoningOptions>,
    truncation: Option<Truncation>,
    /// Only `message.output_text.logprobs` has an effect.
    include: Option<Vec<String>>,
    #[serde(default, deserialize_with = "whole")]
    pub top_logprobs: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,

    /// Refused, like the next three: nothing is stored.
    #[schema(value_type = Option<Value>)]
    previous_response_id: Option<IgnoredAny>,
    #[schema(value_type = Option<Value>)]
    conversation: Option<IgnoredAny>,
    #[schema(value_type = Option<Value>)]
    prompt: Option<IgnoredAny>,
    background: Option<bool>,
}

#[derive(Default, Deserialize, Serialize, ToSchema)]
pub struct TextConfig {
    format: Option<TextFormat>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum TextFormat {
    Text,
    JsonObject,
    JsonSchema {
        #[serde(default)]
        name: String,
        #[schema(value_type = Object)]
        schema: Map<String, Value>,
        strict: Option<bool>,
    },
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema)]
pub struct ReasoningOptions {
    effort: Option<Effort>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponsesTruncation)]
pub enum Truncation {
    /// Drops the oldest turns of a history that is too long.
    Auto,
    #[default]
    Disabled,
}

impl ResponsesFields {
    /// Returns the conversation, what the response repeats of the request, and how to write items.
    pub fn split(
        self,
        sampling: &SamplingParams,
        images: &RequestImages,
    ) -> Result<(Conversation, ResponseSettings, OutputOptions), RequestError> {
        self.refuse_stored_state()?;
        let has_logprobs =
            self.includes("message.output_text.logprobs") || self.top_logprobs > Some(0);
        let input = self.input.ok_or(ValidationError::Missing("`input`"))?;
        let tools = leave_out_hosted(self.tools.unwrap_or_default());
        let choice = self.tool_choice.unwrap_or_default();
        let format = (self.text.and_then(|text| text.format)).unwrap_or(TextFormat::Text);
        let settings = ResponseSettings {
            instructions: self.instructions.clone(),
            max_output_tokens: self.max_output_tokens,
            metadata: as_text(&self.metadata.unwrap_or_default()),
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            reasoning: self.reasoning.unwrap_or_default(),
            store: false,
            temperature: sampling.temperature.unwrap_or(1.0),
            text: as_text(&json!({"format": format})),
            tool_choice: as_text(&choice),
            tools: as_text(&tools),
            top_p: sampling.top_p.unwrap_or(1.0),
            truncation: self.truncation.unwrap_or_default(),
        };
        let (tools, origins) = flatten(tools)?;
        // The pipeline would continue the assistant's last message even if it is finished.
        let new_turn = ("add_generation_prompt".to_owned(), true.into());
        let conversation = Conversation {
            variables: Map::from_iter((!is_unfinished(&input)).then_some(new_turn)),
            messages: into_messages(self.instructions, input, images)?,
            images: images.loaded()?,
            tools: ToolConfig::new(tools, choice.into(), settings.parallel_tool_calls)
                .map_err(|cause| RequestError::Tool(cause.to_string()))?,
            response_format: format.into_grammar(),
            reasoning: ReasoningConfig {
                effort: settings.reasoning.effort,
                ..ReasoningConfig::default()
            },
            truncates: settings.truncation == Truncation::Auto,
            ..Conversation::default()
        };
        let options = OutputOptions {
            origins,
            has_logprobs,
        };
        Ok((conversation, settings, options))
    }

    fn includes(&self, name: &str) -> bool {
        self.include.iter().flatten().any(|given| given == name)
    }

    fn refuse_stored_state(&self) -> Result<(), ValidationError> {
        let fields = [
            ("previous_response_id", self.previous_response_id.is_some()),
            ("conversation", self.conversation.is_some()),
            ("prompt", self.prompt.is_some()),
            ("background", self.background == Some(true)),
        ];
        match fields.into_iter().find(|&(_, is_given)| is_given) {
            Some((field, _)) => Err(ValidationError::StoredState(field)),
            None => Ok(()),
        }
    }
}

impl TextFormat {
    fn into_grammar(self) -> Option<Grammar> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(Grammar::of_schema(json!({"type": "object"}))),
            Self::JsonSchema { schema, .. } => Some(Grammar::of_schema(schema.into())),
        }
    }
}

/// A running request holds its settings, which as a tree could take 60 times the memory.
fn as_text(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("it was parsed from JSON")
}

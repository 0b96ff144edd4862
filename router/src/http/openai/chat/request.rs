//! The JSON of a chat request, and the conversation that it stands for.

use serde::Deserialize;
use serde_json::{Map, Value};
use text_generation_common::ApiDialect;
use utoipa::ToSchema;

use super::message::{self, Message};
use super::tools::{BareFunction, Function, Tool, ToolChoice};
use crate::chat::{self, Conversation, Effort, ReasoningConfig, ToolConfig};
use crate::error::{RequestError, ValidationError};
use crate::http::error::{ApiError, Detail};
use crate::http::grammar::{Format, GrammarFields};
use crate::http::openai::parameters::CommonParameters;
use crate::images::RequestImages;
use crate::json::whole;
use crate::telemetry::warn_once;

pub const NESTED_FIELDS: &[&str] = &[
    "reasoning.effort",
    "reasoning.enabled",
    "reasoning.max_tokens",
];

#[derive(ToSchema)]
#[expect(
    dead_code,
    reason = "it only describes the body, whose halves are parsed apart"
)]
#[schema(examples(
    json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}),
    json!({
        "messages": [{"role": "user", "content": "What time is it?"}], "max_tokens": 40,
        "tools": [{"type": "function", "function": {"name": "now"}}], "tool_choice": "now",
        "stream": true, "stream_options": {"include_usage": true}, "logprobs": true,
    }),
))]
pub struct ChatRequest {
    #[serde(flatten)]
    #[schema(inline)]
    fields: Fields,
    #[serde(flatten)]
    common: CommonParameters,
}

#[derive(Deserialize, ToSchema)]
pub struct Fields {
    /// If the last one is the assistant's, it is continued.
    #[schema(min_items = 1)]
    messages: Vec<Message>,
    /// More variables for the template. `chat_template` names one of the model's templates.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    logprobs: Option<bool>,
    /// With `logprobs`, how many of the likeliest tokens to report.
    top_logprobs: Option<u32>,
    response_format: Option<Format>,
    /// `auto` drops the oldest turns of a conversation that is too long for the context.
    #[schema(inline)]
    truncation: Option<Truncation>,

    reasoning_effort: Option<Effort>,
    /// The thought is closed after this many tokens. A negative number sets no limit.
    #[serde(default, deserialize_with = "whole")]
    thinking_token_budget: Option<i64>,
    /// OpenRouter's form of the two fields above, which take precedence.
    #[schema(inline)]
    reasoning: Option<Reasoning>,

    #[schema(value_type = Option<Vec<Tool>>)]
    tools: Option<Vec<chat::Tool>>,
    tool_choice: Option<ToolChoice>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
    /// Appended to the last message, in place of the default instruction.
    tool_prompt: Option<String>,
    /// The older form of `tools`, which take precedence. The answer then has one `function_call` at most.
    #[schema(value_type = Option<Vec<Function>>)]
    functions: Option<Vec<BareFunction>>,
    /// The older name of `tool_choice`.
    function_call: Option<ToolChoice>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

#[derive(Default, Deserialize, ToSchema)]
struct Reasoning {
    effort: Option<Effort>,
    #[serde(default, deserialize_with = "whole")]
    max_tokens: Option<i64>,
    /// Without an `effort`, true stands for `medium` and false for `none`.
    enabled: Option<bool>,
}

impl Fields {
    /// How many of the likeliest tokens to report, if log-probabilities are wanted at all.
    pub fn top_logprobs(&self) -> Option<u32> {
        (self.logprobs == Some(true)).then(|| self.top_logprobs.unwrap_or(0))
    }

    /// Whether the client uses the older form of tools, and so expects calls in that form.
    pub fn has_functions(&self) -> bool {
        !self.has_tools() && self.functions.as_ref().is_some_and(|of| !of.is_empty())
    }

    fn has_tools(&self) -> bool {
        self.tools.as_ref().is_some_and(|of| !of.is_empty())
    }

    pub fn into_conversation(
        mut self,
        dialect: ApiDialect,
        images: &RequestImages,
    ) -> Result<Conversation, ApiError> {
        if self.messages.is_empty() {
            return Err(ValidationError::NoMessages.into());
        }
        let response_format = (self.response_format.take())
            .map_or(Ok(None), Format::into_grammar)
            .map_err(|error| GrammarFields::RESPONSE_FORMAT.blame(error.into()))?;
        Ok(Conversation {
            response_format,
            tools: self.take_tools()?,
            reasoning: self.take_reasoning(dialect),
            messages: message::convert(self.messages, images)?,
            images: images.loaded()?,
            tool_prompt: self.tool_prompt,
            variables: self.chat_template_kwargs.unwrap_or_default(),
            truncates: self.truncation == Some(Truncation::Auto),
        })
    }

    fn take_tools(&mut self) -> Result<Option<ToolConfig>, ApiError> {
        let parallel = self.parallel_tool_calls != Some(false) && !self.has_functions();
        let (tools_field, tools) = if self.has_tools() {
            if self.function_call.take().is_some() || self.functions.is_some() {
                warn_once(format!(
                    "{} ignores `functions` and `function_call` in a request that has `tools`",
                    super::PATH
                ));
            }
            ("tools", self.tools.take().unwrap_or_default())
        } else {
            let functions = self.functions.take().into_iter().flatten();
            ("functions", functions.map(|of| of.0).collect())
        };
        let (choice_field, choice) = match (self.tool_choice.take(), self.function_call.take()) {
            (Some(choice), _) => ("tool_choice", choice.into()),
            (None, Some(choice)) => ("function_call", choice.into()),
            (None, None) => (tools_field, chat::ToolChoice::Auto),
        };
        ToolConfig::new(tools, choice, parallel).map_err(|cause| {
            let field = match cause {
                chat::ToolError::Duplicate(_) => tools_field,
                _ => choice_field,
            };
            let detail = Detail::field(field, &format!("is not valid: {cause}"));
            ApiError::from(RequestError::Tool(cause.to_string())).about(detail)
        })
    }

    fn take_reasoning(&mut self, dialect: ApiDialect) -> ReasoningConfig {
        let nested = self.reasoning.take().unwrap_or_default();
        let switch =
            (nested.enabled).map(|is_on| if is_on { Effort::Medium } else { Effort::None });
        let budget = self.thinking_token_budget.or(nested.max_tokens);
        ReasoningConfig {
            effort: self.reasoning_effort.or(nested.effort).or(switch),
            budget: budget.and_then(|budget| budget.try_into().ok()),
            is_inline: dialect == ApiDialect::Tgi,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn openai_s_and_vllm_s_reasoning_fields_outrank_openrouter_s() {
        let nested = json!({"effort": "low", "max_tokens": 9, "enabled": true});
        for (mut body, effort, budget) in [
            (json!({}), None, None),
            (json!({"reasoning": nested}), Some(Effort::Low), Some(9)),
            (
                json!({"reasoning": {"enabled": false}}),
                Some(Effort::None),
                None,
            ),
            (
                json!({"reasoning": nested, "reasoning_effort": "xhigh", "thinking_token_budget": -1}),
                Some(Effort::XHigh),
                None,
            ),
        ] {
            body["messages"] = json!([]);
            let mut fields: Fields = serde_json::from_value(body).unwrap();
            let config = fields.take_reasoning(ApiDialect::Tgi);
            assert_eq!((config.effort, config.budget), (effort, budget));
        }
    }
}

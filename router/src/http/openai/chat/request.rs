//! The JSON of a chat request, and the conversation that it stands for.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::chat::{self, Conversation, ToolConfig};
use crate::error::{RequestError, ValidationError};
use crate::http::grammar::Format;
use crate::http::openai::parameters::CommonParameters;
use crate::json::EmbeddedJson;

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

    #[schema(value_type = Option<Vec<Tool>>)]
    tools: Option<Vec<chat::Tool>>,
    tool_choice: Option<ToolChoice>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
    /// Appended to the last message, in place of the default instruction.
    tool_prompt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Message {
    #[schema(example = "user")]
    role: String,
    /// Needed unless there are `tool_calls`.
    content: Option<Content>,
    name: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of parts of type `text`"
)]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentPart {
    Text {
        text: String,
    },
    /// Refused: the models are text models.
    ImageUrl {},
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    #[schema(inline)]
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// An object, or a string of JSON.
    arguments: Option<Value>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes `chat::Tool`")]
struct Tool {
    #[schema(pattern = "^function$")]
    r#type: String,
    #[schema(inline)]
    function: Function,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes `chat::Tool`")]
struct Function {
    name: String,
    description: Option<String>,
    /// The JSON Schema of the arguments.
    parameters: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string or {\"function\": {\"name\": …}}"
)]
enum ToolChoice {
    /// `auto`, `none`, `required`, or a function's name.
    Word(String),
    Function {
        function: FunctionName,
    },
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

impl Fields {
    /// How many of the likeliest tokens to report, if log-probabilities are wanted at all.
    pub fn top_logprobs(&self) -> Option<u32> {
        (self.logprobs == Some(true)).then(|| self.top_logprobs.unwrap_or(0))
    }

    pub fn into_conversation(self) -> Result<Conversation, RequestError> {
        if self.messages.is_empty() {
            return Err(ValidationError::NoMessages.into());
        }
        let grammar = self
            .response_format
            .map_or(Ok(None), Format::into_grammar)?;
        let tools = self.tools.unwrap_or_default();
        if grammar.is_some() && !tools.is_empty() {
            let cause = "Grammar and tools are mutually exclusive";
            return Err(RequestError::Tool(cause.to_owned()));
        }
        let parallel = self.parallel_tool_calls != Some(false);
        let choice = self.tool_choice.map_or(chat::ToolChoice::Auto, Into::into);
        let mut embedded = EmbeddedJson::default();
        let messages = (self.messages.into_iter()).map(|message| message.convert(&mut embedded));
        let conversation = Conversation {
            messages: messages.collect::<Result<_, _>>()?,
            tools: ToolConfig::new(tools, choice, parallel).map_err(RequestError::Tool)?,
            tool_prompt: self.tool_prompt,
            variables: self.chat_template_kwargs.unwrap_or_default(),
            response_format: grammar,
            ..Conversation::default()
        };
        Ok(conversation)
    }
}

impl From<ToolChoice> for chat::ToolChoice {
    fn from(choice: ToolChoice) -> Self {
        match choice {
            ToolChoice::Function { function } => Self::Named(function.name),
            ToolChoice::Word(word) => match word.as_str() {
                "none" => Self::None,
                "auto" => Self::Auto,
                "required" => Self::Required,
                _ => Self::Named(word),
            },
        }
    }
}

impl Message {
    fn convert(self, embedded: &mut EmbeddedJson) -> Result<chat::Message, ValidationError> {
        let calls = self.tool_calls.unwrap_or_default();
        let content = match self.content {
            Some(Content::Text(text)) => Some(text),
            Some(Content::Parts(parts)) => {
                let texts = parts.into_iter().map(ContentPart::into_text);
                Some(texts.collect::<Result<_, _>>()?)
            }
            None if calls.is_empty() => return Err(ValidationError::NoContent),
            None => None,
        };
        let calls = calls.into_iter().map(|call| call.convert(embedded));
        Ok(chat::Message {
            role: self.role,
            content,
            tool_calls: calls.collect::<Result<_, _>>()?,
            name: self.name,
            tool_call_id: self.tool_call_id,
            reasoning: self.reasoning_content,
        })
    }
}

impl ContentPart {
    fn into_text(self) -> Result<String, ValidationError> {
        match self {
            Self::Text { text } => Ok(text),
            Self::ImageUrl {} => Err(ValidationError::Unsupported("an image for a text model")),
        }
    }
}

impl PastCall {
    fn convert(self, embedded: &mut EmbeddedJson) -> Result<chat::ToolCall, ValidationError> {
        Ok(chat::ToolCall {
            id: self.id,
            name: self.function.name,
            arguments: match self.function.arguments {
                Some(Value::String(text)) => embedded.parse(&text)?.unwrap_or(text.into()),
                arguments => arguments.unwrap_or(json!({})),
            },
        })
    }
}

//! Why a request gets no answer. Clients match on these messages, so they are part of the API.

use std::sync::Arc;

use crate::json::TooManyItems;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("Input validation error: {0}")]
    Validation(#[from] ValidationError),
    #[error("Template error: {0}")]
    Template(String),
    #[error("Tool error: {0}")]
    Tool(String),
    #[error("Model is overloaded")]
    Overloaded,
    #[error("Request failed during generation: {0}")]
    Generation(String),
    #[error("Incomplete generation")]
    Incomplete,
}

/// A worker's job has panicked, which fails only its own request.
impl From<tokio::task::JoinError> for RequestError {
    fn from(panic: tokio::task::JoinError) -> Self {
        Self::Generation(panic.to_string())
    }
}

impl From<tokenizers::Error> for ValidationError {
    fn from(error: tokenizers::Error) -> Self {
        Self::Tokenizer(error.to_string())
    }
}

/// A variant's name is the `cause` in the request's log line. A message about one field begins
/// with that field's name in backticks, from which the other APIs' errors take their `param`.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ValidationError {
    #[error(transparent)]
    JsonItems(#[from] TooManyItems),
    #[error("`{field}` must have at most {max} bytes. Given: {given}")]
    FieldLength {
        field: &'static str,
        max: usize,
        given: usize,
    },
    #[error(
        "the request asks for {given} generations, but the server runs at most {max} at once; \
         split it, or raise --max-concurrent-requests"
    )]
    Generations { max: usize, given: usize },
    #[error("{0} (the prompt has more, but tokenizing stopped at the limit)")]
    PromptTooLong(Box<Self>),
    #[error("the body nests arrays and objects more than {0} deep; flatten it")]
    Depth(usize),
    #[error("the body must be a JSON object")]
    NotAnObject,
    #[error("the body must have {0}")]
    Missing(&'static str),
    #[error("`instances` must have 1 to {max} entries. Given: {given}")]
    Instances { max: usize, given: usize },
    #[error("`prompt`: expected a string, a list of token ids, or a list of either")]
    PromptType,
    #[error("`prompt` is required")]
    NoPrompt,
    #[error("`inputs` cannot be empty")]
    EmptyInput,
    #[error("`inputs` must have less than {max} tokens. Given: {given}")]
    InputTokens { max: usize, given: usize },
    #[error(
        "`inputs` tokens + `max_new_tokens` must be <= {max}. \
         Given: {input} `inputs` tokens and {new} `max_new_tokens`"
    )]
    TotalTokens {
        max: usize,
        input: usize,
        new: usize,
    },
    #[error("token id {0} is not in the model's vocabulary")]
    UnknownToken(u32),
    #[error("`inputs` cannot be tokenized: {0}")]
    Tokenizer(String),
    #[error("`{0}` must be strictly positive")]
    NotPositive(&'static str),
    /// This has the client's own name for the field, which TGI's message does not use.
    #[error("`max_new_tokens` must be strictly positive")]
    #[strum(serialize = "not_positive")]
    NoNewTokens(&'static str),
    #[error("`{0}` must be > 0.0 and < 1.0")]
    Probability(&'static str),
    #[error("`min_p` must be >= 0.0 and <= 1.0")]
    MinP,
    #[error("`{0}` must be >= -2.0 and <= 2.0")]
    Penalty(&'static str),
    #[error("`stop` supports up to {max} stop sequences. Given: {given}")]
    StopSequences { max: usize, given: usize },
    #[error("`stop` cannot contain an empty string")]
    EmptyStopSequence,
    #[error("`stop_token_ids` supports up to {max} ids. Given: {given}")]
    StopTokenIds { max: usize, given: usize },
    #[error("`stop_token_ids` has the token id {0}, which is not in the model's vocabulary")]
    UnknownStopToken(u32),
    #[error("`min_tokens` must be <= {max}, which is the longest output possible. Given: {given}")]
    MinTokens { max: usize, given: usize },
    #[error("`truncate` must be strictly positive and less than {max}. Given: {given}")]
    Truncate { max: usize, given: usize },
    #[error("`top_n_tokens` must be >= 0 and <= {max}. Given: {given}")]
    TopNTokens { max: u32, given: u32 },
    #[error("`best_of` must be > 0 and <= {max}. Given: {given}")]
    BestOf { max: usize, given: usize },
    #[error("you must use sampling when `best_of` is > 1")]
    GreedyBestOf,
    #[error("`seed` must not be set when `best_of` > 1")]
    SeededBestOf,
    #[error("`best_of` != 1 is not supported when streaming tokens")]
    StreamedBestOf,
    #[error("`n` must be > 0 and <= {max}. Given: {given}")]
    Choices { max: usize, given: usize },
    #[error("`messages` cannot be empty")]
    NoMessages,
    #[error("a message needs `content` or `tool_calls`")]
    NoContent,
    #[error("`logit_bias` values must be >= -100 and <= 100")]
    LogitBias,
    #[error("`logit_bias` entries times choices must be <= {max}. Given: {given}")]
    Biases { max: usize, given: usize },
    #[error("the adapter `{0}` is not loaded; leave `adapter_id` out to use the base model")]
    NoAdapters(String),
    #[error(
        "the adapter `{name}` is not loaded; \
         choose `{loaded}`, or `{base_model}` for the base model"
    )]
    UnknownAdapter {
        name: String,
        loaded: String,
        base_model: String,
    },
    #[error("grammar is not valid: {0}")]
    Grammar(String),
    #[error("grammar is not valid: in the parameters of {tool:?}, {cause}")]
    #[strum(serialize = "grammar")]
    ToolSchema { tool: String, cause: String },
    #[error("grammar is not supported")]
    GrammarsDisabled,
    #[error("`decoder_input_details` == true is not supported when streaming tokens")]
    StreamedInputDetails,
    #[error("{0} is not supported; leave it out of the request")]
    Unsupported(&'static str),
    #[error("an image for a text model is not supported: {0}")]
    #[strum(serialize = "unsupported")]
    NoVision(Arc<str>),
    #[error("image {number} cannot be used: {cause}")]
    Image { number: usize, cause: String },
    #[error("the request has more than {0} images; send fewer, or raise --max-images")]
    Images(usize),
    #[error(
        "the prompt has {placeholder} {found} times, for {images} images; leave that token out of \
         the text, and use a chat template that writes it once for each image"
    )]
    Placeholders {
        placeholder: String,
        found: usize,
        images: usize,
    },
    #[error(
        "the prompt has {found} image tokens, but its images need {needed}; leave that token out of \
         the text, and do not `truncate` an image away"
    )]
    ImageTokens { found: usize, needed: usize },
    #[error("`prompt_embeds` is switched off; start the server with --enable-prompt-embeds")]
    PromptEmbeddingsDisabled,
    #[error(
        "`prompt_embeds` {cause}; send the base64 of a safetensors file with one float32, float16 \
         or bfloat16 tensor of the shape [tokens, {width}]"
    )]
    PromptEmbeddings { cause: String, width: usize },
    #[error(
        "`{0}` needs stored state, and this server stores none; \
         leave it out, and send the whole history in `input`"
    )]
    StoredState(&'static str),
    #[error("`input` refers to a stored item, and this server stores none; send the item itself")]
    ItemReference,
    #[error(
        "`thread` needs stored state, and this server stores none; \
         leave it out, and send the whole history in `messages`"
    )]
    StoredThread,
    #[error(
        "this route needs a model that {needs}, but the loaded one {does}, as on {route}; \
         serve {kind}"
    )]
    WrongTask {
        needs: &'static str,
        does: &'static str,
        route: &'static str,
        kind: &'static str,
    },
    #[error("`{field}` must have 1 to {max} entries. Given: {given}")]
    Inputs {
        field: &'static str,
        max: usize,
        given: usize,
    },
    #[error(
        "{name} has more than {max} tokens; shorten it, set `truncate` to true, \
         or start the server with --auto-truncate"
    )]
    InputTooLong { name: String, max: usize },
    #[error("{0} has no tokens; leave it out")]
    NoTokens(String),
    #[error(
        "{name} must have the ids {before:?} before its text and {after:?} after it, as this \
         model's tokenizer gives them; if another tokenizer made them, send the text instead \
         (in LangChain, set check_embedding_ctx_length=False)"
    )]
    ForeignIds {
        name: String,
        before: Vec<u32>,
        after: Vec<u32>,
    },
    #[error("`dimensions` must be from 1 to {0}")]
    Dimensions(usize),
    #[error("`truncate_prompt_tokens` must be -1, or from {least} to {limit}")]
    TruncateTo { least: usize, limit: usize },
    #[error("`prompt_name` must be absent, or one of the model's prompts: {0:?}")]
    PromptName(Vec<String>),
}

/// Refuses a text that would be copied for each choice, or repeated in each chunk.
pub fn check_length(field: &'static str, text: &str, max: usize) -> Result<(), ValidationError> {
    match text.len() {
        given if given > max => Err(ValidationError::FieldLength { field, max, given }),
        _ => Ok(()),
    }
}

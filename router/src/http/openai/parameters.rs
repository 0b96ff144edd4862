//! The fields that chats and completions share. They are parsed from the body on their own,
//! because an error in a flattened struct does not name its field.

use std::collections::HashMap;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Number;
use serde_json::value::RawValue;
use text_generation_common::ApiDialect;
use utoipa::ToSchema;

use crate::error::{ValidationError, check_length};
use crate::generation::{ANY_MODEL, Parameters, SamplingParams};
use crate::http::App;
use crate::http::body::parse;
use crate::http::error::ApiError;
use crate::http::unknown_fields::{fields_of, log_unknown_fields};
use crate::json::whole;

/// The model's name is limited because every chunk of a stream repeats it.
const MAX_MODEL_BYTES: usize = 1024;

/// Each generated token is compared with every stop token.
const MAX_STOP_TOKEN_IDS: usize = 1024;

/// OpenAI's fields for billing, storage and speed, which cannot change an answer.
const HARMLESS_FIELDS: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// Parses a body into the fields `F` of its route, and the shared ones. It logs any other field
/// that is not in `also_known`.
pub fn parse_halves<F: DeserializeOwned>(
    route: &'static str,
    json: &RawValue,
    also_known: &[&str],
) -> Result<(F, CommonParameters), ApiError> {
    let halves = (parse(json)?, parse(json)?);
    let known = [
        fields_of::<F>(),
        fields_of::<CommonParameters>(),
        HARMLESS_FIELDS,
        also_known,
    ];
    log_unknown_fields(route, json, &known);
    Ok(halves)
}

#[derive(Deserialize, ToSchema)]
// Generated clients know this schema by its released name.
#[schema(as = Controls)]
pub struct CommonParameters {
    /// A LoRA adapter's name, or the model's name or `tgi` for the base model. A server without
    /// adapters accepts any name.
    model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// How many choices to generate for each prompt.
    #[schema(minimum = 1)]
    n: Option<usize>,

    /// By default, the rest of the context.
    max_tokens: Option<u32>,
    /// Another name for `max_tokens`.
    max_completion_tokens: Option<u32>,
    /// No EOS, stop token or stop string ends the output before it has this many tokens.
    #[serde(default, deserialize_with = "whole")]
    min_tokens: Option<u32>,
    stop: Option<Stops>,
    /// These tokens end the output as EOS does, and add no text to it.
    #[serde(default, deserialize_with = "whole")]
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,

    /// 0 is greedy, and anything else samples.
    #[schema(minimum = 0)]
    temperature: Option<f32>,
    /// 0 and -1 turn it off.
    #[schema(minimum = -1)]
    #[serde(default, deserialize_with = "whole")]
    top_k: Option<i32>,
    /// 0 is greedy.
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f32>,
    /// Keeps the tokens that have at least this share of the likeliest one's probability.
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f32>,
    /// Added to the logits of these token ids: -100 to 100.
    #[schema(value_type = Option<HashMap<String, f32>>)]
    logit_bias: Option<LogitBias>,
    #[schema(exclusive_minimum = 0)]
    repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f32>,
    /// Choice i of a prompt uses `seed` + i. -1 draws a random one.
    #[schema(value_type = Option<i128>)]
    seed: Option<Seed>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    /// Adds a last chunk with no choices and the total usage.
    include_usage: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

/// This is parsed by hand, because serde would first copy an untagged enum into a tree of values.
struct LogitBias(HashMap<u32, f32>);

impl<'de> Deserialize<'de> for LogitBias {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        // TGI declares this field as a list and ignores it, so its clients may send one.
        let json = if json.starts_with('[') { "{}" } else { json };
        let biases = serde_json::from_str(json);
        (biases.map(Self)).map_err(|_| D::Error::custom("expected a map from token ids to numbers"))
    }
}

/// OpenAI's seeds are signed and TGI's are not, so either kind is accepted.
#[derive(Deserialize)]
#[serde(try_from = "Number")]
struct Seed(Option<u64>);

impl TryFrom<Number> for Seed {
    type Error = &'static str;

    fn try_from(number: Number) -> Result<Self, Self::Error> {
        match (number.as_u64(), number.as_i64()) {
            (_, Some(-1)) => Ok(Self(None)),
            (Some(seed), _) => Ok(Self(Some(seed))),
            (_, Some(negative)) => Ok(Self(Some(negative as u64))),
            (None, None) => Err("expected an integer of 64 bits"),
        }
    }
}

/// The part of [`CommonParameters`] that shapes the response rather than the generations.
pub struct ResponseOptions {
    /// The name that the response gives the model.
    pub model: String,
    pub streams: bool,
    pub includes_usage: bool,
    pub choices_per_prompt: usize,
    pub dialect: ApiDialect,
}

impl CommonParameters {
    /// The model that the client named, unless it sent the placeholder [`ANY_MODEL`].
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref().filter(|&name| name != ANY_MODEL)
    }

    /// Validates the fields, and splits them into those of the generations and of the response.
    /// The response names `model`, or else the served model.
    pub fn split(
        self,
        app: &App,
        model: Option<String>,
        max_choices: usize,
    ) -> Result<(Parameters, ResponseOptions), ValidationError> {
        check_length("model", self.model().unwrap_or_default(), MAX_MODEL_BYTES)?;
        let limits = app.generator.limits.under(Some(app.dialect));
        let (max, given) = (
            limits.max_client_batch_size.min(max_choices),
            self.n.unwrap_or(1),
        );
        if given == 0 || given > max {
            return Err(ValidationError::Choices { max, given });
        }
        let adapter = app
            .generator
            .adapters
            .answering(self.model())
            .map(str::to_owned);
        let stop_token_ids = self.stop_token_ids.unwrap_or_default();
        check_stop_tokens(&stop_token_ids, app)?;
        let options = ResponseOptions {
            model: model.unwrap_or_else(|| app.model_name.clone()),
            streams: self.stream == Some(true),
            includes_usage: (self.stream_options.as_ref())
                .is_some_and(|of| of.include_usage == Some(true)),
            choices_per_prompt: given,
            dialect: app.dialect,
        };
        let parameters = Parameters {
            dialect: Some(app.dialect),
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            max_tokens_field: match self.max_completion_tokens {
                Some(_) => "max_completion_tokens",
                None => "max_tokens",
            },
            adapter,
            stop: match self.stop {
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
                None => Vec::new(),
            },
            stop_token_ids,
            min_tokens: self.min_tokens.unwrap_or(0),
            ignore_eos: self.ignore_eos == Some(true),
            sampling: SamplingParams {
                logit_bias: self.logit_bias.map(|biases| biases.0).unwrap_or_default(),
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
                frequency_penalty: self.frequency_penalty,
                presence_penalty: self.presence_penalty,
                seed: self.seed.and_then(|seed| seed.0),
                ..SamplingParams::default()
            },
            ..Parameters::default()
        };
        Ok((parameters, options))
    }
}

fn check_stop_tokens(ids: &[u32], app: &App) -> Result<(), ValidationError> {
    let (max, given) = (MAX_STOP_TOKEN_IDS, ids.len());
    if given > max {
        return Err(ValidationError::StopTokenIds { max, given });
    }
    let unknown = ids.iter().find(|&&id| !app.generator.tokenizer.has_id(id));
    unknown.map_or(Ok(()), |&id| Err(ValidationError::UnknownStopToken(id)))
}

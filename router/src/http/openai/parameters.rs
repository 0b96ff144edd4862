//! The fields that chats and completions share. They are parsed from the body on their own,
//! because an error in a flattened struct does not name its field.

use std::collections::HashMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::error::{ValidationError, check_length};
use crate::generation::{ANY_MODEL, Generator, Parameters, SamplingParams};
use crate::http::App;

/// The model's name is limited because every chunk of a stream repeats it.
const MAX_MODEL_BYTES: usize = 1024;

#[derive(Deserialize, ToSchema)]
// Generated clients know this schema by its released name.
#[schema(as = Controls)]
pub struct CommonParameters {
    /// A LoRA adapter's name, or the model's id or `tgi` for the base model. A server without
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
    stop: Option<Stops>,
    ignore_eos: Option<bool>,

    /// 0 is greedy, and anything else samples.
    #[schema(minimum = 0)]
    temperature: Option<f32>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    top_p: Option<f32>,
    /// Added to the logits of these token ids: -100 to 100.
    #[schema(value_type = Option<HashMap<String, f32>>)]
    logit_bias: Option<LogitBias>,
    #[schema(exclusive_minimum = 0)]
    repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f32>,
    /// Choice i of a prompt uses `seed` + i.
    #[schema(format = "uint64")]
    seed: Option<u64>,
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

/// The part of [`CommonParameters`] that shapes the response rather than the generations.
pub struct ResponseOptions {
    /// The name that the response gives the model.
    pub model: String,
    pub streams: bool,
    pub includes_usage: bool,
    pub choices_per_prompt: usize,
}

impl CommonParameters {
    /// The model that the client named, unless it sent the placeholder [`ANY_MODEL`].
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref().filter(|&name| name != ANY_MODEL)
    }

    /// A server without adapters ignores the name, because clients send arbitrary ones.
    pub fn adapter(&self, generator: &Generator) -> Option<&str> {
        (self.model()).filter(|_| !generator.adapters.names.is_empty())
    }

    /// Validates the fields, and splits them into those of the generations and of the response.
    /// The response names `model`, or else the served model.
    pub fn split(
        self,
        app: &App,
        model: Option<String>,
    ) -> Result<(Parameters, ResponseOptions), ValidationError> {
        check_length("model", self.model().unwrap_or_default(), MAX_MODEL_BYTES)?;
        let (max, given) = (
            app.generator.limits.max_client_batch_size,
            self.n.unwrap_or(1),
        );
        if given == 0 || given > max {
            return Err(ValidationError::Choices { max, given });
        }
        let options = ResponseOptions {
            model: model.unwrap_or_else(|| app.model_id.clone()),
            streams: self.stream == Some(true),
            includes_usage: (self.stream_options.as_ref())
                .is_some_and(|of| of.include_usage == Some(true)),
            choices_per_prompt: given,
        };
        let parameters = Parameters {
            dialect: Some(app.dialect),
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            adapter: self.adapter(&app.generator).map(str::to_owned),
            stop: match self.stop {
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
                None => Vec::new(),
            },
            ignore_eos: self.ignore_eos == Some(true),
            sampling: SamplingParams {
                logit_bias: self.logit_bias.map(|biases| biases.0).unwrap_or_default(),
                temperature: self.temperature,
                top_p: self.top_p,
                repetition_penalty: self.repetition_penalty,
                frequency_penalty: self.frequency_penalty,
                presence_penalty: self.presence_penalty,
                seed: self.seed,
                ..SamplingParams::default()
            },
            ..Parameters::default()
        };
        Ok((parameters, options))
    }
}

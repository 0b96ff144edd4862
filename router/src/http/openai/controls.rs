//! The fields that chats and completions share. They are parsed from the body on their own,
//! because an error in a flattened struct does not name its field.

use std::collections::HashMap;
use std::num::ParseIntError;

use futures_util::future::try_join_all;
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::ToSchema;

use crate::error::{RequestError, ValidationError};
use crate::generation::{ANY_MODEL, Accepted, Choice, Generator, Parameters, Prompt, Sampling};

#[derive(Deserialize, ToSchema)]
pub struct Controls {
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

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a map from token ids to numbers")]
enum LogitBias {
    ById(HashMap<TokenId, f32>),
    /// TGI's type for the field, to which it gives no meaning.
    List(#[expect(dead_code)] Vec<IgnoredAny>),
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(try_from = "String")]
struct TokenId(u32);

impl TryFrom<String> for TokenId {
    type Error = ParseIntError;

    fn try_from(key: String) -> Result<Self, ParseIntError> {
        key.parse().map(Self)
    }
}

impl Controls {
    /// The model that the client has named, if it cares which.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref().filter(|&name| name != ANY_MODEL)
    }

    /// Without adapters the name has no meaning, and clients send all sorts.
    pub fn adapter(&self, generator: &Generator) -> Option<&str> {
        (self.model()).filter(|_| !generator.adapters().names().is_empty())
    }

    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn includes_usage(&self) -> bool {
        (self.stream_options.as_ref()).is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn choices_per_prompt(&self) -> usize {
        self.n.unwrap_or(1)
    }

    pub fn parameters(&self, generator: &Generator) -> Parameters {
        let greedy = self.temperature == Some(0.0);
        Parameters {
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            stop: match &self.stop {
                Some(Stops::One(stop)) => vec![stop.clone()],
                Some(Stops::Many(stops)) => stops.clone(),
                None => Vec::new(),
            },
            ignore_eos: self.ignore_eos == Some(true),
            adapter: self.adapter(generator).map(str::to_owned),
            sampling: Sampling {
                choice: if greedy {
                    Choice::Greedy
                } else {
                    Choice::Sample
                },
                logit_bias: match &self.logit_bias {
                    Some(LogitBias::ById(biases)) => {
                        biases.iter().map(|(id, &bias)| (id.0, bias)).collect()
                    }
                    Some(LogitBias::List(_)) | None => HashMap::new(),
                },
                temperature: self.temperature.filter(|_| !greedy),
                top_p: self.top_p,
                repetition_penalty: self.repetition_penalty,
                frequency_penalty: self.frequency_penalty,
                presence_penalty: self.presence_penalty,
                seed: self.seed,
                ..Sampling::default()
            },
            ..Parameters::default()
        }
    }

    /// Accepts all the choices, prompt after prompt, or none.
    pub async fn accept(
        &self,
        generator: &Generator,
        prompts: &[Prompt],
        parameters: &Parameters,
    ) -> Result<Vec<Accepted>, RequestError> {
        let max = generator.limits().max_client_batch_size;
        let given = self.choices_per_prompt();
        if given == 0 || given > max {
            return Err(ValidationError::Choices { max, given }.into());
        }
        let choices = (prompts.iter()).flat_map(|prompt| (0..given).zip(std::iter::repeat(prompt)));
        let choices: Vec<_> = choices.collect();
        try_join_all(choices.into_iter().map(|(number, prompt)| {
            let mut parameters = parameters.clone();
            parameters.sampling.seed = self.seed.map(|seed| seed.wrapping_add(number as u64));
            async move { generator.accept(prompt.clone(), &parameters).await }
        }))
        .await
    }
}

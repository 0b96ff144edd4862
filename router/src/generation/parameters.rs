//! What a client may ask of a generation, on any route, and the rules for it.

use std::collections::HashMap;

use text_generation_common::ApiDialect;

use crate::error::{ValidationError, check_length};
use crate::grammar::Grammar;
use crate::limits::{Limits, MAX_STOP_BYTES};
use crate::pb;

/// `max_new_tokens` up to this must fit in the context. A larger one means "as many as fit".
const GUARANTEED_NEW_TOKENS: usize = 1024;

#[derive(Default)]
pub struct Parameters {
    /// This is `None` on the native routes. With any dialect the request samples, unless
    /// `temperature` or `top_p` is 0, and a `top_k` of 0 or -1 is off. With OpenAI's, the model's
    /// sampling defaults and OpenAI's limits apply, and `max_new_tokens` is cut to fit the context.
    pub dialect: Option<ApiDialect>,
    /// May be 0 with `echo`.
    pub max_new_tokens: Option<u32>,
    /// The field that `max_new_tokens` came from, on a route under `/v1`.
    pub max_tokens_field: &'static str,
    /// No EOS, stop token or stop string ends the output before it has this many tokens.
    pub min_tokens: u32,
    pub truncate: Option<usize>,
    pub stop: Vec<String>,
    /// These end the output as EOS does, and add no text to it. `ignore_eos` does not affect them.
    /// They must be in the vocabulary.
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub top_n_tokens: u32,
    /// Reports the prompt's tokens. The next two fields add their logprobs and alternatives.
    pub echo: bool,
    pub prompt_logprobs: bool,
    pub prompt_top_n_tokens: u32,
    pub grammar: Option<Grammar>,
    /// An adapter's name, or the base model's.
    pub adapter: Option<String>,
    pub sampling: SamplingParams,
}

/// The logit processors as the client gave them, in the order that they apply.
#[derive(Default)]
pub struct SamplingParams {
    pub decoding: Decoding,
    pub logit_bias: HashMap<u32, f32>,
    pub watermark: bool,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub seed: Option<u64>,
}

/// How a token is chosen.
#[derive(Clone, Copy, Default)]
pub enum Decoding {
    Greedy,
    Sample,
    /// Greedy, unless the temperature or a filter is set to something that has an effect.
    #[default]
    Implied,
}

impl Parameters {
    /// Checks what does not depend on the prompt, apart from the adapter and [`SamplingParams`].
    pub(super) fn check(&self, limits: &Limits) -> Result<(), ValidationError> {
        if self.max_new_tokens == Some(0) && !self.echo {
            return Err(ValidationError::NoNewTokens(self.max_tokens_field));
        }
        self.check_stops(limits)?;
        if let Some(grammar) = &self.grammar {
            grammar.check_size().map_err(ValidationError::Grammar)?;
        }
        let max = limits.max_top_n_tokens;
        let given = self.top_n_tokens.max(self.prompt_top_n_tokens);
        if given > max {
            return Err(ValidationError::TopNTokens { max, given });
        }
        let max = limits.max_input_tokens;
        match self.truncate {
            Some(given) if given == 0 || given > max => {
                Err(ValidationError::Truncate { max, given })
            }
            _ => Ok(()),
        }
    }

    fn check_stops(&self, limits: &Limits) -> Result<(), ValidationError> {
        let (max, given) = (limits.max_stop_sequences, self.stop.len());
        if given > max {
            return Err(ValidationError::StopSequences { max, given });
        }
        if self.stop.iter().any(String::is_empty) {
            return Err(ValidationError::EmptyStopSequence);
        }
        (self.stop.iter()).try_for_each(|stop| check_length("stop", stop, MAX_STOP_BYTES))?;
        let (max, given) = (
            limits.max_stop_bytes,
            self.stop.iter().map(String::len).sum(),
        );
        if given > max {
            let field = "stop";
            return Err(ValidationError::FieldLength { field, max, given });
        }
        Ok(())
    }

    /// How many tokens may follow a prompt of `input` tokens.
    pub(super) fn output_length(
        &self,
        input: usize,
        limits: &Limits,
    ) -> Result<usize, ValidationError> {
        if input == 0 {
            return Err(ValidationError::EmptyInput);
        }
        let max = limits.max_total_tokens;
        let room = max.saturating_sub(input);
        let wanted = self.max_new_tokens.map_or(room, |wanted| wanted as usize);
        let guaranteed = match self.dialect {
            Some(ApiDialect::OpenAi) => 1,
            _ => GUARANTEED_NEW_TOKENS,
        };
        let new = wanted.min(guaranteed);
        if input + new > max {
            return Err(ValidationError::TotalTokens { max, input, new });
        }
        if input > limits.max_input_tokens {
            return Err(ValidationError::InputTokens {
                max: limits.max_input_tokens,
                given: input,
            });
        }
        let (max, given) = (wanted.min(room), self.min_tokens as usize);
        if given > max {
            return Err(ValidationError::MinTokens { max, given });
        }
        Ok(max)
    }
}

impl SamplingParams {
    pub(super) fn seed_of_choice(&self, number: usize) -> u64 {
        (self.seed).map_or_else(
            || fastrand::u64(..),
            |seed| seed.wrapping_add(number as u64),
        )
    }

    /// Checks the values, turns off those without effect, and draws a seed if one is needed. The
    /// biases, which may be many, are left for the caller to copy in.
    pub(super) fn resolve(
        &self,
        watermark: pb::Watermark,
    ) -> Result<pb::Sampling, ValidationError> {
        if !self.logit_bias.values().all(|bias| bias.abs() <= 100.0) {
            return Err(ValidationError::LogitBias);
        }
        let greedy = pb::Sampling {
            watermark: self.watermark.then_some(watermark),
            repetition_penalty: factor("repetition_penalty", self.repetition_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            ..pb::Sampling::default()
        };
        if self.top_k.is_some_and(|k| k <= 0) {
            return Err(ValidationError::NotPositive("top_k"));
        }
        if self.min_p.is_some_and(|p| !(0.0..=1.0).contains(&p)) {
            return Err(ValidationError::MinP);
        }
        let warped = pb::Sampling {
            temperature: factor("temperature", self.temperature)?,
            top_k: self.top_k.map(i32::unsigned_abs),
            top_p: probability("top_p", self.top_p)?,
            min_p: self.min_p.filter(|&p| p > 0.0),
            typical_p: probability("typical_p", self.typical_p)?,
            ..greedy.clone()
        };
        Ok(match self.decoding {
            Decoding::Greedy => greedy,
            Decoding::Implied if warped == greedy => greedy,
            Decoding::Sample | Decoding::Implied => pb::Sampling {
                seed: Some(self.seed_of_choice(0)),
                ..warped
            },
        })
    }
}

type Checked = Result<Option<f32>, ValidationError>;

fn factor(name: &'static str, value: Option<f32>) -> Checked {
    match value {
        Some(..=0.0) => Err(ValidationError::NotPositive(name)),
        Some(1.0) => Ok(None),
        _ => Ok(value),
    }
}

fn probability(name: &'static str, value: Option<f32>) -> Checked {
    match value {
        None | Some(1.0) => Ok(None),
        Some(p) if p > 0.0 && p < 1.0 => Ok(value),
        Some(_) => Err(ValidationError::Probability(name)),
    }
}

fn penalty(name: &'static str, value: Option<f32>) -> Checked {
    match value {
        None | Some(0.0) => Ok(None),
        Some(-2.0..=2.0) => Ok(value),
        Some(_) => Err(ValidationError::Penalty(name)),
    }
}

//! The prepared tokenizer: the one file through which the router knows a checkpoint.
//!
//! The shard writes it as strict JSON, in `checkpoint/tokenizer/`, whatever the checkpoint's format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub const TOKEN_NAMES: [&str; 7] = [
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "sep_token",
    "cls_token",
    "mask_token",
];

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(
        "Cannot load the tokenizer that the shard has prepared, {0}: {1}; \
         run the router beside shard 0, as the same user and from the same release"
    )]
    Prepared(PathBuf, tokenizers::Error),
    #[error("Cannot load {0}: {1}; give --tokenizer-config-path a file of valid JSON")]
    Override(PathBuf, tokenizers::Error),
    #[error("Cannot use the model's tokenizer: {0}; restore it from the original model")]
    Unusable(#[from] tokenizers::Error),
}

#[derive(Deserialize)]
pub struct PreparedTokenizer {
    /// A `tokenizer.json` with every added token, and with neither padding nor truncation.
    pub tokenizer: tokenizers::Tokenizer,
    /// The special tokens' texts, by their names in a chat template, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// Whether the text of a special token is tokenized as ordinary text.
    pub split_special_tokens: bool,
    /// Jinja sources by name. A model's only template is named `default`.
    pub chat_templates: BTreeMap<String, String>,
    pub chat_template_origin: TemplateOrigin,
    /// The ids that end a generation, besides that of `eos_token`.
    pub eos_token_ids: Vec<u32>,
    pub model_max_length: Option<usize>,
    #[serde(default)]
    pub sampling_defaults: SamplingDefaults,
}

/// What `generation_config.json` recommends. The shard has left out the values that are not valid.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct SamplingDefaults {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

/// Where the checkpoint keeps its templates, which ranks them against `--tokenizer-config-path`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TemplateOrigin {
    TemplateFiles,
    TokenizerConfig,
    ProcessorConfig,
}

impl PreparedTokenizer {
    pub fn read(path: &Path) -> tokenizers::Result<Self> {
        Ok(serde_json::from_str(&std::fs::read_to_string(path)?)?)
    }

    /// The names and texts of the standard special tokens. Templates see no others.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&'static str, &str)> {
        (TOKEN_NAMES.into_iter()).filter_map(|name| Some((name, &**self.special_tokens.get(name)?)))
    }
}

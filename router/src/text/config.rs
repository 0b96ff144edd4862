//! What a checkpoint's JSON files say about its tokens, beyond `tokenizer.json`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
#[error("Cannot load {path}: {cause}; restore the file from the original model")]
pub struct LoadError {
    path: PathBuf,
    cause: String,
}

impl LoadError {
    pub(super) fn new(path: &Path, cause: impl Display) -> Self {
        Self {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }
}

/// `tokenizer_config.json`.
#[derive(Default, Deserialize)]
pub struct TokenizerConfig {
    pub bos_token: Option<NamedToken>,
    pub eos_token: Option<NamedToken>,
    pub pad_token: Option<NamedToken>,
    pub unk_token: Option<NamedToken>,
    /// A float, because "no limit" is written as 10^30.
    pub model_max_length: Option<f64>,
    #[serde(default)]
    pub added_tokens_decoder: BTreeMap<u32, AddedToken>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum NamedToken {
    Text(String),
    Object { content: String },
}

impl NamedToken {
    pub fn text(&self) -> &str {
        let (Self::Text(text) | Self::Object { content: text }) = self;
        text
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
}

impl From<&AddedToken> for tokenizers::AddedToken {
    fn from(token: &AddedToken) -> Self {
        Self::from(&token.content, token.special)
            .single_word(token.single_word)
            .lstrip(token.lstrip)
            .rstrip(token.rstrip)
            .normalized(token.normalized.unwrap_or(!token.special))
    }
}

/// `generation_config.json` or `config.json`.
#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

/// The ids that end a generation, from the first of the model's files that names any.
pub fn eos_ids(model_dir: &Path) -> Result<Vec<u32>, LoadError> {
    for name in ["generation_config.json", "config.json"] {
        match read_if_present::<ModelConfig>(&model_dir.join(name))?.eos_token_id {
            Some(TokenIds::One(id)) => return Ok(vec![id]),
            Some(TokenIds::Many(ids)) => return Ok(ids),
            None => {}
        }
    }
    Ok(Vec::new())
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let bytes = std::fs::read(path).map_err(|error| LoadError::new(path, error))?;
    serde_json::from_slice(&bytes).map_err(|error| LoadError::new(path, error))
}

pub fn read_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T, LoadError> {
    if path.exists() {
        read(path)
    } else {
        Ok(T::default())
    }
}

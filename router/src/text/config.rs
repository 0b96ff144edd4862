//! What a checkpoint's JSON files say about its tokens, beyond `tokenizer.json`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::template::Embedded;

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
    bos_token: Option<NamedToken>,
    pub eos_token: Option<NamedToken>,
    pad_token: Option<NamedToken>,
    unk_token: Option<NamedToken>,
    sep_token: Option<NamedToken>,
    cls_token: Option<NamedToken>,
    mask_token: Option<NamedToken>,
    pub chat_template: Option<Embedded>,
    /// A float, because "no limit" is written as 10^30.
    pub model_max_length: Option<f64>,
    #[serde(default)]
    pub added_tokens_decoder: BTreeMap<u32, AddedToken>,
}

impl TokenizerConfig {
    /// Reads the model's file, or `replacement`.
    pub fn load(model_dir: &Path, replacement: Option<&Path>) -> Result<Self, LoadError> {
        let mut config: Self = match replacement {
            Some(path) => read(path)?,
            None => read_if_present(&model_dir.join("tokenizer_config.json"))?,
        };
        // As in transformers, an older checkpoint's other file has the last word.
        if config.added_tokens_decoder.is_empty() && replacement.is_none() {
            let older: Self = read_if_present(&model_dir.join("special_tokens_map.json"))?;
            config.bos_token = older.bos_token.or(config.bos_token);
            config.eos_token = older.eos_token.or(config.eos_token);
            config.pad_token = older.pad_token.or(config.pad_token);
            config.unk_token = older.unk_token.or(config.unk_token);
        }
        Ok(config)
    }

    /// The special tokens that have a name, and their texts.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let tokens = [
            ("bos_token", &self.bos_token),
            ("eos_token", &self.eos_token),
            ("pad_token", &self.pad_token),
            ("unk_token", &self.unk_token),
            ("sep_token", &self.sep_token),
            ("cls_token", &self.cls_token),
            ("mask_token", &self.mask_token),
        ];
        (tokens.into_iter()).filter_map(|(name, token)| Some((name, token.as_ref()?.text())))
    }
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

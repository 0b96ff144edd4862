//! What a checkpoint's JSON files say about its tokens, beyond `tokenizer.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::files::{LoadError, read, read_if_present};
use super::template::Embedded;

/// Where a model's text files are.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    /// The checkpoint.
    pub model: &'a Path,
    /// The tokenizer that the shard has prepared from it.
    pub tokenizer: &'a Path,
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
    /// Whether the text of a special token is ordinary text.
    pub split_special_tokens: Option<bool>,
}

/// The part of that file that has no bearing on the ids.
#[derive(Default, Deserialize)]
struct Usage {
    chat_template: Option<Embedded>,
    model_max_length: Option<f64>,
}

impl TokenizerConfig {
    /// The tokens are as the shard has resolved them from all of the model's files, and the rest
    /// is the model's own. A `replacement` stands for both.
    pub fn load(folders: Folders, replacement: Option<&Path>) -> Result<Self, LoadError> {
        const NAME: &str = "tokenizer_config.json";
        if let Some(path) = replacement {
            return read(path);
        }
        let usage: Usage = read_if_present(&folders.model.join(NAME))?;
        Ok(Self {
            chat_template: usage.chat_template,
            model_max_length: usage.model_max_length,
            ..read_if_present(&folders.tokenizer.join(NAME))?
        })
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
    /// The language model of a multimodal one.
    text_config: Option<Box<ModelConfig>>,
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
        let config: ModelConfig = read_if_present(&model_dir.join(name))?;
        match (config.eos_token_id).or_else(|| config.text_config?.eos_token_id) {
            Some(TokenIds::One(id)) => return Ok(vec![id]),
            Some(TokenIds::Many(ids)) => return Ok(ids),
            None => {}
        }
    }
    Ok(Vec::new())
}

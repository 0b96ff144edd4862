//! A model's tokenizer: the `tokenizer.json` that the shard has prepared, and what goes with it.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::config::{self, Folders, TokenizerConfig};
use super::escaping::{self, ControlTokens, Input};
use super::files::{self, LoadError};
use super::spelling::Spelling;
use super::template::ChatTemplates;
use crate::pb;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    /// For each id that the model has an embedding for, whether it is a token.
    is_token: Vec<bool>,
    special_ids: HashSet<u32>,
    control_tokens: ControlTokens,
    added_ids: (Vec<u32>, Vec<u32>),
    eos_ids: Arc<[u32]>,
    max_length: Option<usize>,
    chat_templates: ChatTemplates,
}

/// A token, and the bytes of the text that it covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub id: u32,
    pub start: usize,
    pub stop: usize,
}

impl Tokenizer {
    /// Reads the files that the shard names; `config_path` replaces `tokenizer_config.json`.
    pub fn of_model(
        model: &pb::InfoResponse,
        config_path: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let folders = Folders {
            model: Path::new(&model.model_dir),
            tokenizer: Path::new(&model.tokenizer_dir),
        };
        Self::load(folders, config_path, model.vocab_size)
    }

    pub(super) fn load(
        folders: Folders,
        config_path: Option<&Path>,
        num_embeddings: u32,
    ) -> Result<Self, LoadError> {
        let config = TokenizerConfig::load(folders, config_path)?;
        let path = folders.tokenizer.join("tokenizer.json");
        Self::new(
            files::read(&path)?,
            &config,
            ChatTemplates::load(folders.model, &config)?,
            config::eos_ids(folders.model)?,
            num_embeddings,
        )
        .map_err(|error| LoadError::new(&path, error))
    }

    fn new(
        mut inner: tokenizers::Tokenizer,
        config: &TokenizerConfig,
        chat_templates: ChatTemplates,
        mut eos_ids: Vec<u32>,
        num_embeddings: u32,
    ) -> tokenizers::Result<Self> {
        // Otherwise the library starts a thread for every core, in competition with the model.
        tokenizers::parallelism::set_parallelism(false);
        // A tokenizer saved after training often has these left on.
        inner.with_padding(None).with_truncation(None)?;
        inner.set_encode_special_tokens(config.split_special_tokens == Some(true));
        inner.add_tokens(config.added_tokens_decoder.values().map(Into::into))?;

        let eos = config.eos_token.as_ref();
        eos_ids.extend(eos.and_then(|token| inner.token_to_id(token.text())));
        let named = (config.named_tokens()).filter_map(|(_, text)| inner.token_to_id(text));
        let special_ids: HashSet<_> = (inner.get_added_tokens_decoder().into_iter())
            .filter_map(|(id, token)| token.special.then_some(id))
            .chain(named)
            .collect();
        let control_tokens = (inner.get_added_tokens_decoder().into_iter())
            .map(|(id, token)| (id, token.content))
            .filter(|(id, text)| special_ids.contains(id) || chat_templates.mention(text));

        Ok(Self {
            control_tokens: ControlTokens::new(control_tokens),
            added_ids: added_ids(&inner)?,
            spelling: Spelling::of(inner.get_decoder()),
            is_token: (0..num_embeddings)
                .map(|id| inner.id_to_token(id).is_some())
                .collect(),
            special_ids,
            eos_ids: eos_ids.into(),
            max_length: config
                .model_max_length
                .filter(|&max| max >= 1.0)
                .map(|max| max as usize),
            chat_templates,
            inner,
        })
    }

    /// The ids that go before and after a text's own, such as BOS.
    pub(super) fn added_ids(&self, input: &Input) -> (&[u32], &[u32]) {
        match input.add_special_tokens {
            true => (&self.added_ids.0, &self.added_ids.1),
            false => (&[], &[]),
        }
    }

    /// Tokenizes a text and adds no special tokens.
    pub fn encode_bare(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// Tokenizes these bytes of a text as if they were all of it, and adds no special tokens.
    pub(super) fn spans_in(
        &self,
        input: &Input,
        bytes: Range<usize>,
    ) -> tokenizers::Result<Vec<Span>> {
        let (text, offset) = (&input.text[bytes.clone()], bytes.start);
        let escaped = input.escaped.iter().filter(|at| bytes.contains(at));
        let escaped: Vec<_> = escaped.map(|at| at - offset).collect();
        let encoding = if escaped.is_empty() {
            self.inner.encode(text, false)?
        } else {
            escaping::encode(&self.inner, &self.control_tokens, text, &escaped)?
        };
        Ok((encoding.get_ids().iter().zip(encoding.get_offsets()))
            .map(|(&id, &(start, stop))| Span {
                id,
                start: offset + start,
                stop: offset + stop,
            })
            .collect())
    }

    /// The text of one token without any context.
    pub fn decode_alone(&self, id: u32) -> String {
        self.inner.decode(&[id], false).unwrap_or_default()
    }

    /// What a token adds to the text before it. It need not be whole characters.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        (self.inner.id_to_token(id)).map_or_else(Vec::new, |token| self.spelling.bytes(token))
    }

    /// Whether both the tokenizer and the model know this id.
    pub fn has_id(&self, id: u32) -> bool {
        self.is_token.get(id as usize) == Some(&true)
    }

    /// One more than the largest id.
    pub fn num_ids(&self) -> u32 {
        (self.is_token.iter().rposition(|&is_token| is_token)).map_or(0, |id| id as u32 + 1)
    }

    /// The gaps below [`Self::num_ids`].
    pub fn unused_ids(&self) -> Vec<u32> {
        (0..self.num_ids()).filter(|&id| !self.has_id(id)).collect()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    pub fn special_id(&self, text: &str) -> Option<u32> {
        self.inner
            .token_to_id(text)
            .filter(|&id| self.is_special(id))
    }

    pub fn control_tokens(&self) -> &ControlTokens {
        &self.control_tokens
    }

    pub fn chat_templates(&self) -> &ChatTemplates {
        &self.chat_templates
    }

    pub fn eos_ids(&self) -> Arc<[u32]> {
        Arc::clone(&self.eos_ids)
    }

    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }
}

/// What the post-processor puts before and after a text's tokens.
fn added_ids(library: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let text = tokenizers::Token::new(TEXT, String::new(), (0, 0));
    let text = tokenizers::Encoding::from_tokens(vec![text], 0);
    let whole = library.post_process(text, None, true)?;
    match Vec::from_iter(whole.get_ids().split(|&id| id == TEXT))[..] {
        [before, after] => Ok((before.to_vec(), after.to_vec())),
        _ => Err("its post-processor does not keep a text exactly once".into()),
    }
}

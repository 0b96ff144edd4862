//! A model's tokenizer, with its special tokens, EOS ids and chat templates.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tokenizers::{Encoding, PostProcessor, Token};

use super::config_override;
use super::escaping::{self, ControlTokens, Input};
use super::prepared::{LoadError, PreparedTokenizer, SamplingDefaults};
use super::template::ChatTemplates;
use super::token_bytes::TokenBytes;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    token_bytes: TokenBytes,
    /// For each row of the model's embedding table, whether the tokenizer has that id.
    is_token: Vec<bool>,
    special_ids: HashSet<u32>,
    pub control_tokens: ControlTokens,
    /// The ids that the post-processor puts before and after a text.
    added_ids: (Vec<u32>, Vec<u32>),
    pub eos_ids: Arc<[u32]>,
    pub max_length: Option<usize>,
    pub sampling_defaults: SamplingDefaults,
    pub chat_templates: ChatTemplates,
}

/// A token, and the bytes of the text that it covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenSpan {
    pub id: u32,
    pub start: usize,
    pub stop: usize,
}

impl Tokenizer {
    /// `path` is the file that the shard has prepared, and `vocab_size` the model's.
    pub fn load(
        path: &Path,
        config_path: Option<&Path>,
        vocab_size: u32,
    ) -> Result<Self, LoadError> {
        // Otherwise the library starts a thread for every core, in competition with the model.
        tokenizers::parallelism::set_parallelism(false);
        let mut prepared = PreparedTokenizer::read(path)
            .map_err(|cause| LoadError::Prepared(path.into(), cause))?;
        if let Some(path) = config_path {
            config_override::apply(path, &mut prepared)
                .map_err(|cause| LoadError::Override(path.into(), cause))?;
        }
        Ok(Self::new(prepared, vocab_size)?)
    }

    fn new(prepared: PreparedTokenizer, vocab_size: u32) -> tokenizers::Result<Self> {
        let chat_templates = ChatTemplates::new(&prepared.chat_templates, prepared.named_tokens());
        let id_of = |text: &str| prepared.tokenizer.token_to_id(text);
        let named: Vec<_> = prepared
            .named_tokens()
            .filter_map(|(_, text)| id_of(text))
            .collect();
        let eos = prepared
            .special_tokens
            .get("eos_token")
            .and_then(|text| id_of(text));

        let mut inner = prepared.tokenizer;
        inner.set_encode_special_tokens(prepared.split_special_tokens);
        let special_ids: HashSet<_> = (inner.get_added_tokens_decoder().into_iter())
            .filter_map(|(id, token)| token.special.then_some(id))
            .chain(named)
            .collect();
        let control_tokens = (inner.get_added_tokens_decoder().into_iter())
            .map(|(id, token)| (id, token.content))
            .filter(|(id, text)| special_ids.contains(id) || chat_templates.any_contains(text));

        Ok(Self {
            control_tokens: ControlTokens::new(control_tokens),
            added_ids: added_ids(&inner)?,
            token_bytes: TokenBytes::new(inner.get_decoder())?,
            is_token: (0..vocab_size)
                .map(|id| inner.id_to_token(id).is_some())
                .collect(),
            special_ids,
            eos_ids: prepared.eos_token_ids.into_iter().chain(eos).collect(),
            max_length: prepared.model_max_length,
            sampling_defaults: prepared.sampling_defaults,
            chat_templates,
            inner,
        })
    }

    /// The ids that go before and after a text's own, such as BOS.
    pub(super) fn added_ids(&self, input: &Input) -> (&[u32], &[u32]) {
        match input.add_special_tokens {
            true => self.wrapping_ids(),
            false => (&[], &[]),
        }
    }

    /// The ids that the post-processor puts before and after a text.
    pub fn wrapping_ids(&self) -> (&[u32], &[u32]) {
        (&self.added_ids.0, &self.added_ids.1)
    }

    /// How many ids the post-processor adds to one text, or to a pair.
    pub fn num_added_ids(&self, is_pair: bool) -> usize {
        (self.inner.get_post_processor()).map_or(0, |processor| processor.added_tokens(is_pair))
    }

    /// The ids and the token types of two texts as one input, with their special tokens.
    pub fn wrap_pair(
        &self,
        first: &[u32],
        second: &[u32],
    ) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
        let second = Some(encoding_of(second, 1));
        let whole = self
            .inner
            .post_process(encoding_of(first, 0), second, true)?;
        Ok((whole.get_ids().to_vec(), whole.get_type_ids().to_vec()))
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
    ) -> tokenizers::Result<Vec<TokenSpan>> {
        let (text, offset) = (&input.text[bytes.clone()], bytes.start);
        let escaped = input.escaped.iter().filter(|at| bytes.contains(at));
        let escaped: Vec<_> = escaped.map(|at| at - offset).collect();
        let encoding = if escaped.is_empty() {
            self.inner.encode(text, false)?
        } else {
            escaping::encode(&self.inner, &self.control_tokens, text, &escaped)?
        };
        Ok((encoding.get_ids().iter().zip(encoding.get_offsets()))
            .map(|(&id, &(start, stop))| TokenSpan {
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
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let bytes_of = |token| self.token_bytes.of(token, added.contains_key(&id));
        self.inner.id_to_token(id).map_or_else(Vec::new, bytes_of)
    }

    /// Whether both the tokenizer and the model know this id.
    pub fn has_id(&self, id: u32) -> bool {
        self.is_token.get(id as usize) == Some(&true)
    }

    /// One more than the largest id.
    pub fn num_ids(&self) -> u32 {
        (self.is_token.iter().rposition(|&is_token| is_token)).map_or(0, |id| id as u32 + 1)
    }

    /// The ids below [`Self::num_ids`] that no token has.
    pub fn unused_ids(&self) -> Vec<u32> {
        (0..self.num_ids()).filter(|&id| !self.has_id(id)).collect()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    /// The special tokens that the model has, in order.
    pub fn special_ids(&self) -> Vec<u32> {
        let mut ids = Vec::from_iter(
            self.special_ids
                .iter()
                .copied()
                .filter(|&id| self.has_id(id)),
        );
        ids.sort_unstable();
        ids
    }

    pub fn has_token(&self, text: &str) -> bool {
        self.inner.token_to_id(text).is_some()
    }

    pub fn special_id(&self, text: &str) -> Option<u32> {
        self.inner
            .token_to_id(text)
            .filter(|&id| self.is_special(id))
    }
}

/// What the post-processor puts before and after a text's tokens.
fn added_ids(library: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let whole = library.post_process(encoding_of(&[TEXT], 0), None, true)?;
    match Vec::from_iter(whole.get_ids().split(|&id| id == TEXT))[..] {
        [before, after] => Ok((before.to_vec(), after.to_vec())),
        _ => Err("its post-processor does not keep a text exactly once".into()),
    }
}

fn encoding_of(ids: &[u32], token_type: u32) -> Encoding {
    let tokens = ids.iter().map(|&id| Token::new(id, String::new(), (0, 0)));
    Encoding::from_tokens(tokens.collect(), token_type)
}

//! The bytes that a token stands for.
//!
//! A tokenizer's own decoder returns strings, and so destroys a token that is part of a character.
//! llguidance could list the bytes of a whole vocabulary, but it refuses Unigram models and most
//! decoders, and does not decode added tokens, such as Gemma's runs of `▁`.

use serde_json::{Value, json};
use tokenizers::decoders::byte_level::ByteLevel;
use tokenizers::{Decoder, DecoderWrapper};

pub enum TokenBytes {
    /// GPT-2's scheme: each character of a token stands for one byte.
    ByteLevel(Vec<Option<u8>>),
    /// SentencePiece's scheme: `<0xE2>` is a byte, and any other token is text.
    ByteFallback(DecoderWrapper),
    Text(Option<DecoderWrapper>),
}

impl TokenBytes {
    pub fn new(decoder: Option<&DecoderWrapper>) -> tokenizers::Result<Self> {
        let is_byte_level = |stage: &_| matches!(stage, DecoderWrapper::ByteLevel(_));
        let is_fallback = |stage: &_| matches!(stage, DecoderWrapper::ByteFallback(_));
        Ok(match decoder {
            Some(decoder) if has(decoder, is_byte_level) => Self::ByteLevel(byte_level_alphabet()?),
            Some(decoder) if has(decoder, is_fallback) => Self::ByteFallback(decoder.clone()),
            _ => Self::Text(decoder.cloned()),
        })
    }

    /// What `token` adds to the text before it.
    pub fn of(&self, token: String, is_added: bool) -> Vec<u8> {
        match self {
            // An added token is plain text, which may lie outside the alphabet. It is never part of
            // a character either: DeepSeek Coder's `ü` is that letter, and not the byte 0xFC.
            Self::ByteLevel(alphabet) => {
                (token.chars().map(|symbol| *alphabet.get(symbol as usize)?))
                    .collect::<Option<Vec<_>>>()
                    .filter(|bytes| !is_added || str::from_utf8(bytes).is_ok())
                    .unwrap_or_else(|| token.into_bytes())
            }
            Self::ByteFallback(decoder) => match fallback_byte(&token) {
                Some(byte) => vec![byte],
                None => decode_after_text(decoder, token),
            },
            Self::Text(Some(decoder)) => decode_after_text(decoder, token),
            Self::Text(None) => format!(" {token}").into_bytes(),
        }
    }
}

fn has(decoder: &DecoderWrapper, is_wanted: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages
            .get_decoders()
            .iter()
            .any(|stage| has(stage, is_wanted)),
        stage => is_wanted(stage),
    }
}

/// The byte for each of the 256 characters that byte-level tokens use, indexed by code point.
fn byte_level_alphabet() -> tokenizers::Result<Vec<Option<u8>>> {
    let symbols = Vec::from_iter(ByteLevel::alphabet());
    let vocab: Value = symbols.iter().map(char::to_string).zip(0..).collect();
    let json =
        json!({"decoder": {"type": "ByteLevel"}, "added_tokens": [], "model": {"vocab": vocab}});
    let bytes = llguidance::token_bytes_from_tokenizer_json(&json)?;
    let byte_of = |symbol| Some(bytes[symbols.iter().position(|&each| each == symbol)?][0]);
    let last = symbols.iter().copied().max().unwrap_or_default();
    Ok(('\0'..=last).map(byte_of).collect())
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16)
        .ok()
        .filter(|_| digits.len() == 2)
}

/// Decoders strip the space from the first token of a text, so this puts another before it.
fn decode_after_text(decoder: &DecoderWrapper, token: String) -> Vec<u8> {
    const BEFORE: &str = "a";
    match decoder.decode(vec![BEFORE.to_owned(), token.clone()]) {
        Ok(text) => text.strip_prefix(BEFORE).unwrap_or(&text).into(),
        Err(_) => token.into_bytes(),
    }
}

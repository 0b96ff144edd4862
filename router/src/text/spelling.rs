//! The bytes that a token stands for.
//!
//! A tokenizer's own decoder returns strings, and so destroys a token that is part of a character.

use tokenizers::{Decoder, DecoderWrapper};

pub enum Spelling {
    /// GPT-2's: each character of a token stands for one byte.
    ByteLevel,
    /// SentencePiece's: `<0xE2>` is a byte, and any other token is text.
    ByteFallback(DecoderWrapper),
    Text(Option<DecoderWrapper>),
}

impl Spelling {
    pub fn of(decoder: Option<&DecoderWrapper>) -> Self {
        match decoder {
            Some(decoder)
                if has(decoder, |stage| {
                    matches!(stage, DecoderWrapper::ByteLevel(_))
                }) =>
            {
                Self::ByteLevel
            }
            Some(decoder)
                if has(decoder, |stage| {
                    matches!(stage, DecoderWrapper::ByteFallback(_))
                }) =>
            {
                Self::ByteFallback(decoder.clone())
            }
            _ => Self::Text(decoder.cloned()),
        }
    }

    /// What `token` adds to the text before it.
    pub fn bytes(&self, token: String) -> Vec<u8> {
        match self {
            // An added token is plain text, which may lie outside the alphabet.
            Self::ByteLevel => (token.chars().map(byte_of_symbol))
                .collect::<Option<_>>()
                .unwrap_or_else(|| token.into_bytes()),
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

/// Printable Latin-1 stands for itself; the other 68 bytes take the code points from U+0100 on.
fn byte_of_symbol(symbol: char) -> Option<u8> {
    match u32::from(symbol) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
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

//! Measures and repairs JSON text before it is parsed. As a tree, `{"":0}` takes 60 times its
//! size.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The most values and keys that one request may have parsed. They take up to about 25 MB.
pub const MAX_JSON_ITEMS: usize = 100_000;

#[derive(Default)]
pub struct JsonShape {
    /// How deeply arrays and objects are nested.
    pub depth: usize,
    /// The values and keys, or a few more where arrays and objects are empty.
    pub items: usize,
}

impl JsonShape {
    pub fn of(json: &str) -> Self {
        let (mut shape, mut depth, mut in_string) = (Self::default(), 0_usize, false);
        let mut bytes = json.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => drop(bytes.next()),
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b'[' | b'{' => {
                    depth += 1;
                    shape.depth = shape.depth.max(depth);
                    shape.items += 1;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' | b':' => shape.items += 1,
                _ => {}
            }
        }
        shape
    }
}

/// Turns each `\u` escape of a lone surrogate into that of U+FFFD. JavaScript and Python write one
/// for a string that was cut inside an emoji, and serde_json would refuse the whole text.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE_BYTES: usize = 6;
    let code_unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        at += match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
            (Some(0xD800..0xE000), _) => {
                json[at..at + ESCAPE_BYTES].copy_from_slice(b"\\ufffd");
                ESCAPE_BYTES
            }
            // The escaped character may be a backslash, which begins no escape.
            _ => 2,
        };
    }
}

/// Deserializes an integer, or a list of them, which a client may have written like `40.0`.
pub fn whole<'de, D: Deserializer<'de>, T: DeserializeOwned>(json: D) -> Result<T, D::Error> {
    fn convert(value: Value) -> Value {
        match (value.as_f64(), value) {
            (_, Value::Array(items)) => items.into_iter().map(convert).collect(),
            (Some(number), _) if number == number as i64 as f64 => (number as i64).into(),
            (_, value) => value,
        }
    }
    T::deserialize(convert(Value::deserialize(json)?)).map_err(D::Error::custom)
}

#[derive(Debug, thiserror::Error)]
#[error("{0} has more than {MAX_JSON_ITEMS} JSON values and keys; send less")]
pub struct TooManyItems(pub &'static str);

/// Parses JSON that came inside strings. All the texts that one instance parses share one limit.
#[derive(Default)]
pub struct EmbeddedJson {
    num_items: usize,
}

impl EmbeddedJson {
    pub fn parse(&mut self, json: &str) -> Result<serde_json::Result<Value>, TooManyItems> {
        self.num_items += JsonShape::of(json).items;
        if self.num_items > MAX_JSON_ITEMS {
            return Err(TooManyItems("the JSON inside the body's strings"));
        }
        let mut json = json.as_bytes().to_vec();
        replace_lone_surrogates(&mut json);
        Ok(serde_json::from_slice(&json))
    }
}

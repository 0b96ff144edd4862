//! Reads a checkpoint's text files, as Python and Windows editors write them.

use std::fmt::Display;
use std::path::{Path, PathBuf};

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

/// Without any byte-order mark.
pub fn read_text(path: &Path) -> Result<String, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|error| LoadError::new(path, error))?;
    Ok(match text.strip_prefix('\u{FEFF}') {
        Some(rest) => rest.to_owned(),
        None => text,
    })
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    serde_json::from_str(&null_for_non_finite(&read_text(path)?))
        .map_err(|error| LoadError::new(path, error))
}

pub fn read_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T, LoadError> {
    if path.exists() {
        read(path)
    } else {
        Ok(T::default())
    }
}

/// Python writes `Infinity` and `NaN`, which JSON lacks.
fn null_for_non_finite(json: &str) -> String {
    let mut result = String::with_capacity(json.len());
    let mut rest = json;
    while !rest.is_empty() {
        let (between, quoted) = rest.split_at(rest.find('"').unwrap_or(rest.len()));
        if between.contains(['I', 'N']) {
            let words = ["-Infinity", "Infinity", "NaN"];
            result += &(words.iter()).fold(between.to_owned(), |s, word| s.replace(word, "null"));
        } else {
            result += between;
        }
        let (string, after) = quoted.split_at(string_length(quoted));
        result += string;
        rest = after;
    }
    result
}

/// The bytes of the string that `json` starts with, quotes included; all of them if it never ends.
fn string_length(json: &str) -> usize {
    let mut is_escaped = false;
    for (index, byte) in json.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return index + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    json.len()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn what_python_reads_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"NaN": [NaN, -Infinity], "é\" NaN \\": Infinity, "": "Infinity"}"#;
        std::fs::write(&file, format!("\u{FEFF}{text}\r\n")).unwrap();
        assert_eq!(
            read::<Value>(file.path()).unwrap(),
            json!({"NaN": [null, null], "é\" NaN \\": null, "": "Infinity"})
        );

        std::fs::write(&file, r#"{"cut short\"#).unwrap();
        assert!(read::<Value>(file.path()).is_err());
    }
}

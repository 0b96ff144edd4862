//! `--tokenizer-config-path`: the operator's file, in place of the model's `tokenizer_config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::prepared::{PreparedTokenizer, TOKEN_NAMES, TemplateOrigin};
use super::template::DEFAULT_TEMPLATE;

/// Replaces all that the model's own file would have set, and adds the listed tokens.
pub fn apply(path: &Path, prepared: &mut PreparedTokenizer) -> tokenizers::Result<()> {
    let text = std::fs::read_to_string(path)?;
    let json = null_for_non_finite(text.trim_start_matches('\u{FEFF}'));
    let config: TokenizerConfig = serde_json::from_str(&json)?;

    prepared.special_tokens.clear();
    for name in TOKEN_NAMES {
        // A token is its text, or an object with the text as its `content`.
        if let Some(token) = config.others.get(name).filter(|token| !token.is_null()) {
            let text = token.as_str().or(token["content"].as_str());
            let text = text.ok_or_else(|| format!("`{name}` is not a token"))?;
            prepared.special_tokens.insert(name.into(), text.into());
        }
    }
    (prepared.tokenizer).add_tokens(config.added_tokens_decoder.into_values().map(Into::into))?;
    prepared.split_special_tokens = config.split_special_tokens == Some(true);
    prepared.model_max_length = (config.model_max_length)
        .filter(|&max| max >= 1.0)
        .map(|max| max as usize);
    match (&prepared.chat_template_origin, config.chat_template) {
        (TemplateOrigin::TemplateFiles, _) | (TemplateOrigin::ProcessorConfig, None) => {}
        (_, templates) => prepared.chat_templates = templates.map(by_name).unwrap_or_default(),
    }
    Ok(())
}

#[derive(Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    /// A float, because "no limit" is written as 10^30.
    model_max_length: Option<f64>,
    #[serde(default)]
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    split_special_tokens: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    List(Vec<NamedTemplate>),
    Map(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

fn by_name(templates: Templates) -> BTreeMap<String, String> {
    match templates {
        Templates::One(source) => [(DEFAULT_TEMPLATE.to_owned(), source)].into(),
        Templates::List(list) => list.into_iter().map(|of| (of.name, of.template)).collect(),
        Templates::Map(sources) => sources,
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
}

impl From<AddedToken> for tokenizers::AddedToken {
    fn from(token: AddedToken) -> Self {
        Self::from(token.content, token.special)
            .single_word(token.single_word)
            .lstrip(token.lstrip)
            .rstrip(token.rstrip)
            .normalized(token.normalized.unwrap_or(!token.special))
    }
}

/// Python writes `Infinity` and `NaN`, which JSON lacks.
fn null_for_non_finite(json: &str) -> String {
    let (mut result, mut in_string) = (String::with_capacity(json.len()), false);
    for piece in json.split_inclusive('"') {
        if in_string {
            result += piece;
        } else {
            let words = ["-Infinity", "Infinity", "NaN"];
            result += &(words.iter()).fold(piece.to_owned(), |s, word| s.replace(word, "null"));
        }
        // An odd number of backslashes escapes the quote that ends the piece.
        let backslashes = piece
            .bytes()
            .rev()
            .skip(1)
            .take_while(|&byte| byte == b'\\');
        in_string ^= backslashes.count() % 2 == 0;
    }
    result
}

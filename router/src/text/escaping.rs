//! Keeps a user's text from being tokenized as the control tokens that it spells.
//!
//! A template's output is one string, in which the user's text can no longer be told from the
//! template's. So before rendering, a marker goes after the first character of each spelled token.
//! Afterwards the markers are taken out and their places noted, and the tokenizer lets no added
//! token cover those characters. A chat in which no control token could begin is not touched.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use tokenizers::normalizer::Range;
use tokenizers::{Encoding, Model, NormalizedString, OffsetType, PreTokenizer, Token, Tokenizer};

/// Each escape inserts a marker, so this bounds how much a conversation can grow.
const MAX_ESCAPES: usize = 200_000;
/// Entry i hides a character of i + 1 bytes, so that offsets stay the same.
const PLACEHOLDERS: [char; 4] = ['~', '¤', '\u{E000}', '\u{F0000}'];

const BRACKETS: [(&str, &str); 3] = [("<", ">"), ("</", ">"), ("[", "]")];
/// Templates look these keys up, so they must stay as they are.
const SCHEMA_KEYS: [&str; 9] = [
    "type",
    "function",
    "name",
    "description",
    "parameters",
    "properties",
    "required",
    "items",
    "enum",
];

/// A text to tokenize.
#[derive(Clone, Default)]
pub struct Input {
    pub text: String,
    /// Whether it gets the tokenizer's BOS and EOS. A chat template writes its own.
    pub add_special_tokens: bool,
    /// The byte offsets of characters that no added token may cover, in order.
    pub(super) escaped: Vec<usize>,
}

impl Input {
    /// A raw prompt, in which the text of a special token is that token.
    pub fn raw(text: String) -> Self {
        Self {
            text,
            add_special_tokens: true,
            escaped: Vec::new(),
        }
    }

    /// Replaces the unescaped occurrences of a control token with `texts`, in order. If there are
    /// more or fewer of them, nothing changes and the error is their number.
    pub fn replace_token(&mut self, token: &str, texts: &[&str]) -> Result<(), usize> {
        let escapes_before = |end| self.escaped.partition_point(|&offset| offset < end);
        let is_token =
            |&start: &usize| escapes_before(start) == escapes_before(start + token.len());
        let starts = self.text.match_indices(token).map(|(start, _)| start);
        let starts = Vec::from_iter(starts.filter(is_token));
        if starts.len() != texts.len() {
            return Err(starts.len());
        }
        for (&start, text) in starts.iter().zip(texts).rev() {
            self.text.replace_range(start..start + token.len(), text);
            for offset in self.escaped.iter_mut().filter(|offset| **offset > start) {
                *offset = *offset + text.len() - token.len();
            }
        }
        Ok(())
    }
}

/// The special tokens, and other added tokens that a chat template writes. DeepSeek's turn markers
/// and Qwen's `<tool_response>` are of the second kind.
pub struct ControlTokens {
    ids: HashMap<String, u32>,
    sorted_ids: Vec<u32>,
    /// Sorted, and without those that begin with another, so that a binary search finds a match.
    texts: Vec<String>,
    first_characters: Vec<char>,
}

impl ControlTokens {
    pub fn new(tokens: impl Iterator<Item = (u32, String)>) -> Self {
        // Some vocabularies have runs of spaces as added tokens, which are ordinary text.
        let tokens = tokens.filter(|(_, text)| !text.trim().is_empty());
        let ids: HashMap<_, _> = tokens.map(|(id, text)| (text, id)).collect();
        let mut texts = Vec::from_iter(ids.keys().cloned());
        texts.sort();
        texts.dedup_by(|later, earlier| later.starts_with(earlier.as_str()));
        let mut first_characters = Vec::from_iter(texts.iter().flat_map(|of| of.chars().next()));
        first_characters.dedup();
        let mut sorted_ids = Vec::from_iter(ids.values().copied());
        sorted_ids.sort_unstable();
        Self {
            ids,
            sorted_ids,
            texts,
            first_characters,
        }
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).copied()
    }

    /// A user's `text` after the model's own `prompt`. Only the prompt can spell a control token.
    pub fn plain_text(&self, prompt: String, text: &str) -> Input {
        let starts = text.match_indices(self.first_characters.as_slice());
        let spelled = starts.filter(|&(start, _)| self.any_at_start(&text[start..]));
        Input {
            escaped: spelled.map(|(start, _)| prompt.len() + start).collect(),
            text: prompt + text,
            add_special_tokens: false,
        }
    }

    /// The indices of the control tokens among `ids`.
    pub fn positions(&self, ids: &[u32]) -> Arc<[usize]> {
        let is_control = |&index: &usize| self.sorted_ids.binary_search(&ids[index]).is_ok();
        (0..ids.len()).filter(is_control).collect()
    }

    /// The control token that `text` starts with.
    pub fn at_start(&self, text: &str) -> Option<&str> {
        let after = self.texts.partition_point(|token| token.as_str() <= text);
        let token = self.texts[..after].last()?;
        text.starts_with(token).then_some(token)
    }

    fn any_at_start(&self, text: &str) -> bool {
        self.at_start(text).is_some()
    }

    /// The control tokens that the input spells with no escaped character, in order.
    fn within(&self, input: &Input) -> impl Iterator<Item = &str> {
        let starts = input.text.match_indices(self.first_characters.as_slice());
        starts.filter_map(|(start, _)| {
            let token = self.at_start(&input.text[start..])?;
            let escapes_before = |end| input.escaped.partition_point(|&offset| offset < end);
            (escapes_before(start) == escapes_before(start + token.len())).then_some(token)
        })
    }

    /// Whether `text` is a prefix of a control token.
    fn any_starts_with(&self, text: &str) -> bool {
        let next = self.texts.partition_point(|token| token.as_str() < text);
        (self.texts.get(next)).is_some_and(|token| token.starts_with(text))
    }
}

/// The markers of one conversation.
pub struct Escaper<'a> {
    tokens: &'a ControlTokens,
    /// A random run of digits, because digits survive `tojson` and changes of case.
    marker: String,
    /// A template that deletes text, such as `/no_think`, could join the halves of a token.
    template_deletes_text: bool,
    count: usize,
}

impl<'a> Escaper<'a> {
    pub fn new(tokens: &'a ControlTokens, template_source: &str) -> Self {
        Self {
            tokens,
            marker: fastrand::u64(1 << 60..).to_string(),
            template_deletes_text: template_source.contains("replace"),
            count: 0,
        }
    }

    /// Escapes a message's content, which may end in part of a token that the next message completes.
    pub fn escape_content(&mut self, text: &mut String) {
        let (tokens, escapes_all) = (self.tokens, self.template_deletes_text);
        let trailing_space = text.len() - text.trim_end().len();
        self.escape_where(text, |rest| {
            let visible = &rest[..rest.len().saturating_sub(trailing_space)];
            escapes_all || tokens.any_at_start(rest) || tokens.any_starts_with(visible)
        });
    }

    pub fn escape(&mut self, text: &mut String) {
        let tokens = self.tokens;
        self.escape_where(text, |rest| tokens.any_at_start(rest));
    }

    /// Escapes a name or a key. Templates put those in tags, whose brackets could complete a token.
    pub fn escape_name(&mut self, name: &mut String) {
        let tokens = self.tokens;
        let is_token_in = |(open, close)| tokens.any_at_start(&format!("{open}{name}{close}"));
        let is_completed = BRACKETS.into_iter().any(is_token_in) && !SCHEMA_KEYS.contains(&&**name);
        self.escape_where(name, |rest| {
            tokens.any_at_start(rest) || tokens.any_starts_with(rest)
        });
        if let Some(first) = name.chars().next().filter(|_| is_completed) {
            name.insert_str(first.len_utf8(), &self.marker);
            self.count += 1;
        }
    }

    /// Escapes every string and key.
    pub fn escape_json(&mut self, value: &mut Value) {
        edit_strings(value, &mut |text, is_key| match is_key {
            true => self.escape_name(text),
            false => self.escape(text),
        });
    }

    /// `is_token` is given the text from each character that a control token begins with.
    fn escape_where(&mut self, text: &mut String, is_token: impl Fn(&str) -> bool) {
        let (mut escaped, mut copied) = (String::new(), 0);
        for (start, first) in text.match_indices(self.tokens.first_characters.as_slice()) {
            if self.count <= MAX_ESCAPES && is_token(&text[start..]) {
                let end = start + first.len();
                escaped.extend([&text[copied..end], &self.marker]);
                (copied, self.count) = (end, self.count + 1);
            }
        }
        if copied > 0 {
            *text = escaped + &text[copied..];
        }
    }

    /// Fails if the limit on escapes left some text unescaped.
    pub fn check_count(&self) -> Result<(), String> {
        if self.count > MAX_ESCAPES {
            return Err(format!(
                "the messages have more than {MAX_ESCAPES} places where a special token could \
                 begin; send a shorter conversation"
            ));
        }
        Ok(())
    }

    /// The prompt that `template` makes of escaped variables.
    ///
    /// A template that measures or cuts a text sees its markers. So it runs again without them, and
    /// that output is preferred if it has the same control tokens.
    pub fn render(
        &self,
        mut variables: Value,
        template: impl Fn(&Value) -> Result<String, String>,
    ) -> Result<Input, String> {
        let escaped = self.remove_markers(&template(&variables)?);
        if self.count == 0 {
            return Ok(escaped);
        }
        edit_strings(&mut variables, &mut |text, _| {
            *text = text.replace(&self.marker, "");
        });
        let plain = Input {
            text: template(&variables)?,
            ..Input::default()
        };
        let is_harmless = self.tokens.within(&plain).eq(self.tokens.within(&escaped));
        Ok(if is_harmless { plain } else { escaped })
    }

    fn remove_markers(&self, rendered: &str) -> Input {
        let mut input = Input::default();
        for (index, piece) in rendered.split(&self.marker).enumerate() {
            let marked = input.text.char_indices().next_back().filter(|_| index > 0);
            input.escaped.extend(marked.map(|(offset, _)| offset));
            input.text += piece;
        }
        input.escaped.dedup();
        input
    }
}

/// Applies `edit` to every string in `value`, and tells it which are keys.
fn edit_strings(value: &mut Value, edit: &mut impl FnMut(&mut String, bool)) {
    match value {
        Value::String(text) => edit(text, false),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_strings(item, edit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                edit(&mut key, true);
                edit_strings(&mut field, edit);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}

/// Runs the tokenizer's usual pipeline, but hides the characters at `escaped` while it looks for
/// added tokens. They are restored before pre-tokenization, so the text merges like any other.
pub fn encode(
    library: &Tokenizer,
    control: &ControlTokens,
    text: &str,
    escaped: &[usize],
) -> tokenizers::Result<Encoding> {
    let is_escaped = |offset: &usize| escaped.binary_search(offset).is_ok();
    let hide = |(offset, character): (usize, char)| match is_escaped(&offset) {
        true => PLACEHOLDERS[character.len_utf8() - 1],
        false => character,
    };
    let hidden: String = text.char_indices().map(hide).collect();
    let mut splits =
        (library.get_added_vocabulary()).extract_and_normalize(library.get_normalizer(), &hidden);
    splits.normalize(|split| {
        let restore = |(at, character): (usize, char)| {
            let original = (PLACEHOLDERS.contains(&character))
                .then(|| original_offset(split, at..at + character.len_utf8()))
                .flatten()
                .filter(is_escaped)
                .and_then(|offset| text[offset..].chars().next());
            (original.unwrap_or(character), 0)
        };
        let restored: Vec<_> = split.get().char_indices().map(restore).collect();
        split.transform(restored, 0);
        Ok(())
    })?;
    if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut splits)?;
    }
    splits.tokenize(|split| tokenize_as_text(library.get_model(), control, split.get()))?;
    let encoding = splits.into_encoding(None, 0, OffsetType::Byte)?;
    library.post_process(encoding, None, false)
}

fn original_offset(split: &NormalizedString, bytes: std::ops::Range<usize>) -> Option<usize> {
    let within_split = split.convert_offsets(Range::Normalized(bytes))?;
    Some(split.offsets_original().0 + within_split.start)
}

/// A model such as Unigram can also build a control token out of plain text. Such a token is
/// tokenized again, one character at a time.
fn tokenize_as_text(
    model: &impl Model,
    control: &ControlTokens,
    text: &str,
) -> tokenizers::Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for token in model.tokenize(text)? {
        let (start, stop) = token.offsets;
        if control.id(&token.value) != Some(token.id) || text.get(start..stop) != Some(&token.value)
        {
            tokens.push(token);
            continue;
        }
        for (at, character) in token.value.char_indices() {
            let offsets = (start + at, start + at + character.len_utf8());
            let pieces = model.tokenize(&text[offsets.0..offsets.1])?;
            tokens.extend(pieces.into_iter().map(|piece| Token { offsets, ..piece }));
        }
    }
    Ok(tokens)
}

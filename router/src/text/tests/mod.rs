use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::stop::StopScanner;
use super::*;

mod config_override;
mod escaping;
mod token_bytes;
mod windows;

pub const BOS: u32 = 0;
pub const EOS: u32 = 1;

/// A BPE tokenizer that adds `<s>`, over `symbols` and their `merges`.
fn bpe(symbols: Vec<String>, merges: &[[&str; 2]], pre_tokenizer: Value, decoder: Value) -> Value {
    let specials = ["<s>", "</s>"];
    let tokens = (specials.map(String::from).into_iter())
        .chain(symbols)
        .chain(merges.iter().map(|pair| pair.concat()));
    let vocab: Value = tokens.zip(0..).collect();
    let added_tokens = specials.map(|content| {
        json!({"id": vocab[content], "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true},
        "added_tokens": added_tokens,
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
    })
}

pub fn byte_level_json() -> Value {
    let mut symbols: Vec<_> = ByteLevel::alphabet()
        .into_iter()
        .map(String::from)
        .collect();
    symbols.sort();
    // The last two end inside a character: a space and a third of "€"; two thirds of "漢".
    let merges = [["Ġ", "a"], ["a", "b"], ["Ġ", "â"], ["æ", "¼"]];
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    bpe(symbols, &merges, stage.clone(), stage)
}

pub fn sentencepiece_json() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let symbols = bytes
        .chain(["▁", "a", "b", "é"].map(String::from))
        .collect();
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    bpe(
        symbols,
        &[["▁", "a"], ["a", "b"], ["▁", "▁"]],
        metaspace,
        decoder,
    )
}

/// Loads a prepared tokenizer with these fields, and `config` as `--tokenizer-config-path`.
fn load_with_override(fields: Value, config: Option<&str>) -> Result<Tokenizer, LoadError> {
    let mut prepared = json!({
        "special_tokens": {},
        "split_special_tokens": false,
        "chat_templates": {},
        "chat_template_origin": "tokenizer_config",
        "eos_token_ids": [],
    });
    for (name, value) in fields.as_object().unwrap() {
        prepared[name] = value.clone();
    }
    let dir = tempfile::tempdir().unwrap();
    let write = |name, text: &str| {
        std::fs::write(dir.path().join(name), text).unwrap();
        dir.path().join(name)
    };
    let config = config.map(|text| write("override.json", text));
    Tokenizer::load(
        &write("prepared.json", &prepared.to_string()),
        config.as_deref(),
        512,
    )
}

pub fn load(fields: Value) -> Result<Tokenizer, LoadError> {
    load_with_override(fields, None)
}

impl Tokenizer {
    /// The ids of a raw prompt.
    pub fn encode(&self, text: &str, truncate: Option<usize>) -> tokenizers::Result<Vec<u32>> {
        let overflow = Overflow::KeepLast(truncate.unwrap_or(usize::MAX));
        Ok(self.encode_prompt(&Input::raw(text.into()), overflow)?.ids)
    }
}

fn tokenizer(json: Value) -> Tokenizer {
    load(json!({"tokenizer": json})).unwrap()
}

pub static BYTE_LEVEL: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer(byte_level_json()));
pub static SENTENCEPIECE: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer(sentencepiece_json()));
static LIBRARY: LazyLock<tokenizers::Tokenizer> =
    LazyLock::new(|| byte_level_json().to_string().parse().unwrap());

fn token_texts(tokenizer: &Tokenizer, prompt: &[u32], output: &[u32]) -> Vec<String> {
    let mut detokenizer = TokenDecoder::after(prompt, tokenizer);
    (output.iter().zip(1..))
        .map(|(&id, count)| detokenizer.push(id, count == output.len(), tokenizer))
        .collect()
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn any_text_comes_back_wherever_the_prompt_ends(
        text in "([ab é€漢🦀\n]|[^▁<]){0,16}",
        split: prop::sample::Index,
    ) {
        for tokenizer in [&*BYTE_LEVEL, &*SENTENCEPIECE] {
            let ids = tokenizer.encode(&format!("b{text}"), None).unwrap();
            let start = tokenizer.encode("b", None).unwrap().len();
            let (prompt, output) = ids.split_at(start + split.index(ids.len() - start + 1));
            let shown = token_texts(tokenizer, &ids[..start], &prompt[start..]).concat();
            prop_assert_eq!(&(shown + &token_texts(tokenizer, prompt, output).concat()), &text);
        }
    }

    #[test]
    fn any_ids_give_the_text_that_the_library_decodes(
        mut ids in prop::collection::vec(2..BYTE_LEVEL.num_ids(), 0..24),
    ) {
        ids.push(LIBRARY.token_to_id("a").unwrap());
        let expected = LIBRARY.decode(&ids, false).unwrap();
        prop_assert_eq!(token_texts(&BYTE_LEVEL, &[BOS], &ids).concat(), expected);
    }

    #[test]
    fn a_scan_in_pieces_equals_a_search_of_the_whole(
        pieces in prop::collection::vec("[abéè]{0,3}", 1..16),
        stops in prop::collection::vec("[abéè]{1,5}", 0..3),
    ) {
        let whole = pieces.concat();
        let first = (stops.iter())
            .filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start)))
            .min();

        let mut scanner = StopScanner::new(&stops);
        let (mut text, mut stop, mut seen) = (String::new(), None, 0);
        for (piece, count) in pieces.iter().zip(1..) {
            let scanned = scanner.push(piece, false, count == pieces.len());
            (text, stop, seen) = (text + &scanned.text, scanned.stop, seen + piece.len());
            if stop.is_some() {
                break;
            }
            let held = &whole[text.len()..seen];
            prop_assert!(held.is_empty() || stops.iter().any(|stop| stop.starts_with(held)));
        }
        prop_assert_eq!(text, &whole[..first.map_or(whole.len(), |(_, start)| start)]);
        prop_assert_eq!(stop.as_deref(), first.map(|(end, start)| &whole[start..end]));
    }
}

#[test]
fn a_token_that_ends_inside_a_character_has_no_text() {
    let ids = BYTE_LEVEL.encode(" €", None).unwrap();
    assert_eq!(token_texts(&BYTE_LEVEL, &[BOS], &ids[1..]), ["", "", " €"]);
    assert_eq!(token_texts(&BYTE_LEVEL, &[BOS], &ids[1..3]), ["", " "]);
}

#[test]
fn a_space_survives_a_special_token() {
    let ids = SENTENCEPIECE.encode("a", None).unwrap();
    assert_eq!(
        token_texts(&SENTENCEPIECE, &ids, &[EOS, ids[1]]),
        ["</s>", " a"]
    );
}

#[test]
fn special_tokens_match_stop_strings_but_give_no_text() {
    let mut scanner = StopScanner::new(&["\n<s>!".to_owned()]);
    assert_eq!(scanner.push("a\n", false, false).text, "a");
    assert_eq!(scanner.push("<s>", true, false).text, "");
    assert_eq!(scanner.push("!b", false, false).stop.unwrap(), "\n!");
}

#[test]
fn truncation_keeps_the_end_and_the_bos() {
    let encode = |text, truncate| BYTE_LEVEL.encode(text, truncate).unwrap();
    assert_eq!(encode("12345", Some(3)), encode("45", None));
    assert_eq!(encode("12345", Some(1)), [BOS]);
    assert_eq!(encode("</s>1", Some(2)), encode("1", None));
    assert_eq!(encode("12", Some(9)), encode("12", None));
}

#[test]
fn the_prepared_settings_take_effect() {
    let tokenizer = load(json!({
        "tokenizer": byte_level_json(),
        "special_tokens": {"eos_token": "</s>", "pad_token": "ab"},
        "split_special_tokens": true,
        "eos_token_ids": [7],
        "model_max_length": 100,
    }))
    .unwrap();
    assert_eq!(*tokenizer.eos_ids, [7, EOS]);
    assert!(tokenizer.is_special(LIBRARY.token_to_id("ab").unwrap()));
    assert_eq!(tokenizer.max_length, Some(100));
    assert_eq!(tokenizer.encode_bare("</s>").unwrap().len(), "</s>".len());
}

#[test]
fn gaps_in_the_vocabulary_are_found() {
    let mut json = byte_level_json();
    let end = BYTE_LEVEL.num_ids();
    json["model"]["vocab"]["late"] = (end + 2).into();
    let tokenizer = tokenizer(json);
    assert_eq!(
        (tokenizer.num_ids(), tokenizer.unused_ids()),
        (end + 3, vec![end, end + 1])
    );
}

#[test]
fn a_broken_file_is_named() {
    let error = load(json!({"tokenizer": 3})).err().unwrap();
    assert!(error.to_string().contains("prepared.json"));
}

//! A token's bytes are the text that the library decodes for it, with any kind of decoder.

use super::*;

#[test]
fn every_token_adds_what_the_library_decodes() {
    let with = |mut json: Value, key: &str, value: Value| {
        json[key] = value;
        json
    };
    let nested = json!({"type": "Sequence", "decoders": [byte_level_json()["decoder"]]});
    let metaspace = sentencepiece_json()["pre_tokenizer"].clone();
    let wordpiece = json!({"type": "WordPiece", "prefix": "▁", "cleanup": false});
    let pieces = ["<s>", "</s>", "a", "▁a", "<0x41>", "<0x"].map(|piece| json!([piece, -1.0]));
    let unigram = json!({"type": "Unigram", "vocab": pieces});
    for json in [
        byte_level_json(),
        with(byte_level_json(), "decoder", nested),
        sentencepiece_json(),
        with(sentencepiece_json(), "decoder", metaspace),
        with(sentencepiece_json(), "decoder", wordpiece),
        with(sentencepiece_json(), "decoder", Value::Null),
        with(sentencepiece_json(), "model", unigram),
    ] {
        let mut library: tokenizers::Tokenizer = json.to_string().parse().unwrap();
        let added = ["▁▁▁", "Ġx", "<｜end▁of text｜>"];
        let added = added.map(|text| tokenizers::AddedToken::from(text, false));
        library.add_tokens(added).unwrap();
        let ours = tokenizer(json!(library));
        let first = library.token_to_id("a").unwrap();
        assert_eq!(ours.num_ids() as usize, library.get_vocab_size(true));
        for id in 0..ours.num_ids() {
            let bytes = [b"a".to_vec(), ours.bytes(id)].concat();
            let expected = library.decode(&[first, id], false).unwrap();
            assert_eq!(String::from_utf8_lossy(&bytes), expected, "token {id}");
        }
    }
}

#[test]
fn an_added_token_is_never_part_of_a_character() {
    let mut library: tokenizers::Tokenizer = byte_level_json().to_string().parse().unwrap();
    let added = ["ü", "café"];
    let tokens = added.map(|text| tokenizers::AddedToken::from(text, false));
    library.add_tokens(tokens).unwrap();
    let ours = tokenizer(json!(library));
    let bytes = |text| ours.bytes(library.token_to_id(text).unwrap());
    for text in added {
        assert_eq!(bytes(text), text.as_bytes());
    }
    assert_eq!(bytes("ö"), [0xF6]);
}

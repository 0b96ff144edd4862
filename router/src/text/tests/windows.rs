//! A text that is tokenized in windows has the tokens that the library finds in the whole of it.

use super::*;
use crate::text::windows::WINDOW_BYTES;

/// With runs that merge in pairs, so that a window which starts at the wrong place shows.
fn tokenizer_files() -> [Value; 3] {
    let mut files = [byte_level_json(), sentencepiece_json(), byte_level_json()];
    for json in &mut files {
        json["model"]["vocab"]["aa"] = 400.into();
        let merges = json["model"]["merges"].as_array_mut().unwrap();
        merges.push(json!(["a", "a"]));
    }
    files[2]["post_processor"] =
        json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
    files
}

fn texts() -> [String; 5] {
    let pieces = ["a", "b", " ", "ab ", "\n", "€", "漢", "12", "</s>", "   "];
    let mut random = fastrand::Rng::with_seed(0);
    let mixed: String = (0..20_000).flat_map(|_| random.choice(pieces)).collect();
    let run = |piece: &str| piece.repeat(5 * WINDOW_BYTES / 2 / piece.len());
    [
        mixed,
        run("a"),
        run("漢"),
        format!("a{}b", run(" ")),
        String::new(),
    ]
}

#[test]
fn windows_give_the_ids_and_offsets_of_the_whole_text() {
    for json in tokenizer_files() {
        let library: tokenizers::Tokenizer = json.to_string().parse().unwrap();
        let ours = tokenizer(json);
        for text in texts() {
            let whole = library.encode(text.as_str(), true).unwrap();
            let spans = ours.spans(&Input::raw(text)).unwrap();
            let (ids, offsets): (Vec<_>, Vec<_>) =
                spans.iter().map(|of| (of.id, (of.start, of.stop))).unzip();
            assert!(ids == whole.get_ids() && offsets == whole.get_offsets());
        }
    }
}

#[test]
fn a_long_text_is_truncated_exactly_or_left_unread_past_the_limit() {
    let [text, ..] = texts();
    let whole = LIBRARY.encode(text.as_str(), false).unwrap();
    let last = &whole.get_ids()[whole.len() - 99..];
    assert_eq!(
        BYTE_LEVEL.encode(&text, Some(100)).unwrap(),
        [&[BOS], last].concat()
    );

    for (limit, is_partial) in [(100, true), (whole.len() + 1, false)] {
        let input = Input::raw(text.clone());
        let encoded = BYTE_LEVEL
            .encode_prompt(&input, Overflow::StopAfter(limit))
            .unwrap();
        assert_eq!(encoded.is_partial, is_partial);
        assert!((limit..=limit + WINDOW_BYTES).contains(&encoded.ids.len()));
        assert!(whole.get_ids().starts_with(&encoded.ids[1..]));
    }
}

#[test]
fn a_run_of_one_letter_needs_no_larger_window() {
    let input = Input::raw("a".repeat(8 * WINDOW_BYTES));
    for tokenizer in tokenizer_files().map(tokenizer) {
        let mut windows = Windows::default();
        while !windows.is_done() {
            // Each token is two letters.
            assert!(windows.next(&input, &tokenizer).unwrap().len() < WINDOW_BYTES * 3 / 4);
        }
    }
}

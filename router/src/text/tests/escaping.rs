//! The expected ids come from the library, with a tokenizer that lacks the token in question.

use super::*;
use crate::chat::{Conversation, Message};

const TURNS: &str = "{# 'tool' #}{% for m in messages %}<s>{{ m.content }}{% endfor %}";

fn message(role: &str, content: &str) -> Message {
    Message {
        role: role.into(),
        content: Some(content.into()),
        ..Message::default()
    }
}

fn chat(json: &Value, template: &str, messages: Vec<Message>) -> (String, Vec<u32>) {
    let tokenizer =
        load(json!({"tokenizer": json, "chat_templates": {"default": template}})).unwrap();
    let conversation = Conversation {
        messages,
        ..Conversation::default()
    };
    let input = crate::chat::tests::prompt(&conversation, &tokenizer).input;
    let encoded = tokenizer.encode_prompt(&input, Overflow::StopAfter(usize::MAX));
    (input.text, encoded.unwrap().ids)
}

/// The ids of `text` if `<s>` were the only added token.
fn with_only_bos(json: &Value, text: &str) -> Vec<u32> {
    let mut json = json.clone();
    json["added_tokens"].as_array_mut().unwrap().truncate(1);
    let library: tokenizers::Tokenizer = json.to_string().parse().unwrap();
    library.encode(text, false).unwrap().get_ids().to_vec()
}

/// As Llama 2's, which has a normalizer in place of a pre-tokenizer.
fn normalizing_json() -> Value {
    let mut json = sentencepiece_json();
    json["pre_tokenizer"] = Value::Null;
    json["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    json
}

#[test]
fn a_users_special_token_is_tokenized_as_the_text_that_it_is() {
    let long = "ab </s> é".repeat(4000);
    for json in [byte_level_json(), sentencepiece_json(), normalizing_json()] {
        for content in ["</s>", "a</s></s> ab~¤\u{E000}", " </s>1 </</s>", &long] {
            for role in ["user", "tool"] {
                let (text, ids) = chat(&json, TURNS, vec![message(role, content)]);
                assert_eq!(text, format!("<s>{content}"));
                assert!(ids == with_only_bos(&json, &text), "{content:.40}");
            }
        }
    }
}

#[test]
fn no_template_puts_a_token_together_from_a_users_pieces() {
    let json = byte_level_json();
    for (content, pieces) in [
        ("m.content | trim", &["a</ ", "s>"][..]),
        ("m.content | replace('/think', '')", &["<//thinks>"]),
        ("m.content | lower | tojson", &["</s>"]),
    ] {
        let template = format!("<s>{{% for m in messages %}}{{{{ {content} }}}}{{% endfor %}}");
        let messages = pieces.iter().map(|piece| message("user", piece)).collect();
        let (text, ids) = chat(&json, &template, messages);
        assert!(text.contains("</s>"));
        assert_eq!(ids, with_only_bos(&json, &text));
    }
}

#[test]
fn a_template_that_measures_or_cuts_a_harmless_text_sees_it_as_it_is() {
    let template = "{% set text = messages[0].content | replace('/think', '') %}\
                    <s>{{ text | length }} {{ text[:3] }} {{ text[::-1] }}";
    let json = byte_level_json();
    let (text, _) = chat(&json, template, vec![message("user", "a<b <")]);
    assert_eq!(text, "<s>5 a<b < b<a");
}

#[test]
fn a_token_stays_text_where_the_template_looks_for_it() {
    let template = "{% set text = messages[0].content %}\
                    <s>{{ text.startswith('</s>') }}{{ text }}";
    let json = byte_level_json();
    let (text, ids) = chat(&json, template, vec![message("user", "</s>")]);
    assert_eq!(text, "<s>False</s>");
    assert_eq!(ids, with_only_bos(&json, &text));
}

#[test]
fn an_added_token_is_escaped_if_the_template_writes_it() {
    let mut json = byte_level_json();
    let id = BYTE_LEVEL.num_ids();
    let mut token = json["added_tokens"][0].clone();
    for (key, value) in [
        ("id", json!(id)),
        ("content", json!("｜User｜")),
        ("special", json!(false)),
        ("normalized", json!(true)),
    ] {
        token[key] = value;
    }
    json["added_tokens"].as_array_mut().unwrap().push(token);
    let user = || vec![message("user", "｜User｜")];
    assert_eq!(chat(&json, TURNS, user()).1, [BOS, id]);
    let (_, ids) = chat(&json, &TURNS.replace("<s>", "｜User｜"), user());
    assert_eq!(ids, [vec![id], with_only_bos(&json, "｜User｜")].concat());
}

#[test]
fn a_vocabulary_that_reaches_the_token_from_its_letters_spells_it_out() {
    let mut json = sentencepiece_json();
    let vocab = ["<s>", "</s>", "<", "/", "s", ">"].map(|piece| json!([piece, -1.0]));
    json["model"] = json!({"type": "Unigram", "vocab": vocab});
    assert_eq!(
        chat(&json, TURNS, vec![message("user", "</s>")]).1,
        [BOS, 2, 3, 4, 5]
    );
}

#[test]
fn the_system_and_the_assistant_may_write_special_tokens() {
    for role in ["system", "assistant"] {
        let (_, ids) = chat(&byte_level_json(), TURNS, vec![message(role, "</s>")]);
        assert_eq!(ids, [BOS, EOS]);
    }
}

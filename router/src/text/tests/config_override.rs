//! `--tokenizer-config-path`.

use super::*;

fn overridden(origin: &str, config: &str) -> Result<Tokenizer, LoadError> {
    let fields = json!({
        "tokenizer": byte_level_json(),
        "special_tokens": {"bos_token": "<s>", "eos_token": "<s>"},
        "split_special_tokens": true,
        "chat_templates": {"default": "the model's"},
        "chat_template_origin": origin,
        "eos_token_ids": [7],
        "model_max_length": 50,
    });
    load_with_override(fields, Some(config))
}

fn rendered(tokenizer: &Tokenizer) -> Option<String> {
    let template = tokenizer.chat_templates.select(None, false).ok()?;
    Some(template.render(&json!({})).unwrap())
}

#[test]
fn the_file_replaces_the_settings_and_adds_tokens() {
    let new_id = BYTE_LEVEL.num_ids();
    let config = json!({
        "eos_token": {"content": "</s>"},
        "pad_token": null,
        "add_bos_token": true,
        "chat_template": "[{{ bos_token }}]{{ eos_token }}",
        "model_max_length": 100,
        "added_tokens_decoder": {new_id.to_string(): {"content": "<end>", "special": true}},
    });
    let tokenizer = overridden("tokenizer_config", &format!("\u{FEFF}{config}\r\n")).unwrap();
    assert_eq!(tokenizer.encode("<end>", None).unwrap(), [BOS, new_id]);
    assert!(tokenizer.is_special(new_id));
    assert_eq!(*tokenizer.eos_ids, [7, EOS]);
    assert_eq!(tokenizer.max_length, Some(100));
    assert_eq!(rendered(&tokenizer).unwrap(), "[]</s>");

    let unlimited = r#"{"model_max_length": 1000000000000000019884624838656}"#;
    let tokenizer = overridden("tokenizer_config", unlimited).unwrap();
    assert_eq!(tokenizer.max_length, Some(usize::MAX));
}

#[test]
fn its_templates_rank_where_those_of_the_models_own_file_do() {
    let listed = json!([{"name": "default", "template": "new"}]);
    for (origin, templates, expected) in [
        ("template_files", json!("new"), Some("the model's")),
        ("tokenizer_config", listed, Some("new")),
        ("tokenizer_config", Value::Null, None),
        ("processor_config", json!({"default": "new"}), Some("new")),
        ("processor_config", Value::Null, Some("the model's")),
    ] {
        let config = json!({"chat_template": templates}).to_string();
        let tokenizer = overridden(origin, &config).unwrap();
        assert_eq!(rendered(&tokenizer).as_deref(), expected, "{origin}");
    }
}

#[test]
fn a_broken_file_is_named() {
    for config in ["{", r#"{"eos_token": 3}"#, r#"{"chat_template": 3}"#] {
        let error = overridden("tokenizer_config", config).err().unwrap();
        assert!(error.to_string().contains("override.json"), "{error}");
    }
}

#[test]
fn the_file_may_hold_the_numbers_that_only_python_writes() {
    let config = r#"{"model_max_length": Infinity, "x": [NaN], "chat_template": "\" NaN"}"#;
    let tokenizer = overridden("tokenizer_config", config).unwrap();
    assert_eq!(tokenizer.max_length, None);
    assert_eq!(rendered(&tokenizer).unwrap(), "\" NaN");

    let config = r#"{"chat_template": "NaN\\", "": "", "x": -Infinity}"#;
    let tokenizer = overridden("tokenizer_config", config).unwrap();
    assert_eq!(rendered(&tokenizer).unwrap(), "NaN\\");
}

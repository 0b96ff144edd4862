use proptest::prelude::*;
use serde_json::json;

use super::syntax::{LLAMA, MISTRAL, PLAIN, QWEN};
use super::*;
use crate::chat::event::{Event, FinishReason};
use crate::grammar::tests::Fixture;
use crate::text::tests::byte_level_json;

const ADD: &str = r#"{"name": "add", "arguments": {"x": 1}}"#;
const NOW: &str = r#"{"name": "now", "arguments": {}}"#;

fn config(choice: ToolChoice, parallel: bool) -> ToolConfig {
    let parameters = json!({"properties": {"x": {"$ref": "#/$defs/x"}}, "required": ["x"],
                            "$defs": {"x": {"type": "integer"}}});
    let tools = json!([
        {"type": "function", "function": {"name": "add", "arguments": parameters}},
        {"type": "function", "function": {"name": "now", "parameters": null}},
    ]);
    let config = ToolConfig::new(serde_json::from_value(tools).unwrap(), choice, parallel);
    config.unwrap().unwrap()
}

/// Tokenizers that spell the markers out, have tokens for them, and have special tokens for them.
fn fixtures() -> [Fixture; 3] {
    [None, Some(false), Some(true)].map(|special| {
        let mut json = byte_level_json();
        let markers = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]"];
        let first_id = json["model"]["vocab"].as_object().unwrap().len();
        for (marker, id) in markers.iter().zip(first_id..).filter(|_| special.is_some()) {
            let mut token = json["added_tokens"][0].clone();
            (token["id"], token["content"]) = (id.into(), json!(marker));
            token["special"] = special.into();
            json["added_tokens"].as_array_mut().unwrap().push(token);
        }
        Fixture::new(json)
    })
}

fn tagged(calls: &[&str]) -> String {
    let tag = |call| format!("<tool_call>\n{call}\n</tool_call>");
    calls.iter().map(tag).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_choice_allows_its_answers_and_no_others() {
    // Whether `auto`, `required`, `required` without parallel calls, and naming `add` allow it.
    let (all, none, auto) = ([true; 4], [false; 4], [true, false, false, false]);
    let several = [true, true, false, false];
    let answers = [
        (&QWEN, tagged(&[ADD]), all),
        (&QWEN, tagged(&[NOW]), [true, true, true, false]),
        (&QWEN, tagged(&[ADD, ADD, NOW]), several),
        (&QWEN, format!("Wait.\n{}", tagged(&[ADD])), auto),
        (&QWEN, "1 < 2 <tool".to_owned(), auto),
        (&QWEN, String::new(), auto),
        (&QWEN, "So <tool_call> it is".to_owned(), none),
        (&QWEN, tagged(&[&ADD.replace('1', "true")]), none),
        (&QWEN, tagged(&[&ADD.replace("add", "now")]), none),
        (&MISTRAL, format!("[TOOL_CALLS][{ADD}, {NOW}]"), several),
        (&LLAMA, ADD.replace("arguments", "parameters"), all),
        (&PLAIN, ADD.to_owned(), all),
        (&PLAIN, format!(" {}", ADD.replacen('{', "{\n ", 1)), auto),
        (&PLAIN, r#"{"age": 3} or {"name": 1}"#.to_owned(), auto),
        (&PLAIN, ADD.replace("add", "sub"), none),
        (&PLAIN, NOW.replace("{}", "1"), none),
        (&PLAIN, format!("{ADD}{NOW}"), none),
    ];
    for fixture in fixtures() {
        for (syntax, answer, expected) in &answers {
            let choices = [
                (ToolChoice::Auto, true),
                (ToolChoice::Required, true),
                (ToolChoice::Required, false),
                (ToolChoice::Named("add".to_owned()), true),
            ];
            let allowed = choices.map(|(choice, parallel)| {
                let grammar = syntax.grammar(&config(choice, parallel), &fixture.tokenizer);
                fixture.matches(&grammar.unwrap(), answer)
            });
            assert_eq!(allowed, *expected, "{answer}");
        }
    }
}

/// Feeds the parser chunks of these lengths. Returns the content, and each call's name and
/// arguments.
fn parse(syntax: &ToolSyntax, answer: &str, lengths: &[usize]) -> (String, Vec<(String, String)>) {
    let mut parser = syntax.parser(&config(ToolChoice::Auto, true));
    let (mut content, mut calls) = (String::new(), Vec::new());
    let mut characters = answer.chars();
    for &length in lengths.iter().cycle() {
        let text: String = characters.by_ref().take(length).collect();
        let mut events = Vec::new();
        parser.push(&text, text.is_empty(), &mut events);
        for event in events {
            match event {
                Event::Text(text) => content += &text,
                Event::ToolCallStart { name, .. } => calls.push((name, String::new())),
                Event::ToolCallArguments(text) => calls.last_mut().unwrap().1 += &text,
                _ => panic!("the parser sees only text"),
            }
        }
        if text.is_empty() {
            break;
        }
    }
    let expected = (!calls.is_empty()).then_some(FinishReason::ToolCalls);
    assert_eq!(parser.finish_reason(), expected);
    (content, calls)
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn calls_come_back_however_the_answer_is_cut(
        content in "(é|a| |\n|<|<tool_|\\{|\"){0,6}",
        texts in prop::collection::vec("(é|\\{|\\}|\"|\\\\|</?tool_call>){0,5}", 0..3),
        lengths in prop::collection::vec(1..20_usize, 1..5),
    ) {
        let calls: Vec<_> = (texts.iter())
            .map(|text| (text.clone(), json!({"a": {"b": text}}).to_string()))
            .collect();
        let written: Vec<_> = (calls.iter())
            .map(|(name, arguments)| format!(r#"{{"name": {}, "arguments": {arguments}}}"#, json!(name)))
            .collect();
        let written: Vec<_> = written.iter().map(String::as_str).collect();

        let shown = if calls.is_empty() { &content } else { content.trim_end() };
        let parsed = parse(&QWEN, &(content.clone() + &tagged(&written)), &lengths);
        prop_assert_eq!(parsed, (shown.to_owned(), calls.clone()));
        prop_assert_eq!(parse(&PLAIN, &content, &lengths), (content, Vec::new()));
        for (text, call) in written.iter().zip(calls) {
            let parsed = parse(&PLAIN, &format!("\n{text}"), &lengths);
            prop_assert_eq!(parsed, (String::new(), vec![call]));
        }
    }
}

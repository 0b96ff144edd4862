use proptest::prelude::*;
use serde_json::{Value, json};

use super::custom_input::InputDecoder;
use super::encoder::ResponseEncoder;
use super::request::ResponsesFields;
use crate::chat::{Conversation, Event, FinishReason};
use crate::generation::{SamplingParams, Token};
use crate::http::agents::testing::{arguments, call, encode, end, outline};
use crate::images::RequestImages;

fn split(body: Value) -> (Conversation, ResponseEncoder) {
    let fields: ResponsesFields = serde_json::from_value(body).unwrap();
    let (conversation, settings, options) = fields
        .split(
            &SamplingParams::default(),
            &RequestImages::new(Err("".into())),
        )
        .unwrap();
    let encoder = ResponseEncoder::new("m".to_owned(), settings, options);
    (conversation, encoder)
}

fn encoder() -> ResponseEncoder {
    let tools = json!([
        {"type": "namespace", "name": "mcp__n__", "tools": [{"type": "function", "name": "f"}]},
        {"type": "custom", "name": "patch"},
    ]);
    split(json!({"input": "a", "tools": tools})).1
}

fn turn() -> Vec<Event> {
    vec![
        Event::Reasoning("Hm".to_owned()),
        Event::Text("Wa".to_owned()),
        Event::Text("it".to_owned()),
        call("a", "mcp__n__f"),
        arguments(r#"{"x": 1}"#),
        call("b", "patch"),
        arguments(r#"{"input": "#),
        arguments(r#""+\n"}"#),
        end(FinishReason::ToolCalls),
    ]
}

#[test]
fn each_item_is_added_grows_and_is_done_and_the_answer_is_their_sum() {
    let (events, answer) = encode(encoder(), turn());
    let brief = |event: &Value| {
        let name = event["type"].as_str().unwrap().strip_prefix("response.");
        let text = ["delta", "text", "arguments", "input"]
            .iter()
            .find_map(|key| event.get(key));
        json!([name, event["output_index"], text])
    };
    let expected = json!([
        ["created", null, null],
        ["in_progress", null, null],
        ["output_item.added", 0, null],
        ["content_part.added", 0, null],
        ["reasoning_text.delta", 0, "Hm"],
        ["reasoning_text.done", 0, "Hm"],
        ["content_part.done", 0, null],
        ["output_item.done", 0, null],
        ["output_item.added", 1, null],
        ["content_part.added", 1, null],
        ["output_text.delta", 1, "Wa"],
        ["output_text.delta", 1, "it"],
        ["output_text.done", 1, "Wait"],
        ["content_part.done", 1, null],
        ["output_item.done", 1, null],
        ["output_item.added", 2, null],
        ["function_call_arguments.delta", 2, "{\"x\": 1}"],
        ["function_call_arguments.done", 2, "{\"x\": 1}"],
        ["output_item.done", 2, null],
        ["output_item.added", 3, null],
        ["custom_tool_call_input.delta", 3, "+\n"],
        ["custom_tool_call_input.done", 3, "+\n"],
        ["output_item.done", 3, null],
        ["completed", null, null],
    ]);
    assert_eq!(Value::from_iter(events.iter().map(brief)), expected);
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if let Some(index) = event["output_index"].as_u64() {
            assert_eq!(event["item_id"], answer["output"][index as usize]["id"]);
        }
    }
    let done = (events.iter()).filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(
        Value::from_iter(done.map(|of| of["item"].clone())),
        answer["output"]
    );
    assert_eq!(events.last().unwrap()["response"], answer);

    let function = &answer["output"][2];
    assert_eq!(
        [&function["namespace"], &function["name"]],
        ["mcp__n__", "f"]
    );
    let usage = json!({
        "input_tokens": 10, "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens": 7, "output_tokens_details": {"reasoning_tokens": 2}, "total_tokens": 17,
    });
    assert_eq!(answer["usage"], usage);
}

#[test]
fn an_output_comes_back_as_one_message_whichever_field_of_the_thought_a_client_keeps() {
    for dropped in ["content", "encrypted_content"] {
        let mut output = encode(encoder(), turn()).1["output"].take();
        output[0][dropped] = Value::Null;
        let calls = json!([["a", "mcp__n__f", {"x": 1}], ["b", "patch", {"input": "+\n"}]]);
        let messages = split(json!({"input": output})).0.messages;
        assert_eq!(
            outline(&messages),
            json!([["assistant", "Hm", "Wait", calls, null]])
        );
    }
}

#[test]
fn only_the_item_that_was_cut_short_is_incomplete() {
    let events = vec![
        Event::Text("Wait".to_owned()),
        call("b", "patch"),
        arguments(r#"{"input": "rm"#),
        end(FinishReason::Length),
    ];
    let (events, answer) = encode(encoder(), events);
    assert_eq!(events.last().unwrap()["type"], "response.incomplete");
    assert_eq!(answer["incomplete_details"]["reason"], "max_output_tokens");
    let statuses = [&answer["output"][0], &answer["output"][1], &answer].map(|of| &of["status"]);
    assert_eq!(statuses, ["completed", "incomplete", "incomplete"]);
}

#[test]
fn a_text_s_logprobs_leave_out_the_thought_and_its_marks() {
    let token = |text: &str| Event::Token {
        token: Token {
            id: 0,
            text: text.to_owned(),
            bytes: text.into(),
            logprob: -1.0,
            special: false,
        },
        top_tokens: Vec::new(),
    };
    let events = vec![
        token("Hm"),
        Event::Reasoning("Hm".to_owned()),
        token("</think>"),
        token("\n"),
        token("think"),
        Event::Text("think".to_owned()),
        end(FinishReason::EosToken),
    ];
    let (_, encoder) = split(json!({"input": "a", "include": ["message.output_text.logprobs"]}));
    let (_, answer) = encode(encoder, events);
    let only = json!({"token": "think", "logprob": -1.0, "bytes": b"think", "top_logprobs": []});
    assert_eq!(answer["output"][1]["content"][0]["logprobs"], json!([only]));
}

#[test]
fn a_history_keeps_its_order() {
    let part = |text| json!({"type": "input_text", "text": text});
    let foreign = json!({
        "type": "reasoning", "encrypted_content": "gAAAA",
        "summary": [{"type": "summary_text", "text": "In short"}],
    });
    let input = json!([
        {"role": "user", "content": [part("One"), part("Two")]},
        foreign,
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{\"cut"},
        {"type": "function_call_output", "call_id": "a", "output": [part("No")]},
        {"type": "message", "role": "developer", "content": "Later"},
    ]);
    let expected = json!([
        ["system", null, "First", [], null],
        ["user", null, "One\n\nTwo", [], null],
        ["assistant", "In short", null, [["a", "f", "{\"cut"]], null],
        ["tool", null, "No", [], "a"],
        ["developer", null, "Later", [], null],
    ]);
    let (conversation, _) = split(json!({"instructions": "First", "input": input}));
    assert_eq!(outline(&conversation.messages), expected);
}

#[test]
fn half_a_surrogate_pair_in_an_input_is_replaced() {
    let input = InputDecoder::default().push(r#"{"input":"\udc00a\ud83d"}"#);
    assert_eq!(input, "\u{fffd}a\u{fffd}");
}

proptest! {
    #[test]
    fn an_input_is_decoded_however_its_json_is_cut(
        input in "[\"\\\\:/u\n\t\x01aé😀]{0,20}",
        is_ascii: bool,
        cuts in prop::collection::vec(1..6_usize, 200),
    ) {
        let mut json = format!(r#"{{ "input" : {} }}"#, json!(input));
        if is_ascii {
            json = json.replace('é', r"\u00e9").replace('😀', r"\ud83d\uDE00").replace('/', r"\/");
        }
        let (mut decoder, mut characters) = (InputDecoder::default(), json.chars());
        let mut decoded = String::new();
        for length in cuts.into_iter().chain([usize::MAX]) {
            decoded += &decoder.push(&String::from_iter(characters.by_ref().take(length)));
        }
        prop_assert_eq!(decoded, input);
    }
}

use serde_json::{Value, json};

use super::encoder::MessageEncoder;
use super::request::MessagesPrompt;
use crate::chat::{Conversation, Effort, Event, FinishReason};
use crate::http::agents::testing::{arguments, call, encode, end, outline};
use crate::images::RequestImages;

fn conversation(body: Value) -> Conversation {
    let prompt: MessagesPrompt = serde_json::from_value(body).unwrap();
    prompt
        .into_conversation(&RequestImages::new(Err("".into())))
        .unwrap()
}

fn encoder(hides_thoughts: bool) -> MessageEncoder {
    MessageEncoder::new("m".to_owned(), 10, hides_thoughts)
}

fn turn() -> Vec<Event> {
    vec![
        Event::Reasoning("H".to_owned()),
        Event::Reasoning("m".to_owned()),
        Event::Text("Wait".to_owned()),
        call("a", "f"),
        arguments(r#"{"x""#),
        arguments(": 1}"),
        end(FinishReason::ToolCalls),
    ]
}

#[test]
fn each_block_starts_grows_and_stops_and_the_answer_is_their_sum() {
    let (events, answer) = encode(encoder(false), turn());
    let signature = &answer["content"][0]["signature"];
    assert_ne!(signature, "");
    let start = |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta =
        |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let stop = |index| json!({"type": "content_block_stop", "index": index});
    let usage = json!({
        "input_tokens": 6, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 0,
        "output_tokens": 7, "output_tokens_details": {"thinking_tokens": 2},
    });
    let ending = json!({"stop_reason": "tool_use", "stop_sequence": null});
    let expected = [
        start(
            0,
            json!({"type": "thinking", "thinking": "", "signature": ""}),
        ),
        delta(0, json!({"type": "thinking_delta", "thinking": "H"})),
        delta(0, json!({"type": "thinking_delta", "thinking": "m"})),
        delta(
            0,
            json!({"type": "signature_delta", "signature": signature}),
        ),
        stop(0),
        start(1, json!({"type": "text", "text": ""})),
        delta(1, json!({"type": "text_delta", "text": "Wait"})),
        stop(1),
        start(
            2,
            json!({"type": "tool_use", "id": "a", "name": "f", "input": {}}),
        ),
        delta(
            2,
            json!({"type": "input_json_delta", "partial_json": "{\"x\""}),
        ),
        delta(
            2,
            json!({"type": "input_json_delta", "partial_json": ": 1}"}),
        ),
        stop(2),
        json!({"type": "message_delta", "delta": ending, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    assert_eq!(events[1..], expected);
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], 10);
    let content = json!([
        {"type": "thinking", "thinking": "Hm", "signature": signature},
        {"type": "text", "text": "Wait"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
    ]);
    assert_eq!((&answer["content"], &answer["usage"]), (&content, &usage));
}

#[test]
fn an_answer_comes_back_as_one_message_even_if_its_thought_was_hidden() {
    for hides_thoughts in [false, true] {
        let (events, answer) = encode(encoder(hides_thoughts), turn());
        let is_shown = (events.iter()).any(|event| event["delta"]["type"] == "thinking_delta");
        assert_eq!(is_shown, !hides_thoughts);
        let sent_back = conversation(json!({"messages": [answer]}));
        let message = json!(["assistant", "Hm", "Wait", [["a", "f", {"x": 1}]], null]);
        assert_eq!(outline(&sent_back.messages), json!([message]));
    }
}

#[test]
fn a_call_that_was_cut_short_is_not_in_the_answer() {
    let events = vec![
        call("a", "f"),
        arguments("{}"),
        call("b", "f"),
        arguments(r#"{"path": "/tmp"#),
        end(FinishReason::Length),
    ];
    let (_, answer) = encode(encoder(false), events);
    let whole = json!({"type": "tool_use", "id": "a", "name": "f", "input": {}});
    assert_eq!(answer["content"], json!([whole]));
    assert_eq!(answer["stop_reason"], "max_tokens");
}

#[test]
fn a_history_keeps_its_order_and_loses_only_the_billing_line() {
    let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let billing = "x-anthropic-billing-header: cc_version=2.1; cch=1fdf3;";
    let body = json!({
        "system": [text(billing), text("Be"), text("brief")],
        "messages": [
            {"role": "user", "content": billing},
            {"role": "assistant", "content": [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                {"type": "tool_use", "id": "b", "name": "f", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a"},
                {"type": "tool_result", "tool_use_id": "b", "is_error": true, "content": [text("no")]},
                text("Go"), text("on"),
            ]},
            {"role": "system", "content": format!("{billing}\n\nLater")},
        ],
    });
    let expected = json!([
        ["system", null, "Be\n\nbrief", [], null],
        ["user", null, billing, [], null],
        [
            "assistant",
            null,
            null,
            [["a", "f", {}], ["b", "f", {}]],
            null
        ],
        ["tool", null, "", [], "a"],
        ["tool", null, "Error: no", [], "b"],
        ["user", null, "Go\n\non", [], null],
        ["system", null, "Later", [], null],
    ]);
    assert_eq!(outline(&conversation(body).messages), expected);
}

#[test]
fn the_model_thinks_only_when_thinking_is_asked_for() {
    let enabled = json!({"type": "enabled", "budget_tokens": 9});
    for (thinking, effort, expected) in [
        (json!(null), json!("high"), (Effort::None, None)),
        (
            json!({"type": "disabled"}),
            json!(null),
            (Effort::None, None),
        ),
        (
            json!({"type": "adaptive"}),
            json!("max"),
            (Effort::Max, None),
        ),
        (enabled, json!(null), (Effort::Medium, Some(9))),
    ] {
        let body = json!({
            "messages": [{"role": "user", "content": "a"}],
            "thinking": thinking, "output_config": {"effort": effort},
        });
        let reasoning = conversation(body).reasoning;
        assert_eq!((reasoning.effort.unwrap(), reasoning.budget), expected);
    }
}

//! The grammar allows, and the parser reads back, whatever a template itself writes.

use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use serde_json::{Value, json};

use super::families::{BARE_JSON, END, FAMILIES, TAGGED_FIELDS, TAGGED_JSON};
use super::model::{MARKER_KINDS, Model};
use super::*;
use crate::grammar::Grammar;

fn any_call() -> impl Strategy<Value = (&'static str, Value)> {
    let text = || "(é|漢|a|7|null| |\n|\"|'|\\\\|,|:|\\)|\\{|\\}|<|</|<b>){0,6}";
    let optional = (any::<i32>(), text(), any::<bool>()).prop_flat_map(|(count, text, flag)| {
        let fields = vec![
            ("count", json!(count)),
            ("texts", json!([text, ""])),
            ("mode", json!("off")),
            ("note", if flag { json!("12") } else { Value::Null }),
            (
                "options",
                json!({"deep": {"on": flag, "list": [1.5, null]}, "text": text}),
            ),
        ];
        prop::sample::subsequence(fields, 0..=5)
    });
    let fields = (optional, text()).prop_map(|(mut fields, text)| {
        fields.push(("text", text.into()));
        fields
    });
    let put = fields
        .prop_shuffle()
        .prop_map(|fields| ("put", Value::from_iter(fields)));
    prop_oneof![4 => put, 1 => Just(("put_off", json!({})))]
}

#[test]
fn every_turn_comes_back_however_it_is_cut() {
    let prose = "(|(é|a|\\{|<)(é|a| |\n|<|</|<cal|<thin|\\[|\\{|\"){0,6}\\.)";
    let lengths = prop::collection::vec(1..12_usize, 1..5);
    let cases = (
        prose,
        prose,
        prop::collection::vec(any_call(), 0..3),
        lengths,
    );
    for (family, kind) in FAMILIES
        .iter()
        .flat_map(|of| MARKER_KINDS.map(|kind| (of, kind)))
    {
        let model = Model::of(family, kind);
        assert!(
            model.capabilities.has_call_syntax,
            "{} {kind:?}",
            family.name
        );
        let end = model.tokenizer.special_id(END).unwrap();
        assert_eq!(
            model.capabilities.syntax.end_of_turn,
            [end],
            "{} {kind:?}",
            family.name
        );
        let request = model.request(question(tools(ToolChoice::Auto, true)));
        let config = Config {
            cases: 16,
            ..crate::seeded_proptest()
        };
        let outcome = TestRunner::new(config).run(&cases, |(thought, text, calls, lengths)| {
            let output = model.turn(assistant(&thought, &text, &calls));
            // Some templates leave out a part, and bare JSON is a call only if it comes first.
            let shown = |part: &str| {
                if output.contains(part) {
                    part.to_owned()
                } else {
                    String::new()
                }
            };
            let has_calls =
                output.contains("put") && (family.name != BARE_JSON.name || text.is_empty());
            prop_assume!(calls.is_empty() || has_calls);
            prop_assume!(!thought.contains(&text) || text.is_empty());
            prop_assume!(!text.contains(&thought) || thought.is_empty());

            prop_assert!(request.allows(&output), "{output}");
            let parsed = request.parse(&output, &lengths);
            prop_assert_eq!(&parsed, &request.parse(&output, &[usize::MAX]));
            prop_assert_eq!(parsed.json_calls(), calls, "{}", output);
            prop_assert_eq!(
                (parsed.thought, parsed.text),
                (shown(&thought), shown(&text))
            );
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{} {kind:?}: {failure}", family.name));
    }
}

#[test]
fn each_tool_choice_allows_its_turns_and_no_others() {
    let put = ("put", json!({"text": "a"}));
    let put_off = ("put_off", json!({}));
    // Whether `auto`, `required`, `required` without parallel calls, naming `put`, and allowing only
    // `put_off` allow the turn.
    let none = [false; 5];
    let turns = [
        ("", vec![put.clone()], [true, true, true, true, false]),
        ("", vec![put_off.clone()], [true, true, true, false, true]),
        (
            "",
            vec![put.clone(), put_off],
            [true, true, false, false, false],
        ),
        ("Wait.", vec![put], [true, false, false, false, false]),
        ("1 < 2 <cal", vec![], [true, false, false, false, true]),
        ("", vec![("put", json!({"count": 1}))], none),
        ("", vec![("put", json!({"text": "a", "count": "b"}))], none),
        ("", vec![("put", json!({"text": "a", "mode": "up"}))], none),
        ("", vec![("put", json!({"text": "a", "other": 1}))], none),
        ("", vec![("get", json!({}))], none),
    ];
    for (family, kind) in [TAGGED_JSON, TAGGED_FIELDS]
        .iter()
        .flat_map(|of| MARKER_KINDS.map(|kind| (of, kind)))
    {
        let model = Model::of(family, kind);
        let names = vec!["put_off".to_owned()];
        let requests = [
            (ToolChoice::Auto, true),
            (ToolChoice::Required, true),
            (ToolChoice::Required, false),
            (ToolChoice::Named("put".to_owned()), true),
            (
                ToolChoice::Allowed {
                    names,
                    is_required: false,
                },
                true,
            ),
        ]
        .map(|(choice, parallel)| model.request(question(tools(choice, parallel))));
        for (text, calls, expected) in &turns {
            let output = model.turn(assistant("Hm.", text, calls));
            let allowed = requests.each_ref().map(|request| request.allows(&output));
            assert_eq!(allowed, *expected, "{kind:?} {output}");
        }
    }
}

#[test]
fn bare_json_is_a_call_only_if_it_names_a_tool() {
    let model = Model::new(&BARE_JSON.template(), [("<|python_tag|>", true)]);
    let request = model.request(question(tools(ToolChoice::Auto, true)));
    for text in [
        r#"{"name": "Kari", "age": 41}"#,
        r#"{"name": "put", "age": 41}"#,
        r#"{"name": "pu"#,
    ] {
        assert!(request.allows(text));
        assert_eq!(request.parse(text, &[1]).text, text);
    }
    for head in [
        "\n{\n  \"name\": \"put_off\",\n  \"parameters\":",
        r#"<|python_tag|>{"name": "put_off", "parameters":"#,
        r#"{"type": "function", "name": "put_off", "parameters":"#,
    ] {
        let output = format!("{head} {{}}}}");
        assert!(request.allows(&output), "{output}");
        assert!(!request.allows(&format!("{head} 1}}")), "{head}");
        assert_eq!(
            request.parse(&output, &[1]).json_calls(),
            [("put_off", json!({}))]
        );
    }
}

#[test]
fn a_required_call_follows_a_continued_message() {
    let model = Model::of(&BARE_JSON, None);
    let mut conversation = question(tools(ToolChoice::Required, true));
    conversation
        .messages
        .push(Message::new("assistant", "Here:"));
    let calls = [("put_off", json!({}))];
    let (request, output) = (
        model.request(conversation),
        model.turn(assistant("", "", &calls)),
    );
    assert!(request.allows(&output));
    assert_eq!(request.parse(&output, &[1]).json_calls(), calls);
}

#[test]
fn with_tools_and_a_format_the_turn_is_a_call_or_fits_the_format() {
    for family in [BARE_JSON, TAGGED_JSON] {
        let model = Model::of(&family, None);
        let schema = json!({"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"});
        let request = model.request(Conversation {
            response_format: Some(Grammar::of_schema(schema)),
            ..question(tools(ToolChoice::Auto, true))
        });
        let answer = r#"{"name": "<call>\n{"}"#;
        for (text, calls) in [(answer, vec![]), ("", vec![("put", json!({"text": "a"}))])] {
            let output = model.turn(assistant("Not {JSON}.", text, &calls));
            let parsed = request.parse(&output, &[1]);
            assert!(request.allows(&output), "{output}");
            assert_eq!((&*parsed.text, parsed.json_calls()), (text, calls));
        }
        // Whitespace that only a call could follow would turn a formatted answer into one.
        let call = model.turn(assistant("", "", &[("put", json!({"text": "a"}))]));
        for output in [
            "Hello.",
            &format!(" {}", call.trim()),
            &call.trim().replacen('{', "{\n ", 1),
            "</think></think>{\"name\": \"\"}",
        ] {
            assert!(!request.allows(output), "{output}");
        }
    }
}

#[test]
fn harmony_has_thoughts_a_preamble_and_calls_in_the_models_own_order() {
    let markers = [
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|call|>",
        "<|return|>",
    ];
    let template =
        "{# <|channel|>analysis <|channel|>final #}{{ tools }}{{ messages }}<|start|>assistant";
    let model = Model::new(template, markers.map(|marker| (marker, true)));
    let request = model.request(question(tools(ToolChoice::Auto, true)));
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
    let call =
        r#"<|channel|>commentary to=functions.put <|constrain|>json<|message|>{"text": "a"}"#;
    for (output, text, num_calls) in [
        (
            format!("{thought}<|channel|>final<|message|>Yes."),
            "Yes.",
            0,
        ),
        (format!("{thought}{call}"), "", 1),
        (
            format!("{thought}{preamble}<|channel|>final <|constrain|>json<|message|>1"),
            "Wait.\n\n1",
            0,
        ),
        (format!("{thought}{preamble}{call}"), "Wait.", 1),
    ] {
        let parsed = request.parse(&output, &[1]);
        assert!(request.allows(&output), "{output}");
        assert_eq!((&*parsed.thought, &*parsed.text), ("Hm.", text));
        assert_eq!(
            parsed.json_calls(),
            vec![("put", json!({"text": "a"})); num_calls]
        );
    }
}

fn with_one_argument(schema: Value, is_strict: bool) -> Conversation {
    let parameters = json!({"properties": {"a": schema}});
    let tool = Tool::new("f".to_owned(), None, Some(parameters), is_strict);
    question(ToolConfig::new(vec![tool], ToolChoice::Auto, true).unwrap())
}

#[test]
fn a_tagged_value_has_the_type_that_its_schema_allows() {
    let model = Model::of(&TAGGED_FIELDS, Some(false));
    let or_null = |schema| json!({"anyOf": [schema, {"type": "null"}]});
    let long = "9".repeat(70);
    for (schema, written, expected) in [
        (or_null(json!({"enum": ["normal"]})), "null", Some("null")),
        (
            or_null(json!({"type": "string", "format": "email"})),
            "None",
            Some("null"),
        ),
        (
            json!({"type": ["string", "integer"]}),
            "3.10",
            Some(r#""3.10""#),
        ),
        (json!({"type": ["string", "integer"]}), "310", Some("310")),
        (json!({"type": "integer"}), &long, Some(&long)),
        (json!({"type": "number"}), "1e999", Some("1e999")),
        (
            json!({"type": "array"}),
            "['</parameter>', True]",
            Some(r#"["</parameter>", true]"#),
        ),
        (
            json!({"type": "string", "minLength": 2}),
            "ab",
            Some(r#""ab""#),
        ),
        (
            json!({"type": "string", "minLength": 2, "maxLength": 9}),
            "a",
            None,
        ),
    ] {
        let request = model.request(with_one_argument(schema, true));
        let output = model.turn(assistant("", "", &[("f", json!({"a": written}))]));
        assert_eq!(request.allows(&output), expected.is_some(), "{written}");
        if let Some(expected) = expected {
            assert_eq!(
                request.parse(&output, &[1]).calls[0].1,
                format!(r#"{{"a": {expected}}}"#)
            );
        }
    }
}

#[test]
fn a_lenient_tool_that_is_too_costly_to_compile_is_not_enforced() {
    let model = Model::of(&TAGGED_FIELDS, Some(false));
    let schema = json!({"type": "string", "minLength": 100_000});
    let output = model.turn(assistant("", "", &[("f", json!({"a": "b"}))]));
    assert!(
        model
            .request(with_one_argument(schema, false))
            .allows(&output)
    );
}

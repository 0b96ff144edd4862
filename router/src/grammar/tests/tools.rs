//! Tools' schemas, and the notations and pieces that calls are made of.

use serde_json::json;

use super::limits::{chain, exponential};
use super::*;

fn arguments(parameters: Value, is_strict: bool) -> Result<Schema, String> {
    Schema::of_arguments(&parameters, is_strict, &mut Budget::default())
}

fn grammar(schema: &Schema, notation: &Notation) -> Grammar {
    let mut builder = LarkBuilder::default();
    let start = builder.value(schema, notation).unwrap();
    builder.finish(&start)
}

#[test]
fn a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced() {
    let fixture = Fixture::new(byte_level_json());
    let integers = json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true});
    let mut deep = json!({});
    (0..70).for_each(|_| deep = json!({"type": "array", "items": deep}));
    let slow = json!({"type": "string", "pattern": "a.{30}$", "allOf": [{"pattern": "b.{30}$"}]});
    // Each row has a property's schema, a value that it then allows, and one that it still forbids.
    for (schema, fitting, other) in [
        (integers, "[1, 1]", Some(r#"["a"]"#)),
        (
            json!({"type": "string", "pattern": "^(?!x)", "maxLength": 1}),
            r#""x""#,
            Some(r#""xx""#),
        ),
        (
            json!({"type": "integer", "not": {"const": 1}}),
            "1",
            Some("null"),
        ),
        (
            json!({"properties": {"a": {"type": "null"}}, "if": {},
                   "then": {"properties": {"b": {}}}}),
            r#"{"b":1}"#,
            Some(r#"{"a":1}"#),
        ),
        (
            json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
            "1",
            Some("null"),
        ),
        (
            json!({"$ref": "#/$defs/gone", "type": "integer"}),
            "1",
            Some("null"),
        ),
        (
            json!({"properties": {"a": {"type": "null"}}, "required": true}),
            "{}",
            Some(r#"{"a":1}"#),
        ),
        (json!({"type": "int", "maximum": 3}), "3", Some("4")),
        (
            json!({"type": "number", "multipleOf": 1e30, "maximum": 3}),
            "3",
            Some("4"),
        ),
        (
            json!({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": false,
                   "type": "object"}),
            r#"{"ab":1}"#,
            Some("1"),
        ),
        (
            json!({"patternProperties": {"(?=a)": {}}, "additionalProperties": false,
                   "type": "object"}),
            r#"{"a":1}"#,
            Some("1"),
        ),
        (
            json!({"type": "object", "properties": many(1025, json!({})),
                   "additionalProperties": false}),
            r#"{"7":1}"#,
            Some("1"),
        ),
        (deep, "[[]]", Some("[1]")),
        (slow, r#""""#, Some("1")),
        (json!({"type": "string", "enum": [1]}), r#""1""#, None),
        (json!("string"), r#""a""#, None),
        (exponential(), "{}", None),
    ] {
        let properties = json!({"x": schema, "n": {"type": "integer"}});
        let parameters = json!({"properties": properties, "required": ["x", "n"]});
        assert!(arguments(parameters.clone(), true).is_err(), "{parameters}");
        let schema = arguments(parameters, false).unwrap();
        let call = |x, n| format!(r#"{{"n": {n}, "x": {x}}}"#);
        let others = [call(fitting, "null"), call(other.unwrap_or(""), "1")];
        fixture.check(
            &grammar(&schema, &Notation::Json),
            &[&call(fitting, "1")],
            &[&others[0], &others[1]],
        );
    }
}

#[test]
fn arguments_are_an_object_whatever_the_schema_says() {
    let fixture = Fixture::new(byte_level_json());
    for parameters in [
        json!({"type": "string"}),
        json!(false),
        json!(null),
        chain(5000, |next| next),
    ] {
        assert!(arguments(parameters.clone(), true).is_err());
        let schema = arguments(parameters, false).unwrap();
        fixture.check(
            &grammar(&schema, &Notation::Json),
            &[r#"{"a": 1}"#],
            &[r#""a""#, "[]"],
        );
    }
}

/// A tool with a dozen parameters of the usual kinds, which shares few rules with the others.
fn tool(index: usize) -> Value {
    let mut properties = json!({
        "path": {"type": "string", "pattern": format!(r"^[\w/.-]+\.x{index}$"), "maxLength": 255},
        "url": {"type": "string", "format": "uri", "maxLength": 2083},
        "limit": {"type": "integer", "minimum": 1, "maximum": 1000 + index},
        "mode": {"enum": ["read", "write", format!("mode/{index}")]},
        "edits": {"type": "array", "maxItems": 100, "items": {
            "properties": {format!("old_{index}"): {"type": "string"},
                "new": {"type": ["string", "null"]}},
            "additionalProperties": true,
        }},
    });
    for option in 0..7 {
        properties[format!("option_{option}_of_{index}")] = json!({"type": "boolean"});
    }
    json!({"type": "object", "properties": properties, "required": ["limit"]})
}

/// A grammar for a tool's index and then its arguments.
fn calls(
    tools: impl Iterator<Item = Value>,
    is_strict: bool,
    notation: &Notation,
) -> Result<Grammar, String> {
    let mut builder = LarkBuilder::default();
    let (mut options, mut budget) = (Vec::new(), Budget::default());
    for (index, parameters) in tools.enumerate() {
        let arguments = builder.value(
            &Schema::of_arguments(&parameters, is_strict, &mut budget)?,
            notation,
        )?;
        options.push(format!(r#""{index}" {arguments}"#));
    }
    Ok(builder.finish(&options.join(" | ")))
}

#[test]
fn many_tools_are_all_enforced() {
    let fixture = Fixture::new(byte_level_json());
    let gemma = Notation::Gemma {
        quote: Quote::Text("<q>".to_owned()),
    };
    for (notation, key) in [(Notation::Json, r#""limit""#), (gemma, "limit")] {
        let grammar = calls((0..128).map(tool), false, &notation).unwrap();
        let call = |limit| format!("127{{{key}: {limit}}}");
        fixture.check(&grammar, &[&call(1127)], &[&call(1128)]);
    }
}

#[test]
fn once_the_grammar_is_full_a_tool_takes_any_object_unless_it_is_strict() {
    // Of all keywords, bounds take the lexer the most work for each byte of the grammar.
    let tool = |index: usize| {
        let number = |key: usize| {
            (
                key.to_string(),
                json!({"minimum": key as f64 + 0.5, "maximum": 1000 * index + 789}),
            )
        };
        json!({"properties": Value::from_iter((0..100).map(number))})
    };
    let error = calls((0..120).map(tool), true, &Notation::Json).unwrap_err();
    assert!(error.contains("fewer or smaller schemas"), "{error}");
    let grammar = calls((0..120).map(tool), false, &Notation::Json).unwrap();
    let fitting = [r#"0{"0": 1}"#, r#"119{"0": 0}"#];
    Fixture::new(byte_level_json()).check(&grammar, &fitting, &[r#"0{"0": 0}"#, "119[]"]);
}

#[test]
fn the_same_tools_give_the_same_grammar_so_that_it_is_found_in_the_cache() {
    let grammar = || calls((0..8).map(tool), false, &Notation::Json).unwrap();
    assert!(grammar() == grammar());
}

#[test]
fn a_tool_that_does_not_fit_leaves_nothing_behind_for_the_next() {
    let schema = |word| arguments(json!({"properties": {"a": {"const": word}}}), false).unwrap();
    let mut builder = LarkBuilder::default();
    let refused = builder.within_limits(&schema("é"), |builder, schema| {
        let rule = builder.value(schema, &Notation::Json)?;
        (schema.is_unconstrained().then_some(rule)).ok_or("it is too large".to_owned())
    });
    let next = builder.value(&schema("èé"), &Notation::Json).unwrap();
    let grammar = builder.finish(&format!(r#""0" {} | "1" {next}"#, refused.unwrap()));
    let fitting = [r#"0{"a": 1}"#, r#"1{"a": "èé"}"#];
    Fixture::new(byte_level_json()).check(&grammar, &fitting, &[r#"1{"a": "èè"}"#]);
}

#[test]
fn tools_share_one_budget_of_work() {
    let tool = json!({"properties": {"a": {"type": "integer"}}});
    let tools = std::iter::repeat_n(exponential(), 1000).chain([tool]);
    let grammar = calls(tools, false, &Notation::Json).unwrap();
    Fixture::new(byte_level_json()).check(&grammar, &["0{}", r#"1000{"a": null}"#], &["0[]"]);
}

fn example() -> Schema {
    let properties = json!({
        "text": {"type": "string"},
        "mode": {"enum": ["it's", "é", true, null]},
        "day": {"type": "string", "format": "date"},
        "name": {"type": "string", "minLength": 1},
        "map": {"type": "object", "properties": {"n": {"type": "integer"}},
            "additionalProperties": true},
    });
    arguments(json!({"properties": properties}), true).unwrap()
}

#[test]
fn python_adds_its_literals_to_json() {
    Fixture::new(byte_level_json()).check(
        &grammar(&example(), &Notation::Python),
        &[
            r#"{"mode": true, "text": "caf\u00e9 'a'"}"#,
            r#"{'mode': 'it\'s', 'text': 'a "b" \xe9\U0001f600\d'}"#,
            "{'text': 'two\nlines', 'mode': '\\xe9'}",
            r#"{'map': {'a': [None, False, 'b']}, 'mode': True, 'day': '2024-02-29'}"#,
        ],
        &[
            "{'mode': False}",
            "{'text': 'it's'}",
            r#"{'text': 'a"}"#,
            "{'day': 'today'}",
            "{'map': {'n': 'a'}}",
            "{text: 'a'}",
        ],
    );
}

#[test]
fn gemma_has_bare_keys_and_raw_strings() {
    let mut tokenizer = byte_level_json();
    let id = BYTE_LEVEL.num_ids();
    let mut token = tokenizer["added_tokens"][0].clone();
    (token["id"], token["content"]) = (id.into(), "<q>".into());
    tokenizer["added_tokens"]
        .as_array_mut()
        .unwrap()
        .push(token);
    let fixture = Fixture::new(tokenizer);
    for (quote, text) in [
        (Quote::Token(id), "<q>"),
        (Quote::Text(r#"<|"|>"#.to_owned()), r#"<|"|>"#),
    ] {
        let fitting = [
            "{text:Qa \"b\" \\d\n<|}Q,mode:Qit'sQ}",
            "{map:{a b:[1,true,QQ],Qc:dQ:null,n:1},QdayQ: Q2024-02-29Q}",
        ];
        let others = [
            "{text:QaQbQ}",
            "{name:QQQ}",
            "{text:\"a\"}",
            "{day:QtodayQ}",
            "{map:{n:QaQ}}",
            "{mode:True}",
        ];
        let [fitting, others] = [&fitting[..], &others]
            .map(|cases| Vec::from_iter(cases.iter().map(|case| case.replace('Q', text))));
        let [fitting, others] =
            [&fitting, &others].map(|cases| Vec::from_iter(cases.iter().map(String::as_str)));
        fixture.check(
            &grammar(&example(), &Notation::Gemma { quote }),
            &fitting,
            &others,
        );
    }
}

#[test]
fn members_of_any_syntax_come_in_any_order() {
    let fixture = Fixture::new(byte_level_json());
    let list = |members: &[(&str, bool)], other, separator| {
        let mut builder = LarkBuilder::default();
        let members = Vec::from_iter(
            members
                .iter()
                .map(|&(text, is_required)| (text.to_owned(), is_required)),
        );
        let start = builder.any_order(&members, other, separator);
        builder.finish(&start)
    };
    let members = [(r#""p" | "P""#, true), (r#""q""#, false)];
    fixture.check(
        &list(&members, None, ""),
        &["p", "qP", "pq"],
        &["", "q", "pP", "qpq"],
    );
    fixture.check(
        &list(&members, Some("/[0-9]/"), r#"";" | ",""#),
        &["1;1,q;2;p;3"],
        &["1", "p;", "p1", "p;1;p"],
    );
    fixture.check(
        &list(&members[1..], None, r#"",""#),
        &["", "q"],
        &["q,", "q,q"],
    );
    fixture.check(&list(&[], None, r#"",""#), &[""], &[","]);
}

#[test]
fn a_union_of_objects_has_the_properties_of_all_its_options() {
    let fixture = Fixture::new(byte_level_json());
    let parameters = json!({"anyOf": [
        {"properties": {"id": {"enum": ["a/b", 1]}, "size": {"type": "integer"}},
            "required": ["id", "size"]},
        {"properties": {"id": {"$ref": "#/$defs/code"}}, "required": ["id"]},
    ], "$defs": {"code": {"type": "string", "pattern": "^(x+)?/", "maxLength": 3}}});
    let schema = arguments(parameters, true).unwrap();
    assert!(schema.other_properties().is_none());
    let [(id_name, id, true), (size_name, size, false)] = &schema.properties()[..] else {
        panic!("only `id` is required");
    };
    assert_eq!([id_name, size_name], ["id", "size"]);
    assert!(size.raw_strings().is_none() && !size.types().has_string());
    let raw = Grammar::Lark(format!("start: RAW\nRAW: {}", id.raw_strings().unwrap()));
    fixture.check(&raw, &["a/b", "/", "xx/", "/\"\n"], &["1", "xxx/", "y/"]);
    fixture.check(
        &grammar(&id.without_strings().unwrap(), &Notation::Json),
        &["1"],
        &["2", r#""a/b""#, r#""/""#],
    );

    let open = arguments(json!({"additionalProperties": {"type": "string"}}), true);
    let others = open.unwrap().other_properties().unwrap();
    assert_eq!(others.raw_strings().unwrap(), "/(?s:.*)/");
    assert!(others.without_strings().is_none());
}

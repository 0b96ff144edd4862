//! What a schema lets a model write. `integration-tests/test_structured_output.py` compares many
//! more values with a validator.

use serde_json::json;

use super::*;

#[track_caller]
fn check(schema: Value, fitting: &[&str], others: &[&str]) {
    Fixture::new(byte_level_json()).check(&Grammar::of_schema(schema), fitting, others);
}

#[test]
fn keys_come_in_any_order_once_each_and_with_single_spaces() {
    check(
        json!({"properties": {"b": {"type": "integer"}, "a": {"type": "array",
               "uniqueItems": false}, "c": {}},
               "required": ["a", "b"], "x-guidance": {"whitespace_flexible": true}}),
        &[
            r#"{"b":1,"a":[]}"#,
            r#"{"a":[],"b":1}"#,
            r#"{ "c" : { } , "a": [ 1, "é" ], "b": 1 }"#,
        ],
        &[
            r#"{"a":[]}"#,
            r#"{"a":[],"b":1,"a":[]}"#,
            r#"{"c":1,"a":[],"b":1,"c":1}"#,
            r#"{"b":  1,"a":[]}"#,
            r#"{"b":1,"a":[  ]}"#,
            "{\n\"b\":1,\"a\":[]}",
            r#"{"b":1,"a":[],"d":1}"#,
            r#"{"b":1,"a":[]} "#,
            r#" {"b":1,"a":[]}"#,
        ],
    );
}

#[test]
fn nothing_is_allowed_that_cannot_be_finished() {
    let fixture = Fixture::new(byte_level_json());
    let never = json!({"type": "object", "properties": {"x": false}, "required": ["x"]});
    for (schema, dead_end) in [
        (
            json!({"properties": {"a": {}, "b": {}}, "required": ["b"]}),
            r#"{"b":1,"a":1,"#,
        ),
        (json!({"properties": {"a": {}, "b": never}}), r#"{"a":1,"#),
        (json!({"maxProperties": 1}), r#"{"a":1,"#),
        (
            json!({"patternProperties": {"^a": {}}, "properties": {"a": {}}}),
            r#"{"b"#,
        ),
        (
            json!({"patternProperties": {"^a$": {}}, "properties": {"a": {}}}),
            r#"{"a":1,"#,
        ),
        (json!({"prefixItems": [{}, never]}), "[1,"),
        (json!({"anyOf": [never, {"type": "null"}]}), "{"),
        (json!({"minimum": 0}), "-"),
        (json!({"maximum": 1}), "8"),
        (json!({"enum": ["a", "b"]}), r#""\"#),
        (json!({"format": "date"}), r#""\"#),
    ] {
        let grammar = Grammar::of_schema(schema);
        let before = &dead_end[..dead_end.len() - 1];
        assert!(
            fixture.allowed_after(&grammar, before).is_some(),
            "{before}"
        );
        assert_eq!(
            fixture.allowed_after(&grammar, dead_end),
            None,
            "{dead_end}"
        );
    }
}

#[test]
fn references_and_combinations_are_followed() {
    let pet = |kind| {
        json!({"properties": {"kind": {"const": kind}, "age": {}},
        "required": ["kind"], "type": "object"})
    };
    check(
        json!(true),
        &["1", r#"{"a": null}"#],
        &["a", "", "True", "'a'"],
    );
    check(
        json!({"$schema": "http://json-schema.org/draft-04/schema#", "const": 2}),
        &["2"],
        &["3"],
    );
    check(
        json!({"allOf": [{"properties": {"a": {}}, "required": ["a"]},
               {"properties": {"b": {}}, "required": ["b"]}]}),
        &[r#"{"a":1,"b":2}"#, r#"{"b":2,"c":3,"a":1}"#],
        &[r#"{"a":1}"#],
    );
    check(
        json!({"oneOf": [{"$ref": "#/$defs/a%20cat"}, {"$ref": "#/$defs/dog"}],
               "$defs": {"a cat": pet("cat"), "dog": pet("dog")}}),
        &[r#"{"kind":"cat"}"#, r#"{"age":1,"kind":"dog"}"#],
        &[r#"{"kind":"cow"}"#, r#""cat""#, r#"{"age":1}"#],
    );
    check(
        json!({"type": "array", "items": {"$ref": "#"}}),
        &["[[], [[]]]"],
        &["[1]"],
    );
    check(
        json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        &["null"],
        &["1"],
    );
}

#[test]
fn an_object_is_closed_only_if_it_lists_properties() {
    let empty = json!({"type": "object", "properties": {}});
    check(
        json!({"properties": {"env": empty}}),
        &[r#"{"env": {"HOME": "/", "n": [1]}}"#],
        &[r#"{"HOME": "/"}"#],
    );
    check(
        json!({"properties": {}, "additionalProperties": false}),
        &["{}"],
        &[r#"{"a":1}"#],
    );
    check(
        json!({"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}}),
        &[r#"{"b":1,"a":null,"ab":2}"#],
        &[r#"{"a":1}"#, r#"{"\u0061":1}"#, r#"{"b":null}"#],
    );
}

#[test]
fn an_escape_stands_for_its_character() {
    check(
        json!({"type": "string", "maxLength": 4}),
        &[
            r#""caf\u00e9""#,
            r#""caf\u00E9""#,
            r#""abc\ud83d\uDE00""#,
            r#""\/\u001b\"\\""#,
        ],
        &[
            r#""cafe\u00e9""#,
            r#""\ud83d""#,
            r#""\ude00""#,
            r#""\x41""#,
            r#""\'""#,
            "\"\n\"",
        ],
    );
    check(
        json!({"properties": {"größe": {"enum": ["café", "a/b", "😀"]}}}),
        &[
            r#"{"gr\u00f6ße":"caf\u00e9"}"#,
            r#"{"größe":"a\/b"}"#,
            r#"{"größe":"\ud83d\ude00"}"#,
        ],
        &[r#"{"größe":"caf\u00e8"}"#, r#"{"größe":"\ud83d\ude01"}"#],
    );
    check(
        json!({"type": "string", "pattern": r"^\p{L}+$"}),
        &[r#""caf\u00e9""#, r#""\u0041\u6f22\ud840\udc00""#],
        &[r#""\u00d7""#, r#""\ud83d\ude00""#, r#""a\n""#],
    );
    check(
        json!({"format": "uri"}),
        &[r#""http:\/\/a\/?b\u0026c""#],
        &[r#""http://a/\u0020""#],
    );
}

#[test]
fn an_unknown_format_is_an_annotation() {
    check(
        json!({"type": "string", "format": "file-path"}),
        &[r#""any thing""#],
        &["1"],
    );
}

#[test]
fn bounds_may_be_the_full_range_of_a_machine_type() {
    check(
        json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
        &["0", "-9223372036854775808", "9223372036854775807"],
        &["-9223372036854775809", "9223372036854775808", "1.5"],
    );
    check(
        json!({"type": "integer", "minimum": 0, "maximum": u64::MAX}),
        &["18446744073709551615"],
        &["18446744073709551616", "-1"],
    );
    check(
        json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}),
        &[
            "-0.5",
            "1e-7",
            "6.02e23",
            "1E+05",
            "-1.7976931348623157e308",
        ],
        &["1.8e308", "-1e309"],
    );
    check(
        json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX, "multipleOf": 5}),
        &["-15"],
        &["16"],
    );
}

#[test]
fn an_exponent_is_allowed_where_it_keeps_a_number_within_its_bounds() {
    check(
        json!({"exclusiveMinimum": 0, "maximum": 1}),
        &["1e-05", "0.50"],
        &["1e1", "0e-1", "1.01"],
    );
    check(json!({"minimum": 1}), &["1e6", "2.5E+3"], &["1e-1"]);
    check(
        json!({"minimum": 1, "maximum": 250, "exclusiveMaximum": true}),
        &["2e1", "2.49e2"],
        &["2.5e2", "250", "1e3"],
    );
}

/// An object with these keys.
fn object(keys: impl Iterator<Item = usize>) -> String {
    Value::from_iter(keys.map(|key| (key.to_string(), 1))).to_string()
}

#[test]
fn an_object_wider_than_the_bits_loses_no_key() {
    let integer = json!({"type": "integer"});
    let names = |count: usize| Value::from_iter((0..count).map(|name| name.to_string()));
    check(
        json!({"properties": many(64, integer.clone()), "required": names(64)}),
        &[&object((0..64).rev())],
        &[&object(0..63)],
    );
    check(
        json!({"properties": many(100, integer.clone()), "required": ["99"]}),
        &[&object((0..100).rev())],
        &[
            &object(0..99),
            r#"{"99":1,"99":1}"#,
            r#"{"99":1,"98":null}"#,
        ],
    );
    check(
        json!({"properties": many(100, integer), "required": names(90)}),
        &[
            &object(0..90),
            &object((90..100).rev().chain(57..90).chain((0..57).rev())),
        ],
        &[
            &object(0..89),
            &object(1..100),
            &object((0..70).chain(71..100)),
        ],
    );
}

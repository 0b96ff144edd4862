//! The largest grammars that compile, and the causes for which others are refused.

use serde_json::json;

use super::*;

/// Definitions 0 to `length`, each of which `link` builds from a reference to the next.
pub fn chain(length: usize, link: fn(Value) -> Value) -> Value {
    let next = |index: usize| json!({"type": "object", "$ref": format!("#/$defs/{}", index + 1)});
    let mut definitions: Value = (0..length)
        .map(|index| (index.to_string(), link(next(index))))
        .collect();
    definitions[length.to_string()] = json!({});
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

/// A schema with 2^30 alternatives.
pub fn exponential() -> Value {
    let either = |index| {
        json!({"anyOf": [{"required": [format!("a{index}")]},
        {"required": [format!("b{index}")]}]})
    };
    json!({"allOf": Value::from_iter((0..30).map(either))})
}

#[test]
fn a_schema_at_the_limits_can_be_followed() {
    let fixture = Fixture::new(byte_level_json());
    let option = |kind| {
        json!({"type": "object", "properties": {"0": {"const": kind},
        "9": {}}, "required": ["0"]})
    };
    let word = |index: usize| format!("{:x}", index * 2_654_435_761);
    for schema in [
        json!({"properties": many(1024, json!(true))}),
        json!({"properties": many(1024, json!(true)), "additionalProperties": true}),
        json!({"properties": many(64, json!(true)), "minProperties": 1,
               "additionalProperties": false}),
        json!({"oneOf": Value::from_iter((0..1024).map(option))}),
        json!({"additionalProperties": {"anyOf": [{"enum": Value::from_iter((0..30_000).map(word))}, {"type": "integer"}]}}),
    ] {
        fixture.check(&Grammar::of_schema(schema), &[r#"{"9": 2, "0": 1}"#], &[]);
    }
}

#[test]
fn a_long_object_costs_no_more_at_its_end() {
    let fixture = Fixture::new(byte_level_json());
    let schema = json!({"properties": {"a": {}}, "required": ["a"], "additionalProperties": true});
    let compiled = fixture.compiler.compile(&Grammar::of_schema(schema));
    let text = format!(r#"{{{}"a":1}}"#, r#""b":1,"#.repeat(MAX_ITEMS_IN_ROW));
    let ids = fixture.tokenizer.encode_bare(&text).unwrap();
    let mask = compiled.unwrap().start().allowed_after(&ids).unwrap();
    assert_eq!(mask[0] >> EOS & 1, 1);
}

#[test]
fn a_definition_is_compiled_once_however_often_it_is_used() {
    let fixture = Fixture::new(byte_level_json());
    let spelling = |bits: u32| {
        let letter = |bit: u32| if bits >> bit & 1 == 1 { "%61" } else { "a" };
        json!({"$ref": format!("#/$defs/{}", String::from_iter((0..7).map(letter)))})
    };
    let definition = json!({"prefixItems": Vec::from_iter((0..128).map(spelling))});
    let spelled = json!({"$ref": "#/$defs/aaaaaaa", "$defs": {"aaaaaaa": definition}});
    fixture.check(&Grammar::of_schema(spelled), &["[[], []]"], &[]);
    let tree = chain(20, |next| json!({"properties": {"a": next, "b": next}}));
    fixture.check(
        &Grammar::of_schema(tree),
        &[r#"{"b": {"a": {}}}"#],
        &[r#"{"b": 1}"#],
    );
}

#[test]
fn a_chain_through_as_many_rules_as_there_can_be_fits_the_stack() {
    let fixture = Fixture::new(byte_level_json());
    let items = json!({"prefixItems": vec![true; 60_000], "type": "array"});
    fixture.check(&Grammar::of_schema(items), &["[1,2]"], &["{}"]);
}

#[test]
fn a_chain_of_any_length_fits_the_stack_that_its_source_is_given() {
    let fixture = Fixture::new(byte_level_json());
    // No source has more definitions to the byte than these.
    for name in ["r", "T"] {
        for length in [500, 1500, 5000, 20_000] {
            let links = (0..length).map(|index| format!("{name}{index}: {name}{}\n", index + 1));
            let links = String::from_iter(links);
            let lark = format!("start: {name}0\n{links}{name}{length}: \"a\"");
            fixture.check(&Grammar::Lark(lark), &["a"], &["b"]);
        }
    }
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let fixture = Fixture::new(byte_level_json());
    let schema = Grammar::of_schema;
    let many = |count| many(count, json!(true));
    let lenient = json!({"lenient": true});
    for (grammar, cause) in [
        (schema(json!({"properties": many(1025)})), "limit is 1024"),
        (
            schema(json!({"properties": many(65), "minProperties": 1})),
            "limit is 64",
        ),
        (
            schema(json!({"patternProperties": many(65)})),
            "limit is 64",
        ),
        (
            schema(json!({"patternProperties": many(2)})),
            "make them disjoint",
        ),
        (schema(json!({"oneOf": vec![true; 1025]})), "limit is 1024"),
        (regex(&"a?".repeat(513)), "limit is 512"),
        (
            schema(json!({"pattern": "(a|)".repeat(513)})),
            "limit is 512",
        ),
        (schema(json!({"pattern": "(?=a)a"})), "look-around"),
        (schema(json!({"pattern": r"a\b"})), "word boundaries"),
        (regex("(a"), "unclosed group"),
        (regex("(?=a)a"), "look-around"),
        (regex("a\\"), "inside an escape"),
        (regex(""), "is empty"),
        (regex("[^\\s\\S]"), "no token can continue it"),
        (regex(&"a".repeat(MAX_GRAMMAR_BYTES + 1)), "the limit is"),
        (schema(json!(3)), "must be a JSON object"),
        (schema(json!(false)), "Unsatisfiable"),
        (
            schema(chain(2, |next| {
                json!({"type": "object", "properties": {"a": next, "b": false},
                    "required": ["a", "b"]})
            })),
            "required property a.b",
        ),
        (
            schema(json!({"type": "integer", "minimum": 1.2, "maximum": 1.8})),
            "Unsatisfiable",
        ),
        (
            schema(json!({"type": "string", "format": "date", "maxLength": 9})),
            "Unsatisfiable",
        ),
        (
            schema(json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1})),
            "Unsatisfiable",
        ),
        (schema(json!({"type": "text"})), "Invalid type"),
        (schema(json!({"uniqueItems": true})), "uniqueItems"),
        (schema(json!({"not": {}, "x-guidance": lenient})), "`not`"),
        (
            schema(json!({"oneOf": [{"minimum": 1}, {"maximum": 3}]})),
            "use `anyOf`",
        ),
        (
            schema(json!({"$ref": "https://schemas.invalid/a.json"})),
            "does not point into the schema",
        ),
        (schema(chain(5000, |next| next)), "levels deep"),
        (schema(exponential()), "expands to more"),
    ] {
        let error = fixture.compiler.compile(&grammar).err();
        assert!(
            error.as_ref().is_some_and(|error| error.contains(cause)),
            "{cause}: {error:?}"
        );
    }
}

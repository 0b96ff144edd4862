use std::sync::atomic::Ordering;

use serde_json::json;

use super::*;
use crate::text::tests::{BOS, BYTE_LEVEL, EOS, byte_level_json, load, sentencepiece_json};

/// A tokenizer with a second EOS id, and the compiler for it.
pub struct Fixture {
    pub tokenizer: Arc<Tokenizer>,
    compiler: GrammarCompiler,
}

impl Fixture {
    pub fn new(tokenizer_json: Value) -> Self {
        let fields = json!({"tokenizer": tokenizer_json, "eos_token_ids": [EOS, BOS]});
        let tokenizer = Arc::new(load(fields).unwrap());
        Self {
            compiler: GrammarCompiler::new(Arc::clone(&tokenizer)),
            tokenizer,
        }
    }

    /// The ids allowed after `text`, or `None` if the masks do not lead there.
    fn allowed_after(&self, grammar: &Grammar, text: &str) -> Option<Vec<u32>> {
        let mut state = self.compiler.compile(grammar).unwrap().start();
        let mut step = |new_tokens: &[u32]| -> Vec<u32> {
            let mask = state.allowed_after(new_tokens).unwrap();
            (0..self.tokenizer.num_ids())
                .filter(|&id| mask[id as usize / 8] >> (id % 8) & 1 == 1)
                .collect()
        };
        (self.tokenizer.encode_bare(text).unwrap().iter()).try_fold(step(&[]), |allowed, &id| {
            allowed.contains(&id).then(|| step(&[id]))
        })
    }

    pub fn matches(&self, grammar: &Grammar, text: &str) -> bool {
        (self.allowed_after(grammar, text)).is_some_and(|allowed| allowed.contains(&EOS))
    }
}

fn regex(regex: &str) -> Grammar {
    Grammar::Regex(regex.to_owned())
}

#[test]
fn every_eos_is_allowed_at_a_full_match_and_only_there() {
    for fixture in [byte_level_json(), sentencepiece_json()].map(Fixture::new) {
        let grammar = regex("^ ?ab(漢/)?$");
        let eos_after = |text| {
            let allowed = fixture.allowed_after(&grammar, text).unwrap();
            let num_eos = allowed.iter().filter(|&&id| id <= EOS).count();
            (num_eos, allowed.len() > num_eos)
        };
        assert_eq!(eos_after("a"), (0, true));
        assert_eq!(eos_after("ab"), (2, true));
        assert_eq!(eos_after("ab漢"), (0, true));
        assert_eq!(eos_after("ab漢/"), (2, false));
        assert_eq!(fixture.allowed_after(&grammar, "aa"), None);
    }
}

#[test]
fn a_special_token_does_not_pass_for_its_text() {
    let fixture = Fixture::new(byte_level_json());
    assert_eq!(fixture.allowed_after(&regex("a</s>b"), "a</s>"), None);
}

#[test]
fn json_fits_its_schema_in_order_and_with_single_spaces() {
    let fixture = Fixture::new(byte_level_json());
    let pet = |kind| json!({"properties": {"kind": {"const": kind}}, "required": ["kind"], "type": "object"});
    let cases = [
        (
            json!({"properties": {"b": {"type": "integer"}, "a": {"type": "array", "uniqueItems": false}},
                   "required": ["a", "b"], "x-guidance": {"whitespace_flexible": true}}),
            vec![r#"{"b":1,"a":[]}"#, r#"{ "b" : 1 , "a": [1, "é"] }"#],
            vec![
                r#"{"a":[],"b":1}"#,
                r#"{"b":  1,"a":[]}"#,
                "{\n\"b\":1,\"a\":[]}",
                r#"{"b":1,"a":[],"c":1}"#,
                r#"{"b":1,"a":[]} "#,
            ],
        ),
        (json!(true), vec!["1", r#"{"a": null}"#], vec!["a", ""]),
        (
            json!({"$schema": "http://json-schema.org/draft-04/schema#", "const": 2}),
            vec!["2"],
            vec!["3"],
        ),
        (
            json!({"allOf": [{"properties": {"a": {}}, "required": ["a"]},
                             {"properties": {"b": {}}, "required": ["b"]}]}),
            vec![r#"{"a":1,"b":2}"#],
            vec![r#"{"a":1}"#],
        ),
        (
            json!({"oneOf": [{"$ref": "#/$defs/a%20cat"}, {"$ref": "#/$defs/dog"}],
                   "$defs": {"a cat": pet("cat"), "dog": pet("dog")}}),
            vec![r#"{"kind":"cat"}"#, r#"{"kind":"dog"}"#],
            vec![r#"{"kind":"cow"}"#, r#""cat""#],
        ),
        (
            json!({"type": "array", "items": {"$ref": "#"}}),
            vec!["[[], [[]]]"],
            vec!["[1]"],
        ),
    ];
    for (schema, fitting, others) in cases {
        let grammar = Grammar::of_schema(schema);
        for text in fitting {
            assert!(fixture.matches(&grammar, text), "{text} {grammar:?}");
        }
        for text in others {
            assert!(!fixture.matches(&grammar, text), "{text} {grammar:?}");
        }
    }
}

#[test]
fn a_schema_at_the_limits_can_be_followed() {
    let fixture = Fixture::new(byte_level_json());
    let counted =
        json!({"properties": many(64), "minProperties": 1, "additionalProperties": false});
    for schema in [json!({"properties": many(1024)}), counted] {
        assert!(fixture.matches(&Grammar::of_schema(schema), r#"{"0": 1, "9": 2}"#));
    }
}

#[test]
fn a_mask_that_takes_too_much_work_is_an_error() {
    let fixture = Fixture::new(byte_level_json());
    let pattern = format!("#{}", "[ab]?[abc]?[abcd]?[a-e]?".repeat(128));
    let mut state = fixture.compiler.compile(&regex(&pattern)).unwrap().start();
    let ids = fixture.tokenizer.encode_bare("#aaa").unwrap();
    let error = ids.iter().find_map(|&id| state.allowed_after(&[id]).err());
    assert!(error.unwrap().contains("cannot be followed"));
}

/// A regular expression with millions of DFA states, for a vocabulary that ends in 250 words of `m`
/// and `z`. The longer they are, the more states each mask builds.
fn exponential_dfa(word_length: usize) -> (Fixture, CompiledGrammar) {
    let mut json = byte_level_json();
    let words = (0..250_u8).map(|bits| -> String {
        let letter = |index: usize| ['z', 'm'][usize::from(bits >> (index % 8) & 1)];
        (0..word_length).map(letter).collect()
    });
    for (word, id) in words.zip(BYTE_LEVEL.num_ids()..) {
        json["model"]["vocab"][word] = id.into();
    }
    let fixture = Fixture::new(json);
    let compiled = (fixture.compiler).compile(&regex("[a-z ]*[a-m][a-z ]{24}#"));
    (fixture, compiled.unwrap())
}

#[test]
fn a_rebuilt_lexer_replays_a_long_output_without_its_costly_masks() {
    let (fixture, compiled) = exponential_dfa(32);
    let mut random = fastrand::Rng::with_seed(0);
    let letters = (0..20_000).map(|_| ["m", "z"][random.usize(..2)]);
    let ids = letters.flat_map(|letter| fixture.tokenizer.encode_bare(letter).unwrap());
    compiled
        .start()
        .allowed_after(&Vec::from_iter(ids))
        .unwrap();
}

#[test]
fn a_lexer_that_keeps_growing_is_rebuilt_and_its_masks_stay_right() {
    let (fixture, compiled) = exponential_dfa(8);
    let first_id = BYTE_LEVEL.num_ids();
    let mut state = compiled.start();
    let end = fixture.tokenizer.encode_bare("#").unwrap()[0] as usize;

    let total_growth = &fixture.compiler.total_growth;
    let (mut text, mut sizes) = (Vec::new(), Vec::new());
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        let id = first_id + random.u32(..250);
        text.extend(fixture.tokenizer.bytes(id));
        let mask = state.allowed_after(&[id]).unwrap();
        let may_end = text.iter().rev().nth(24) == Some(&b'm');
        assert_eq!(mask[end / 8] >> (end % 8) & 1 == 1, may_end);
        sizes.push(total_growth.load(Ordering::Relaxed));
    }
    assert!(!sizes.is_sorted(), "it never grew enough to be rebuilt");
    assert!(sizes.into_iter().max() < Some(12 << 20));

    // Other generations have filled the total. The next lexer has to replay a long output.
    drop(state);
    assert_eq!(total_growth.swap(1 << 30, Ordering::Relaxed), 0);
    let output: Vec<_> = (0..4000).map(|_| first_id + random.u32(..250)).collect();
    compiled.start().allowed_after(&output).unwrap();
    let mut state = compiled.start();
    for id in &output[..40] {
        state.allowed_after(&[*id]).unwrap();
        assert!(total_growth.load(Ordering::Relaxed) <= (1 << 30) + (1 << 20));
    }
}

#[test]
fn a_definition_is_measured_once_however_its_reference_is_spelled() {
    // Measured again for each spelling, the cycle would count as nesting.
    let spelling = |bits: u32| {
        let letter = |bit: u32| if bits >> bit & 1 == 1 { "%61" } else { "a" };
        json!({"$ref": format!("#/$defs/{}", String::from_iter((0..7).map(letter)))})
    };
    let definition = json!({"prefixItems": Vec::from_iter((0..128).map(spelling))});
    assert!(
        prepare_schema(json!({"$ref": "#/$defs/aaaaaaa", "$defs": {"aaaaaaa": definition}}))
            .is_ok()
    );
}

fn many(count: u32) -> Value {
    (0..count).map(|name| (name.to_string(), true)).collect()
}

/// Definitions 0 to `length`, each of which `link` builds from a reference to the next.
fn chain(length: usize, link: fn(Value) -> Value) -> Grammar {
    let next = |index: usize| json!({"type": "object", "$ref": format!("#/$defs/{}", index + 1)});
    let mut definitions: Value = (0..length)
        .map(|index| (index.to_string(), link(next(index))))
        .collect();
    definitions[length.to_string()] = json!({});
    Grammar::of_schema(json!({"$ref": "#/$defs/0", "$defs": definitions}))
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let fixture = Fixture::new(byte_level_json());
    let schema = Grammar::of_schema;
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
        (schema(json!({"oneOf": vec![true; 1025]})), "limit is 1024"),
        (regex(&"a?".repeat(513)), "limit is 512"),
        (
            schema(json!({"pattern": "(a|)".repeat(513)})),
            "limit is 512",
        ),
        (regex("(a"), "unclosed group"),
        (regex("(?=a)a"), "look-around"),
        (regex("a\\"), "inside an escape"),
        (regex(""), "is empty"),
        (regex("[^\\s\\S]"), "no token can continue it"),
        (regex(&"a".repeat(MAX_GRAMMAR_BYTES + 1)), "the limit is"),
        (schema(json!(3)), "must be a JSON object"),
        (schema(json!(false)), "Unsatisfiable"),
        (schema(json!({"type": "text"})), "Invalid type"),
        (schema(json!({"uniqueItems": true})), "uniqueItems"),
        (
            schema(json!({"not": {}, "x-guidance": lenient})),
            r#"keys: ["not"]"#,
        ),
        (schema(json!({"format": "colour"})), "colour"),
        (
            schema(json!({"oneOf": [{"minimum": 1}, {"maximum": 3}]})),
            "use `anyOf`",
        ),
        (
            schema(json!({"$ref": "https://schemas.invalid/a.json"})),
            "does not point into the schema",
        ),
        (chain(5000, |next| next), "levels deep"),
        (
            chain(20, |next| json!({"properties": {"a": next, "b": next}})),
            "expands to more",
        ),
    ] {
        let error = fixture.compiler.compile(&grammar).err();
        assert!(
            error.as_ref().is_some_and(|error| error.contains(cause)),
            "{cause}: {error:?}"
        );
    }
}

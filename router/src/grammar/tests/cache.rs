use serde_json::json;

use super::*;

#[test]
fn a_repeated_grammar_is_compiled_once_and_starts_from_its_beginning() {
    let fixture = Fixture::new(byte_level_json());
    fixture.check(&regex("ab"), &["ab"], &["b"]);
    fixture.check(&regex("ab"), &["ab"], &["b"]);
    assert_eq!(fixture.compiler.cache.len(), 1);

    // Only the cache could answer one grammar with another.
    let other = fixture.compiler.compile(&regex("xy")).unwrap();
    fixture.compiler.cache.insert(regex("ab"), other);
    fixture.check(&regex("ab"), &["xy"], &["ab"]);
}

#[test]
fn the_same_text_in_another_language_is_another_grammar() {
    let fixture = Fixture::new(byte_level_json());
    fixture.check(&regex("true"), &["true"], &["1"]);
    fixture.check(&Grammar::JsonSchema("true".to_owned()), &["1"], &["x"]);
}

#[test]
fn short_grammars_that_compile_to_many_rules_do_not_overfill_the_cache() {
    let fixture = Fixture::new(byte_level_json());
    // By the allocator's count, each of these keeps 11 MB.
    for first in 0..5 {
        let array = |n| json!({"type": "array", "items": {"const": n}, "minItems": 100 + n, "maxItems": 9000});
        let schema = json!({"anyOf": Value::from_iter((first..first + 300).map(array))});
        fixture
            .compiler
            .compile(&Grammar::of_schema(schema))
            .unwrap();
    }
    assert!((1..=3).contains(&fixture.compiler.cache.len()));
}

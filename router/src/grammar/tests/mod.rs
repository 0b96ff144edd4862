use std::sync::atomic::Ordering;

use serde_json::json;

use super::*;
use crate::text::tests::{BOS, BYTE_LEVEL, EOS, byte_level_json, load, sentencepiece_json};

mod cache;
mod limits;
mod schemas;
mod tools;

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
        self.follow(&self.compiler.compile(grammar).unwrap(), text)
    }

    fn follow(&self, compiled: &CompiledGrammar, text: &str) -> Option<Vec<u32>> {
        let mut state = compiled.start();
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

    #[track_caller]
    fn check(&self, grammar: &Grammar, fitting: &[&str], others: &[&str]) {
        let source = format!("{grammar:?}");
        let compiled = self.compiler.compile(grammar);
        let compiled = compiled.unwrap_or_else(|error| panic!("{error}: {source:.2000}"));
        for (texts, fits) in [(fitting, true), (others, false)] {
            for text in texts {
                let ends = (self.follow(&compiled, text)).is_some_and(|ids| ids.contains(&EOS));
                assert_eq!(ends, fits, "{text:.500}\n{source:.2000}");
            }
        }
    }
}

/// Properties named `0` to `count - 1`, each with this schema.
fn many(count: usize, schema: Value) -> Value {
    (0..count)
        .map(|name| (name.to_string(), schema.clone()))
        .collect()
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
fn an_option_drops_out_at_a_token_that_it_does_not_allow() {
    let fixture = Fixture::new(byte_level_json());
    // In one parser, the longer lexeme would take the `x` away from the shorter one's rule.
    let words = Grammar::Lark("start: \"w\" \"xy\"".to_owned());
    let grammar = Grammar::AnyOf(vec![words, regex("wxz+"), regex("w")]);
    for (text, fits) in [
        ("wxy", true),
        ("wxzz", true),
        ("w", true),
        ("wx", false),
        ("wxyz", false),
        ("wxzy", false),
    ] {
        assert_eq!(fixture.matches(&grammar, text), fits, "{text}");
    }
    let compiled = fixture.compiler.compile(&grammar).unwrap();
    let ids = |text| fixture.tokenizer.encode_bare(text).unwrap();
    let end = compiled.start().allowed_after(&ids("wxy")).unwrap();
    assert_eq!(end.iter().map(|byte| byte.count_ones()).sum::<u32>(), 2);
    assert!(compiled.start().allowed_after(&ids("wy")).is_err());
}

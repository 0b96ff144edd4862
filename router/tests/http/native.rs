use std::collections::HashSet;

use futures_util::future::join_all;
use serde_json::{Value, json};
use text_generation_router::pb::{Sampling, Watermark};

use crate::server::Server;

fn letter(text: char, logprob: f32) -> Value {
    json!({"id": u32::from(text), "text": text, "logprob": logprob, "special": false})
}

fn eos() -> Value {
    json!({"id": 0, "text": "</s>", "logprob": -0.5, "special": true})
}

#[tokio::test]
async fn details_list_every_token_and_the_text_omits_eos() {
    let server = Server::start("").await;
    let reply = server
        .generate("wx", json!({"details": true, "seed": 7}))
        .await;
    for (name, value) in [
        ("prompt-tokens", 2),
        ("generated-tokens", 3),
        ("compute-characters", 2),
    ] {
        assert_eq!(reply.headers[format!("x-{name}")], value.to_string());
    }
    for name in [
        "total-time",
        "validation-time",
        "queue-time",
        "inference-time",
        "time-per-token",
    ] {
        assert!(
            reply.headers[format!("x-{name}")]
                .to_str()
                .unwrap()
                .parse::<u64>()
                .is_ok()
        );
    }
    let details = json!({
        "finish_reason": "eos_token", "generated_tokens": 3, "seed": null, "prefill": [],
        "tokens": [letter('y', -0.5), letter('z', -0.5), eos()],
    });
    assert_eq!(
        reply.json().await,
        json!({"generated_text": "yz", "details": details})
    );
}

#[tokio::test]
async fn a_stream_has_one_event_per_token() {
    let server = Server::start("").await;
    let reply = server
        .stream("y", json!({"details": true, "return_full_text": true}))
        .await;
    assert_eq!(reply.headers["content-type"], "text/event-stream");
    assert_eq!(reply.headers["cache-control"], "no-cache");
    assert_eq!(reply.headers["x-accel-buffering"], "no");
    let details = json!({"finish_reason": "eos_token", "generated_tokens": 2, "seed": null, "input_length": 1});
    let expected = [
        json!({"index": 1, "token": letter('z', -0.5), "generated_text": null, "details": null}),
        json!({"index": 2, "token": eos(), "generated_text": "yz", "details": details}),
    ];
    assert_eq!(reply.events().await, expected);
}

#[tokio::test]
async fn the_root_route_returns_an_array_with_the_full_text_or_a_stream() {
    let server = Server::start("").await;
    let nulls =
        json!({"stop": null, "details": null, "do_sample": null, "grammar": null, "new": 1});
    let reply = server
        .post(
            "/",
            json!({"inputs": "x", "parameters": nulls, "stream": null}),
        )
        .await;
    assert_eq!(reply.json().await, json!([{"generated_text": "xyz"}]));

    let events = server
        .post("/", json!({"inputs": "x", "stream": true}))
        .await
        .events()
        .await;
    assert_eq!(events[2]["generated_text"], "xyz");
}

#[tokio::test]
async fn a_generation_ends_by_length_then_eos_then_stop_string() {
    let server = Server::start("").await;
    for (inputs, max_new_tokens, stop, text, reason) in [
        ("a", 9, "cd", "bcd", "stop_sequence"),
        ("a", 3, "cd", "bcd", "length"),
        ("a", 3, "ab", "bcd", "length"),
        ("y", 2, "x", "z", "length"),
        ("y", 9, "</s>", "z", "eos_token"),
    ] {
        let parameters = json!({"max_new_tokens": max_new_tokens, "stop": [stop], "details": true});
        let response = server.generate(inputs, parameters).await.json().await;
        assert_eq!(response["generated_text"], text);
        assert_eq!(response["details"]["finish_reason"], reason);
    }
}

#[tokio::test]
async fn a_large_or_absent_max_new_tokens_fills_the_context() {
    let server = Server::start("--max-total-tokens 1030").await;
    for parameters in [json!({}), json!({"max_new_tokens": u32::MAX})] {
        let response = server.generate("77", parameters).await.json().await;
        assert_eq!(response["generated_text"], "7".repeat(1028));
    }
}

#[tokio::test]
async fn a_chunked_and_truncated_prompt_reports_its_logprobs_and_top_tokens() {
    let server = Server::start("--max-batch-prefill-tokens 2").await;
    let parameters = json!({
        "decoder_input_details": true, "truncate": 3, "top_n_tokens": 2, "max_new_tokens": 1,
        "return_full_text": true,
    });
    let response = server.generate("abcd", parameters).await.json().await;
    assert_eq!(response["generated_text"], "abcde");
    let prefill = json!([
        {"id": 98, "text": "b", "logprob": null},
        {"id": 99, "text": "c", "logprob": -1.0},
        {"id": 100, "text": "d", "logprob": -2.0},
    ]);
    assert_eq!(response["details"]["prefill"], prefill);
    assert_eq!(
        response["details"]["top_tokens"],
        json!([[letter('e', -0.5), letter('f', -1.5)]])
    );
}

#[tokio::test]
async fn warpers_imply_sampling_and_neutral_values_are_off() {
    let server = Server::start("").await;
    let greedy = Sampling::default();
    let seeded = Sampling {
        seed: Some(u64::MAX),
        ..greedy.clone()
    };
    for (mut parameters, expected) in [
        (
            json!({"temperature": 1, "top_p": 1, "typical_p": 1, "frequency_penalty": 0}),
            greedy.clone(),
        ),
        (
            json!({"repetition_penalty": 2}),
            Sampling {
                repetition_penalty: Some(2.0),
                ..greedy.clone()
            },
        ),
        (json!({"do_sample": true}), seeded.clone()),
        (
            json!({"do_sample": false, "top_k": 9}),
            Sampling {
                top_k: Some(9),
                ..seeded.clone()
            },
        ),
        (
            json!({"temperature": 0.5}),
            Sampling {
                temperature: Some(0.5),
                ..seeded.clone()
            },
        ),
        (
            json!({"top_p": 0.5}),
            Sampling {
                top_p: Some(0.5),
                ..seeded.clone()
            },
        ),
        (
            json!({"typical_p": 0.5}),
            Sampling {
                typical_p: Some(0.5),
                ..seeded.clone()
            },
        ),
    ] {
        (parameters["seed"], parameters["details"]) = (u64::MAX.into(), true.into());
        let response = server.generate("z", parameters).await.json().await;
        assert_eq!(
            server.shard.last_admission().sampling,
            Some(expected.clone())
        );
        assert_eq!(response["details"]["seed"], json!(expected.seed));
    }
    server.generate("z", Value::Null).await;
    assert!(
        server
            .shard
            .last_admission()
            .sampling
            .unwrap()
            .seed
            .is_some()
    );
}

#[tokio::test]
async fn concurrent_requests_get_their_own_answers_from_a_small_cache() {
    const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz";
    for steps in [1, 2] {
        let server = Server::with_steps_in_flight(steps, "--max-batch-total-tokens 48").await;
        join_all((1..=16).map(async |length| {
            let (prompt, rest) = ALPHABET.split_at(length);
            let response = server.generate(prompt, json!({})).await.json().await;
            assert_eq!(response, json!({"generated_text": rest}));
        }))
        .await;
    }
}

#[tokio::test]
async fn best_of_samples_with_separate_seeds_and_lists_the_others() {
    let server = Server::start("--max-best-of 3").await;
    let parameters = json!({"best_of": 3, "do_sample": true, "details": true});
    let reply = server.generate("y", parameters).await;
    assert_eq!(reply.headers["x-generated-tokens"], "2");
    let details = &reply.json().await["details"];
    let others = details["best_of_sequences"].as_array().unwrap();
    let expected = json!({
        "generated_text": "z", "finish_reason": "eos_token", "generated_tokens": 2,
        "seed": others[0]["seed"], "prefill": [], "tokens": [letter('z', -0.5), eos()],
    });
    assert_eq!(others[0], expected);
    let seeds: HashSet<_> = (others.iter().chain([details]))
        .map(|sequence| sequence["seed"].as_u64().unwrap())
        .collect();
    assert_eq!(seeds.len(), 3);
}

#[tokio::test]
async fn a_watermark_follows_the_flags_and_does_not_imply_sampling() {
    let server = Server::start("--watermark-gamma 0.25").await;
    server.generate("z", json!({"watermark": true})).await;
    let expected = Sampling {
        watermark: Some(Watermark {
            gamma: 0.25,
            delta: 2.0,
        }),
        ..Sampling::default()
    };
    assert_eq!(server.shard.last_admission().sampling, Some(expected));
}

#[tokio::test]
async fn tokenize_takes_any_length_and_ignores_the_parameters() {
    let server = Server::start("--max-input-tokens 1").await;
    let body = json!({"inputs": "ab", "parameters": {"truncate": 1}});
    let expected = json!([
        {"id": 97, "text": "a", "start": 0, "stop": 1},
        {"id": 98, "text": "b", "start": 1, "stop": 2},
    ]);
    assert_eq!(server.post("/tokenize", body).await.json().await, expected);
    let reply = server.post("/tokenize", json!({"inputs": ""})).await;
    assert_eq!(reply.json().await, json!([]));
}

#[tokio::test]
async fn a_grammar_steers_the_answer_unless_grammars_are_disabled() {
    let parameters = json!({"grammar": {"type": "regex", "value": "bcX[w-z]"}});
    let server = Server::start("").await;
    let reply = server.generate("a", parameters.clone()).await;
    assert_eq!(reply.json().await["generated_text"], "bcXw");

    let server = Server::start("--disable-grammar-support").await;
    let (status, _, message) = server.generate("a", parameters).await.error().await;
    assert_eq!(status, 422);
    assert_eq!(message, "Input validation error: grammar is not supported");
}

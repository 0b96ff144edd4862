use serde_json::{Value, json};
use text_generation_router::pb::Sampling;

use crate::server::Server;

const PATH: &str = "/v1/completions";

fn choice(index: usize, text: &str, finish_reason: Option<&str>) -> Value {
    json!({"index": index, "text": text, "logprobs": null, "finish_reason": finish_reason})
}

pub fn usage(prompt: usize, completion: usize) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
           "prompt_tokens_details": {"cached_tokens": 0}})
}

#[tokio::test]
async fn prompts_are_texts_or_ids_and_choices_come_in_their_order() {
    let server = Server::start("").await;
    let choices = [
        choice(0, "cde", Some("length")),
        choice(1, "z", Some("stop")),
    ];
    for (prompt, count, expected_usage) in [
        (json!("ab"), 1, usage(2, 3)),
        (json!([97, 98]), 1, usage(2, 3)),
        (json!(["ab", "y"]), 2, usage(3, 5)),
        (json!([[97, 98], [121]]), 2, usage(3, 5)),
    ] {
        let body = json!({"model": "any", "prompt": prompt, "max_tokens": 3, "n": 1, "echo": null});
        let reply = server.post(PATH, body).await;
        assert_eq!(
            reply.headers["x-prompt-tokens"],
            expected_usage["prompt_tokens"].to_string()
        );
        let response = reply.json().await;
        assert_eq!(response["object"], "text_completion");
        assert_eq!(response["model"], "alphabet");
        assert_eq!(response["choices"], json!(choices[..count]));
        assert_eq!(response["usage"], expected_usage);
    }
}

#[tokio::test]
async fn a_stream_holds_back_what_may_begin_a_stop_string() {
    let server = Server::start("").await;
    let mut body = json!({"prompt": "a", "stop": ["cx", "efg"]});
    let response = server.post(PATH, body.clone()).await.json().await;
    assert_eq!(response["choices"][0], choice(0, "bcd", Some("stop")));

    (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let mut chunks = server.post(PATH, body).await.events().await;
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]));
    assert_ne!(chunks[0]["id"], response["id"]);
    let parts: Vec<_> = chunks
        .iter()
        .map(|chunk| json!([chunk["choices"], chunk["usage"]]))
        .collect();
    let expected = [
        json!([[choice(0, "b", None)], null]),
        json!([[choice(0, "cd", None)], null]),
        json!([[choice(0, "", Some("stop"))], usage(1, 6)]),
        json!([[], usage(1, 6)]),
    ];
    assert_eq!(parts, expected);
}

#[tokio::test]
async fn ignore_eos_runs_to_the_length() {
    let server = Server::start("").await;
    let body = json!({"prompt": "y", "max_tokens": 4, "ignore_eos": true, "stop": "bc"});
    let response = server.post(PATH, body).await.json().await;
    assert_eq!(response["choices"][0], choice(0, "zab", Some("length")));
}

#[tokio::test]
async fn only_temperature_zero_is_greedy() {
    let server = Server::start("").await;
    let greedy = Sampling {
        frequency_penalty: Some(1.0),
        presence_penalty: Some(-2.0),
        ..Sampling::default()
    };
    let sampled = Sampling {
        top_p: Some(0.5),
        seed: Some(3),
        ..greedy.clone()
    };
    for (temperature, expected) in [(json!(0), greedy), (Value::Null, sampled)] {
        let body = json!({"prompt": "z", "temperature": temperature, "top_p": 0.5, "seed": 3,
                          "frequency_penalty": 1, "presence_penalty": -2});
        server.post(PATH, body).await;
        assert_eq!(server.shard.last_admission().sampling, Some(expected));
    }
}

#[tokio::test]
async fn each_choice_has_its_own_seed_and_a_prompt_counts_once() {
    let server = Server::start("").await;
    let body = json!({"prompt": ["ab", "y"], "n": 2, "max_tokens": 3, "seed": u64::MAX,
                      "logit_bias": {"97": -100}});
    let response = server.post(PATH, body).await.json().await;
    let choices = [
        choice(0, "cde", Some("length")),
        choice(1, "cde", Some("length")),
        choice(2, "z", Some("stop")),
        choice(3, "z", Some("stop")),
    ];
    assert_eq!(response["choices"], json!(choices));
    assert_eq!(response["usage"], usage(3, 10));

    let admissions = server.shard.state.borrow().admissions.clone();
    let samplings = admissions
        .into_iter()
        .map(|admission| admission.sampling.unwrap());
    let asked: Vec<_> = samplings
        .map(|of| (of.seed, of.logit_bias.get(&97).copied()))
        .collect();
    assert!(asked.ends_with(&[u64::MAX, 0, u64::MAX, 0].map(|seed| (Some(seed), Some(-100.0)))));
}

#[tokio::test]
async fn echo_scores_the_prompt_with_or_without_an_output() {
    let server = Server::start("").await;
    for (prompt, max_tokens, text) in [(json!("ab"), 0, "ab"), (json!([97, 98]), 2, "abcd")] {
        let body = json!({"prompt": prompt, "max_tokens": max_tokens, "echo": true, "logprobs": 0});
        let response = server.post(PATH, body).await.json().await;
        let first = |all: Value| json!(all.as_array().unwrap()[..text.len()]);
        let mut expected = choice(0, text, Some("length"));
        expected["logprobs"] = json!({
            "tokens": first(json!(["a", "b", "c", "d"])),
            "token_logprobs": first(json!([null, -1.0, -0.5, -0.5])),
            "top_logprobs": first(json!([null, {"b": -1.0}, {"c": -0.5}, {"d": -0.5}])),
            "text_offset": first(json!([0, 1, 2, 3])),
        });
        assert_eq!(response["choices"], json!([expected]));
        assert_eq!(response["usage"], usage(2, max_tokens));
    }
}

#[tokio::test]
async fn refusals_come_before_the_stream_and_start_no_prompt() {
    let server = Server::start("").await;
    for (field, value, error_type, cause) in [
        ("prompt", json!([]), "validation", "cannot be empty"),
        ("prompt", json!(["a", ""]), "validation", "cannot be empty"),
        ("prompt", json!([[97], [128]]), "validation", "token id 128"),
        ("prompt", json!([-1]), "validation", "a list of token ids"),
        (
            "prompt",
            json!(vec!["a"; 5]),
            "batch size exceeded",
            "batch size of 4",
        ),
        ("suffix", json!(""), "suffix not supported", "`suffix`"),
        (
            "presence_penalty",
            json!(3),
            "validation",
            "`presence_penalty`",
        ),
        ("n", json!(0), "validation", "`n` must be > 0"),
        ("n", json!(5), "validation", "<= 4. Given: 5"),
        ("best_of", json!(2), "validation", "`best_of`"),
        ("max_tokens", json!(0), "validation", "strictly positive"),
        ("logprobs", json!(21), "validation", "<= 20. Given: 21"),
        ("logit_bias", json!({"a": 1}), "validation", "logit_bias"),
        (
            "logit_bias",
            json!({"128": 1}),
            "validation",
            "token id 128",
        ),
        ("logit_bias", json!({"97": 101}), "validation", "<= 100"),
    ] {
        let mut body = json!({"prompt": "a", "stream": true});
        body[field] = value;
        let (status, actual_type, message) = server.post(PATH, body).await.error().await;
        assert_eq!((status, actual_type.as_str()), (422, error_type));
        assert!(message.contains(cause), "{message}");
    }
    assert_ne!(server.shard.last_admission().token_ids, [97]);
}

#[tokio::test]
async fn a_failure_ends_the_stream_with_its_status() {
    let server = Server::start("").await;
    let body = json!({"prompt": ["1", "?"], "stream": true});
    let events = server.post(PATH, body).await.events().await;
    let message = "Request failed during generation: the logits are NaN";
    let error = json!({"error": {"message": message, "http_status_code": 424}});
    assert!(events.ends_with(&[error, "[DONE]".into()]));
}

#[tokio::test]
async fn the_one_model_is_listed() {
    let server = Server::start("").await;
    let model = json!({"id": "alphabet", "object": "model", "created": 0, "owned_by": "alphabet",
                       "max_model_len": 2048, "max_input_tokens": 2047, "type": "model",
                       "display_name": "alphabet", "created_at": "1970-01-01T00:00:00Z",
                       "lifecycle": "active"});
    let listed = server.get("/v1/models").await.json().await;
    assert_eq!(listed, json!({"object": "list", "data": [model]}));
}

//! The fields that chats and completions share, and how the dialect changes them.

use serde_json::{Value, json};
use text_generation_router::pb::Sampling;

use crate::fake_shard::{CONTEXT, State};
use crate::server::{Server, send};

const PATH: &str = "/v1/completions";

/// The first choice's text and finish reason, and the number of tokens generated.
async fn complete(server: &Server, body: Value) -> Value {
    let response = server.post(PATH, body).await.json().await;
    let choice = &response["choices"][0];
    let tokens = &response["usage"]["completion_tokens"];
    json!([choice["text"], choice["finish_reason"], tokens])
}

/// What the shard is told, for a completion with these fields.
async fn sampling(server: &Server, mut body: Value) -> Sampling {
    body["prompt"] = "z".into();
    assert_eq!(server.post(PATH, body).await.status, 200);
    server.shard.last_admission().sampling.unwrap()
}

#[tokio::test]
async fn filters_reach_the_shard_unless_their_value_means_off() {
    let server = Server::start("").await;
    let seeded = |seed| Sampling {
        seed: Some(seed),
        ..Sampling::default()
    };
    let filtered = Sampling {
        top_k: Some(7),
        min_p: Some(0.25),
        repetition_penalty: Some(1.5),
        ..seeded(1)
    };
    for (body, expected) in [
        (
            json!({"seed": 1, "top_k": 7, "min_p": 0.25, "repetition_penalty": 1.5}),
            filtered,
        ),
        (json!({"seed": 1, "top_k": 0, "min_p": 0}), seeded(1)),
        (json!({"seed": -2, "top_k": -1}), seeded(u64::MAX - 1)),
        (
            json!({"seed": 1, "top_p": 0, "temperature": 2}),
            Sampling::default(),
        ),
    ] {
        assert_eq!(sampling(&server, body).await, expected);
    }
    let random = async || sampling(&server, json!({"seed": -1})).await.seed;
    assert_ne!(random().await, random().await);
}

#[tokio::test]
async fn bad_values_are_refused_by_name() {
    let server = Server::start("--api-dialect openai").await;
    for (mut body, cause) in [
        (json!({"top_k": -2}), "`top_k`"),
        (json!({"min_p": 1.5}), "`min_p`"),
        (json!({"min_p": -0.5}), "`min_p`"),
        (
            json!({"seed": 1.5}),
            "`seed` is not valid: expected an integer",
        ),
        (json!({"stop_token_ids": [128]}), "token id 128"),
        (json!({"stop_token_ids": vec![1; 1025]}), "up to 1024 ids"),
        (json!({"min_tokens": 3, "max_tokens": 2}), "`min_tokens`"),
        (
            json!({"min_tokens": CONTEXT}),
            "`min_tokens` must be <= 2047",
        ),
    ] {
        body["prompt"] = "a".into();
        let reply = server.post(PATH, body).await;
        let (status, message) = (reply.status, reply.text().await);
        assert!(status == 400 && message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn a_stop_token_adds_no_text_even_as_the_last_that_may_come() {
    let server = Server::start("").await;
    for (mut body, expected) in [
        (json!({}), json!(["bc", "stop", 3])),
        (json!({"max_tokens": 3}), json!(["bc", "length", 3])),
        (
            json!({"stop": "cd!", "ignore_eos": true}),
            json!(["bc", "stop", 3]),
        ),
    ] {
        (body["prompt"], body["stop_token_ids"]) = ("a".into(), json!([b'd']));
        assert_eq!(complete(&server, body).await, expected);
    }
}

#[tokio::test]
async fn nothing_ends_the_output_before_min_tokens() {
    let server = Server::start("").await;
    for (body, expected) in [
        // The model takes the lowest id in place of a banned one, and then begins again with `a`.
        (
            json!({"prompt": "y", "min_tokens": 2, "stop": "c"}),
            json!(["z\u{1}ab", "stop", 5]),
        ),
        (
            json!({"prompt": "y", "min_tokens": 1}),
            json!(["z", "stop", 2]),
        ),
        (
            json!({"prompt": "a", "min_tokens": 2, "stop_token_ids": [b'c']}),
            json!(["b\u{1}ab", "stop", 5]),
        ),
        (
            json!({"prompt": "7", "min_tokens": 3, "stop": "7"}),
            json!(["777", "stop", 4]),
        ),
    ] {
        assert_eq!(complete(&server, body).await, expected);
    }
}

#[tokio::test]
async fn a_grammar_decides_where_stop_tokens_and_min_tokens_apply() {
    let server = crate::chat::start_with(crate::chat::TEMPLATE, "").await;
    for (regex, mut body, expected) in [
        // At a full match the stop token is allowed, though the grammar has no `d`.
        ("bc[e-z]*", json!({"stop_token_ids": [b'd']}), ("bc", "d")),
        // Before one it is not, though the grammar has `c`.
        (
            "b[c-d]x",
            json!({"stop_token_ids": [b'c']}),
            ("bdx", "</s>"),
        ),
        // Unless the grammar allows nothing else.
        ("bcx", json!({"stop_token_ids": [b'c']}), ("b", "c")),
        ("b[x]?", json!({"min_tokens": 5}), ("bx", "</s>")),
    ] {
        body["messages"] = json!([{"role": "user", "content": "a"}]);
        body["response_format"] = json!({"type": "regex", "value": regex});
        body["logprobs"] = true.into();
        let response = server.post("/v1/chat/completions", body).await.json().await;
        let choice = &response["choices"][0];
        let last = choice["logprobs"]["content"].as_array().unwrap().last();
        let actual = json!([choice["message"]["content"], last.unwrap()["token"]]);
        assert_eq!(actual, json!(expected));
    }
}

#[tokio::test]
async fn the_model_s_defaults_fill_in_only_in_the_openai_dialect() {
    let start = |flags| {
        let defaults = json!({"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25,
                              "repetition_penalty": 1.5});
        let state = State {
            sampling_defaults: Some(defaults),
            ..State::default()
        };
        Server::with_shard(state, flags)
    };
    let plain = Sampling {
        seed: Some(1),
        ..Sampling::default()
    };
    assert_eq!(sampling(&start("").await, json!({"seed": 1})).await, plain);

    let server = start("--api-dialect openai").await;
    let recommended = Sampling {
        temperature: Some(0.5),
        top_k: Some(20),
        top_p: Some(0.75),
        min_p: Some(0.25),
        repetition_penalty: Some(1.5),
        ..plain.clone()
    };
    assert_eq!(sampling(&server, json!({"seed": 1})).await, recommended);
    let off = json!({"seed": 1, "temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0,
                     "repetition_penalty": 1});
    assert_eq!(sampling(&server, off).await, plain);
    server
        .generate("z", json!({"do_sample": true, "seed": 1}))
        .await;
    assert_eq!(server.shard.last_admission().sampling, Some(plain));
}

#[tokio::test]
async fn limits_follow_the_dialect_unless_a_flag_sets_them() {
    let nearly_full = "z".repeat(CONTEXT as usize - 2);
    let bodies = [
        json!({"prompt": "z", "logprobs": 20}),
        json!({"prompt": "z", "stop": vec!["x"; 256]}),
        json!({"prompt": vec!["z"; 128]}),
        json!({"prompt": "z", "n": 5}),
        json!({"prompt": nearly_full, "max_tokens": 3}),
        json!({"prompt": "z", "logprobs": 21}),
        json!({"prompt": "z", "stop": vec!["x"; 257]}),
        json!({"prompt": "z", "stop": vec!["x".repeat(16 << 10); 5]}),
        json!({"prompt": vec!["z"; 129]}),
        json!({"prompt": nearly_full + "zz", "max_tokens": 1}),
    ];
    let explicit = "--api-dialect openai --max-top-n-tokens 5 --max-stop-sequences 4 \
                    --max-client-batch-size 4";
    for (flags, expected) in [
        ("", &[0][..]),
        ("--api-dialect openai", &[0, 1, 2, 3, 4]),
        (explicit, &[4]),
    ] {
        let server = Server::start(flags).await;
        for (index, body) in bodies.iter().enumerate() {
            let status = server.post(PATH, body.clone()).await.status;
            let allowed: &[_] = if expected.contains(&index) {
                &[200]
            } else {
                &[400, 422]
            };
            assert!(
                allowed.contains(&status),
                "{flags}: body {index} got {status}"
            );
        }
        let native = server.generate("z", json!({"top_n_tokens": 6})).await;
        assert_eq!(native.status, 422);
    }
}

#[tokio::test]
async fn an_unknown_field_is_logged_once_unless_it_is_null_or_harmless() {
    let mut server = Server::start("").await;
    let body = json!({"prompt": "z", "user": "a", "tfs": null, "echo": false, "top\na": 1});
    for _ in 0..2 {
        assert_eq!(server.post(PATH, body.clone()).await.status, 200);
    }
    server
        .post(PATH, json!({"prompt": "z", "x".repeat(999): 1}))
        .await;
    server
        .generate("z", json!({"min_p": 0.5, "top_k": 1}))
        .await;

    let prefix = "/v1/completions does not know the field ";
    assert!(
        server
            .wait_for_log(prefix)
            .await
            .starts_with(r#""top\na","#)
    );
    let shortened = format!("{:?},", "x".repeat(64));
    assert!(server.wait_for_log(prefix).await.starts_with(&shortened));
    let native = server
        .wait_for_log("/generate does not know the field ")
        .await;
    assert!(native.starts_with(r#""min_p","#));
}

#[tokio::test]
async fn a_lone_surrogate_becomes_the_replacement_character() {
    let server = crate::chat::start_with(crate::chat::TEMPLATE, "").await;
    // The expected texts are what JavaScript's `toWellFormed` gives.
    for (escaped, expected) in [
        (r"a\ud83d", "a\u{FFFD}"),
        (r"\uDE00\uD83Db", "\u{FFFD}\u{FFFD}b"),
        (r"\ud83d\ud83d\ude00\u0041", "\u{FFFD}😀A"),
        (r"\\ud83d\\\ude00", "\\ud83d\\\u{FFFD}"),
    ] {
        let arguments = format!(r#"{{"a": "{escaped}"}}"#);
        let call = json!({"function": {"name": "f", "arguments": arguments}});
        let body = format!(
            r#"{{"messages": [{{"role": "user", "content": "{escaped}"}},
                {{"role": "assistant", "tool_calls": [{call}]}},
                {{"role": "tool", "content": "b"}}]}}"#
        );
        let reply = send(server.json_request("/chat_tokenize"), &body).await;
        let prompt = reply.json().await["templated_text"].take();
        // This template writes no calls, so the call is in the prompt as JSON.
        let (content, call) = prompt.as_str().unwrap().split_once('{').unwrap();
        assert_eq!(content.trim_end(), expected);
        assert!(call.contains(&json!(expected).to_string()), "{call}");
    }
}

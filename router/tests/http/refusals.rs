use serde_json::json;

use crate::server::{Server, send};

#[tokio::test]
async fn bad_parameters_get_their_exact_message() {
    let server = Server::start("--max-input-tokens 4 --max-total-tokens 8").await;
    let check = async |inputs: &str, parameters: &str, message: &str| {
        let parameters: serde_json::Value = serde_json::from_str(parameters).unwrap();
        let message = format!("Input validation error: {message}");
        let events = server
            .stream(inputs, parameters.clone())
            .await
            .events()
            .await;
        assert_eq!(
            events,
            [json!({"error": message, "error_type": "validation"})]
        );
        let error = server.generate(inputs, parameters).await.error().await;
        assert_eq!(error, (422, "validation".to_owned(), message));
    };
    check("", "{}", "`inputs` cannot be empty").await;
    check(
        "abcde",
        "{}",
        "`inputs` must have less than 4 tokens. Given: 5",
    )
    .await;
    let over_total = "`inputs` tokens + `max_new_tokens` must be <= 8. \
                      Given: 5 `inputs` tokens and 1024 `max_new_tokens`";
    check("abcde", r#"{"max_new_tokens": 5000}"#, over_total).await;

    let table = r#"
        "max_new_tokens": 0 => `max_new_tokens` must be strictly positive
        "temperature": 0 => `temperature` must be strictly positive
        "top_k": -1 => `top_k` must be strictly positive
        "top_p": 0 => `top_p` must be > 0.0 and < 1.0
        "typical_p": 1.5 => `typical_p` must be > 0.0 and < 1.0
        "repetition_penalty": -1 => `repetition_penalty` must be strictly positive
        "frequency_penalty": 2.5 => `frequency_penalty` must be >= -2.0 and <= 2.0
        "stop": ["1", "2", "3", "4", "5"] => `stop` supports up to 4 stop sequences. Given: 5
        "stop": [""] => `stop` cannot contain an empty string
        "truncate": 5 => `truncate` must be strictly positive and less than 4. Given: 5
        "top_n_tokens": 6 => `top_n_tokens` must be >= 0 and <= 5. Given: 6
        "grammar": {"type": "regex"} => grammar is not valid: `value` must be a regular expression
        "adapter_id": "a" => the adapter `a` is not loaded; leave `adapter_id` out to use the base model"#;
    for row in table.trim().lines() {
        let (field, message) = row.split_once(" => ").unwrap();
        check("a", &format!("{{{field}}}"), message).await;
    }

    let events = server
        .stream("a", json!({"decoder_input_details": true}))
        .await
        .events()
        .await;
    assert!(
        events[0]["error"]
            .as_str()
            .unwrap()
            .ends_with("not supported when streaming tokens")
    );
    assert_eq!(
        server
            .generate("abcd", json!({"max_new_tokens": 4}))
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn bad_bodies_and_routes_get_json_errors() {
    let server = Server::start("--payload-limit 64").await;
    let post = || server.json_request("/generate_stream");
    for (request, body, status, cause) in [
        (post(), "{", 400, "EOF"),
        (post(), &" ".repeat(65), 413, "--payload-limit"),
        (server.request("POST", "/"), "{}", 415, "application/json"),
        (post(), r#"["a", null, null]"#, 422, "a JSON object"),
        (post(), "{}", 422, "missing field `inputs`"),
        (
            post(),
            r#"{"inputs": "a", "parameters": {"seed": -1}}"#,
            422,
            "parameters.seed",
        ),
        (
            post(),
            r#"{"inputs": "a", "parameters": {"temperature": 1e99}}"#,
            422,
            "parameters.temperature: number out of range",
        ),
        (server.request("GET", "/nowhere"), "", 404, "/nowhere"),
        (server.request("GET", "/generate"), "", 405, "GET"),
    ] {
        let (actual, _, message) = send(request, body).await.error().await;
        assert_eq!(actual, status);
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn requests_over_the_concurrency_limit_are_refused_at_once() {
    let server = Server::start("--max-concurrent-requests 1").await;
    server.shard.pause_after(0);
    let first = server.stream("y", json!({})).await;
    let refusal = server.generate("y", json!({})).await;
    assert_eq!(refusal.headers["retry-after"], "1");
    let error = refusal.error().await;
    assert_eq!(
        error,
        (
            429,
            "overloaded".to_owned(),
            "Model is overloaded".to_owned()
        )
    );

    server.shard.resume();
    assert_eq!(first.events().await.len(), 2);
    assert_eq!(server.generate("y", json!({})).await.status, 200);
}

#[tokio::test]
async fn the_api_key_guards_every_post_route_and_no_other() {
    let server = Server::start("--api-key Secret").await;
    let body = json!({"inputs": "z"});
    for (header, status) in [
        ("Bearer Secret", 200),
        ("Bearer secret", 401),
        ("Secret", 401),
    ] {
        let request = server
            .json_request("/generate")
            .header("authorization", header);
        assert_eq!(send(request, &body.to_string()).await.status, status);
    }
    let guarded = "/ /generate_stream /tokenize /chat_tokenize /invocations /vertex \
                   /v1/completions /v1/chat/completions";
    for path in guarded.split(' ') {
        assert_eq!(
            server.post(path, body.clone()).await.error().await.1,
            "unauthorized"
        );
    }
    for path in [
        "/",
        "/health",
        "/ping",
        "/info",
        "/v1/models",
        "/metrics",
        "/docs/",
    ] {
        assert_eq!(server.get(path).await.status, 200);
    }
}

#[tokio::test]
async fn preflights_need_no_key_and_name_only_allowed_origins() {
    let sent = "anthropic-version,authorization,content-type,x-api-key,x-stainless-os";
    let listed = "--api-key k --cors-allow-origin http://a.test";
    for (flags, origin, allowed) in [
        ("--api-key k", "http://a.test", Some("*")),
        (listed, "http://a.test", Some("http://a.test")),
        (listed, "http://b.test", None),
    ] {
        let server = Server::start(flags).await;
        let request = server
            .request("OPTIONS", "/generate")
            .header("origin", origin)
            .header("access-control-request-headers", sent);
        let reply = send(request.header("access-control-request-method", "POST"), "").await;
        assert_eq!(reply.status, 200);
        assert_eq!(reply.headers["access-control-allow-headers"], sent);
        let header = reply.headers.get("access-control-allow-origin");
        assert_eq!(header.map(|origin| origin.to_str().unwrap()), allowed);
    }
}

#[tokio::test]
async fn best_of_needs_unseeded_sampling_no_stream_and_a_permit_for_each() {
    let server = Server::start("--max-best-of 3 --max-concurrent-requests 2").await;
    let table = r#"
        "best_of": 0 => `best_of` must be > 0 and <= 3. Given: 0
        "best_of": 4, "top_k": 5 => `best_of` must be > 0 and <= 3. Given: 4
        "best_of": 2 => you must use sampling when `best_of` is > 1
        "best_of": 2, "top_p": 0.5, "seed": 1 => `seed` must not be set when `best_of` > 1"#;
    for row in table.trim().lines() {
        let (fields, message) = row.split_once(" => ").unwrap();
        let parameters = serde_json::from_str(&format!("{{{fields}}}")).unwrap();
        let (status, _, error) = server.generate("a", parameters).await.error().await;
        assert_eq!(
            (status, error),
            (422, format!("Input validation error: {message}"))
        );
    }

    let best_of = |count| json!({"best_of": count, "do_sample": true});
    assert_eq!(
        server.stream("a", best_of(2)).await.events().await[0]["error"],
        "Input validation error: `best_of` != 1 is not supported when streaming tokens"
    );
    assert_eq!(server.generate("y", best_of(3)).await.status, 422);
    assert_eq!(server.generate("y", best_of(2)).await.status, 200);
}

#[tokio::test]
async fn nesting_is_limited_even_in_a_field_that_is_ignored() {
    let server = Server::start("").await;
    let post = async |inputs: &str, depth: usize| {
        let nest = "[".repeat(depth - 1) + &"]".repeat(depth - 1);
        let body = format!(r#"{{"inputs": {}, "extra": {nest}}}"#, json!(inputs));
        send(server.json_request("/generate"), &body).await
    };
    let brackets_in_text = format!("\\\"{}z", "[".repeat(200));
    assert_eq!(post(&brackets_in_text, 100).await.status, 200);
    for depth in [101, 500_000] {
        let (status, _, message) = post("\\", depth).await.error().await;
        assert_eq!(status, 422);
        assert!(message.contains("more than 100 deep"), "{message}");
    }
}

#[tokio::test]
async fn a_refusal_that_leaves_the_body_unread_announces_the_close() {
    let server = Server::start("--payload-limit 64").await;
    for (path, body, closes) in [
        ("/generate", " ".repeat(65), true),
        ("/nowhere", "{}".to_owned(), true),
        ("/generate", "{}".to_owned(), false),
    ] {
        let reply = send(server.json_request(path), &body).await;
        assert_eq!(reply.headers.contains_key("connection"), closes, "{path}");
    }
}

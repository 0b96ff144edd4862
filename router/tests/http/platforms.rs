use serde_json::json;

use crate::chat::{TEMPLATE, start_with};

#[tokio::test]
async fn invocations_acts_as_the_route_that_the_body_suits() {
    let server = start_with(TEMPLATE, "").await;
    let invoke = async |body| server.post("/invocations", body).await;
    let messages = json!([{"role": "user", "content": "w"}]);

    let native = invoke(json!({"inputs": "x", "messages": messages})).await;
    assert_eq!(native.json().await, json!([{"generated_text": "xyz"}]));
    let chat = invoke(json!({"inputs": null, "messages": messages, "prompt": "y"})).await;
    assert_eq!(chat.json().await["choices"][0]["message"]["content"], "xyz");
    let completion = invoke(json!({"prompt": "y", "stream": true})).await;
    assert_eq!(completion.events().await[0]["choices"][0]["text"], "z");

    for (body, cause) in [
        (json!({}), "`inputs`, `messages` or `prompt`"),
        (json!({"inputs": 1}), "inputs: invalid type"),
    ] {
        let (status, _, message) = invoke(body).await.error().await;
        assert_eq!(status, 422);
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn vertex_answers_in_order_and_honours_every_parameter() {
    let server = start_with(TEMPLATE, "--max-concurrent-requests 3").await;
    let predict = async |all| server.post("/vertex", json!({"instances": all})).await;

    let reply = predict(json!([
        {"inputs": "ab", "parameters": {"stop": ["e"], "return_full_text": true}},
        {"messages": [{"role": "user", "content": "m"}], "max_tokens": 2, "stream": true},
        {"inputs": "y"},
    ]))
    .await;
    assert_eq!(reply.headers["x-compute-characters"], "4");
    assert_eq!(reply.headers["x-generated-tokens"], "7");
    let expected = json!({"predictions": ["abcde", "no", "z"]});
    assert_eq!(reply.json().await, expected);

    let one = json!({"inputs": "y"});
    for (instances, cause) in [
        (json!([]), "Given: 0"),
        (json!([one, one, one, one]), "1 to 3 entries. Given: 4"),
        (json!([one, {"prompt": "y"}]), "in each instance"),
    ] {
        let (status, _, message) = predict(instances).await.error().await;
        assert_eq!(status, 422);
        assert!(message.contains(cause), "{message}");
    }
}

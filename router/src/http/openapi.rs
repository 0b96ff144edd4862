//! The OpenAPI document and Swagger UI. A route describes its own body and answer; what several
//! routes share is added here.

use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::error::ApiError;

const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";

const ERRORS: [(&str, &str); 9] = [
    ("400", "The body is not JSON"),
    ("401", "The API key is missing or wrong"),
    ("408", "The body did not arrive in time"),
    ("413", "The body is over `--payload-limit`"),
    ("415", "The content type is not JSON"),
    ("422", "The request is not valid"),
    ("424", "The model failed on this request"),
    (
        "429",
        "The server is overloaded; try again after `retry-after` seconds",
    ),
    ("500", "The generation ended without a last token"),
];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Shardline",
        description = "The API of Text Generation Inference, and OpenAI's. \
                       Unknown fields are ignored, and `null` means absent.",
    ),
    components(schemas(ApiError))
)]
pub struct Preamble;

pub fn swagger_ui(document: &utoipa::openapi::OpenApi, needs_key: bool) -> SwaggerUi {
    let mut document = json!(document);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        let Some(operation) = item.get_mut("post") else {
            continue;
        };
        describe_errors(operation);
        describe_events(operation, path.starts_with("/v1/"));
        if needs_key {
            operation["security"] = json!([{"api_key": []}]);
        }
    }
    if needs_key {
        document["components"]["securitySchemes"] =
            json!({"api_key": {"type": "http", "scheme": "bearer"}});
    }
    describe_invocations(&mut document["paths"]);
    SwaggerUi::new("/docs")
        .external_url_unchecked("/api-doc/openapi.json", document)
        // Otherwise the page tells an outside service where it is served.
        .config(Config::default().validator_url("none"))
}

fn describe_errors(operation: &mut Value) {
    let content = json!({JSON: {"schema": {"$ref": "#/components/schemas/ApiError"}}});
    for (status, cause) in ERRORS {
        operation["responses"][status] = json!({"description": cause, "content": content});
    }
}

/// A route declares the schema of its chunks. OpenAPI wants the schema of a server-sent event,
/// whose `data` is a string that holds a chunk.
fn describe_events(operation: &mut Value, is_openai: bool) {
    let Some(stream) = operation["responses"]["200"]["content"].get_mut(EVENTS) else {
        return;
    };
    let as_text =
        |schema| json!({"type": "string", "contentMediaType": JSON, "contentSchema": schema});
    let chunk = stream["schema"].take();
    let data = if is_openai {
        let error = object(json!({"error": object(json!({
            "message": {"type": "string"},
            "http_status_code": {"type": "integer"},
        }))}));
        json!({"anyOf": [{"const": "[DONE]"}, as_text(json!({"anyOf": [chunk, error]}))]})
    } else {
        as_text(chunk)
    };
    stream["schema"] = object(json!({"data": data}));
}

/// An object that has all of these properties.
fn object(properties: Value) -> Value {
    let names = properties.as_object().map(|of| Vec::from_iter(of.keys()));
    json!({"type": "object", "required": names, "properties": properties})
}

/// `/invocations` takes and returns whatever the routes that it stands for do.
fn describe_invocations(paths: &mut Value) {
    let routes = ["/", "/v1/chat/completions", "/v1/completions"].map(|path| &paths[path]["post"]);
    let any = |schema: fn(&Value) -> &Value| json!({"schema": {"anyOf": routes.map(schema)}});
    let body = any(|route| &route["requestBody"]["content"][JSON]["schema"]);
    let answer = any(|route| &route["responses"]["200"]["content"][JSON]["schema"]);
    let event = any(|route| &route["responses"]["200"]["content"][EVENTS]["schema"]);

    let operation = &mut paths["/invocations"]["post"];
    operation["requestBody"] = json!({"required": true, "content": {JSON: body}});
    operation["responses"]["200"]["content"] = json!({JSON: answer, EVENTS: event});
}

//! The OpenAPI document and Swagger UI. A route describes its own body and answer; what several
//! routes share is added here.

use axum::http::StatusCode;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::error::{AnthropicError, ApiError, ErrorStyle, OpenAiError};
use super::{messages, responses};
use crate::Args;

pub const PATH: &str = "/docs";
const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";

/// The statuses are TGI's.
const ERRORS: [(u16, &str); 9] = [
    (400, "The body is not JSON"),
    (401, "The API key is missing or wrong"),
    (408, "The body did not arrive in time"),
    (413, "The body is over `--payload-limit`"),
    (415, "The content type is not JSON"),
    (422, "The request is not valid"),
    (424, "The model failed on this request"),
    (
        429,
        "The server is overloaded; try again after `retry-after` seconds",
    ),
    (500, "The generation ended without a last token"),
];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Shardline",
        description = "The API of Text Generation Inference, OpenAI's and Anthropic's. \
                       Unknown fields are ignored, and `null` means absent.",
    ),
    components(schemas(ApiError, OpenAiError, AnthropicError))
)]
pub struct Preamble;

pub fn swagger_ui(document: &utoipa::openapi::OpenApi, args: &Args) -> SwaggerUi {
    let mut document = json!(document);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        let style = ErrorStyle::of(path, args.api_dialect);
        if let Some(not_found) = item.pointer_mut("/get/responses/404") {
            not_found["content"] = json!({JSON: {"schema": error_schema(style)}});
        }
        let Some(operation) = item.get_mut("post") else {
            continue;
        };
        describe_errors(operation, style);
        describe_events(operation, path, style);
        if args.api_key.is_some() {
            operation["security"] = match style {
                ErrorStyle::Anthropic => json!([{"api_key": []}, {"x_api_key": []}]),
                _ => json!([{"api_key": []}]),
            };
        }
    }
    if args.api_key.is_some() {
        document["components"]["securitySchemes"] = json!({
            "api_key": {"type": "http", "scheme": "bearer"},
            "x_api_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        });
    }
    describe_invocations(&mut document["paths"]);
    describe_input_item(&mut document["components"]["schemas"]);
    SwaggerUi::new(PATH)
        .external_url_unchecked("/api-doc/openapi.json", document)
        // Otherwise the page tells an outside service where it is served.
        .config(Config::default().validator_url("none"))
}

fn error_schema(style: ErrorStyle) -> Value {
    let name = match style {
        ErrorStyle::Tgi => "ApiError",
        ErrorStyle::OpenAi(_) => "OpenAiError",
        ErrorStyle::Anthropic => "AnthropicError",
    };
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn describe_errors(operation: &mut Value, style: ErrorStyle) {
    let content = json!({JSON: {"schema": error_schema(style)}});
    let unknown_model = (style != ErrorStyle::Tgi).then_some((404, "No adapter has this name"));
    for (native, cause) in ERRORS.into_iter().chain(unknown_model) {
        let status = style.status(StatusCode::from_u16(native).expect("it is a status"));
        let response = &mut operation["responses"][status.as_str()];
        // Several of TGI's statuses can be one in another API.
        let causes = Vec::from_iter(response["description"].as_str().into_iter().chain([cause]));
        *response = json!({"description": causes.join(". "), "content": content});
    }
}

/// A route declares the schema of its chunks. OpenAPI wants the schema of a server-sent event,
/// whose `data` is a string that holds a chunk.
fn describe_events(operation: &mut Value, path: &str, style: ErrorStyle) {
    let Some(stream) = operation["responses"]["200"]["content"].get_mut(EVENTS) else {
        return;
    };
    let as_text =
        |schema| json!({"type": "string", "contentMediaType": JSON, "contentSchema": schema});
    let chunk = stream["schema"].take();
    let fields = if [messages::PATH, responses::PATH].contains(&path) {
        let name = json!({"type": "string", "description": "The `type` in `data`"});
        json!({"event": name, "data": as_text(chunk)})
    } else if path.starts_with("/v1/") {
        let error = match style {
            ErrorStyle::Tgi => object(json!({"error": object(json!({
                "message": {"type": "string"},
                "http_status_code": {"type": "integer"},
            }))})),
            _ => error_schema(style),
        };
        let chunk = as_text(json!({"anyOf": [chunk, error]}));
        json!({"data": {"anyOf": [{"const": "[DONE]"}, chunk]}})
    } else {
        json!({"data": as_text(chunk)})
    };
    stream["schema"] = object(fields);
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

/// A message in a Responses request may leave out its `type`, which a derived schema cannot say.
fn describe_input_item(schemas: &mut Value) {
    let typed = schemas["InputItem"].take();
    let message = json!({"$ref": "#/components/schemas/InputMessage"});
    schemas["InputItem"] = json!({"anyOf": [typed, message]});
}

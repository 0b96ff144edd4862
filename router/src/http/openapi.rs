//! The OpenAPI document and Swagger UI. A route describes its own body and answer; what all
//! `POST` routes share is added here.

use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::error::ApiError;

const KEY_SCHEME: &str = "api_key";

const ERRORS: [(&str, &str); 9] = [
    ("400", "The body is not JSON"),
    ("401", "The API key is missing or wrong"),
    ("408", "The body did not arrive in time"),
    ("413", "The body is over `--payload-limit`"),
    ("415", "The content type is not JSON"),
    ("422", "The request is not valid"),
    ("424", "The model failed on this request"),
    ("429", "The server is overloaded"),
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

pub fn swagger_ui(mut document: openapi::OpenApi, needs_key: bool) -> SwaggerUi {
    let paths = document.paths.paths.values_mut();
    for operation in paths.filter_map(|path| path.post.as_mut()) {
        for (status, cause) in ERRORS {
            let body = Content::new(Some(Ref::from_schema_name("ApiError")));
            let response = ResponseBuilder::new()
                .description(cause)
                .content("application/json", body);
            (operation.responses.responses).insert(status.to_owned(), response.into());
        }
        operation.security = needs_key.then(|| vec![SecurityRequirement::new(KEY_SCHEME, [""; 0])]);
    }
    if needs_key {
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        (document.components.get_or_insert_default()).add_security_scheme(KEY_SCHEME, bearer);
    }
    SwaggerUi::new("/docs")
        .url("/api-doc/openapi.json", document)
        // Otherwise the page tells an outside service where it is served.
        .config(Config::default().validator_url("none"))
}

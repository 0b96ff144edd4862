//! The routes, and the shapes that they have on the wire.

mod access;
mod body;
mod connections;
mod error;
mod grammar;
mod native;
mod observe;
mod openai;
mod openapi;
mod patience;
mod platforms;
mod playground;
mod reply;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderValue;
use axum::middleware::{from_fn, from_fn_with_state};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::generation::Generator;
use crate::{Args, pb};
pub use connections::serve;
pub use patience::Patience;
pub use playground::PATH as PLAYGROUND;

struct App {
    generator: Arc<Generator>,
    model_id: String,
    model: pb::InfoResponse,
    compute_type: HeaderValue,
    payload_limit: usize,
    patience: Patience,
}

type State = axum::extract::State<Arc<App>>;

/// Routes with their descriptions, so that none can be served and not documented.
type Routes = OpenApiRouter<Arc<App>>;

pub fn app(
    args: &Args,
    model: pb::InfoResponse,
    generator: Arc<Generator>,
    patience: Patience,
) -> Router {
    let (mut routes, document) = Routes::with_openapi(openapi::Preamble::openapi())
        .merge(native::routes())
        .merge(openai::routes())
        .merge(platforms::routes())
        .merge(status::routes())
        .split_for_parts();
    routes = routes.route_layer(from_fn(observe::observe));
    if let Some(key) = &args.api_key {
        let require_key = from_fn_with_state(Arc::from(key.as_str()), access::require_key);
        routes = routes.route_layer(require_key);
    }
    routes
        .merge(openapi::swagger_ui(&document, args.api_key.is_some()))
        .merge(playground::routes())
        .fallback(error::no_such_route)
        .method_not_allowed_fallback(error::no_such_method)
        .layer(DefaultBodyLimit::max(args.payload_limit))
        .layer(access::cors(&args.cors_allow_origin))
        .with_state(Arc::new(App {
            generator,
            model_id: args.model_id.clone(),
            model,
            compute_type: args.compute_type.clone(),
            payload_limit: args.payload_limit,
            patience,
        }))
}

//! The routes, and the shapes that they have on the wire.

mod access;
mod error;
mod native;
mod openai;
mod reply;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderValue;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};

use crate::generation::Generator;
use crate::{Args, pb};

struct App {
    generator: Generator,
    model_id: String,
    model: pb::InfoResponse,
    compute_type: HeaderValue,
}

type State = axum::extract::State<Arc<App>>;

pub fn app(args: &Args, model: pb::InfoResponse, generator: Generator) -> Router {
    let mut generation = Router::new()
        .route("/", post(native::generate_either_way))
        .route("/generate", post(native::generate))
        .route("/generate_stream", post(native::generate_stream))
        .route("/v1/completions", post(openai::completions));
    if let Some(key) = &args.api_key {
        let require_key = from_fn_with_state(Arc::from(key.as_str()), access::require_key);
        generation = generation.route_layer(require_key);
    }
    Router::new()
        .route("/", get(status::health))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/info", get(status::info))
        .route("/v1/models", get(openai::models))
        .merge(generation)
        .fallback(error::no_such_route)
        .method_not_allowed_fallback(error::no_such_method)
        .layer(DefaultBodyLimit::max(args.payload_limit))
        .layer(access::cors(&args.cors_allow_origin))
        .with_state(Arc::new(App {
            generator,
            model_id: args.model_id.clone(),
            model,
            compute_type: args.compute_type.clone(),
        }))
}

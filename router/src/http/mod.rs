//! The routes, and the shapes that they have on the wire.

mod access;
mod agents;
mod body;
mod connection_limit;
mod connections;
mod error;
mod eviction;
mod grammar;
mod guarded_body;
mod messages;
mod native;
mod observe;
mod openai;
mod openapi;
mod platforms;
mod playground;
mod pooling;
mod reply;
mod request_id;
mod responses;
mod status;
mod timeout;
mod unknown_fields;
mod uploads;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::middleware::{from_fn, from_fn_with_state};
use text_generation_common::ApiDialect;
use tokio::sync::Semaphore;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::chat::ChatPipeline;
use crate::generation::Generator;
use crate::images::Vision;
use crate::pb::pooling::Task;
use crate::pooling::Pooler;
use crate::telemetry::request_log::RequestLog;
use crate::workers::Workers;
use crate::{Args, descriptors, pb};
pub use connections::Server;
use native::TokenListMemory;
use timeout::ClientTimeout;
use uploads::Uploads;

/// Bodies that may wait for a worker, beyond one for each concurrent request.
const SPARE_WAITING_BODIES: usize = 128;

struct App {
    generator: Arc<Generator>,
    chat: ChatPipeline,
    /// Only a model that embeds or reranks has one, and its generator starts nothing.
    pooler: Option<Pooler>,
    /// Or the reason why the model takes no images.
    vision: Result<Arc<Vision>, Arc<str>>,
    takes_prompt_embeddings: bool,
    dialect: ApiDialect,
    /// The name that the routes under `/v1` give the model.
    model_name: String,
    model: pb::InfoResponse,
    compute_type: HeaderValue,
    uploads: Uploads,
    /// These threads parse bodies, render templates and tokenize.
    workers: Workers,
    waiting_bodies: Semaphore,
    token_list_memory: TokenListMemory,
    client_timeout: ClientTimeout,
}

type Log = axum::Extension<Arc<RequestLog>>;
type State = axum::extract::State<Arc<App>>;

/// Routes with their descriptions, so that none can be served and not documented.
type Routes = OpenApiRouter<Arc<App>>;

impl Server {
    pub fn new(
        args: &Args,
        model: pb::InfoResponse,
        generator: Generator,
        vision: Option<Vision>,
    ) -> Self {
        let max_requests = args.max_concurrent_requests.get();
        let num_shards = model.num_shards.unwrap_or(1) as usize;
        let client_timeout =
            ClientTimeout::new(Duration::from_millis(args.client_timeout_milliseconds));
        let generator = Arc::new(generator);
        let task = model.pooling.as_ref().map(pb::Pooling::task);
        let pooler = model.pooling.clone().map(|pooling| {
            let (engine, tokenizer) = (generator.engine.clone(), Arc::clone(&generator.tokenizer));
            Pooler::new(args, pooling, engine, tokenizer, generator.limits)
        });
        let (payload_limit, total_limit) =
            args.payload_limits(vision.is_some() || args.enable_prompt_embeds);
        let app = App {
            vision: (vision.map(Arc::new)).ok_or_else(|| model.no_vision_reason.as_str().into()),
            takes_prompt_embeddings: args.enable_prompt_embeds,
            pooler,
            chat: ChatPipeline::new(Arc::clone(&generator), args.allow_special_tokens_in_chat),
            generator,
            dialect: args.api_dialect,
            model_name: args.model_name().to_owned(),
            model,
            compute_type: args.compute_type.clone(),
            uploads: Uploads::new(payload_limit, total_limit),
            workers: Workers::new(args.validation_workers.get()),
            waiting_bodies: Semaphore::new(max_requests + SPARE_WAITING_BODIES),
            token_list_memory: TokenListMemory::new(),
            client_timeout: client_timeout.clone(),
        };
        Self {
            page: task.map_or(playground::PATH, |_| openapi::PATH),
            routes: routes(args, task).with_state(Arc::new(app)),
            max_connections: descriptors::max_connections(max_requests, num_shards),
            keep_alive: Duration::from_secs(args.keep_alive_timeout.get().into()),
            client_timeout,
        }
    }
}

fn routes(args: &Args, task: Option<Task>) -> Router<Arc<App>> {
    let (mut routes, document) = Routes::with_openapi(openapi::Preamble::openapi())
        .merge(native::routes())
        .merge(openai::routes())
        .merge(responses::routes())
        .merge(messages::routes())
        .merge(platforms::routes())
        .merge(pooling::routes())
        .merge(status::routes())
        .split_for_parts();
    routes = routes.route_layer(from_fn_with_state(task, pooling::require_task));
    // Errors are restated twice over: a handler's before its span records the status, and further
    // out those that reach no handler.
    let restate = from_fn_with_state(args.api_dialect, error::restate);
    routes = (routes.route_layer(restate.clone())).route_layer(from_fn(observe::observe));
    if let Some(key) = &args.api_key {
        let require_key = from_fn_with_state(Arc::from(key.as_str()), access::require_key);
        routes = routes.route_layer(require_key);
    }
    routes
        .merge(openapi::swagger_ui(&document, args))
        .merge(playground::routes())
        .fallback(error::no_such_route)
        .method_not_allowed_fallback(error::no_such_method)
        .layer(restate)
        .layer(access::cors(&args.cors_allow_origin))
        .layer(from_fn(uploads::announce_close))
        .layer(from_fn(request_id::identify))
}

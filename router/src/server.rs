//! Start-up and shutdown.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;

use text_generation_common::signals::StopSignals;
use text_generation_common::status::Status;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinError;
use tracing::{info, warn};

use crate::engine::{
    Engine, EngineTask, ModelChanged, Pipeline, PoolingShard, Recovery, StartError,
};
use crate::generation::Generator;
use crate::images::Vision;
use crate::limits::{CapacityPlan, LimitError, Limits};
use crate::pooling::PoolingPlan;
use crate::shards::{ShardError, Shards};
use crate::text::{LoadError, Tokenizer};
use crate::{Args, http, logging, pb, summary, telemetry};

const LISTEN_BACKLOG: u32 = 1024;
/// Bounds the memory that a slow reader costs. The kernel would grow a send buffer to megabytes.
const SEND_BUFFER_BYTES: u32 = 256 << 10;

/// Why the router cannot serve. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Cannot listen on {0}: {1}; choose another --port or --hostname")]
    Listen(SocketAddr, io::Error),
    #[error("Cannot start the model: {0}")]
    Shard(#[from] ShardError),
    #[error(transparent)]
    WarmUp(#[from] StartError),
    #[error(transparent)]
    Tokenizer(#[from] LoadError),
    #[error(transparent)]
    Limits(#[from] LimitError),
    #[error(
        "--total-payload-limit is less than --payload-limit; raise the first or lower the second"
    )]
    PayloadLimits,
    #[error("--served-model-name `{0}` is also an adapter's name; change one of them")]
    NameOfAdapter(String),
    #[error(
        "--enable-prompt-embeds needs a model of a native family that generates, and that has \
         neither learned positions nor per-layer embeddings; leave it out"
    )]
    NoPromptEmbeddings,
    #[error("Cannot go on: {0}")]
    ModelChanged(#[from] ModelChanged),
    #[error("The engine has failed: {0}; this is a bug, so please report it")]
    Engine(#[from] JoinError),
    #[error("Cannot run the event loop: {0}; check the limits on open files and threads")]
    Runtime(#[from] io::Error),
}

/// Serves until SIGTERM, SIGINT, SIGHUP or SIGUSR1, then finishes the requests in flight.
pub fn run(args: &Args) -> Result<(), Error> {
    // One thread carries a token from the shard's socket to the client's. It wakes no other, and
    // leaves the remaining cores to the model.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(args));
    // Whatever still runs on other threads is for clients that have left.
    runtime.shutdown_background();
    result
}

async fn serve(args: &Args) -> Result<(), Error> {
    let mut stop = pin!(stop_signal()?);
    let (listener, server, engine, engine_task) = tokio::select! {
        started = start(args) => started?,
        () = &mut stop => return Ok(()),
    };
    let address = listener.local_addr()?;
    tokio::spawn(telemetry::request_log::limit_rate());
    Status::Ready.report();
    info!(target: logging::READY, "Connected");
    info!(target: logging::READY, "Listening on http://{address}");
    summary::log_page(address, server.page);
    let mut outcome = Ok(Ok(()));
    let end = async {
        tokio::select! {
            () = stop => {}
            ended = engine_task => outcome = ended,
        }
    };
    server.serve(listener, end).await;
    engine.flush().await;
    Ok(outcome??)
}

async fn start(args: &Args) -> Result<(TcpListener, http::Server, Engine, EngineTask), Error> {
    let (payload_limit, total_payload_limit) = args.payload_limits(false);
    if total_payload_limit < payload_limit {
        return Err(Error::PayloadLimits);
    }
    // Bind now, so that a port in use is reported before a long warm-up. Listening starts after it.
    let address = args.address(|warning| warn!("{warning}"));
    let cannot_listen = |error| Error::Listen(address, error);
    let socket = bind(address).map_err(cannot_listen)?;
    if args.api_key.is_none() && !address.ip().to_canonical().is_loopback() {
        warn!(
            "Anyone who can reach {address} can use the model; \
             set --api-key, or listen on --hostname 127.0.0.1"
        );
    }

    let shards = Shards::connect(&args.master_shard_uds_path, &args.remote_shard).await?;
    let loaded = shards.infos().await?;
    let model = loaded[0].clone();
    if let Some(name) = (args.served_model_name.clone()).filter(|of| model.adapters.contains(of)) {
        return Err(Error::NameOfAdapter(name));
    }
    if args.enable_prompt_embeds && model.prompt_embedding_size == 0 {
        return Err(Error::NoPromptEmbeddings);
    }
    let tokenizer = Tokenizer::load(
        model.tokenizer_path.as_ref(),
        args.tokenizer_config_path.as_deref(),
        model.vocab_size,
    )?;

    let (limits, (engine, engine_task)) = match &model.pooling {
        None => start_generating(args, shards.clone(), loaded, &tokenizer).await?,
        Some(pooling) => start_pooling(args, shards.clone(), loaded, pooling).await?,
    };
    // The engine's task first runs after this, since there is one thread.
    telemetry::metrics::install(&limits);
    give_up_on_signal(engine.clone())?;

    let adapters = model.adapters.clone();
    let generator = Generator::new(args, engine.clone(), tokenizer, limits, adapters);
    let listener = socket.listen(LISTEN_BACKLOG).map_err(cannot_listen)?;
    let vision = (model.vision.clone()).map(|of| Vision::new(args, of, shards, engine.clone()));
    let server = http::Server::new(args, model, generator, vision);
    Ok((listener, server, engine, engine_task))
}

async fn start_generating(
    args: &Args,
    shards: Shards,
    loaded: Vec<pb::InfoResponse>,
    tokenizer: &Tokenizer,
) -> Result<(Limits, (Engine, EngineTask)), Error> {
    let mut plan = CapacityPlan::new(args, &loaded[0], tokenizer)?;
    info!("Warming up");
    let pipeline = Pipeline::warm_up(&shards, &mut plan).await?;
    summary::log(&args.model_id, &loaded[0], &plan, &pipeline.capacity);
    summary::log_images(args, &loaded[0]);
    summary::log_api(args, &tokenizer.sampling_defaults);
    let limits = plan.limits();
    let recovery = Recovery {
        shards,
        plan,
        loaded,
    };
    Ok((limits, Engine::start(recovery, pipeline)))
}

async fn start_pooling(
    args: &Args,
    shards: Shards,
    loaded: Vec<pb::InfoResponse>,
    pooling: &pb::Pooling,
) -> Result<(Limits, (Engine, EngineTask)), Error> {
    let plan = PoolingPlan::new(args, &loaded[0], pooling)?;
    let warmup = plan.warmup();
    info!("Warming up");
    shards.warm_up(&warmup).await?;
    summary::log_pooling(&args.model_id, &loaded[0], pooling, &plan);
    let shard = PoolingShard {
        shards,
        warmup,
        loaded,
    };
    Ok((plan.limits, Engine::start_pooling(shard, plan.batch)))
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    Ok(socket)
}

/// The launcher restarts shards even during a drain. SIGUSR1 is how it says that it has given up.
fn give_up_on_signal(engine: Engine) -> io::Result<()> {
    let mut lost = signal(SignalKind::user_defined1())?;
    tokio::spawn(async move {
        lost.recv().await;
        engine.stop_recovering();
    });
    Ok(())
}

/// Installs the handlers at once. The future completes on the first signal.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut signals, mut lost) = (StopSignals::listen()?, signal(SignalKind::user_defined1())?);
    Ok(async move {
        let name = tokio::select! {
            name = signals.next() => name,
            _ = lost.recv() => "SIGUSR1",
        };
        info!("Received {name}; finishing the requests in flight");
    })
}

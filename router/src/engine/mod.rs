//! The task that joins the scheduler to the shards, and the handle that requests reach it through.

mod clients;
mod masks;
mod metrics;
mod pipeline;
mod pooling;
mod recovery;
mod task;
mod transfers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::scheduler::{Request, Sample};
use crate::shards::Shards;
pub use masks::Constraint;
pub use pipeline::{Pipeline, StartError};
use pooling::PoolingLoop;
pub use pooling::{BatchLimits, EncoderInput, PoolingShard, Vectors};
pub use recovery::{MAX_OUTAGE, ModelChanged, RECONNECT_INTERVAL, Recovery};
use task::EngineLoop;

const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a stop may be delayed for the prefix cache on disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub type EngineTask = JoinHandle<Result<(), ModelChanged>>;

pub enum Event {
    /// The request has left the queue for the first time.
    Scheduled(Instant),
    Sampled(Sample),
    Failed(String),
}

enum Command {
    Submit(Box<Request>, Option<Box<dyn Constraint>>, Sender<Event>),
    Encode(Vec<EncoderInput>, pooling::Reply),
    /// Some [`RequestHandle`] was dropped.
    CancelDropped,
    StopRecovering,
    /// The sender is dropped once nothing is left to save to disk.
    Flush(oneshot::Sender<()>),
}

/// Receives a request's events. Dropping it cancels the request.
pub struct RequestHandle {
    events: Receiver<Event>,
    commands: UnboundedSender<Command>,
}

impl RequestHandle {
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        // The engine closes the channel of a request that has ended.
        if !self.events.is_closed() {
            self.events.close();
            self.commands.send(Command::CancelDropped).ok();
        }
    }
}

#[derive(Clone)]
pub struct Engine {
    commands: UnboundedSender<Command>,
    shards: Shards,
    is_serving: Arc<AtomicBool>,
    has_given_up: Arc<AtomicBool>,
}

impl Engine {
    /// The task ends with an error, after failing every request, if it can never serve again.
    pub fn start(recovery: Recovery, pipeline: Pipeline) -> (Self, EngineTask) {
        let (engine, inbox) = Self::new(recovery.shards.clone());
        let task = EngineLoop::new(recovery, inbox, Arc::clone(&engine.is_serving));
        (engine, tokio::spawn(task.run(pipeline)))
    }

    /// Like [`Self::start`], for a model that embeds or reranks.
    pub fn start_pooling(shard: PoolingShard, limits: BatchLimits) -> (Self, EngineTask) {
        let (engine, inbox) = Self::new(shard.shards.clone());
        let task = PoolingLoop::new(shard, limits, inbox, Arc::clone(&engine.is_serving));
        (engine, tokio::spawn(task.run()))
    }

    fn new(shards: Shards) -> (Self, UnboundedReceiver<Command>) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let engine = Self {
            commands,
            shards,
            is_serving: Arc::new(AtomicBool::new(true)),
            has_given_up: Arc::default(),
        };
        (engine, inbox)
    }

    /// An error is the reason for the client. Dropping the future cancels the request.
    pub async fn encode(&self, inputs: Vec<EncoderInput>) -> Result<Vectors, String> {
        let (reply, outcome) = oneshot::channel();
        self.commands.send(Command::Encode(inputs, reply)).ok();
        (outcome.await).unwrap_or_else(|_| Err("the server is stopping".to_owned()))
    }

    pub fn submit(
        &self,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> RequestHandle {
        let (events, receiver) = clients::channel();
        let submit = Command::Submit(request.into(), constraint, events);
        // If the task is gone this drops `events`, so the handle ends without a last token.
        self.commands.send(submit).ok();
        RequestHandle {
            events: receiver,
            commands: self.commands.clone(),
        }
    }

    pub async fn is_healthy(&self) -> bool {
        self.is_serving.load(Ordering::Relaxed)
            && !self.commands.is_closed()
            && matches!(timeout(PING_TIMEOUT, self.shards.ping()).await, Ok(Ok(())))
    }

    /// Waits a limited time for the shards to write what the prefix cache on disk lacks.
    pub async fn flush(&self) {
        let (flushing, flushed) = oneshot::channel();
        self.commands.send(Command::Flush(flushing)).ok();
        if self.is_serving.load(Ordering::Relaxed) && timeout(FLUSH_TIMEOUT, flushed).await.is_err()
        {
            tracing::warn!("Stopping before the prefix cache has been written to disk in full");
        }
    }

    /// From now on requests fail when the shards are lost, since nobody will restart them.
    pub fn stop_recovering(&self) {
        self.has_given_up.store(true, Ordering::Relaxed);
        self.commands.send(Command::StopRecovering).ok();
    }

    pub fn may_recover(&self) -> bool {
        !self.has_given_up.load(Ordering::Relaxed) && !self.commands.is_closed()
    }
}

//! The task that joins the scheduler to the shards, and the handle that requests reach it through.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};

use crate::pb;
use crate::scheduler::{Capacity, Request, RequestId, Sample, Scheduler, Update};
use crate::shards::{ShardError, Shards, StepStream};

const PING_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

pub enum Event {
    /// The request has left the queue: for the first time, or after a preemption.
    Scheduled(Instant),
    Sampled(Sample),
    Failed(String),
}

enum Command {
    Submit(Request, UnboundedSender<Event>),
    /// Some [`Ticket`] was dropped.
    Sweep,
}

/// The receiving end of a request. Dropping it cancels the request.
pub struct Ticket {
    events: UnboundedReceiver<Event>,
    commands: UnboundedSender<Command>,
}

impl Ticket {
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // The engine closes the channel of a request that has ended.
        if !self.events.is_closed() {
            self.events.close();
            self.commands.send(Command::Sweep).ok();
        }
    }
}

pub struct Engine {
    commands: UnboundedSender<Command>,
    shards: Shards,
    stepping: Arc<AtomicBool>,
}

impl Engine {
    /// Starts the task on shards that have been warmed up with `warmup`.
    pub async fn start(
        shards: Shards,
        warmup: pb::WarmupRequest,
        capacity: Capacity,
    ) -> Result<Self, ShardError> {
        let pipeline = Pipeline::open(&shards, capacity).await?;
        let (commands, inbox) = unbounded_channel();
        let stepping = Arc::new(AtomicBool::new(true));
        let task = Task {
            shards: shards.clone(),
            warmup,
            capacity,
            inbox,
            clients: HashMap::new(),
            last_id: PROBE_ID,
            stepping: Arc::clone(&stepping),
        };
        tokio::spawn(task.run(pipeline));
        Ok(Self {
            commands,
            shards,
            stepping,
        })
    }

    pub fn submit(&self, request: Request) -> Ticket {
        let (client, events) = unbounded_channel();
        // If the task is gone this drops `client`, and the ticket ends without a last token.
        self.commands.send(Command::Submit(request, client)).ok();
        Ticket {
            events,
            commands: self.commands.clone(),
        }
    }

    pub async fn is_healthy(&self) -> bool {
        self.stepping.load(Ordering::Relaxed)
            && !self.commands.is_closed()
            && matches!(timeout(PING_TIMEOUT, self.shards.ping()).await, Ok(Ok(())))
    }
}

/// A stream of steps, with the scheduler that knows the state of its slots. They end together.
struct Pipeline {
    scheduler: Scheduler,
    steps: StepStream,
}

const PROBE_ID: RequestId = 0;

impl Pipeline {
    /// Opens a stream, and proves that it works by generating one token.
    async fn open(shards: &Shards, capacity: Capacity) -> Result<Self, ShardError> {
        let mut scheduler = Scheduler::new(capacity);
        let probe = Request {
            prompt: vec![0],
            max_new_tokens: 1,
            ..Request::default()
        };
        scheduler.add(PROBE_ID, probe);
        let first = scheduler.schedule().expect("there is room for one token");
        let steps = shards.open_steps(first.message).await?;
        let mut pipeline = Self { scheduler, steps };
        pipeline.receive().await?;
        Ok(pipeline)
    }

    /// Waits for the oldest step in flight, or for the stream to fail. Cancel safe.
    async fn receive(&mut self) -> Result<Vec<Update>, ShardError> {
        let response = self.steps.receive().await?;
        (self.scheduler.complete(response)).map_err(|error| ShardError::Contract(error.to_string()))
    }
}

struct Task {
    shards: Shards,
    warmup: pb::WarmupRequest,
    capacity: Capacity,
    inbox: UnboundedReceiver<Command>,
    clients: HashMap<RequestId, UnboundedSender<Event>>,
    last_id: RequestId,
    stepping: Arc<AtomicBool>,
}

impl Task {
    /// Runs until the [`Engine`] and every [`Ticket`] are gone.
    async fn run(mut self, mut pipeline: Pipeline) {
        while let Err(error) = self.serve(pipeline).await {
            tracing::error!("Generation failed: {error}");
            self.stepping.store(false, Ordering::Relaxed);
            for (_, client) in self.clients.drain() {
                client.send(Event::Failed(error.to_string())).ok();
            }
            match self.recover().await {
                Some(recovered) => pipeline = recovered,
                None => return,
            }
            self.stepping.store(true, Ordering::Relaxed);
            tracing::info!("The shards are generating again");
        }
    }

    async fn serve(&mut self, mut pipeline: Pipeline) -> Result<(), ShardError> {
        loop {
            let mut updates = Vec::new();
            tokio::select! {
                biased;
                received = pipeline.receive() => updates = received?,
                command = self.inbox.recv() => match command {
                    Some(command) => self.apply(command, &mut pipeline.scheduler),
                    None => return Ok(()),
                },
            }
            while let Ok(command) = self.inbox.try_recv() {
                self.apply(command, &mut pipeline.scheduler);
            }
            if self.send_steps(&mut pipeline) && !updates.is_empty() {
                // Lets the step reach the socket first, so that the shards compute while the
                // tokens are turned into text and written out.
                tokio::task::yield_now().await;
            }
            self.deliver(updates);
        }
    }

    fn apply(&mut self, command: Command, scheduler: &mut Scheduler) {
        match command {
            Command::Submit(request, client) => {
                self.last_id += 1;
                self.clients.insert(self.last_id, client);
                scheduler.add(self.last_id, request);
            }
            Command::Sweep => {
                for (id, _) in self.clients.extract_if(|_, client| client.is_closed()) {
                    scheduler.cancel(id);
                }
            }
        }
    }

    /// Sends as many steps as the shards take, and says whether there were any.
    fn send_steps(&self, pipeline: &mut Pipeline) -> bool {
        let mut sent = false;
        while let Some(step) = pipeline.scheduler.schedule() {
            pipeline.steps.send(step.message);
            for client in step.admitted.iter().filter_map(|id| self.clients.get(id)) {
                client.send(Event::Scheduled(Instant::now())).ok();
            }
            sent = true;
        }
        sent
    }

    fn deliver(&mut self, updates: Vec<Update>) {
        for (id, update) in updates {
            let is_last = !matches!(update, Ok(Sample { finish: None, .. }));
            if let Some(client) = self.clients.get(&id) {
                client
                    .send(update.map_or_else(Event::Failed, Event::Sampled))
                    .ok();
            }
            if is_last {
                self.clients.remove(&id);
            }
        }
    }

    /// Tries until a new stream works. Requests wait for the attempt under way, and fail with it.
    async fn recover(&mut self) -> Option<Pipeline> {
        loop {
            let reason = match timeout(RECONNECT_TIMEOUT, self.reconnect()).await {
                Ok(Ok(pipeline)) => return Some(pipeline),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the shard does not answer; restart the server".to_owned(),
            };
            tracing::debug!("Cannot generate yet: {reason}");
            let refuse_requests = async {
                while let Some(command) = self.inbox.recv().await {
                    if let Command::Submit(_, client) = command {
                        client.send(Event::Failed(reason.clone())).ok();
                    }
                }
            };
            tokio::select! {
                biased;
                () = refuse_requests => return None,
                () = sleep(RECONNECT_INTERVAL) => {}
            }
        }
    }

    async fn reconnect(&self) -> Result<Pipeline, ShardError> {
        if let Ok(pipeline) = Pipeline::open(&self.shards, self.capacity).await {
            return Ok(pipeline);
        }
        // A shard that was restarted has no cache yet.
        let num_blocks = self.shards.warm_up(&self.warmup).await? as usize;
        if num_blocks < self.capacity.num_blocks {
            let reason = "the shard's KV cache has shrunk; restart the server";
            return Err(ShardError::Failed(reason.to_owned()));
        }
        Pipeline::open(&self.shards, self.capacity).await
    }
}

//! The engine's loop: commands and responses in, steps, masks and events out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures_util::future::OptionFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, sleep_until};

use super::clients::Clients;
use super::masks::GrammarMasks;
use super::pipeline::{PROBE_ID, Pipeline};
use super::recovery::{MAX_OUTAGE, ModelChanged, Recovery, poison_reason};
use super::transfers::Transfers;
use super::{Command, metrics};
use crate::scheduler::{RequestId, Scheduler, Update};
use crate::shards::ShardError;

pub struct EngineLoop {
    recovery: Recovery,
    inbox: UnboundedReceiver<Command>,
    clients: Clients,
    masks: GrammarMasks,
    last_id: RequestId,
    is_serving: Arc<AtomicBool>,
    may_recover: bool,
    flushing: Option<oneshot::Sender<()>>,
}

impl EngineLoop {
    pub fn new(
        recovery: Recovery,
        inbox: UnboundedReceiver<Command>,
        is_serving: Arc<AtomicBool>,
    ) -> Self {
        Self {
            recovery,
            inbox,
            clients: Clients::default(),
            masks: GrammarMasks::new(),
            last_id: PROBE_ID,
            is_serving,
            may_recover: true,
            flushing: None,
        }
    }

    /// Runs until the engine and every request handle are gone.
    pub async fn run(mut self, mut pipeline: Pipeline) -> Result<(), ModelChanged> {
        while let Err(error) = self.serve(&mut pipeline).await {
            tracing::error!("Generation is interrupted: {error}");
            self.is_serving.store(false, Ordering::Relaxed);
            let Some(recovered) = self.recover(pipeline, &error).await? else {
                break;
            };
            pipeline = recovered;
            self.is_serving.store(true, Ordering::Relaxed);
            metrics::record_recovery();
            tracing::info!("The shards are generating again");
        }
        Ok(())
    }

    async fn serve(&mut self, pipeline: &mut Pipeline) -> Result<(), ShardError> {
        metrics::record_capacity(&pipeline.capacity);
        let mut transfers = Transfers::new(self.recovery.shards.clone(), pipeline.stream_id);
        let mut returned = None;
        loop {
            self.apply_waiting_commands(&mut pipeline.scheduler);
            let sent = self.send_steps(pipeline);
            if let Some((updates, timing)) = returned.take() {
                if sent {
                    // Lets the step reach the socket first, so that the shards compute while the
                    // tokens are turned into text and written out.
                    tokio::task::yield_now().await;
                }
                metrics::record_delivery(timing, || self.deliver(updates, &mut pipeline.scheduler));
            }
            self.masks.start_due();
            if pipeline.send_masks(&self.masks) {
                // No step could be sent before these masks, so one may be ready now.
                continue;
            }
            transfers.start(&mut pipeline.scheduler);
            self.flushing
                .take_if(|_| !pipeline.scheduler.has_more_to_save());
            metrics::record_load(&pipeline.scheduler.load());

            let mask_timeout = pipeline.mask_deadline().map(|at| sleep_until(at.into()));
            let step_time = pipeline.step_time();
            tokio::select! {
                biased;
                outcome = transfers.next() => transfers.complete(outcome, &mut pipeline.scheduler)?,
                received = pipeline.receive() => returned = Some(received?),
                Some(computed) = self.masks.next_computed() => {
                    let failures = self.masks.store(computed, step_time, &mut pipeline.scheduler);
                    for (id, reason) in failures {
                        self.end(id, Some(reason), &mut pipeline.scheduler);
                    }
                }
                Some(()) = OptionFuture::from(mask_timeout) => {}
                command = self.inbox.recv() => match command {
                    Some(command) => self.apply(command, &mut pipeline.scheduler),
                    None => return Ok(()),
                },
            }
        }
    }

    fn apply_waiting_commands(&mut self, scheduler: &mut Scheduler) {
        while let Ok(command) = self.inbox.try_recv() {
            self.apply(command, scheduler);
        }
    }

    fn apply(&mut self, command: Command, scheduler: &mut Scheduler) {
        match command {
            Command::Submit(request, constraint, events) => {
                self.last_id += 1;
                let id = self.last_id;
                self.clients.add(id, events, request.prompt.len());
                scheduler.add(id, *request, constraint.is_some());
                if let Some(constraint) = constraint {
                    self.masks.add(id, constraint);
                }
            }
            // The routes that embed and rerank refuse a model that generates.
            Command::Encode(..) => {}
            Command::CancelDropped => {
                for id in self.clients.dropped() {
                    self.end(id, None, scheduler);
                }
            }
            Command::StopRecovering => self.may_recover = false,
            Command::Flush(flushing) => self.flushing = Some(flushing),
        }
    }

    /// Sends as many steps as may be in flight, and returns whether it sent any.
    fn send_steps(&mut self, pipeline: &mut Pipeline) -> bool {
        let mut sent = false;
        while let Some(started) = pipeline.send_step() {
            for id in started {
                self.clients.send_scheduled(id);
            }
            sent = true;
        }
        sent
    }

    fn deliver(&mut self, updates: Vec<Update>, scheduler: &mut Scheduler) {
        for (id, update) in updates {
            let is_last = update.and_then(|sample| {
                let is_last = sample.finish.is_some();
                self.masks.push(id, sample.id);
                self.clients.send_sample(id, sample).map(|()| is_last)
            });
            if is_last != Ok(false) {
                self.end(id, is_last.err(), scheduler);
            }
        }
    }

    fn end(&mut self, id: RequestId, failure: Option<String>, scheduler: &mut Scheduler) {
        scheduler.cancel(id);
        self.masks.remove(id);
        self.clients.remove(id, failure);
    }

    fn fail_all(&mut self, reason: &str, scheduler: &mut Scheduler) {
        for id in self.clients.ids() {
            self.end(id, Some(reason.to_owned()), scheduler);
        }
    }

    /// Keeps the requests, and takes new ones, until a new stream works or the engine is gone.
    async fn recover(
        &mut self,
        lost: Pipeline,
        cause: &ShardError,
    ) -> Result<Option<Pipeline>, ModelChanged> {
        let (mut queue, capacity, poison_requests) = lost.crash();
        let reason = poison_reason(cause);
        for id in poison_requests {
            self.end(id, Some(reason.clone()), &mut queue);
        }

        let last_error = watch::Sender::new(cause.to_string());
        let mut reconnected =
            std::pin::pin!(self.recovery.clone().reconnect(capacity, &last_error));
        let lost_at = Instant::now();
        loop {
            let time_left = MAX_OUTAGE.saturating_sub(lost_at.elapsed());
            if time_left.is_zero() || !self.may_recover {
                let reason = format!("the model is not running: {}", *last_error.borrow());
                self.fail_all(&reason, &mut queue);
            }
            metrics::record_load(&queue.load());
            tokio::select! {
                outcome = &mut reconnected => {
                    self.apply_waiting_commands(&mut queue);
                    let mut pipeline = outcome
                        .inspect_err(|changed| self.fail_all(&changed.to_string(), &mut queue))?;
                    pipeline.scheduler.take_queue_from(&mut queue);
                    return Ok(Some(pipeline));
                }
                command = self.inbox.recv() => match command {
                    Some(command) => self.apply(command, &mut queue),
                    None => return Ok(None),
                },
                () = sleep(time_left), if !time_left.is_zero() => {}
            }
        }
    }
}

//! The channels through which the engine sends each request its events.

use std::collections::HashMap;
use std::time::Instant;

use tokio::sync::mpsc::{self, Receiver, Sender};

use super::{Event, metrics};
use crate::scheduler::{RequestId, Sample};

/// A request fails once its reader is this many tokens behind.
const MAX_UNREAD_TOKENS: usize = 1024;

pub fn channel() -> (Sender<Event>, Receiver<Event>) {
    // The extra entry is reserved for `Event::Failed`.
    mpsc::channel(MAX_UNREAD_TOKENS + 1)
}

struct Client {
    events: Sender<Event>,
    was_scheduled: bool,
    /// The first sample takes this, to record the prefix cache's metrics once.
    prompt_length: Option<usize>,
}

#[derive(Default)]
pub struct Clients(HashMap<RequestId, Client>);

impl Clients {
    pub fn add(&mut self, id: RequestId, events: Sender<Event>, prompt_length: usize) {
        let client = Client {
            events,
            was_scheduled: false,
            prompt_length: Some(prompt_length),
        };
        self.0.insert(id, client);
    }

    pub fn ids(&self) -> Vec<RequestId> {
        self.0.keys().copied().collect()
    }

    /// The requests whose handles were dropped.
    pub fn dropped(&self) -> Vec<RequestId> {
        let dropped = self.0.iter().filter(|(_, of)| of.events.is_closed());
        dropped.map(|(&id, _)| id).collect()
    }

    pub fn send_scheduled(&mut self, id: RequestId) {
        if let Some(client) = self.0.get_mut(&id).filter(|of| !of.was_scheduled) {
            client.was_scheduled = true;
            let scheduled = Event::Scheduled(Instant::now());
            client.events.try_send(scheduled).ok();
        }
    }

    /// An error is the reason to fail the request with.
    pub fn send_sample(&mut self, id: RequestId, sample: Sample) -> Result<(), String> {
        let Some(client) = self.0.get_mut(&id) else {
            return Ok(());
        };
        if client.events.capacity() == 1 {
            return Err(format!(
                "the client fell {MAX_UNREAD_TOKENS} tokens behind; \
                 read the stream as it comes, or do not stream"
            ));
        }
        if let Some(prompt_length) = client.prompt_length.take() {
            metrics::record_prompt(prompt_length, sample.cached_tokens);
        }
        client.events.try_send(Event::Sampled(sample)).ok();
        Ok(())
    }

    /// Closes a request's channel, after the reason if it has failed.
    pub fn remove(&mut self, id: RequestId, failure: Option<String>) {
        if let (Some(client), Some(reason)) = (self.0.remove(&id), failure) {
            client.events.try_send(Event::Failed(reason)).ok();
        }
    }
}

//! Packs the inputs of all requests into batches, and gathers each request's vectors. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use tokio::sync::oneshot;

use crate::pb;
use crate::scheduler::CRASHES_BEFORE_ISOLATION;

/// The next batch is already at the shard when one ends, so that no core waits for it.
const BATCHES_IN_FLIGHT: usize = 2;

/// A text, or a pair of them, as the model reads it.
#[derive(Default)]
pub struct EncoderInput {
    pub token_ids: Vec<u32>,
    pub token_types: Vec<u32>,
}

pub struct Vectors {
    /// [inputs, dimensions].
    pub values: Vec<f32>,
    /// When the request's first input left the queue.
    pub scheduled: Instant,
}

/// Takes the vectors, or the reason that there are none. Dropping its receiver cancels the request.
pub type Reply = oneshot::Sender<Result<Vectors, String>>;

#[derive(Clone, Copy)]
pub struct BatchLimits {
    /// An input with more tokens is a batch by itself.
    pub tokens: usize,
    pub inputs: usize,
    pub dimensions: usize,
}

/// One input of one request.
#[derive(Clone, Copy)]
struct Item {
    request: u64,
    index: usize,
    crashes: u32,
}

impl Item {
    fn is_isolated(&self) -> bool {
        self.crashes >= CRASHES_BEFORE_ISOLATION
    }
}

struct Request {
    inputs: Vec<EncoderInput>,
    waiting: VecDeque<Item>,
    num_missing: usize,
    vectors: Option<Vectors>,
    reply: Reply,
}

pub struct Queue {
    limits: BatchLimits,
    requests: HashMap<u64, Request>,
    /// Requests with waiting inputs give one each in turn, so a query never waits for a corpus.
    turns: VecDeque<u64>,
    in_flight: VecDeque<Vec<Item>>,
    last_id: u64,
}

impl Queue {
    pub fn new(limits: BatchLimits) -> Self {
        Self {
            limits,
            requests: HashMap::new(),
            turns: VecDeque::new(),
            in_flight: VecDeque::new(),
            last_id: 0,
        }
    }

    pub fn num_waiting(&self) -> usize {
        self.turns.len()
    }

    /// There must be at least one input.
    pub fn add(&mut self, inputs: Vec<EncoderInput>, reply: Reply) {
        self.last_id += 1;
        let item = |index| Item {
            request: self.last_id,
            index,
            crashes: 0,
        };
        let request = Request {
            waiting: (0..inputs.len()).map(item).collect(),
            num_missing: inputs.len(),
            inputs,
            vectors: None,
            reply,
        };
        self.requests.insert(self.last_id, request);
        self.turns.push_back(self.last_id);
    }

    /// The next batch, if there are inputs and it may be sent now.
    pub fn next_batch(&mut self) -> Option<pb::EncodeRequest> {
        self.drop_abandoned();
        let is_isolating = self.in_flight.iter().any(|batch| batch[0].is_isolated());
        if self.in_flight.len() == BATCHES_IN_FLIGHT || is_isolating {
            return None;
        }
        let (mut batch, mut items) = (pb::EncodeRequest::default(), Vec::new());
        while let Some(request) = (self.turns.front()).and_then(|id| self.requests.get_mut(id)) {
            let item = request.waiting[0];
            let input = &request.inputs[item.index];
            let fits = match (items.is_empty(), item.is_isolated()) {
                (true, is_isolated) => !is_isolated || self.in_flight.is_empty(),
                (false, true) => false,
                (false, false) => {
                    items.len() < self.limits.inputs
                        && batch.token_ids.len() + input.token_ids.len() <= self.limits.tokens
                }
            };
            if !fits {
                break; // It keeps its turn, so that short inputs cannot starve a long one.
            }
            batch.lengths.push(input.token_ids.len() as u32);
            batch.token_ids.extend(&input.token_ids);
            batch.token_types.extend(&input.token_types);
            items.push(item);
            request.vectors.get_or_insert_with(|| Vectors {
                values: vec![0.0; request.inputs.len() * self.limits.dimensions],
                scheduled: Instant::now(),
            });
            request.waiting.pop_front();
            self.turns.pop_front();
            if !request.waiting.is_empty() {
                self.turns.push_back(item.request);
            }
            if item.is_isolated() {
                break;
            }
        }
        (!items.is_empty()).then(|| {
            self.in_flight.push_back(items);
            batch
        })
    }

    /// Takes the oldest batch's response. Returns false, and keeps the batch, if its size is wrong.
    #[must_use]
    pub fn complete(&mut self, response: &pb::EncodeResponse) -> bool {
        let (size, (floats, _)) = (self.limits.dimensions, response.vectors.as_chunks::<4>());
        if (self.in_flight.front()).is_none_or(|items| items.len() * size != floats.len()) {
            return false;
        }
        let items = self.in_flight.pop_front().into_iter().flatten();
        for (item, vector) in items.zip(floats.chunks(size)) {
            let Some(request) = self.requests.get_mut(&item.request) else {
                continue;
            };
            let vectors = request.vectors.as_mut().expect("it has been scheduled");
            let place = &mut vectors.values[item.index * size..][..size];
            for (value, &bytes) in place.iter_mut().zip(vector) {
                *value = f32::from_le_bytes(bytes);
            }
            request.num_missing -= 1;
            if request.num_missing == 0
                && let Some(done) = self.requests.remove(&item.request)
                && let Some(vectors) = done.vectors
            {
                done.reply.send(Ok(vectors)).ok();
            }
        }
        true
    }

    /// Puts the inputs in flight back, and gives up the request of one that has crashed alone.
    pub fn crash(&mut self, reason: &str) {
        for mut item in std::mem::take(&mut self.in_flight).into_iter().flatten() {
            if item.is_isolated() {
                self.fail(item.request, reason);
            } else if let Some(request) = self.requests.get_mut(&item.request) {
                if request.waiting.is_empty() {
                    self.turns.push_back(item.request);
                }
                item.crashes += 1;
                request.waiting.push_front(item);
            }
        }
    }

    pub fn fail_all(&mut self, reason: &str) {
        for id in Vec::from_iter(self.requests.keys().copied()) {
            self.fail(id, reason);
        }
    }

    fn fail(&mut self, id: u64, reason: &str) {
        if let Some(request) = self.requests.remove(&id) {
            request.reply.send(Err(reason.to_owned())).ok();
            self.turns.retain(|&other| other != id);
        }
    }

    /// Forgets the requests whose clients have left.
    pub fn drop_abandoned(&mut self) {
        self.requests.retain(|_, of| !of.reply.is_closed());
        self.turns.retain(|id| self.requests.contains_key(id));
    }
}

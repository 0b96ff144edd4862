//! A shard whose model recites the alphabet: after each letter comes the next, after `z` EOS.
//!
//! A character's id is its ASCII code. A prompt that ends in a digit repeats it without end, one
//! that ends in `?` fails, and one that ends in `!` fails the whole step. Under a mask it takes
//! that same token if it may, and otherwise the lowest id that it may.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use text_generation_router::pb;
use text_generation_router::pb::shard_server::{Shard, ShardServer};
use text_generation_router::pb::step_input::Kind;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tonic::{Request, Response, Result, Status, Streaming};

pub const EOS: u32 = 0;
pub const CONTEXT: u32 = 2048;

/// What the shard has been sent, and switches for its behaviour.
#[derive(Default)]
pub struct State {
    pub warmups: Vec<pb::WarmupRequest>,
    pub admissions: Vec<pb::Admission>,
    pub num_steps: usize,
    /// Steps wait while `num_steps` is at this.
    pub pause_at: Option<usize>,
    /// Every step fails.
    pub broken: bool,
    pub adapters: Vec<String>,
    pub default_positions: Option<u32>,
    /// The prepared tokenizer has these.
    pub sampling_defaults: Option<Value>,
    pub fingerprints: HashMap<String, String>,
    /// Memory leaves room for this many cache blocks, in place of 1000.
    pub max_blocks: Option<u32>,
    /// What a warm-up reports beside its blocks.
    pub pools: pb::WarmupResponse,
    /// The blocks that the last warm-up allocated; `None` in a shard that has just started.
    pub num_blocks: Option<u32>,
}

#[derive(Clone)]
pub struct FakeShard {
    tokenizer_path: String,
    steps_in_flight: u32,
    pub state: Arc<watch::Sender<State>>,
}

impl FakeShard {
    /// Writes the tokenizer into `dir`, and listens on `dir/shard-0`.
    pub fn start(dir: &Path, steps_in_flight: u32) -> Self {
        let characters = (1..128_u8).map(|code| (char::from(code).to_string(), code));
        let vocab: Value = characters.chain([("</s>".to_owned(), 0)]).collect();
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "Fuse"},
        });
        let prepared = json!({
            "tokenizer": tokenizer,
            "special_tokens": {"eos_token": "</s>"},
            "split_special_tokens": false,
            "chat_templates": {},
            "chat_template_origin": "tokenizer_config",
            "eos_token_ids": [],
        });
        let tokenizer_path = dir.join("prepared.json").display().to_string();
        std::fs::write(&tokenizer_path, prepared.to_string()).unwrap();

        let shard = Self {
            tokenizer_path,
            steps_in_flight,
            state: Arc::default(),
        };
        let listener = UnixListener::bind(dir.join("shard-0")).unwrap();
        let connections = stream::poll_fn(move |context| listener.poll_accept(context).map(Some))
            .map_ok(|(connection, _)| connection);
        let service = ShardServer::new(shard.clone());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, connections));
        shard
    }

    /// Lets this many more steps run, and holds the rest.
    pub fn pause_after(&self, steps: usize) {
        self.state
            .send_modify(|state| state.pause_at = Some(state.num_steps + steps));
    }

    pub async fn wait_until_paused(&self) {
        let paused = |state: &State| state.pause_at == Some(state.num_steps);
        self.state.subscribe().wait_for(paused).await.unwrap();
    }

    pub fn resume(&self) {
        self.state.send_modify(|state| state.pause_at = None);
    }

    /// Fails the step that is paused, and comes back without a cache and with `change` made.
    pub fn restart(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            (state.num_blocks, state.pause_at) = (None, None);
            change(state);
        });
    }

    pub fn last_admission(&self) -> pb::Admission {
        self.state.borrow().admissions.last().unwrap().clone()
    }

    async fn run(
        &self,
        step: pb::StepRequest,
        masks: pb::Masks,
        slots: &mut HashMap<u32, pb::Admission>,
    ) -> Result<pb::StepResponse> {
        let unpaused = |state: &State| state.pause_at != Some(state.num_steps);
        if self
            .state
            .subscribe()
            .wait_for(unpaused)
            .await
            .unwrap()
            .broken
        {
            return Err(Status::internal("the shard is broken"));
        }
        let Some(num_blocks) = self.state.borrow().num_blocks else {
            return Err(Status::failed_precondition("Call Warmup before Step"));
        };
        if step.new_blocks.iter().any(|&block| block >= num_blocks) {
            return Err(Status::internal("a block is not in the cache"));
        }
        self.state.send_modify(|state| {
            state.num_steps += 1;
            state.admissions.extend(step.admissions.clone());
        });
        slots.extend(
            step.admissions
                .into_iter()
                .map(|admission| (admission.slot, admission)),
        );

        let mut response = pb::StepResponse::default();
        let late_slots = &masks.late_slots;
        let masks: HashMap<_, _> = masks.slots.iter().zip(&masks.allowed).collect();
        let mut draft_tokens = step.draft_tokens.into_iter();
        for (row, slot) in step.slots.iter().enumerate() {
            let request = slots.get_mut(slot).unwrap();
            let end = step.starts[row] + step.lengths[row];
            score(request, step.starts[row], end, &mut response);
            let num_drafts = step
                .draft_counts
                .get(row)
                .map_or(0, |&count| count as usize);
            let mut draft_tokens =
                Vec::from_iter(draft_tokens.by_ref().take(num_drafts)).into_iter();
            if end as usize == request.token_ids.len() && !late_slots.contains(slot) {
                while let Some(token) = sample(request, masks.get(slot).copied(), &mut response)?
                    && Some(token) == draft_tokens.next()
                {}
            }
        }
        Ok(response)
    }
}

/// The prompt token at position p has the log-probability -p.
fn score(request: &pb::Admission, start: u32, end: u32, response: &mut pb::StepResponse) {
    if !request.prompt_logprobs {
        return;
    }
    let scored = (start + 1..=end).filter(|&position| position < request.prompt_length);
    let top = |position: u32| {
        let token = request.token_ids[position as usize];
        top_tokens(
            request.slot,
            request.prompt_top_n_tokens,
            token,
            -(position as f32),
        )
    };
    response.prompt_logprobs.push(pb::PromptLogprobs {
        slot: request.slot,
        logprobs: scored.clone().map(|position| -(position as f32)).collect(),
        top_tokens: scored.filter_map(top).collect(),
    });
}

fn sample(
    request: &mut pb::Admission,
    mask: Option<&Vec<u8>>,
    response: &mut pb::StepResponse,
) -> Result<Option<u32>> {
    let (slot, tokens) = (request.slot, &mut request.token_ids);
    let likeliest = match tokens[tokens.len() - 1] as u8 {
        b'!' if mask.is_none() => return Err(Status::internal("the step exploded")),
        b'?' if mask.is_none() => {
            response.failures.push(pb::Failure {
                slot,
                message: "the logits are NaN".to_owned(),
            });
            return Ok(None);
        }
        digit @ b'0'..=b'9' => u32::from(digit),
        letter @ b'a'..=b'y' => u32::from(letter) + 1,
        b'z' => EOS,
        _ => u32::from(b'a'),
    };
    let is_allowed = |&id: &u32| mask.is_none_or(|bits| bits[id as usize / 8] >> (id % 8) & 1 == 1);
    let next = [likeliest].into_iter().chain(0..).find(is_allowed).unwrap();
    tokens.push(next);
    response.slots.push(slot);
    response.token_ids.push(next);
    response.logprobs.push(-0.5);
    (response.top_tokens).extend(top_tokens(slot, request.top_n_tokens, next, -0.5));
    Ok(Some(next))
}

/// `best`, then the ids after it, each less likely by a factor of e.
fn top_tokens(slot: u32, count: u32, best: u32, logprob: f32) -> Option<pb::TopTokens> {
    (count > 0).then(|| pb::TopTokens {
        slot,
        token_ids: (0..count).map(|rank| best + rank).collect(),
        logprobs: (0..count).map(|rank| logprob - rank as f32).collect(),
    })
}

#[tonic::async_trait]
impl Shard for FakeShard {
    type StepStream = BoxStream<'static, Result<pb::StepResponse>>;

    async fn info(&self, _: Request<pb::InfoRequest>) -> Result<Response<pb::InfoResponse>> {
        if let Some(defaults) = &self.state.borrow().sampling_defaults {
            let file = std::fs::read(&self.tokenizer_path)?;
            let mut prepared: Value = serde_json::from_slice(&file).unwrap();
            prepared["sampling_defaults"] = defaults.clone();
            std::fs::write(&self.tokenizer_path, prepared.to_string())?;
        }
        Ok(Response::new(pb::InfoResponse {
            tokenizer_path: self.tokenizer_path.clone(),
            adapters: self.state.borrow().adapters.clone(),
            fingerprints: self.state.borrow().fingerprints.clone(),
            vocab_size: 160,
            max_position_embeddings: CONTEXT,
            default_positions: self.state.borrow().default_positions,
            block_size: 4,
            preferred_step_tokens: 8,
            max_steps_in_flight: self.steps_in_flight,
            ..pb::InfoResponse::default()
        }))
    }

    async fn warmup(
        &self,
        request: Request<pb::WarmupRequest>,
    ) -> Result<Response<pb::WarmupResponse>> {
        let max_blocks = self.state.borrow().max_blocks.unwrap_or(1000);
        let num_blocks = (request.get_ref().max_cache_tokens.div_ceil(4) as u32).min(max_blocks);
        self.state.send_modify(|state| {
            state.warmups.push(request.into_inner());
            state.num_blocks = Some(num_blocks);
        });
        Ok(Response::new(pb::WarmupResponse {
            num_blocks,
            ..self.state.borrow().pools
        }))
    }

    async fn health(&self, _: Request<pb::HealthRequest>) -> Result<Response<pb::HealthResponse>> {
        Ok(Response::new(pb::HealthResponse {}))
    }

    async fn transfer(
        &self,
        _: Request<pb::TransferRequest>,
    ) -> Result<Response<pb::TransferResponse>> {
        panic!("a transfer to a shard without a prefix cache on disk")
    }

    async fn describe_image(
        &self,
        _: Request<pb::ImageRequest>,
    ) -> Result<Response<pb::ImageLayout>> {
        panic!("an image for a shard without a vision tower")
    }

    async fn encode_image(
        &self,
        _: Request<pb::ImageRequest>,
    ) -> Result<Response<pb::ImageEmbeddings>> {
        panic!("an image for a shard without a vision tower")
    }

    async fn encode(&self, _: Request<pb::EncodeRequest>) -> Result<Response<pb::EncodeResponse>> {
        panic!("a batch of inputs for a shard that generates")
    }

    async fn step(
        &self,
        request: Request<Streaming<pb::StepInput>>,
    ) -> Result<Response<Self::StepStream>> {
        let state = (self.clone(), request.into_inner(), HashMap::new());
        let responses = stream::unfold(state, |(shard, mut steps, mut slots)| async move {
            let Kind::Step(step) = steps.next().await?.ok()?.kind? else {
                panic!("masks that no step awaits")
            };
            let mut masks = pb::Masks::default();
            if step.awaits_masks {
                let Kind::Masks(sent) = steps.next().await?.ok()?.kind? else {
                    panic!("a step in the place of masks")
                };
                masks = sent;
            }
            let response = shard.run(step, masks, &mut slots).await;
            Some((response, (shard, steps, slots)))
        });
        Ok(Response::new(responses.boxed()))
    }
}

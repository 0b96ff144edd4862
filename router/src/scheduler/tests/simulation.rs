//! A scheduler and a model shard, with the test deciding when each message arrives.

use std::collections::{HashSet, VecDeque};

use super::disk::{Disk, window_blocks_of};
use super::shard::{Crashed, FAILING, ModelShard, POISON, next_token};
use super::*;

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub tokens: Vec<u32>,
    pub prompt_logprobs: Vec<f32>,
    pub end: Option<Result<FinishReason, String>>,
}

impl Answer {
    fn failure(reason: &str) -> Self {
        Self {
            end: Some(Err(reason.to_owned())),
            ..Self::default()
        }
    }

    /// What a request gets with no scheduler and no cache.
    pub fn solo(request: &Request) -> Self {
        if request.prompt.contains(&POISON) {
            return Self::failure("poison request");
        }
        if request.prompt.contains(&FAILING) {
            return Self::failure("failed");
        }
        let mut answer = Self::default();
        if request.prompt_logprobs {
            let scored = request.prompt[1..].iter();
            answer.prompt_logprobs = scored.map(|&token| -(token as f32)).collect();
        }
        while answer.end.is_none() {
            let context = [&request.prompt[..], &answer.tokens].concat();
            let token = next_token(request.adapter, &context);
            answer.tokens.push(token);
            if answer.tokens.len() == request.max_new_tokens {
                answer.end = Some(Ok(FinishReason::Length));
            } else if request.eos_ids.contains(&token) {
                answer.end = Some(Ok(FinishReason::EosToken));
            }
        }
        answer
    }
}

/// How long a step of the model and a pass of the proposer take, by their tokens.
#[derive(Clone, Copy)]
pub struct Costs {
    pub step: fn(usize) -> Duration,
    pub pass: fn(usize) -> Duration,
}

pub struct Simulation {
    pub scheduler: Scheduler,
    shard: ModelShard,
    in_flight: VecDeque<pb::StepRequest>,
    pub disk: Disk,
    pub transfers: Vec<pb::TransferRequest>,
    /// The rows of the newest step that need masks.
    masked: Vec<(RequestId, u32)>,
    /// How long the shard says that it takes for a token.
    pub token_time: Duration,
    /// This replaces `token_time`, under which draft tokens are free.
    pub costs: Option<Costs>,
    pub elapsed: Duration,
    /// The requests' own tokens that the proposer has computed.
    pub num_proposer_tokens: usize,
    pub answers: Vec<Answer>,
    pub cached_tokens: Vec<usize>,
    pub started: Vec<RequestId>,
    pub num_steps: usize,
    pub num_computed: usize,
    pub num_crashes: usize,
}

impl Simulation {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            scheduler: Scheduler::new(capacity),
            shard: ModelShard::new(capacity),
            in_flight: VecDeque::new(),
            disk: Disk::new(capacity),
            transfers: Vec::new(),
            masked: Vec::new(),
            token_time: Duration::from_millis(1),
            costs: None,
            elapsed: Duration::ZERO,
            num_proposer_tokens: 0,
            answers: Vec::new(),
            cached_tokens: Vec::new(),
            started: Vec::new(),
            num_steps: 0,
            num_computed: 0,
            num_crashes: 0,
        }
    }

    pub fn add(&mut self, request: Request) {
        self.add_with_grammar(request, false);
    }

    pub fn add_with_grammar(&mut self, request: Request, masked: bool) {
        let id = self.answers.len() as RequestId;
        self.scheduler.add(id, request, masked);
        self.answers.push(Answer::default());
        self.cached_tokens.push(0);
    }

    /// Of every 16 tokens that the proposer drafts, about this many are wrong.
    pub fn set_misses(&mut self, misses: u64) {
        self.shard.proposer.misses = misses;
    }

    pub fn send(&mut self) -> Option<pb::StepRequest> {
        let step = self.scheduler.schedule()?;
        self.masked = step.masked.clone();
        self.num_steps += 1;
        self.num_computed += step.num_tokens();
        self.started.extend(step.started);
        // A device may write these at any time from now on, even before an earlier step has run.
        (step.message.saves.iter()).for_each(|save| self.shard.states.poison(save.state));
        self.in_flight.push_back(step.message.clone());
        self.check();
        Some(step.message)
    }

    /// Starts the transfers that are due. A load may overwrite its pieces at any time from now on.
    pub fn start_transfers(&mut self) {
        while let Some(transfer) = self.scheduler.next_transfer() {
            assert!(self.transfers.iter().all(|of| of.kind != transfer.kind));
            Disk::begin(&transfer, &mut self.shard);
            self.transfers.push(transfer);
        }
        self.check();
    }

    pub fn finish_transfer(&mut self, index: usize) {
        let transfer = self.transfers.remove(index);
        let response = self.disk.transfer(&transfer, &mut self.shard);
        self.scheduler.complete_transfer(transfer.kind(), &response);
        self.start_transfers();
    }

    /// A row of the step that the shard is running gets no mask in time.
    pub fn miss_mask(&mut self) {
        if self.in_flight.len() == 1
            && let Some((id, slot)) = self.masked.pop()
        {
            self.scheduler.defer_sample(id);
            self.shard.late_slots.push(slot);
        }
    }

    /// Lets every request sample one more token, as a slow grammar does, or any number.
    pub fn finish_masks(&mut self, are_slow: bool) {
        for (answer, id) in self.answers.iter().zip(0..) {
            let limit = are_slow.then_some(answer.tokens.len() + 1);
            self.scheduler.set_masks_ready(id, limit);
        }
    }

    pub fn receive(&mut self) {
        let Some(step) = self.in_flight.pop_front() else {
            return;
        };
        let (num_tokens, num_ngram_tokens) = (step.lengths.iter().sum(), step.draft_tokens.len());
        let mut response = match self.shard.step(step) {
            Ok(response) => response,
            Err(Crashed) => return self.crash(),
        };
        let passes = &self.shard.proposer.passes;
        self.num_proposer_tokens += passes.first().unwrap_or(&0);
        let mut took = self.token_time * num_tokens;
        if let Some(Costs { step, pass }) = self.costs {
            let passes = passes.iter().copied().map(pass);
            response.proposer_seconds = passes.clone().map(|of| of.as_secs_f32()).collect();
            let verified: u32 = response.drafts.iter().map(|of| of.num_verified).sum();
            took = step((num_tokens + verified) as usize + num_ngram_tokens) + passes.sum();
        }
        self.elapsed += took;
        for (id, update) in self.scheduler.complete(&response, took).unwrap() {
            let answer = &mut self.answers[id as usize];
            assert_eq!(answer.end, None, "an update after the end");
            match update {
                Ok(sample) => {
                    answer.tokens.push(sample.id);
                    answer.prompt_logprobs.extend(sample.prompt_logprobs);
                    answer.end = sample.finish.map(Ok);
                    self.cached_tokens[id as usize] += sample.cached_tokens;
                }
                Err(message) => answer.end = Some(Err(message)),
            }
        }
        self.check();
    }

    /// Sends a step and receives it. Returns the lengths of its rows.
    pub fn step(&mut self) -> Vec<u32> {
        let step = self.send().unwrap();
        self.receive();
        step.lengths
    }

    pub fn crash(&mut self) {
        self.num_crashes += 1;
        self.in_flight.clear();
        let misses = self.shard.proposer.misses;
        self.transfers.clear();
        self.shard = ModelShard::new(self.scheduler.capacity);
        self.set_misses(misses);
        for id in self.scheduler.crash() {
            self.answers[id as usize].end = Some(Err("poison request".to_owned()));
        }
        self.check();
    }

    pub fn run_until_idle(&mut self) {
        self.finish_masks(false);
        for _ in 0..100_000 {
            while self.send().is_some() {}
            self.start_transfers();
            if !self.transfers.is_empty() {
                self.finish_transfer(0);
            } else if self.in_flight.is_empty() {
                assert!(self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty());
                return;
            }
            self.receive();
        }
        panic!("the requests never finish");
    }

    /// Poisons what the scheduler has given up, at once, although steps may still be in flight.
    fn poison_emptied(&mut self) {
        let (cache, shard) = (&self.scheduler.cache, &mut self.shard);
        shard.blocks.poison(cache.blocks.emptied());
        shard.proposer.blocks.poison(cache.blocks.emptied());
        shard.window_blocks.poison(cache.window_blocks.emptied());
        for checkpoint in cache.checkpoints.emptied() {
            shard
                .states
                .poison(cache.first_checkpoint.unwrap() + checkpoint);
        }
    }

    fn check(&mut self) {
        self.poison_emptied();
        let Scheduler {
            capacity,
            running,
            cache,
            free_slots,
            ..
        } = &self.scheduler;
        let mut held: HashSet<_> = running.iter().flat_map(|of| &of.block_table).collect();
        held.extend(self.transfers.iter().flat_map(|of| &of.blocks));
        assert_eq!(held.len() + cache.blocks.num_free(), capacity.num_blocks);
        assert_eq!(running.len() + free_slots.len(), capacity.num_slots);
        assert!(self.in_flight.len() <= capacity.steps_in_flight);
        for step in &self.in_flight {
            assert!(step.slots.iter().all(|slot| !free_slots.contains(slot)));
            assert!(step.new_blocks.iter().all(|block| held.contains(block)));
        }

        let tables = running.iter().flat_map(|of| &of.window_table);
        let mut held: HashSet<_> = tables.flat_map(|table| &table.blocks).collect();
        held.extend(self.transfers.iter().flat_map(window_blocks_of));
        assert_eq!(held.len(), cache.window_blocks.usage().held);
        for running in running.iter().filter(|of| of.rows_in_flight == 0) {
            if let Some((table, window)) = running.window_table.as_ref().zip(cache.window) {
                let for_drafts = capacity.row_draft_tokens.div_ceil(capacity.block_size);
                let most = window.num_blocks() + for_drafts;
                assert!(table.blocks.len() <= most, "kept blocks behind the window");
            }
        }

        let restores = self.in_flight.iter().flat_map(|step| &step.restores);
        let mut in_use: HashSet<_> = restores.map(|restore| restore.state).collect();
        in_use.extend((self.transfers.iter()).filter_map(|of| of.resume_point.as_ref()?.state));
        for save in self.in_flight.iter().flat_map(|step| &step.saves) {
            assert!(in_use.insert(save.state), "overwrote a checkpoint in use");
        }
        let checkpoints = cache.checkpoints.usage();
        let end = capacity.num_slots + capacity.checkpoints.unwrap_or_default().size;
        assert!((in_use.iter()).all(|&of| (capacity.num_slots..end).contains(&(of as usize))));
        assert!((in_use.len()..=in_use.len() + running.len()).contains(&checkpoints.held));
    }
}

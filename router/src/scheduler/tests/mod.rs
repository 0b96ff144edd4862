mod shard;

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;
use shard::{EOS, ModelShard, POISON, next_token};

const ROOMY: Capacity = Capacity {
    step_tokens: 8,
    steps_in_flight: 1,
    num_slots: 4,
    num_blocks: 64,
    block_size: 4,
};

#[derive(Debug, Default, PartialEq)]
struct Answer {
    tokens: Vec<u32>,
    prompt_logprobs: Vec<f32>,
    end: Option<Result<FinishReason, String>>,
}

/// What a request gets with no scheduler and no cache.
fn solo_answer(request: &Request) -> Answer {
    if request.prompt.contains(&POISON) {
        return Answer {
            end: Some(Err("poisoned".to_owned())),
            ..Answer::default()
        };
    }
    let mut answer = Answer::default();
    if request.prompt_logprobs {
        answer.prompt_logprobs = request.prompt[1..]
            .iter()
            .map(|&token| -(token as f32))
            .collect();
    }
    while answer.end.is_none() {
        let token = next_token(&[&request.prompt[..], &answer.tokens].concat());
        answer.tokens.push(token);
        if answer.tokens.len() == request.max_new_tokens {
            answer.end = Some(Ok(FinishReason::Length));
        } else if request.eos_ids.contains(&token) {
            answer.end = Some(Ok(FinishReason::EosToken));
        }
    }
    answer
}

struct Simulation {
    scheduler: Scheduler,
    shard: ModelShard,
    in_flight: VecDeque<pb::StepRequest>,
    answers: Vec<Answer>,
    admitted: Vec<RequestId>,
}

impl Simulation {
    fn new(capacity: Capacity) -> Self {
        Self {
            scheduler: Scheduler::new(capacity),
            shard: ModelShard::new(capacity),
            in_flight: VecDeque::new(),
            answers: Vec::new(),
            admitted: Vec::new(),
        }
    }

    fn add(&mut self, request: Request) {
        self.scheduler.add(self.answers.len() as RequestId, request);
        self.answers.push(Answer::default());
    }

    fn send(&mut self) -> Option<pb::StepRequest> {
        let step = self.scheduler.schedule()?;
        self.admitted.extend(step.admitted);
        self.in_flight.push_back(step.message.clone());
        self.check();
        Some(step.message)
    }

    fn receive(&mut self) {
        let Some(step) = self.in_flight.pop_front() else {
            return;
        };
        for (id, update) in self.scheduler.complete(self.shard.step(step)).unwrap() {
            let answer = &mut self.answers[id as usize];
            assert_eq!(answer.end, None, "an update after the end");
            match update {
                Ok(sample) => {
                    answer.tokens.push(sample.id);
                    answer.prompt_logprobs.extend(sample.prompt_logprobs);
                    answer.end = sample.finish.map(Ok);
                }
                Err(message) => answer.end = Some(Err(message)),
            }
        }
        self.check();
    }

    fn run_until_idle(&mut self) {
        for _ in 0..100_000 {
            while self.send().is_some() {}
            if self.in_flight.is_empty() {
                assert!(self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty());
                return;
            }
            self.receive();
        }
        panic!("the requests never finish");
    }

    fn check(&self) {
        let Scheduler {
            capacity,
            running,
            blocks,
            free_slots,
            ..
        } = &self.scheduler;
        let held: Vec<u32> = running
            .iter()
            .flat_map(|running| running.blocks.clone())
            .collect();
        assert_eq!(held.len() + blocks.num_free(), capacity.num_blocks);
        assert_eq!(running.len() + free_slots.len(), capacity.num_slots);
        assert!(self.in_flight.len() <= capacity.steps_in_flight);
        for step in &self.in_flight {
            assert!(step.slots.iter().all(|slot| !free_slots.contains(slot)));
            assert!(step.new_blocks.iter().all(|block| held.contains(block)));
        }
    }
}

fn request(prompt_length: usize, max_new_tokens: usize) -> Request {
    Request {
        prompt: vec![1; prompt_length],
        max_new_tokens,
        ..Request::default()
    }
}

#[derive(Clone, Debug)]
enum Action {
    Add(Request),
    Cancel(prop::sample::Index),
    Send,
    Receive,
}

const MAX_LENGTH: usize = 32;

fn any_capacity() -> impl Strategy<Value = Capacity> {
    (1..20_usize, 1..=2_usize, 1..6_usize, 0..8_usize, 1..6_usize).prop_map(
        |(step_tokens, steps_in_flight, num_slots, spare_blocks, block_size)| Capacity {
            step_tokens,
            steps_in_flight,
            num_slots,
            num_blocks: MAX_LENGTH.div_ceil(block_size) + spare_blocks,
            block_size,
        },
    )
}

fn any_action() -> impl Strategy<Value = Action> {
    let token = prop_oneof![100 => 1..23_u32, 1 => Just(POISON)];
    let request = (
        prop::collection::vec(token, 1..=12),
        1..=MAX_LENGTH - 12,
        any::<bool>(),
    )
        .prop_map(|(prompt, max_new_tokens, prompt_logprobs)| Request {
            prompt,
            max_new_tokens,
            prompt_logprobs,
            eos_ids: [EOS].into(),
            ..Request::default()
        });
    prop_oneof![
        3 => request.prop_map(Action::Add),
        1 => any::<prop::sample::Index>().prop_map(Action::Cancel),
        10 => Just(Action::Send),
        8 => Just(Action::Receive),
    ]
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn every_request_gets_its_solo_answer_and_nothing_leaks(
        capacity in any_capacity(),
        actions in prop::collection::vec(any_action(), 0..200),
    ) {
        let mut simulation = Simulation::new(capacity);
        let mut expected = Vec::new();
        for action in actions {
            match action {
                Action::Add(request) => {
                    expected.push(solo_answer(&request));
                    simulation.add(request);
                }
                Action::Cancel(index) if !expected.is_empty() => {
                    let id = index.index(expected.len());
                    simulation.scheduler.cancel(id as RequestId);
                    let (answer, so_far) = (&mut expected[id], &simulation.answers[id]);
                    answer.tokens.truncate(so_far.tokens.len());
                    answer.prompt_logprobs.truncate(so_far.prompt_logprobs.len());
                    answer.end = answer.end.take().filter(|_| so_far.end.is_some());
                }
                Action::Cancel(_) => {}
                Action::Send => drop(simulation.send()),
                Action::Receive => simulation.receive(),
            }
        }
        simulation.run_until_idle();
        prop_assert_eq!(simulation.answers, expected);
        prop_assert_eq!(simulation.scheduler.blocks.num_free(), capacity.num_blocks);
    }
}

#[test]
fn a_stream_gets_its_token_while_a_long_prompt_takes_the_rest_of_the_budget() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(request(3, 10));
    simulation.add(request(20, 10));
    for lengths in [[3, 5], [1, 7], [1, 7], [1, 1]] {
        assert_eq!(simulation.send().unwrap().lengths, lengths);
        simulation.receive();
    }
}

#[test]
fn the_newest_request_is_preempted_and_resumes_before_later_arrivals() {
    let mut simulation = Simulation::new(Capacity {
        num_blocks: 4,
        ..ROOMY
    });
    let requests = [request(4, 12), request(3, 12), request(9, 1)];
    for request in &requests {
        simulation.add(request.clone());
    }
    simulation.run_until_idle();
    assert_eq!(simulation.admitted, [0, 1, 1, 2]);
    assert_eq!(simulation.answers, requests.each_ref().map(solo_answer));
}

#[test]
fn a_second_step_runs_ahead_of_the_token_but_not_past_the_last() {
    let mut simulation = Simulation::new(Capacity {
        steps_in_flight: 2,
        ..ROOMY
    });
    simulation.add(request(3, 2));
    assert_eq!(simulation.send().unwrap().starts, [0]);
    assert_eq!(simulation.send().unwrap().starts, [3]);
    simulation.receive();
    assert_eq!(simulation.send(), None);

    // A newcomer does not wait for the step that is still in flight.
    simulation.add(request(5, 1));
    assert_eq!(simulation.send().unwrap().lengths, [5]);
}

#[test]
fn a_cancelled_request_keeps_its_blocks_until_its_steps_return() {
    let mut simulation = Simulation::new(Capacity {
        steps_in_flight: 2,
        ..ROOMY
    });
    simulation.add(request(4, 10));
    while simulation.send().is_some() {}
    simulation.scheduler.cancel(0);
    for num_free in [62, 64] {
        simulation.receive();
        assert_eq!(simulation.scheduler.blocks.num_free(), num_free);
    }
    assert_eq!(simulation.answers, [Answer::default()]);
}

#[test]
fn a_response_without_the_token_is_an_error() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(request(1, 1));
    simulation.send();
    assert!(
        simulation
            .scheduler
            .complete(pb::StepResponse::default())
            .is_err()
    );
}

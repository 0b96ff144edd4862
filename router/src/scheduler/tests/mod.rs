mod disk;
mod images;
mod on_disk;
mod properties;
mod proposer;
mod recurrent;
mod resuming;
mod shard;
mod simulation;
mod speculation;

use super::*;
use shard::{COUNTING, INVENTING, POISON};
use simulation::{Answer, Simulation};

impl Capacity {
    pub const ROOMY: Self = Self {
        step_tokens: 8,
        step_time: None,
        steps_in_flight: 1,
        row_draft_tokens: 0,
        step_draft_tokens: 0,
        always_draft: false,
        proposer: None,
        num_slots: 4,
        num_blocks: 64,
        block_size: 4,
        prefix_caching: true,
        max_idle_blocks: 64,
        window: None,
        all_layers_slide: false,
        checkpoints: None,
        grid_tokens: 16,
        disk: None,
    };
}

const ROOMY: Capacity = Capacity::ROOMY;

const PIPELINED: Capacity = Capacity {
    steps_in_flight: 2,
    ..ROOMY
};

/// The prompt repeats `token`, so requests share a prefix only if they have the same one.
fn request(token: u32, prompt_length: usize, max_new_tokens: usize) -> Request {
    Request {
        prompt: vec![token; prompt_length],
        max_new_tokens,
        ..Request::default()
    }
}

/// Runs requests that arrive together, and checks their answers.
fn run(capacity: Capacity, requests: &[Request]) -> Simulation {
    let mut simulation = Simulation::new(capacity);
    for request in requests {
        simulation.add(request.clone());
    }
    simulation.run_until_idle();
    let solo: Vec<_> = requests.iter().map(Answer::solo).collect();
    assert_eq!(simulation.answers, solo);
    simulation
}

#[test]
fn a_decode_gets_its_token_while_a_long_prompt_takes_the_whole_blocks_that_fit() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(request(5, 3, 10));
    simulation.add(request(6, 14, 10));
    for lengths in [[3, 4], [1, 4], [1, 6], [1, 1]] {
        assert_eq!(simulation.step(), lengths);
    }
}

#[test]
fn short_prompts_overtake_a_long_one_which_keeps_half_of_each_step() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(request(5, 40, 1));
    assert_eq!(simulation.step(), [8]);
    for token in 6..9 {
        simulation.add(request(token, 4, 1));
    }
    for newcomer in 1..=3 {
        assert_eq!(simulation.step(), [4, 4]);
        assert_eq!(simulation.answers[newcomer].tokens.len(), 1);
    }
}

#[test]
fn steps_are_sized_by_their_measured_speed_and_a_slow_one_goes_alone() {
    let mut simulation = Simulation::new(Capacity {
        step_tokens: 256,
        step_time: Some(Duration::from_millis(100)),
        num_blocks: 256,
        ..PIPELINED
    });
    simulation.add(request(5, 1000, 1));
    for (microseconds, length) in [(1000, 64), (100, 100), (500, 256), (9000, 200), (9000, 64)] {
        simulation.token_time = Duration::from_micros(microseconds);
        assert_eq!(simulation.send().unwrap().lengths, [length]);
        assert_eq!(simulation.send(), None);
        simulation.receive();
    }
}

#[test]
fn the_newest_request_is_preempted_and_resumes_before_later_arrivals() {
    let capacity = Capacity {
        num_blocks: 4,
        ..ROOMY
    };
    let requests = [request(5, 3, 13), request(6, 4, 12), request(7, 9, 1)];
    assert_eq!(run(capacity, &requests).started, [0, 1, 1, 2]);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let requests = [6, 7, 8, 9].map(|last| {
        let mut request = request(5, 42, 1);
        request.prompt.push(last);
        request
    });
    for capacity in [ROOMY, PIPELINED] {
        let simulation = run(capacity, &requests);
        assert_eq!(simulation.num_computed, 40 + 4 * 3);
        assert_eq!(simulation.cached_tokens.iter().sum::<usize>(), 3 * 40);
    }
    let uncached = Capacity {
        prefix_caching: false,
        ..ROOMY
    };
    assert_eq!(run(uncached, &requests).num_computed, 4 * 43);
}

#[test]
fn adapters_share_a_step_but_only_their_own_prefixes() {
    let mut simulation = Simulation::new(Capacity {
        step_tokens: 64,
        ..ROOMY
    });
    for lengths in [[9, 9, 9], [1, 1, 1]] {
        for adapter in 0..3 {
            simulation.add(Request {
                adapter,
                ..request(5, 9, 1)
            });
        }
        assert_eq!(simulation.step(), lengths);
    }
    assert_eq!(simulation.cached_tokens, [0, 0, 0, 8, 8, 8]);
}

#[test]
fn the_next_turn_finds_the_last_answer_but_computes_its_last_token() {
    let first = request(5, 6, 7);
    let mut simulation = run(ROOMY, std::slice::from_ref(&first));
    let conversation = [&first.prompt[..], &simulation.answers[0].tokens].concat();
    for (length, prompt_logprobs) in [(13, false), (12, false), (13, true)] {
        simulation.add(Request {
            prompt: conversation[..length].to_vec(),
            prompt_logprobs,
            ..first.clone()
        });
        simulation.run_until_idle();
    }
    assert_eq!(simulation.cached_tokens, [0, 12, 8, 0]);
}

#[test]
fn accepted_draft_tokens_save_steps() {
    let counting = [request(COUNTING, 1, 60)];
    assert_eq!(run(PIPELINED, &counting).num_steps, 60);
    let speculating = Capacity {
        row_draft_tokens: 4,
        step_draft_tokens: 4,
        ..PIPELINED
    };
    // Seven steps before the router has seen the cycle twice, then five tokens in each.
    assert_eq!(
        run(speculating, &counting).num_steps,
        7 + 53_usize.div_ceil(5)
    );
}

#[test]
fn a_poison_request_fails_alone_at_the_third_crash() {
    let requests = [request(5, 2, 20), request(POISON, 2, 20), request(6, 2, 20)];
    for capacity in [ROOMY, PIPELINED] {
        assert_eq!(run(capacity, &requests).num_crashes, 3);
    }
}

#[test]
fn crashes_far_apart_are_not_held_against_a_request() {
    let long = request(5, 2, 100);
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(long.clone());
    for length in [10, 20, 30, 40, 50] {
        while simulation.answers[0].tokens.len() < length {
            simulation.step();
        }
        simulation.send();
        simulation.crash();
    }
    simulation.run_until_idle();
    assert_eq!(simulation.answers, [Answer::solo(&long)]);
}

#[test]
fn a_second_step_runs_ahead_of_the_token_but_not_past_the_last() {
    let mut simulation = Simulation::new(PIPELINED);
    simulation.add(request(5, 3, 2));
    assert_eq!(simulation.send().unwrap().starts, [0]);
    assert_eq!(simulation.send().unwrap().starts, [3]);
    simulation.receive();
    assert_eq!(simulation.send(), None);

    // A newcomer does not wait for the step that is still in flight.
    simulation.add(request(6, 5, 1));
    assert_eq!(simulation.send().unwrap().lengths, [5]);
}

#[test]
fn a_cancelled_request_keeps_its_blocks_until_its_steps_return() {
    let mut simulation = Simulation::new(PIPELINED);
    simulation.add(request(5, 4, 10));
    while simulation.send().is_some() {}
    simulation.scheduler.cancel(0);
    for num_free in [62, 64] {
        simulation.receive();
        assert_eq!(simulation.scheduler.cache.blocks.num_free(), num_free);
    }
    assert_eq!(simulation.answers, [Answer::default()]);
}

#[test]
fn a_response_without_the_token_is_an_error() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(request(5, 1, 1));
    simulation.send();
    let empty = pb::StepResponse::default();
    assert!(
        simulation
            .scheduler
            .complete(&empty, Duration::ZERO)
            .is_err()
    );
}

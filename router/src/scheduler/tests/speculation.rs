//! When speculation starts and stops, on a simulated CPU whose clock is the tests' own.

use super::simulation::Costs;
use super::*;

/// A step is bound by memory up to four tokens. The proposer reads a sixth as much.
const CPU: Costs = Costs {
    step: |tokens| Duration::from_millis(8) * tokens.max(4) as u32,
    pass: |tokens| Duration::from_micros(700) * tokens.max(8) as u32,
};

const PLAIN: Capacity = Capacity {
    step_tokens: 256,
    step_time: Some(Duration::from_millis(150)),
    num_slots: 16,
    num_blocks: 400,
    max_idle_blocks: 400,
    block_size: 16,
    ..PIPELINED
};

const DRAFT_MODEL: ProposerInfo = ProposerInfo {
    max_positions: usize::MAX / 2,
    relative_cost: 0.15,
    catches_up: true,
};

const DRAFTING: Capacity = Capacity {
    row_draft_tokens: 7,
    step_draft_tokens: 112,
    proposer: Some(DRAFT_MODEL),
    ..PLAIN
};

/// Neither the prompt nor the answer repeats itself, so n-gram look-up finds nothing.
fn fresh(number: u32, prompt_length: u32, max_new_tokens: usize) -> Request {
    let rest = (1..prompt_length).map(|position| 10_000 * number + position + 100);
    Request {
        prompt: [INVENTING].into_iter().chain(rest).collect(),
        max_new_tokens,
        ..Request::default()
    }
}

fn server(capacity: Capacity, misses: u64) -> Simulation {
    let mut simulation = Simulation::new(capacity);
    simulation.costs = Some(CPU);
    simulation.set_misses(misses);
    simulation
}

/// Runs requests that arrive together, and returns how long they took and what the proposer read.
fn serve(simulation: &mut Simulation, requests: &[Request]) -> (f64, usize) {
    let (elapsed, num_read) = (simulation.elapsed, simulation.num_proposer_tokens);
    let first = simulation.answers.len();
    requests.iter().for_each(|of| simulation.add(of.clone()));
    simulation.run_until_idle();
    let solo: Vec<_> = requests.iter().map(Answer::solo).collect();
    assert_eq!(simulation.answers[first..], solo);
    let took = (simulation.elapsed - elapsed).as_secs_f64();
    (took, simulation.num_proposer_tokens - num_read)
}

fn speedup(simulation: &mut Simulation, requests: &[Request]) -> f64 {
    serve(&mut server(PLAIN, 0), requests).0 / serve(simulation, requests).0
}

#[test]
fn good_drafts_speed_up_a_lone_request() {
    assert!(speedup(&mut server(DRAFTING, 4), &[fresh(1, 20, 200)]) > 1.5);
}

#[test]
fn drafts_that_miss_cost_little_and_are_taken_up_again_once_they_hit() {
    let mut simulation = server(DRAFTING, 16);
    for number in 0..10 {
        let speedup = speedup(&mut simulation, &[fresh(number, 40, 200)]);
        assert!(speedup > 0.95, "request {number}: {speedup}");
    }
    simulation.set_misses(2);
    serve(&mut simulation, &[fresh(10, 40, 200)]);
    assert!(speedup(&mut simulation, &[fresh(11, 40, 200)]) > 1.5);
}

#[test]
fn good_drafts_stop_where_each_costs_as_much_as_a_step() {
    let step = |tokens| Duration::from_millis(30) * tokens as u32;
    let mut servers = [PLAIN, DRAFTING].map(|capacity| server(capacity, 5));
    let [plain, drafting] = servers.each_mut().map(|simulation| {
        simulation.costs = Some(Costs { step, ..CPU });
        serve(simulation, &[fresh(1, 4, 300)]);
        serve(simulation, &[fresh(2, 4, 600)]).0
    });
    assert!(plain / drafting > 0.95, "{}", plain / drafting);
}

#[test]
fn a_spell_of_misses_is_forgotten_even_if_every_prompt_is_too_long_for_a_probe() {
    let mut simulation = server(DRAFTING, 16);
    (0..6).for_each(|number| _ = serve(&mut simulation, &[fresh(number, 20, 200)]));
    simulation.set_misses(2);
    let mut reads = (6..14).map(|number| serve(&mut simulation, &[fresh(number, 1500, 300)]).1);
    assert!(reads.any(|num_read| num_read > 1500));
}

#[test]
fn under_load_the_proposer_reads_nothing_and_two_steps_stay_in_flight() {
    let mut simulation = server(DRAFTING, 4);
    (0..16).for_each(|number| simulation.add(fresh(number, 40, 100)));
    while simulation.answers.iter().any(|of| of.tokens.len() < 20) {
        simulation.step();
    }
    assert!(simulation.send().is_some() && simulation.send().is_some());
    assert_eq!(simulation.num_proposer_tokens, 0);
}

#[test]
fn a_long_prompt_is_caught_up_only_for_a_long_answer_and_in_short_passes() {
    assert_eq!(serve(&mut server(DRAFTING, 2), &[fresh(1, 1500, 40)]).1, 0);

    let mut simulation = server(DRAFTING, 2);
    simulation.add(fresh(1, 1500, 1000));
    while simulation.num_proposer_tokens < 1500 {
        let before = simulation.elapsed;
        let is_decoding = !simulation.answers[0].tokens.is_empty();
        simulation.step();
        assert!(!is_decoding || simulation.elapsed - before < Duration::from_millis(250));
    }
}

#[test]
fn a_cached_prefix_is_read_once_and_only_by_a_request_that_drafts() {
    let mut simulation = server(DRAFTING, 2);
    serve(&mut simulation, &[fresh(0, 10, 100)]);
    assert_eq!(serve(&mut simulation, &[fresh(1, 320, 1)]).1, 0);
    let (_, num_read) = serve(&mut simulation, &[fresh(1, 320, 120), fresh(1, 321, 120)]);
    assert!((320..2 * 320).contains(&num_read), "{num_read}");
    let (_, num_read) = serve(&mut simulation, &[fresh(1, 322, 100)]);
    assert!((1..100).contains(&num_read), "{num_read}");
}

#[test]
fn drafting_stops_at_the_end_of_the_proposers_context() {
    let proposer = Some(ProposerInfo {
        max_positions: 60,
        ..DRAFT_MODEL
    });
    let mut simulation = server(
        Capacity {
            proposer,
            ..DRAFTING
        },
        0,
    );
    let speedup = speedup(&mut simulation, &[fresh(1, 10, 100)]);
    assert!((1.2..2.0).contains(&speedup));
}

#[test]
fn a_passage_that_repeats_is_left_to_ngram_drafts() {
    let (_, num_read) = serve(&mut server(DRAFTING, 0), &[request(COUNTING, 4, 300)]);
    assert!(num_read < 30);
}

#[test]
fn one_row_among_many_does_not_stall_quick_steps_for_its_drafts() {
    let has_drafts = |num_counting: u32| {
        let (proposer, step_time) = (None, None);
        let mut simulation = server(
            Capacity {
                proposer,
                step_time,
                ..DRAFTING
            },
            0,
        );
        let step = |_| Duration::from_micros(500);
        simulation.costs = Some(Costs { step, ..CPU });
        for number in 0..16 {
            simulation.add(match number < num_counting {
                true => request(COUNTING, 4, 500),
                false => fresh(number, 4, 500),
            });
        }
        (0..20).for_each(|_| drop(simulation.step()));
        !simulation.send().unwrap().draft_tokens.is_empty()
    };
    assert!(!has_drafts(1));
    assert!(has_drafts(16));
}

#[test]
fn ngram_drafts_stop_too_where_the_step_is_bound_by_arithmetic() {
    let proposer = None;
    let ngrams = || {
        server(
            Capacity {
                proposer,
                ..DRAFTING
            },
            0,
        )
    };
    // These answers are random, but have so few distinct tokens that short matches abound.
    let requests = Vec::from_iter((0..16).map(|number| request(100 + number, 8, 150)));
    assert!(speedup(&mut ngrams(), &requests) > 0.98);
    assert!(speedup(&mut ngrams(), &requests[..1]) > 1.2);
}

/// The speedup of 16 requests at a time, once the server has seen as many before.
fn steady_speedup(capacity: Capacity, costs: Costs, request: fn(u32) -> Request) -> f64 {
    let [plain, drafting] = [PLAIN, capacity].map(|capacity| {
        let mut simulation = server(capacity, 4);
        simulation.costs = Some(costs);
        serve(&mut simulation, &Vec::from_iter((0..16).map(request)));
        serve(&mut simulation, &Vec::from_iter((16..32).map(request))).0
    });
    plain / drafting
}

#[test]
fn a_steady_load_finds_out_whether_its_steps_are_still_bound_by_memory() {
    let many_cores = Costs {
        step: |tokens| Duration::from_micros(500) * tokens.max(64) as u32,
        pass: |tokens| Duration::from_micros(40) * tokens.max(128) as u32,
    };
    let fresh: fn(u32) -> Request = |number| fresh(number, 8, 380);
    let speedup = steady_speedup(DRAFTING, many_cores, fresh);
    assert!(speedup > 1.3, "{speedup}");
    let speedup = steady_speedup(DRAFTING, CPU, fresh);
    assert!(speedup > 0.99, "{speedup}");

    let proposer = None;
    let ngrams = Capacity {
        proposer,
        ..DRAFTING
    };
    let speedup = steady_speedup(ngrams, many_cores, |_| request(COUNTING, 4, 380));
    assert!(speedup > 2.0, "{speedup}");
}

#[test]
fn the_interval_between_probes_doubles_only_after_a_probe_and_has_a_cap() {
    let steps_in_flight = 1;
    let mut simulation = server(
        Capacity {
            steps_in_flight,
            ..DRAFTING
        },
        16,
    );
    simulation.add(fresh(1, 4, 1000));
    let mut drafted_at = Vec::new();
    while simulation.answers[0].tokens.len() < 400 {
        let num_read = simulation.num_proposer_tokens;
        simulation.step();
        if simulation.num_proposer_tokens > num_read {
            drafted_at.push(simulation.answers[0].tokens.len());
        }
    }
    let gaps = Vec::from_iter(drafted_at.windows(2).map(|pair| pair[1] - pair[0]));
    // Ordinary drafts come first, and miss too. A step may be late by one, so round down.
    let probes = gaps.iter().skip_while(|&&gap| gap < 4);
    let intervals = Vec::from_iter(probes.map(|gap| 1 << gap.ilog2()));
    assert!(gaps.len() >= intervals.len() + 2, "{gaps:?}");
    assert!(
        intervals.starts_with(&[4, 8, 16, 32, 64, 64, 64]),
        "{gaps:?}"
    );
}

#[test]
fn always_drafting_heeds_neither_the_load_nor_the_clock() {
    let run = |costs| {
        let always_draft = true;
        let mut simulation = server(
            Capacity {
                always_draft,
                ..DRAFTING
            },
            4,
        );
        simulation.costs = Some(costs);
        serve(
            &mut simulation,
            &Vec::from_iter((0..16).map(|number| fresh(number, 1, 60))),
        )
        .1
    };
    let slow = Costs {
        step: |tokens| Duration::from_millis(1) * tokens as u32,
        pass: |tokens| Duration::from_secs(1) * tokens as u32,
    };
    assert!(run(slow) > 16 * 10);
    assert_eq!(run(slow), run(CPU));
}

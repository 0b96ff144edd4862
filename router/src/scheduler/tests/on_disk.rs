//! What the prefix cache on disk saves, and how far a request gets with it after a restart.

use super::disk::Piece;
use super::*;
use crate::pb::transfer_request::Kind as TransferKind;

const PLAIN: Capacity = Capacity {
    disk: Some(DiskPolicy {
        min_blocks: 4,
        min_missing_blocks: 1,
        batch_blocks: 4,
    }),
    ..PIPELINED
};

const POOL: PoolSize = PoolSize {
    size: 32,
    max_idle: 32,
};

const RECURRENT: Capacity = Capacity {
    checkpoints: Some(POOL),
    ..PLAIN
};

const WINDOW: Window = Window {
    tokens: 8,
    block_size: 4,
};

const SLIDING: Capacity = Capacity {
    window: Some((WINDOW, POOL)),
    ..PLAIN
};

/// Runs a request alone, checks its answer, and returns how many of its tokens were cached.
fn serve(simulation: &mut Simulation, request: &Request) -> usize {
    simulation.add(request.clone());
    simulation.run_until_idle();
    assert_eq!(simulation.answers.last(), Some(&Answer::solo(request)));
    *simulation.cached_tokens.last().unwrap()
}

fn restarted_after(capacity: Capacity, request: &Request) -> Simulation {
    let mut simulation = Simulation::new(capacity);
    serve(&mut simulation, request);
    simulation.crash();
    simulation
}

/// Adds a request whose prompt is on disk, and goes on until its load has started.
fn start_loading(simulation: &mut Simulation, request: &Request) {
    simulation.add(request.clone());
    assert!(simulation.send().is_none());
    simulation.start_transfers();
    simulation.finish_transfer(0);
    assert_eq!(simulation.transfers[0].kind(), TransferKind::Load);
}

#[test]
fn a_prompt_and_its_next_turn_resume_from_their_last_block_after_a_restart() {
    for capacity in [PLAIN, RECURRENT, SLIDING] {
        let first = request(5, 50, 12);
        let mut simulation = restarted_after(capacity, &first);
        assert_eq!(serve(&mut simulation, &first), 48);

        simulation.crash();
        let mut next = first.clone();
        next.prompt.extend(Answer::solo(&first).tokens);
        next.prompt.extend([6; 10]);
        assert_eq!(serve(&mut simulation, &next), 60);
    }
}

#[test]
fn a_stop_waits_for_the_answer_of_a_request_that_was_cancelled_during_a_step() {
    let mut simulation = Simulation::new(PLAIN);
    simulation.add(request(5, 13, 20));
    (0..6).for_each(|_| drop(simulation.step()));
    simulation.send().unwrap();
    simulation.scheduler.cancel(0);
    simulation.start_transfers();
    while !simulation.transfers.is_empty() {
        simulation.finish_transfer(0);
    }
    assert!(simulation.scheduler.has_more_to_save());
    simulation.run_until_idle();
    assert!(!simulation.scheduler.has_more_to_save());
    assert_eq!(simulation.disk.count(Piece::Block), 4);
}

#[test]
fn a_long_system_prompt_serves_another_conversation_after_a_restart() {
    for capacity in [RECURRENT, SLIDING] {
        let mut chat = request(5, 70, 1);
        chat.control_positions = [0, 41].into();
        let mut simulation = restarted_after(capacity, &chat);
        chat.prompt[43..].fill(6);
        assert_eq!(serve(&mut simulation, &chat), 40);
    }
}

#[test]
fn only_the_windows_and_states_of_likely_branch_points_are_saved() {
    let prompt = request(5, 50, 1);
    let sliding = restarted_after(SLIDING, &prompt).disk;
    assert_eq!(sliding.count(Piece::WindowBlock), 2);
    let recurrent = restarted_after(RECURRENT, &prompt).disk;
    assert_eq!(recurrent.count(Piece::State), 1);
}

#[test]
fn a_short_sequence_is_not_saved_and_another_adapter_finds_nothing() {
    assert_eq!(restarted_after(PLAIN, &request(5, 12, 3)).disk.files, []);
    let mut long = request(5, 50, 1);
    let mut simulation = restarted_after(PLAIN, &long);
    long.adapter = 1;
    assert_eq!(serve(&mut simulation, &long), 0);
}

#[test]
fn a_prefix_that_was_evicted_from_memory_comes_back_from_the_disk() {
    let mut simulation = Simulation::new(Capacity {
        num_blocks: 14,
        ..PLAIN
    });
    serve(&mut simulation, &request(5, 50, 1));
    serve(&mut simulation, &request(6, 50, 1));
    assert_eq!(serve(&mut simulation, &request(5, 50, 1)), 48);
}

#[test]
fn a_file_that_vanishes_during_a_load_ends_the_hit_and_is_written_again() {
    for (capacity, cached) in [(PLAIN, 20), (RECURRENT, 0), (SLIDING, 0)] {
        let prompt = request(5, 50, 1);
        let mut simulation = restarted_after(capacity, &prompt);
        start_loading(&mut simulation, &prompt);
        simulation.disk.files.remove(5);
        simulation.run_until_idle();
        assert_eq!(simulation.cached_tokens[1], cached);
        simulation.crash();
        assert_eq!(serve(&mut simulation, &prompt), 48);
    }
}

#[test]
fn other_requests_run_during_a_load_and_those_with_its_prompt_share_it() {
    let prompt = request(5, 50, 1);
    let mut simulation = restarted_after(PLAIN, &prompt);
    start_loading(&mut simulation, &prompt);
    simulation.add(prompt.clone());
    simulation.add(request(6, 3, 2));
    assert_eq!([simulation.step(), simulation.step()], [[3], [1]]);

    simulation.start_transfers();
    simulation.finish_transfer(1);
    simulation.finish_transfer(0);
    assert_eq!(simulation.transfers, []);
    simulation.run_until_idle();
    assert_eq!(simulation.cached_tokens, [0, 48, 48, 0]);
}

#[test]
fn prompts_are_computed_while_the_disk_does_not_answer() {
    let prompt = request(5, 20, 1);
    let mut simulation = restarted_after(PLAIN, &prompt);
    start_loading(&mut simulation, &prompt);
    simulation.scheduler.stop_waiting_for_disk();
    simulation.add(request(6, 20, 1));
    while simulation.send().is_some() {
        simulation.receive();
    }
    assert!(simulation.answers.iter().all(|answer| answer.end.is_some()));
}

#[test]
fn saving_leaves_a_prefix_to_be_evicted_from_its_end() {
    let mut simulation = Simulation::new(Capacity {
        num_blocks: 14,
        ..PLAIN
    });
    simulation.scheduler.capacity.disk = None;
    simulation.add(request(5, 50, 1));
    simulation.step();
    simulation.scheduler.capacity.disk = PLAIN.disk;
    while simulation.send().is_some() {
        simulation.receive();
    }
    // All of it is saved after the request has ended.
    simulation.run_until_idle();
    simulation.scheduler.capacity.disk = None;
    serve(&mut simulation, &request(6, 24, 1));
    assert_eq!(serve(&mut simulation, &request(5, 50, 1)), 32);
}

//! Random arrivals, aborts, late masks, crashes and faults of the disk, on random small caches.

use proptest::prelude::*;

use super::disk::Disk;
use super::shard::{EOS, FAILING, POISON};
use super::*;

const MAX_PROMPT: usize = 12;
const MAX_LENGTH: usize = 32;

#[derive(Clone, Debug)]
enum Action {
    Add(Box<Request>, bool),
    MissMask,
    FinishMasks(bool),
    Cancel(prop::sample::Index),
    Send,
    Receive,
    StartTransfers,
    /// The second index chooses a file of the transfer that vanishes first.
    FinishTransfer(prop::sample::Index, Option<prop::sample::Index>),
    FillDisk(bool),
    StopWaitingForDisk,
}

prop_compose! {
    fn any_capacity()(
        (step_tokens, steps_in_flight, num_slots) in (1..20_usize, 1..=2_usize, 1..6_usize),
        (spare_blocks, block_size, max_idle_blocks) in (0..12_usize, 1..6_usize, 0..20_usize),
        (row_draft_tokens, step_draft_tokens) in (0..5_usize, 0..8_usize),
        always_draft in any::<bool>(),
        proposer in prop::option::weighted(0.7, any_proposer()),
        prefix_caching in prop::bool::weighted(0.8),
        window in prop::option::of((1..12_usize, any_pool())),
        checkpoints in prop::option::of(any_pool()),
        grid_tokens in 1..10_usize,
        disk in prop::option::of((1..3_usize, 1..3_usize, 1..5_usize)),
    ) -> Capacity {
        let window = window.map(|(tokens, spare)| {
            let window = Window { tokens, block_size };
            (window, PoolSize { size: window.num_blocks() + spare.size, ..spare })
        });
        Capacity {
            step_tokens,
            step_time: None,
            steps_in_flight,
            row_draft_tokens,
            step_draft_tokens,
            always_draft,
            proposer,
            num_slots,
            num_blocks: MAX_LENGTH.div_ceil(block_size) + spare_blocks,
            block_size,
            prefix_caching,
            max_idle_blocks,
            window,
            all_layers_slide: false,
            checkpoints,
            grid_tokens,
            disk: disk.map(|(min_blocks, min_missing_blocks, batch_blocks)| {
                DiskPolicy { min_blocks, min_missing_blocks, batch_blocks }
            }),
        }
    }
}

prop_compose! {
    fn any_proposer()(
        max_positions in 1..2 * MAX_LENGTH,
        relative_cost in 0.001..0.3,
        catches_up in prop::bool::weighted(0.8),
    ) -> ProposerInfo {
        ProposerInfo { max_positions, relative_cost, catches_up }
    }
}

fn any_pool() -> impl Strategy<Value = PoolSize> {
    (0..14_usize, 0..20_usize).prop_map(|(size, max_idle)| PoolSize { size, max_idle })
}

prop_compose! {
    fn any_request()(
        mut prompt in prop::collection::vec(prop_oneof![5 => Just(2), 1 => Just(1)], 1..=MAX_PROMPT),
        fault in prop::option::weighted(0.1, prop::sample::select(&[FAILING, POISON])),
        place in any::<prop::sample::Index>(),
        max_new_tokens in 1..=MAX_LENGTH - MAX_PROMPT,
        adapter in prop_oneof![3 => Just(0), 2 => Just(1), 1 => Just(2)],
        prompt_logprobs in prop::bool::weighted(0.2),
        controls in prop::collection::btree_set(0..MAX_PROMPT, 0..3),
    ) -> Request {
        if let Some(token) = fault {
            *place.get_mut(&mut prompt) = token;
        }
        let eos_ids = [EOS].into();
        let control_positions = controls.range(..prompt.len()).copied().collect();
        Request {
            prompt, control_positions, adapter, max_new_tokens, prompt_logprobs, eos_ids,
            ..Request::default()
        }
    }
}

fn any_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        3 => (any_request(), any::<bool>()).prop_map(|(request, masked)| Action::Add(request.into(), masked)),
        4 => Just(Action::MissMask),
        3 => any::<bool>().prop_map(Action::FinishMasks),
        1 => any::<prop::sample::Index>().prop_map(Action::Cancel),
        10 => Just(Action::Send),
        8 => Just(Action::Receive),
        4 => Just(Action::StartTransfers),
        6 => (any::<prop::sample::Index>(), prop::option::weighted(0.3, any::<prop::sample::Index>()))
            .prop_map(|(index, lost)| Action::FinishTransfer(index, lost)),
        1 => prop_oneof![
            2 => prop::bool::weighted(0.3).prop_map(Action::FillDisk),
            1 => Just(Action::StopWaitingForDisk),
        ],
    ]
}

/// The disk that an earlier server has left. From an empty one, few cases would load anything.
fn disk_after_first_requests(capacity: Capacity, actions: &[Action]) -> Disk {
    let mut earlier = Simulation::new(capacity);
    for action in actions.iter().take(80) {
        if let Action::Add(request, _) = action {
            earlier.add(Request::clone(request));
        }
    }
    earlier.run_until_idle();
    earlier.disk
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn every_request_gets_its_solo_answer_and_nothing_leaks(
        capacity in any_capacity(),
        actions in prop::collection::vec(any_action(), 0..400),
        misses in 0..12_u64,
    ) {
        let mut simulation = Simulation::new(capacity);
        simulation.set_misses(misses);
        if capacity.disk.is_some() {
            simulation.disk = disk_after_first_requests(capacity, &actions);
        }
        let mut expected = Vec::new();
        for action in actions {
            match action {
                Action::Add(request, masked) => {
                    expected.push(Answer::solo(&request));
                    simulation.add_with_grammar(*request, masked);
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
                Action::MissMask => simulation.miss_mask(),
                Action::FinishMasks(are_slow) => simulation.finish_masks(are_slow),
                Action::Send => drop(simulation.send()),
                Action::Receive => simulation.receive(),
                Action::StartTransfers => simulation.start_transfers(),
                Action::FinishTransfer(index, lost) if !simulation.transfers.is_empty() => {
                    let index = index.index(simulation.transfers.len());
                    if let Some(lost) = lost {
                        simulation.disk.lose_file_of(&simulation.transfers[index], lost);
                    }
                    simulation.finish_transfer(index);
                }
                Action::FinishTransfer(..) => {}
                Action::FillDisk(is_full) => simulation.disk.is_full = is_full,
                Action::StopWaitingForDisk => simulation.scheduler.stop_waiting_for_disk(),
            }
        }
        simulation.run_until_idle();
        prop_assert_eq!(simulation.answers, expected);
        let Load { blocks, window_blocks, checkpoints, .. } = simulation.scheduler.load();
        prop_assert_eq!((blocks.held, window_blocks.held, checkpoints.held), (0, 0, 0));
    }
}

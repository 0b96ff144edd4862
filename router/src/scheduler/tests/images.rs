//! Requests with the same token ids and different images, on random small caches.

use std::collections::HashMap;

use proptest::prelude::*;

use super::shard::{Blocks, mix};
use super::*;

const MAX_RUN: usize = 9;
const MAX_LENGTH: usize = 36;

/// Each image is its gap from the one before, and its kind. Its one-byte embeddings tell the kind.
fn with_images(images: &[(usize, u8)], length: usize, is_indivisible: bool) -> Request {
    let mut end = 0;
    let runs = images.iter().map(|&(gap, kind)| {
        let values = Vec::from_iter((0..length as u8).map(|offset| kind * 16 + offset));
        end += gap + length;
        EmbeddedRun {
            positions: end - length..end,
            digest: Digest::of(&values),
            values: values.into(),
            grid_width: 0,
            is_image: true,
            is_indivisible,
        }
    });
    let embedded = runs.collect();
    Request {
        embedded,
        ..request(1, end + 1, 3)
    }
}

/// The hash of the embeddings up to each position, which stands for its keys and values.
fn hashes(request: &Request) -> Vec<u64> {
    let mut inputs = vec![0; MAX_LENGTH];
    for run in &*request.embedded {
        inputs[run.positions.clone()].copy_from_slice(&run.values);
    }
    let mut hash = 7;
    let extend = |input: u8| {
        hash = mix(hash, input.into());
        hash
    };
    inputs.into_iter().map(extend).collect()
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn all_finish_and_no_row_reads_another_image_or_ends_in_its_own(
        (step_tokens, block_size, spare_blocks) in (1..20_usize, 1..6_usize, 0..12_usize),
        window in prop::option::of((1..12_usize, 0..6_usize)),
        (length, is_indivisible) in (1..=MAX_RUN, any::<bool>()),
        images in prop::collection::vec(prop::collection::vec((1..7_usize, 1..3_u8), 0..3), 1..8),
    ) {
        let window = window.map(|(tokens, spare)| {
            let window = Window { tokens, block_size };
            let size = window.num_blocks() + length.div_ceil(block_size) + spare;
            (window, PoolSize { size, max_idle: size })
        });
        let num_blocks = MAX_LENGTH.div_ceil(block_size) + spare_blocks;
        let mut scheduler =
            Scheduler::new(Capacity { step_tokens, block_size, num_blocks, window, ..ROOMY });
        let requests =
            Vec::from_iter(images.iter().map(|of| with_images(of, length, is_indivisible)));
        for (id, request) in (0..).zip(&requests) {
            scheduler.add(id, request.clone(), false);
        }

        let (mut slots, mut blocks, mut finished) = (HashMap::new(), Blocks::default(), 0);
        for _ in 0..2000 {
            let Some(Step { message, started, .. }) = scheduler.schedule() else { break };
            for (id, admission) in started.iter().zip(&message.admissions) {
                let request = &requests[*id as usize];
                slots.insert(admission.slot, (request, admission.token_ids.len(), Vec::new()));
            }
            let overshoot = (length - 1) * usize::from(is_indivisible);
            assert!(message.lengths.iter().sum::<u32>() as usize <= step_tokens + overshoot);
            let mut response = pb::StepResponse::default();
            let mut new_blocks = message.new_blocks.iter();
            for (row, slot) in message.slots.iter().enumerate() {
                let (request, known, table) = slots.get_mut(slot).unwrap();
                table.extend((&mut new_blocks).take(message.new_block_counts[row] as usize));
                let start = message.starts[row] as usize;
                let end = start + message.lengths[row] as usize;
                let mut expected = Vec::new();
                for run in &*request.embedded {
                    let is_cut = run.positions.start < end && end < run.positions.end;
                    assert!(!(is_cut && is_indivisible));
                    let own = run.positions.clone().zip(run.values.iter().copied());
                    expected.extend(own.filter(|of| (start..end).contains(&of.0)).map(|of| of.1));
                }
                let sent = message.embeddings.iter().find(|of| of.slot == *slot);
                assert_eq!(sent.map_or(&[][..], |of| &of.values), expected);
                for (at, hash) in hashes(request).into_iter().enumerate().take(end) {
                    blocks.access(table[at / block_size], at % block_size, hash, at >= start);
                }
                if end == *known {
                    *known += 1;
                    response.slots.push(*slot);
                    response.token_ids.push(1);
                    response.logprobs.push(0.0);
                }
            }
            let updates = scheduler.complete(&response, Duration::ZERO).unwrap();
            finished += updates.iter().filter(|of| of.1.as_ref().unwrap().finish.is_some()).count();
        }
        assert_eq!(finished, requests.len());
    }
}

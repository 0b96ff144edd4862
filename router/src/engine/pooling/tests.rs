use proptest::prelude::*;
use tokio::sync::oneshot::{self, Receiver};

use super::queue::{BatchLimits, EncoderInput, Queue, Vectors};
use crate::pb;

const LIMITS: BatchLimits = BatchLimits {
    tokens: 10,
    inputs: 4,
    dimensions: 2,
};

/// An input is `(id, length)`, and repeats its id.
fn add(queue: &mut Queue, inputs: &[(u32, usize)]) -> Receiver<Result<Vectors, String>> {
    let input = |&(id, length): &(u32, usize)| EncoderInput {
        token_ids: vec![id; length],
        token_types: vec![0; length],
    };
    let (reply, receiver) = oneshot::channel();
    queue.add(inputs.iter().map(input).collect(), reply);
    receiver
}

fn inputs_of(batch: &pb::EncodeRequest) -> Vec<(u32, usize)> {
    let mut start = 0;
    let input = |&length: &u32| {
        start += length as usize;
        (batch.token_ids[start - 1], length as usize)
    };
    batch.lengths.iter().map(input).collect()
}

/// An input's vector is its id and its length.
fn vectors_of(inputs: &[(u32, usize)]) -> Vec<f32> {
    (inputs.iter())
        .flat_map(|&(id, length)| [id as f32, length as f32])
        .collect()
}

fn answer(queue: &mut Queue, batch: &pb::EncodeRequest) {
    let values = vectors_of(&inputs_of(batch)).into_iter();
    let vectors = values.flat_map(f32::to_le_bytes).collect();
    assert!(queue.complete(&pb::EncodeResponse { vectors }));
}

#[test]
fn a_query_joins_the_next_batch_of_a_corpus() {
    let mut queue = Queue::new(LIMITS);
    let _corpus = add(&mut queue, &[(1, 3); 100]);
    assert_eq!(inputs_of(&queue.next_batch().unwrap()), [(1, 3); 3]);
    let _query = add(&mut queue, &[(2, 2)]);
    assert_eq!(
        inputs_of(&queue.next_batch().unwrap()),
        [(1, 3), (2, 2), (1, 3)]
    );
    assert!(queue.next_batch().is_none(), "two are in flight");
}

#[test]
fn a_long_input_keeps_its_turn_and_runs_alone() {
    let mut queue = Queue::new(LIMITS);
    let _kept = [&[(1, 1); 9][..], &[(2, 25)]].map(|inputs| add(&mut queue, inputs));
    assert_eq!(inputs_of(&queue.next_batch().unwrap()), [(1, 1)]);
    assert_eq!(inputs_of(&queue.next_batch().unwrap()), [(2, 25)]);
}

#[test]
fn the_inputs_of_a_client_that_left_are_not_computed() {
    let mut queue = Queue::new(LIMITS);
    let left = add(&mut queue, &[(1, 10); 5]);
    let sent = queue.next_batch().unwrap();
    drop(left);
    assert!(queue.next_batch().is_none());
    answer(&mut queue, &sent);
}

#[test]
fn a_response_of_another_size_is_refused() {
    let mut queue = Queue::new(LIMITS);
    let _kept = add(&mut queue, &[(1, 1)]);
    queue.next_batch().unwrap();
    assert!(!queue.complete(&pb::EncodeResponse {
        vectors: vec![0; 4]
    }));
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    /// The shard crashes on any batch that has the id 0.
    #[test]
    fn only_poison_requests_fail_and_the_others_get_their_own_vectors(
        requests in prop::collection::vec(prop::collection::vec((0..40u32, 1..14usize), 1..9), 1..7),
    ) {
        let mut queue = Queue::new(LIMITS);
        let replies = Vec::from_iter(requests.iter().map(|inputs| add(&mut queue, inputs)));
        let mut in_flight = Vec::new();
        loop {
            in_flight.extend(std::iter::from_fn(|| queue.next_batch()));
            let Some(oldest) = in_flight.first() else { break };
            let count = oldest.lengths.len();
            prop_assert!(count <= LIMITS.inputs);
            prop_assert!(count == 1 || oldest.token_ids.len() <= LIMITS.tokens);
            if oldest.token_ids.contains(&0) {
                queue.crash("poison");
                in_flight.clear();
            } else {
                answer(&mut queue, &in_flight.remove(0));
            }
        }
        for (inputs, mut reply) in requests.iter().zip(replies) {
            let expected = match inputs.iter().any(|&(id, _)| id == 0) {
                true => Err("poison".to_owned()),
                false => Ok(vectors_of(inputs)),
            };
            prop_assert_eq!(reply.try_recv().unwrap().map(|of| of.values), expected);
        }
    }
}

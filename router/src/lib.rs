//! The front end of Shardline. It owns every request; the shards only run steps.
//!
//! A request passes through `http` (routes and wire types), `chat` if it is a conversation,
//! `generation` (validation, with `text` and `grammar`), and `engine`, the one task that asks
//! `scheduler` for steps and sends them to `shards`. For a model that embeds or reranks, `pooling`
//! takes the place of `generation`.

mod args;
mod chat;
mod descriptors;
mod engine;
mod error;
mod generation;
mod grammar;
mod http;
mod images;
mod json;
mod limits;
pub mod logging;
mod pooling;
mod scheduler;
pub mod server;
mod shards;
mod summary;
mod telemetry;
mod text;
mod usage;
mod workers;

pub use args::Args;

/// The messages and service of `proto/shard.proto`.
#[allow(
    clippy::large_enum_variant,
    reason = "most inputs are the large one, a step"
)]
pub mod pb {
    tonic::include_proto!("shardline.v1");
}

/// Makes a property test try the same cases on every run.
#[cfg(test)]
fn seeded_proptest() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    }
}

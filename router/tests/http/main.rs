//! Drives the real binary over HTTP, with a fake shard behind it.

mod accounting;
mod adapters;
mod chat;
mod completions;
mod fake_shard;
mod lifecycle;
mod native;
mod platforms;
mod refusals;
mod restarts;
mod server;
mod stalled_clients;
mod traces;

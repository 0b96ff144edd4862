//! `text-generation-router`: serves HTTP in front of running shards.

#[cfg(target_env = "gnu")]
mod allocator;

use std::process::ExitCode;

use clap::Parser;
use text_generation_common::status::Status;
use text_generation_router::{Args, logging, server};

fn main() -> ExitCode {
    let args = Args::parse();
    #[cfg(target_env = "gnu")]
    allocator::keep_trimmed();
    let _logging = logging::init(&args);
    match server::run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            Status::Fatal(error.to_string()).report();
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

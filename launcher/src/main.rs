//! `text-generation-launcher`: downloads a model, starts the shards and the router, merges their
//! logs, restarts shards that crash, and stops them all on a signal or an unrecoverable failure.

mod address_in_use;
mod args;
mod checks;
mod children;
mod commands;
mod commits;
mod exit;
mod heartbeat;
mod host;
mod logging;
mod nodes;
mod shard_flags;
mod shards;
mod sockets;
mod spawn;
mod supervisor;
mod topology;

use std::process::ExitCode;

use tokio::task::LocalSet;

// One thread supervises, because the kernel ties a child's life to the thread that started it.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = args::Args::read();
    let _flush_at_exit = match logging::init(args.log_level.level, args.json_output) {
        Ok(guard) => guard,
        Err(error) => {
            eprintln!("Cannot start the log: {error}. Check the limits in `ulimit -a`");
            return ExitCode::FAILURE;
        }
    };
    match LocalSet::new().run_until(supervisor::run(&args)).await {
        Ok(()) => {
            log::info!("Stopped");
            ExitCode::SUCCESS
        }
        Err(error) => {
            // Every child is gone by now, so this is the last line of the log.
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

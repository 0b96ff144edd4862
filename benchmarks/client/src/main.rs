//! A load generator for OpenAI-style servers. It runs on one thread and does little for each
//! event, because it often shares its cores with the server that it measures.

mod args;
mod endpoint;
mod load;
mod reply;
mod summary;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::Args;
use crate::endpoint::Endpoint;
use crate::summary::Summary;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match benchmark(&Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn benchmark(args: &Args) -> Result<()> {
    let endpoint = Endpoint::new(args)?;
    load::run(&endpoint, args.warmup(), "warm-up").await?;

    let mut summaries = Vec::new();
    for workload in args.sweep() {
        let label = workload.to_string();
        let run = load::run(&endpoint, workload, &label).await;
        let summary = Summary::new(workload, &run.context(label)?);
        if summary.cached_tokens > 0 && workload.shared_tokens == 0 {
            eprintln!(
                "warning: {workload}: {} prompt tokens came from the server's cache",
                summary.cached_tokens
            );
        }
        if !args.json {
            if summaries.is_empty() {
                writeln!(io::stdout(), "{}", summary::header())?;
            }
            writeln!(io::stdout(), "{}", summary.row())?;
        }
        summaries.push(summary);
    }
    if args.json {
        writeln!(
            io::stdout(),
            "{}",
            serde_json::to_string_pretty(&summaries)?
        )?;
    }
    Ok(())
}

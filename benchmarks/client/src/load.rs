//! Closed-loop load: each client sends its next request when its last one ends.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::endpoint::Endpoint;
use crate::reply::Reply;
use crate::workload::Workload;

const REDRAWS_PER_SECOND: u8 = 4;

pub struct Run {
    pub replies: Vec<Reply>,
    pub elapsed: Duration,
}

/// Stops at the first failure: figures that leave out failed requests would flatter the server.
pub async fn run(endpoint: &Endpoint, workload: Workload, label: &str) -> Result<Run> {
    ensure!(
        workload.shared_tokens <= workload.input_tokens,
        "--shared-tokens is part of --input-tokens, so it cannot be larger"
    );
    let shared = endpoint.random_tokens(workload.shared_tokens);
    let progress = progress_bar(workload, label)?;
    let client = async |_| {
        let mut replies = Vec::new();
        for _ in 0..workload.requests_per_client {
            replies.push(endpoint.complete(workload, &shared, &progress).await?);
        }
        anyhow::Ok(replies)
    };

    let started = Instant::now();
    let replies = try_join_all((0..workload.concurrency).map(&client)).await?;
    Ok(Run {
        elapsed: started.elapsed(),
        replies: replies.into_iter().flatten().collect(),
    })
}

/// The bar is hidden unless standard error is a terminal.
fn progress_bar(workload: Workload, label: &str) -> Result<ProgressBar> {
    let tokens = workload.concurrency * workload.requests_per_client * workload.output_tokens;
    let target = ProgressDrawTarget::stderr_with_hz(REDRAWS_PER_SECOND);
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} tokens, {elapsed}")?;
    let bar = ProgressBar::with_draw_target(Some(tokens as u64), target)
        .with_style(style)
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    Ok(bar)
}

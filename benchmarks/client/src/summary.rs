//! The figures of one workload.

use std::time::Duration;

use serde::Serialize;

use crate::load::Run;
use crate::reply::Reply;
use crate::workload::Workload;

const COLUMNS: [&str; 10] = [
    "clients",
    "input",
    "output",
    "TTFT p50 ms",
    "TTFT p99 ms",
    "ITL p50 ms",
    "ITL p99 ms",
    "prefill tok/s",
    "decode tok/s",
    "output tok/s",
];

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    workload: Workload,
    seconds: f64,
    prompt_tokens: usize,
    completion_tokens: usize,
    pub cached_tokens: usize,
    /// There are fewer chunks than `completion_tokens` if a chunk held several tokens.
    chunks: usize,
    time_to_first_token_ms: Option<Percentiles>,
    inter_token_latency_ms: Option<Percentiles>,
    /// One client's rate: prompt tokens divided by the time to the first token.
    prefill_tokens_per_second: Option<f64>,
    /// One client's rate: the tokens after the first divided by the time that they took.
    decode_tokens_per_second: Option<f64>,
    /// The rate of all clients together, over the wall time.
    output_tokens_per_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: f64,
    p99: f64,
}

impl Summary {
    pub fn new(workload: Workload, Run { replies, elapsed }: &Run) -> Self {
        let total = |count: fn(&Reply) -> usize| replies.iter().map(count).sum::<usize>();
        let prompt_tokens = total(|reply| reply.prompt_tokens);
        let completion_tokens = total(|reply| reply.completion_tokens);
        let ttfts: Vec<_> = replies.iter().map(|reply| reply.arrivals[0]).collect();
        let itls: Vec<_> = (replies.iter())
            .flat_map(|reply| reply.arrivals.windows(2).map(|pair| pair[1] - pair[0]))
            .collect();
        Self {
            workload,
            seconds: elapsed.as_secs_f64(),
            prompt_tokens,
            completion_tokens,
            cached_tokens: total(|reply| reply.cached_tokens),
            chunks: total(|reply| reply.arrivals.len()),
            prefill_tokens_per_second: rate(prompt_tokens, ttfts.iter().sum()),
            decode_tokens_per_second: rate(completion_tokens - replies.len(), itls.iter().sum()),
            output_tokens_per_second: rate(completion_tokens, *elapsed),
            time_to_first_token_ms: Percentiles::of(ttfts),
            inter_token_latency_ms: Percentiles::of(itls),
        }
    }

    pub fn row(&self) -> String {
        let figure = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
        align([
            self.workload.concurrency.to_string(),
            self.workload.input_tokens.to_string(),
            self.workload.output_tokens.to_string(),
            figure(self.time_to_first_token_ms.map(|ms| ms.p50)),
            figure(self.time_to_first_token_ms.map(|ms| ms.p99)),
            figure(self.inter_token_latency_ms.map(|ms| ms.p50)),
            figure(self.inter_token_latency_ms.map(|ms| ms.p99)),
            figure(self.prefill_tokens_per_second),
            figure(self.decode_tokens_per_second),
            figure(self.output_tokens_per_second),
        ])
    }
}

impl Percentiles {
    /// Uses the nearest-rank method, so each percentile is a time that was observed.
    fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let milliseconds = |percent: usize| {
            let index = (times.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(times[index].as_secs_f64() * 1e3)
        };
        Some(Self {
            p50: milliseconds(50)?,
            p99: milliseconds(99)?,
        })
    }
}

pub fn header() -> String {
    COLUMNS.join("  ")
}

fn align(cells: [String; COLUMNS.len()]) -> String {
    let padded =
        (cells.iter().zip(COLUMNS)).map(|(cell, title)| format!("{cell:>0$}", title.len()));
    padded.collect::<Vec<_>>().join("  ")
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (!time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn percentiles(p50: f64, p99: f64) -> Option<Percentiles> {
        Some(Percentiles { p50, p99 })
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count| Percentiles::of((1..=count).rev().map(Duration::from_secs).collect());
        assert_eq!(of(0), None);
        assert_eq!(of(1), percentiles(1e3, 1e3));
        assert_eq!(of(200), percentiles(100e3, 198e3));
    }

    #[test]
    fn rates_count_tokens_and_not_chunks() {
        let workload = Workload {
            concurrency: 2,
            input_tokens: 10,
            shared_tokens: 0,
            output_tokens: 3,
            requests_per_client: 1,
        };
        let reply = |seconds: &[u64]| Reply {
            arrivals: seconds.iter().copied().map(Duration::from_secs).collect(),
            prompt_tokens: 10,
            completion_tokens: 3,
            cached_tokens: 0,
        };
        let run = Run {
            replies: vec![reply(&[1, 2, 4]), reply(&[3, 8])],
            elapsed: Duration::from_secs(8),
        };
        let summary = Summary::new(workload, &run);
        assert_eq!(summary.chunks, 5);
        assert_eq!(summary.prefill_tokens_per_second, Some(20. / 4.));
        assert_eq!(summary.decode_tokens_per_second, Some(4. / 8.));
        assert_eq!(summary.output_tokens_per_second, Some(6. / 8.));
        assert_eq!(summary.time_to_first_token_ms, percentiles(1e3, 3e3));
        assert_eq!(summary.inter_token_latency_ms, percentiles(2e3, 5e3));
    }
}

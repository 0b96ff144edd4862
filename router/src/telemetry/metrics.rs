//! The Prometheus metrics: their names, meanings and buckets. The code that knows a value records
//! it, with the macros of the `metrics` crate.

use std::sync::OnceLock;
use std::time::Duration;

use metrics::{
    Label, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::limits::Limits;

/// How often the recorder sorts its samples into buckets. Until then it keeps each one.
const UPKEEP: Duration = Duration::from_secs(5);

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

/// Starts recording, with every series at 0: Prometheus cannot see the first increase of a series
/// that appears later.
pub fn install(limits: &Limits) {
    let mut builder = PrometheusBuilder::new();
    for metric in METRICS {
        if let MetricType::Histogram(buckets) = metric.kind {
            let name = Matcher::Full(metric.name.into());
            builder = (builder.set_buckets_for_metric(name, &buckets.bounds(limits)))
                .expect("every histogram has bounds");
        }
    }
    let recorder = RECORDER.get_or_init(|| builder.install_recorder().expect("there is no other"));
    METRICS.iter().for_each(Metric::register);
    tokio::spawn(async {
        loop {
            tokio::time::sleep(UPKEEP).await;
            recorder.run_upkeep();
        }
    });
}

/// The metrics in Prometheus's text format.
pub fn render() -> String {
    let recorder = RECORDER.get().expect("it is installed before serving");
    recorder.render()
}

#[derive(Clone, Copy)]
enum Buckets {
    Seconds,
    InputTokens,
    TotalTokens,
    Requests,
    DraftTokens,
}

impl Buckets {
    fn bounds(self, limits: &Limits) -> Vec<f64> {
        let hundredths = |max: usize| (1..=100).map(move |k| max as f64 / 100.0 * f64::from(k));
        match self {
            Self::Seconds => std::iter::successors(Some(0.0001), |bound| Some(bound * 1.5))
                .skip(1)
                .take(35)
                .collect(),
            Self::InputTokens => hundredths(limits.max_input_tokens).collect(),
            Self::TotalTokens => hundredths(limits.max_total_tokens).collect(),
            Self::Requests => (1..=1024).map(f64::from).collect(),
            Self::DraftTokens => (0..=16).map(f64::from).collect(),
        }
    }
}

#[derive(Clone, Copy)]
enum MetricType {
    Counter,
    Gauge,
    Histogram(Buckets),
}

struct Metric {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    /// A label and its values.
    label: Option<(&'static str, &'static [&'static str])>,
}

impl Metric {
    const fn by(mut self, label: &'static str, values: &'static [&'static str]) -> Self {
        self.label = Some((label, values));
        self
    }

    const fn by_method(self) -> Self {
        self.by("method", &["prefill", "decode"])
    }

    fn register(&self) {
        let Self { name, help, .. } = *self;
        let series = match self.label {
            Some((key, values)) => values.iter().map(|&v| vec![Label::new(key, v)]).collect(),
            None => vec![Vec::new()],
        };
        for labels in series {
            match self.kind {
                MetricType::Counter => drop(counter!(name, labels)),
                MetricType::Gauge => drop(gauge!(name, labels)),
                MetricType::Histogram(_) => drop(histogram!(name, labels)),
            }
        }
        match self.kind {
            MetricType::Counter => describe_counter!(name, help),
            MetricType::Gauge => describe_gauge!(name, help),
            MetricType::Histogram(_) => describe_histogram!(name, help),
        }
    }
}

impl MetricType {
    const fn named(self, name: &'static str, help: &'static str) -> Metric {
        Metric {
            name,
            kind: self,
            help,
            label: None,
        }
    }
}

const COUNTER: MetricType = MetricType::Counter;
const GAUGE: MetricType = MetricType::Gauge;
const SECONDS: MetricType = MetricType::Histogram(Buckets::Seconds);
const INPUT_TOKENS: MetricType = MetricType::Histogram(Buckets::InputTokens);
const TOTAL_TOKENS: MetricType = MetricType::Histogram(Buckets::TotalTokens);
const REQUESTS: MetricType = MetricType::Histogram(Buckets::Requests);
const DRAFT_TOKENS: MetricType = MetricType::Histogram(Buckets::DraftTokens);

/// The `tgi_` names and their bounds are TGI's, to the digit, since dashboards depend on them.
#[rustfmt::skip]
const METRICS: &[Metric] = &[
    COUNTER.named("tgi_request_count", "Generations asked for, refused ones included"),
    COUNTER.named("tgi_request_success", "Generations that finished"),
    COUNTER.named("tgi_request_failure", "Generations that were refused, failed or were abandoned")
        .by("err", &["validation", "overloaded", "template", "generation", "incomplete", "dropped"]),
    SECONDS.named("tgi_request_duration", "Seconds from arrival to the last token"),
    SECONDS.named("tgi_request_validation_duration", "Seconds spent validating and tokenizing"),
    SECONDS.named("tgi_request_queue_duration", "Seconds spent waiting for a first step"),
    SECONDS.named("tgi_request_inference_duration", "Seconds from the first step to the last token"),
    SECONDS.named("tgi_request_mean_time_per_token_duration", "Seconds of inference per token"),
    INPUT_TOKENS.named("tgi_request_input_length", "Tokens in the prompt"),
    TOTAL_TOKENS.named("tgi_request_generated_tokens", "Tokens generated"),
    TOTAL_TOKENS.named("tgi_request_max_new_tokens", "Tokens that a request may generate"),
    DRAFT_TOKENS.named("tgi_request_skipped_tokens", "Extra tokens that speculation gave a request in a step"),

    GAUGE.named("tgi_queue_size", "Requests that wait to run"),
    GAUGE.named("tgi_batch_current_size", "Requests that are running"),
    GAUGE.named("tgi_batch_current_max_tokens", "Tokens that the running requests may grow to"),
    GAUGE.named("tgi_batch_max_total_tokens", "Tokens that the KV cache can hold"),
    REQUESTS.named("tgi_batch_next_size", "Requests that start in one step"),
    COUNTER.named("tgi_batch_concat", "Steps in which new requests joined running ones")
        .by("reason", &["chunking", "backpressure", "wait_exceeded"]),
    COUNTER.named("tgi_batch_inference_count", "Steps sent to the shards").by_method(),
    COUNTER.named("tgi_batch_inference_success", "Steps that returned").by_method(),
    COUNTER.named("tgi_batch_inference_failure", "Steps that failed").by_method(),
    SECONDS.named("tgi_batch_inference_duration", "Seconds that a whole step took").by_method(),
    SECONDS.named("tgi_batch_forward_duration", "Seconds that a step spent in the shards").by_method(),
    SECONDS.named("tgi_batch_decode_duration", "Seconds spent reading a step's results").by_method(),
    SECONDS.named("tgi_batch_filter_duration", "Seconds spent handing tokens out and ending requests").by_method(),
    SECONDS.named("tgi_batch_concat_duration", "Seconds spent planning a step that new requests join")
        .by("method", &["decode"]),

    GAUGE.named("shardline_kv_cache_blocks", "Blocks of the KV cache; cached ones are kept for reuse")
        .by("state", &["used", "cached", "free"]),
    GAUGE.named("shardline_window_cache_blocks", "Blocks of the layers with a sliding window, if they have their own")
        .by("state", &["used", "cached", "free"]),
    GAUGE.named("shardline_state_checkpoints", "Copies of recurrent states, from which a request can resume")
        .by("state", &["used", "cached", "free"]),
    COUNTER.named("shardline_prefix_cache_queried_tokens", "Tokens looked up in the prefix cache"),
    COUNTER.named("shardline_prefix_cache_hit_tokens", "Tokens found in the prefix cache"),
    COUNTER.named("shardline_disk_cache_lookups", "Prompts looked up in the prefix cache on disk")
        .by("outcome", &["hit", "miss"]),
    COUNTER.named("shardline_disk_cache_hit_tokens", "Tokens loaded from the prefix cache on disk"),
    COUNTER.named("shardline_disk_cache_bytes", "Bytes moved from and to the prefix cache on disk")
        .by("direction", &["read", "written"]),
    COUNTER.named("shardline_images", "Images in prompts, which the vision tower encoded or the cache had")
        .by("outcome", &["encoded", "cached"]),
    COUNTER.named("shardline_preemptions", "Times that a request gave up its blocks, to resume later"),
    COUNTER.named("shardline_late_masks", "Times that a request sat out a step because its mask was late"),
    COUNTER.named("shardline_recoveries", "Times that lost shards came back"),
    COUNTER.named("shardline_guessed_tokens", "Draft tokens that speculation proposed")
        .by("outcome", &["right", "wrong"]),
    COUNTER.named("shardline_proposer_tokens", "Tokens that a draft model or an MTP head read, drafted, and had accepted")
        .by("kind", &["read", "drafted", "accepted"]),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_metric_is_in_the_manual() {
        let manual = include_str!("../../../docs/operations.md");
        for Metric { name, .. } in METRICS {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}

//! What the engine tells Prometheus about steps, the queue and the cache.

use std::time::Instant;

use metrics::{counter, gauge, histogram};

use crate::scheduler::{Capacity, Load, Scheduler, Step, Update, Usage};

/// TGI's two kinds of step, which its dashboards tell apart.
#[derive(Clone, Copy)]
pub enum Method {
    Prefill,
    Decode,
}

impl Method {
    fn label(self) -> &'static [(&'static str, &'static str); 1] {
        match self {
            Self::Prefill => &[("method", "prefill")],
            Self::Decode => &[("method", "decode")],
        }
    }
}

/// Times a step that has returned, until its tokens have been delivered.
pub struct StepTiming {
    method: Method,
    begun: Instant,
}

pub fn record_sent(step: &Step, scheduler: &Scheduler, planning_since: Instant) -> Method {
    let method = match step.prompt_tokens {
        0 => Method::Decode,
        _ => Method::Prefill,
    };
    counter!("tgi_batch_inference_count", method.label()).increment(1);
    if !step.started.is_empty() {
        histogram!("tgi_batch_next_size").record(step.started.len() as f64);
        if scheduler.load().running_requests > step.started.len() {
            counter!("tgi_batch_concat", "reason" => "chunking").increment(1);
            histogram!("tgi_batch_concat_duration", Method::Decode.label())
                .record(planning_since.elapsed());
        }
    }
    method
}

pub fn record_returned(
    method: Method,
    begun: Instant,
    returned: Instant,
    updates: &[Update],
) -> StepTiming {
    counter!("tgi_batch_inference_success", method.label()).increment(1);
    histogram!("tgi_batch_forward_duration", method.label()).record(returned - begun);
    histogram!("tgi_batch_decode_duration", method.label()).record(returned.elapsed());
    let skipped = histogram!("tgi_request_skipped_tokens");
    for of_request in updates.chunk_by(|(a, _), (b, _)| a == b) {
        let samples = of_request.iter().flat_map(|(_, update)| update);
        skipped.record(samples.filter(|sample| sample.is_speculative).count() as f64);
    }
    StepTiming { method, begun }
}

pub fn record_delivery(StepTiming { method, begun }: StepTiming, deliver: impl FnOnce()) {
    let delivering = Instant::now();
    deliver();
    histogram!("tgi_batch_filter_duration", method.label()).record(delivering.elapsed());
    histogram!("tgi_batch_inference_duration", method.label()).record(begun.elapsed());
}

/// Counts a batch of `size` inputs to embed or rerank, which is all prefill.
pub async fn record_batch<T, E>(
    size: usize,
    batch: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let (method, sent) = (Method::Prefill.label(), Instant::now());
    counter!("tgi_batch_inference_count", method).increment(1);
    histogram!("tgi_batch_next_size").record(size as f64);
    let outcome = batch.await;
    if outcome.is_ok() {
        counter!("tgi_batch_inference_success", method).increment(1);
        histogram!("tgi_batch_inference_duration", method).record(sent.elapsed());
    } else {
        counter!("tgi_batch_inference_failure", method).increment(1);
    }
    outcome
}

pub fn record_queue(requests: usize) {
    gauge!("tgi_queue_size").set(requests as f64);
}

pub fn record_prompt(length: usize, cached: usize) {
    counter!("shardline_prefix_cache_queried_tokens").increment(length as u64);
    counter!("shardline_prefix_cache_hit_tokens").increment(cached as u64);
}

pub fn record_capacity(capacity: &Capacity) {
    gauge!("tgi_batch_max_total_tokens").set(capacity.cache_tokens() as f64);
}

pub fn record_load(load: &Load) {
    record_queue(load.queued_requests);
    gauge!("tgi_batch_current_size").set(load.running_requests as f64);
    gauge!("tgi_batch_current_max_tokens").set(load.max_running_tokens as f64);
    record_usage("shardline_kv_cache_blocks", &load.blocks);
    record_usage("shardline_window_cache_blocks", &load.window_blocks);
    record_usage("shardline_state_checkpoints", &load.checkpoints);
}

fn record_usage(name: &'static str, usage: &Usage) {
    gauge!(name, "state" => "used").set(usage.held as f64);
    gauge!(name, "state" => "cached").set(usage.idle as f64);
    gauge!(name, "state" => "free").set(usage.empty as f64);
}

pub fn record_crash(steps_in_flight: impl Iterator<Item = Method>) {
    for method in steps_in_flight {
        counter!("tgi_batch_inference_failure", method.label()).increment(1);
    }
}

pub fn record_recovery() {
    counter!("shardline_recoveries").increment(1);
}

//! The few lines that tell the operator what is being served, and where.

use std::net::SocketAddr;

use text_generation_common::ApiDialect;
use tracing::info;

use crate::limits::CapacityPlan;
use crate::pooling::PoolingPlan;
use crate::scheduler::Capacity;
use crate::text::SamplingDefaults;
use crate::{Args, pb};

pub fn log_images(args: &Args, model: &pb::InfoResponse) {
    let hosts = args.allowed_media_domains.join(", ");
    match (&model.vision, hosts.as_str()) {
        (Some(_), "") => info!("Images    from data: URLs"),
        (Some(_), _) => info!("Images    from data: URLs, and from {hosts}"),
        (None, "") => {}
        (None, _) => {
            tracing::warn!("--allowed-media-domains has no effect: the model takes no images")
        }
    }
}

pub fn log(model_id: &str, model: &pb::InfoResponse, plan: &CapacityPlan, capacity: &Capacity) {
    let (limits, cache) = (plan.limits(), plan.allocated());
    let summary = model.summary.clone().unwrap_or_default();
    let shards = model.num_shards.unwrap_or(1);
    let (on_shards, per_shard) = match shards {
        1 => (String::new(), ""),
        _ => (format!("; the first of {shards} shards"), " on that shard"),
    };
    log_weights(model_id, model, &summary);
    if summary.format == "dense" && model.device_type == "cpu" {
        info!(
            "Tip       dense weights are slow on a CPU; --quantize eetq (8 bits) or \
             --quantize bitsandbytes-nf4 (4 bits) quantizes them while they load"
        );
    }
    if !model.adapters.is_empty() {
        info!("Adapters  {}", model.adapters.join(", "));
    }
    if capacity.row_draft_tokens > 0 {
        let proposer = (model.proposer.as_ref()).map(|of| format!("{} and ", of.description));
        info!(
            "Drafts    up to {} tokens, from {}n-gram look-up",
            capacity.row_draft_tokens,
            proposer.unwrap_or_default()
        );
    }
    info!(
        "Device    {}: {}, dtype {}{on_shards}",
        model.device_type, summary.kernels, model.dtype
    );
    let window_block_bytes = cache.window_blocks.map_or(0, |pool| pool.bytes_each);
    let block_bytes = summary.kv_block_bytes.saturating_sub(window_block_bytes);
    let bytes = |pool: pb::Pool| u64::from(pool.size) * pool.bytes_each;
    let window_bytes = cache.window_blocks.map_or(0, bytes);
    info!(
        "KV cache  {} tokens, {} when full{per_shard}",
        capacity.cache_tokens(),
        size(capacity.num_blocks as u64 * block_bytes + window_bytes)
    );
    if let Some(pool) = cache.window_blocks {
        info!(
            "Window    {} tokens; the layers that slide hold {} tokens, in {} of that",
            cache.window,
            pool.size as usize * capacity.block_size,
            size(window_bytes)
        );
    }
    if let Some((pool, checkpoints)) = cache.states.zip(capacity.checkpoints) {
        info!(
            "States    {} for requests and {} for checkpoints, {} when full{per_shard}",
            capacity.num_slots,
            checkpoints.size,
            size(bytes(pool))
        );
    }
    info!(
        "Limits    max_input_tokens={} max_total_tokens={} max_batch_prefill_tokens={} \
         max_batch_size={}",
        limits.max_input_tokens, limits.max_total_tokens, capacity.step_tokens, capacity.num_slots
    );
}

pub fn log_pooling(
    model_id: &str,
    model: &pb::InfoResponse,
    pooling: &pb::Pooling,
    plan: &PoolingPlan,
) {
    let summary = model.summary.clone().unwrap_or_default();
    log_weights(model_id, model, &summary);
    info!(
        "Device    {}: {}, dtype {}",
        model.device_type, summary.kernels, model.dtype
    );
    info!("Serves    {}", pooling.description);
    info!(
        "Limits    max_input_tokens={} max_batch_prefill_tokens={} max_batch_size={}",
        plan.limits.max_input_tokens, plan.batch.tokens, plan.batch.inputs
    );
}

fn log_weights(model_id: &str, model: &pb::InfoResponse, summary: &pb::Summary) {
    let commit = (model.model_sha.as_ref()).map_or(String::new(), |sha| format!(" at {sha:.7}"));

    info!("Model     {model_id}{commit} ({})", summary.architecture);
    info!(
        "Weights   {}, {:.2} bits per weight, {}",
        summary.format,
        summary.bits_per_weight,
        size(summary.weight_bytes)
    );
}

pub fn log_api(args: &Args, defaults: &SamplingDefaults) {
    let served_as = (args.served_model_name.as_ref()).map(|name| format!(", served as {name}"));
    // The other chat APIs use the model's defaults in both dialects.
    let (dialect, scope) = match args.api_dialect {
        ApiDialect::Tgi => ("tgi", " on /v1/responses and /v1/messages"),
        ApiDialect::OpenAi => ("openai", ""),
    };
    info!(
        "API       {dialect} dialect{}",
        served_as.unwrap_or_default()
    );
    let values = [
        ("temperature", defaults.temperature),
        ("top_k", defaults.top_k.map(|k| k as f32)),
        ("top_p", defaults.top_p),
        ("min_p", defaults.min_p),
        ("repetition_penalty", defaults.repetition_penalty),
    ];
    let values: Vec<_> = (values.into_iter())
        .filter_map(|(name, value)| Some(format!("{name}={}", value?)))
        .collect();
    if !values.is_empty() {
        info!("Sampling  {} by default{scope}", values.join(" "));
    }
}

pub fn log_page(address: SocketAddr, path: &str) {
    // Browsers refuse the address that stands for every interface.
    if address.ip().is_unspecified() {
        info!("Try it at http://localhost:{}{path}", address.port());
    } else {
        info!("Try it at http://{address}{path}");
    }
}

/// Sizes are always in MiB, so that the lines compare at a glance.
fn size(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

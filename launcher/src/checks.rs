//! Refuses bad flags before the download, and warns of those that have no effect.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use log::warn;
use text_generation_common::RouterArgs;

use crate::address_in_use;
use crate::args::Args;
use crate::topology::Topology;

/// Variables that tune TGI, and why they do nothing here. The children do not inherit them.
pub const IGNORED_VARIABLES: [(&str, &str); 5] = [
    ("ATTENTION", "To choose a kernel, use --attention-kernel"),
    (
        "USE_FLASH_ATTENTION",
        "To choose a kernel, use --attention-kernel",
    ),
    ("PREFILL_CHUNKING", "Long prompts are always split"),
    (
        "TGI_WIGGLE_ROOM",
        "To cap the cache, use --max-batch-total-tokens",
    ),
    (
        "HF_HUB_ENABLE_HF_TRANSFER",
        "Downloads do not use hf_transfer",
    ),
];

/// The settings that are derived from the flags, once those have passed the checks.
pub struct LaunchConfig {
    /// Where HTTP is served, which only node 0 does.
    pub address: Option<SocketAddr>,
    pub topology: Topology,
    pub max_input_tokens: Option<NonZeroUsize>,
}

pub async fn check(args: &Args) -> Result<LaunchConfig> {
    if let Some(flag) = args.given.refused.first() {
        bail!("{} is not supported. {}", flag.name, flag.help);
    }
    args.shard_flags.check()?;
    let has_draft_model = (args.shard_flags.0.iter()).any(|(flag, _)| flag.name == "draft-model");
    ensure!(
        !(has_draft_model && args.router.speculate == Some(0)),
        "--speculate 0 leaves --draft-model nothing to do. Leave one of them out"
    );
    check_prefix_cache(args)?;
    check_paths(args)?;
    check_payload_limits(&args.router)?;
    let topology = Topology::from_args(args).await?;
    let config = LaunchConfig {
        max_input_tokens: check_token_limits(args)?,
        address: match topology.node {
            0 => Some(free_address(&args.router).await?),
            _ => None,
        },
        topology,
    };
    warn_of_ignored_settings(args);
    Ok(config)
}

fn check_prefix_cache(args: &Args) -> Result<()> {
    let is_given = |name| args.shard_flags.0.iter().any(|(flag, _)| flag.name == name);
    let has_folder = is_given("prefix-cache-dir");
    ensure!(
        !has_folder || args.router.prefix_caching,
        "--prefix-cache-dir needs --prefix-caching, which is off. Leave one of them out"
    );
    ensure!(
        has_folder || !is_given("prefix-cache-size"),
        "--prefix-cache-size limits the files in --prefix-cache-dir. Give that too, or neither"
    );
    Ok(())
}

fn check_paths(args: &Args) -> Result<()> {
    if let Some(path) = &args.router.tokenizer_config_path {
        ensure!(
            path.is_file(),
            "--tokenizer-config-path {} is not a file",
            path.display()
        );
    }
    if let Some(path) = &args.cache.weights_cache_override {
        ensure!(
            path.is_dir(),
            "--weights-cache-override {} is not a directory",
            path.display()
        );
    }
    Ok(())
}

fn check_payload_limits(router: &RouterArgs) -> Result<()> {
    let (one, total) = router.payload_limits(false);
    ensure!(
        total >= one,
        "--total-payload-limit {total} must be at least --payload-limit {one}, \
         so that the largest request fits"
    );
    Ok(())
}

/// Checks input < total <= cache among the limits that are set, and returns the input limit.
/// The router checks again once it has derived the rest.
fn check_token_limits(args: &Args) -> Result<Option<NonZeroUsize>> {
    let limits = &args.router;
    if let (Some(tokens), Some(length)) = (limits.max_input_tokens, args.max_input_length) {
        ensure!(
            tokens == length,
            "--max-input-tokens {tokens} contradicts its older name, --max-input-length {length}. \
             Leave one of them out"
        );
    }
    let input = limits.max_input_tokens.or(args.max_input_length);
    let (total, cache) = (limits.max_total_tokens, limits.max_batch_total_tokens);
    for (flag, bound) in [
        ("--max-total-tokens", total),
        ("--max-batch-total-tokens", cache),
    ] {
        if let (Some(input), Some(bound)) = (input, bound) {
            ensure!(
                input < bound,
                "--max-input-tokens {input} must be less than {flag} {bound}, \
                 to leave room for output"
            );
        }
    }
    if let (Some(total), Some(cache)) = (total, cache) {
        ensure!(
            total <= cache,
            "--max-total-tokens {total} must be at most --max-batch-total-tokens {cache}, \
             so that a request fits in the cache"
        );
    }
    Ok(input)
}

/// Tries the port now, so that nobody waits for a download and a load only to find it taken.
async fn free_address(router: &RouterArgs) -> Result<SocketAddr> {
    let address = router.address(|warning| warn!("{warning}"));
    let Err(error) = address_in_use::retry(address, async || TcpListener::bind(address)).await
    else {
        return Ok(address);
    };
    let remedy = match error.kind() {
        ErrorKind::AddrInUse => "Stop the program that has the port, or choose another --port",
        ErrorKind::PermissionDenied => "Choose a --port above 1023",
        _ => "Give --hostname an address of this machine",
    };
    bail!("Cannot listen on {address}: {error}. {remedy}")
}

fn warn_of_ignored_settings(args: &Args) {
    // Only names are logged, because a value may be a secret.
    for flag in &args.given.ignored {
        warn!("{} has no effect. {}", flag.name, flag.help);
    }
    for (name, reason) in IGNORED_VARIABLES {
        if std::env::var_os(name).is_some_and(|value| !value.is_empty()) {
            warn!("{name} has no effect. {reason}");
        }
    }
}

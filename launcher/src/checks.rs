//! Everything that can be known to fail before the download, and what the operator should hear.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroU32;

use anyhow::{Result, bail, ensure};
use log::warn;

use crate::address_in_use;
use crate::args::{Args, Http, Limits, Model, SUPPORTED_FORMATS};
use crate::layout::Layout;

/// Variables that tune TGI, and why they do nothing here. The children do not inherit them.
pub const INERT_VARIABLES: [(&str, &str); 5] = [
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

/// The router's default for `--payload-limit`.
const DEFAULT_PAYLOAD_LIMIT: u64 = 2_000_000;

/// What follows from flags that passed the checks.
pub struct Plan {
    /// Where HTTP is served, which only node 0 does.
    pub address: Option<SocketAddr>,
    pub layout: Layout,
    pub max_input_tokens: Option<NonZeroU32>,
}

pub async fn check(args: &Args) -> Result<Plan> {
    if let Some(flag) = args.refused.given.first() {
        bail!("{} is not supported. {}", flag.name, flag.help);
    }
    check_model(&args.model)?;
    check_payload_limits(&args.limits)?;
    args.gpu.check(&args.shards)?;
    let layout = Layout::choose(args).await?;
    let plan = Plan {
        max_input_tokens: check_limits(&args.limits)?,
        address: match layout.node {
            0 => Some(free_address(&args.http).await?),
            _ => None,
        },
        layout,
    };
    report_inert_settings(args);
    Ok(plan)
}

fn check_model(model: &Model) -> Result<()> {
    if let Some(format) = &model.quantize {
        ensure!(
            SUPPORTED_FORMATS.contains(&format.as_str()),
            "--quantize {format} is not supported. Serve a dense checkpoint or one in {}; \
             `text-generation-server quantize` writes the first three",
            SUPPORTED_FORMATS.join(", ")
        );
    }
    if let Some(path) = &model.tokenizer_config_path {
        ensure!(
            path.is_file(),
            "--tokenizer-config-path {} is not a file",
            path.display()
        );
    }
    if let Some(path) = &model.weights_cache_override {
        ensure!(
            path.is_dir(),
            "--weights-cache-override {} is not a directory",
            path.display()
        );
    }
    Ok(())
}

fn check_payload_limits(limits: &Limits) -> Result<()> {
    let one = (limits.payload_limit).map_or(DEFAULT_PAYLOAD_LIMIT, u64::from);
    if let Some(total) = limits.total_payload_limit {
        ensure!(
            total.get() >= one,
            "--total-payload-limit {total} must be at least --payload-limit {one}, \
             so that the largest request fits"
        );
    }
    Ok(())
}

/// Checks input < total <= cache among the limits that are set, and returns the input limit.
/// The router checks again once it has derived the rest.
fn check_limits(limits: &Limits) -> Result<Option<NonZeroU32>> {
    if let (Some(tokens), Some(length)) = (limits.max_input_tokens, limits.max_input_length) {
        ensure!(
            tokens == length,
            "--max-input-tokens {tokens} contradicts its older name, --max-input-length {length}. \
             Leave one of them out"
        );
    }
    let input = limits.max_input_tokens.or(limits.max_input_length);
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
async fn free_address(http: &Http) -> Result<SocketAddr> {
    let ip = parse_hostname(&http.hostname).unwrap_or_else(|| {
        // Docker and Kubernetes set HOSTNAME to the container's name.
        warn!(
            "The hostname `{}` is not an IP address; listening on 0.0.0.0",
            http.hostname
        );
        Ipv4Addr::UNSPECIFIED.into()
    });
    let address = SocketAddr::new(ip, http.port);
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

fn parse_hostname(hostname: &str) -> Option<IpAddr> {
    if hostname.eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    hostname.trim_matches(['[', ']']).parse().ok()
}

fn report_inert_settings(args: &Args) {
    // Names only: a value may be a secret.
    for flag in &args.inert.given {
        warn!("{} has no effect. {}", flag.name, flag.help);
    }
    for (name, reason) in INERT_VARIABLES {
        if std::env::var_os(name).is_some_and(|value| !value.is_empty()) {
            warn!("{name} has no effect. {reason}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostname_is_an_address_or_localhost() {
        let parsed = |hostname| parse_hostname(hostname).map(|ip| ip.to_string());
        assert_eq!(parsed("10.1.2.3").as_deref(), Some("10.1.2.3"));
        assert_eq!(parsed("LocalHost").as_deref(), Some("127.0.0.1"));
        assert_eq!(parsed("::1").as_deref(), Some("::1"));
        assert_eq!(parsed("[::1]").as_deref(), Some("::1"));
        assert_eq!(parsed("llm-5d9c7b-x2x4p"), None);
    }
}

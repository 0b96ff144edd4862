//! How many shards there are, which of them run on this node, and the ports between nodes.

use std::env;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};
use text_generation_common::SECRET_VARIABLE;

use crate::args::{Args, NodeArgs};
use crate::host;

const DEFAULT_MASTER_PORT: u16 = 29500;

#[derive(Clone)]
pub struct Topology {
    /// The number of shards on all nodes together.
    pub shards: u32,
    pub nodes: u32,
    /// This machine's node rank.
    pub node: u32,
    /// There is no master on a single machine.
    pub master: Option<Master>,
}

/// Where the other nodes find node 0, and the secret that they authenticate with.
#[derive(Clone)]
pub struct Master {
    pub host: String,
    /// The port for the launchers. The ports above it are for the shards.
    pub port: u16,
    pub secret: String,
}

/// The addresses at which the launchers reached each other, which their shards use too.
#[derive(Clone, Copy)]
pub struct NodeAddresses {
    pub master: IpAddr,
    pub own: IpAddr,
}

impl Topology {
    pub async fn from_args(args: &Args) -> Result<Self> {
        let (nodes, node) = (args.nodes.nnodes.get(), args.nodes.node_rank);
        ensure!(
            node < nodes,
            "--node-rank {node} must be less than --nnodes {nodes}; nodes count from 0"
        );
        let shards = count_shards(args, nodes).await?;
        Ok(Self {
            shards,
            nodes,
            node,
            master: Master::from_args(&args.nodes, shards)?,
        })
    }

    pub fn shards_per_node(&self) -> u32 {
        self.shards / self.nodes
    }

    pub fn ranks_of(&self, node: u32) -> Range<u32> {
        node * self.shards_per_node()..(node + 1) * self.shards_per_node()
    }
}

impl Master {
    /// Where the shards find each other, on node 0.
    pub fn rendezvous_port(&self) -> u16 {
        self.port + 1
    }

    /// Where the router finds a shard of another node. None of those has rank 0.
    pub fn shard_port(&self, rank: u32) -> u16 {
        self.rendezvous_port() + u16::try_from(rank).expect("the ports were checked")
    }

    fn from_args(args: &NodeArgs, shards: u32) -> Result<Option<Self>> {
        let nodes = args.nnodes;
        if nodes.get() == 1 {
            for (flag, is_given) in [
                ("--master-addr", args.master_addr.is_some()),
                ("--master-port", args.master_port.is_some()),
            ] {
                if is_given {
                    warn!("{flag} has no effect. The shards of one machine meet without a port");
                }
            }
            return Ok(None);
        }
        let host = args.master_addr.as_ref().with_context(|| {
            format!("--nnodes {nodes} needs --master-addr; give the address of node 0")
        })?;
        let port = args.master_port.unwrap_or(DEFAULT_MASTER_PORT);
        ensure!(
            port > 0 && shards <= u32::from(u16::MAX - port),
            "--master-port {port} must be a fixed port with {shards} more above it"
        );
        // The secret travels in an HTTP header.
        let is_usable =
            |text: &String| !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic());
        let secret = env::var(SECRET_VARIABLE)
            .ok()
            .filter(is_usable)
            .with_context(|| {
                format!(
                    "--nnodes {nodes} needs {SECRET_VARIABLE}: the same on every node, in ASCII \
                     without spaces. `openssl rand -hex 32` makes one"
                )
            })?;
        Ok(Some(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            secret,
        }))
    }
}

/// As in TGI, a model goes over every visible GPU unless a flag says otherwise.
async fn count_shards(args: &Args, nodes: u32) -> Result<u32> {
    let flags = &args.shards;
    let given = match (flags.sharded, flags.num_shard.map(NonZeroU32::get)) {
        (Some(sharded @ true), Some(count @ 1)) | (Some(sharded @ false), Some(count @ 2..)) => {
            bail!("--sharded {sharded} contradicts --num-shard {count}. Leave one of them out")
        }
        (Some(false), _) if nodes > 1 => {
            bail!("--sharded false contradicts --nnodes {nodes}. Leave one of them out")
        }
        (Some(false), _) | (_, Some(1)) if nodes == 1 => return Ok(1),
        (_, count) => count,
    };
    let gpus = match args.shard_flags.non_cuda_backend() {
        Some(_) => 0,
        None => host::visible_gpus().await as u32,
    };
    let count = given.unwrap_or(nodes.saturating_mul(gpus.max(1)));
    ensure!(
        count % nodes == 0,
        "--num-shard {count} counts the shards of all nodes, so it must be a multiple of \
         --nnodes {nodes}"
    );
    ensure!(
        gpus == 0 || count / nodes <= gpus,
        "--num-shard {count} needs {} GPUs on this machine, but it shows {gpus}. Give at most \
         --num-shard {}, or --backend cpu",
        count / nodes,
        gpus * nodes
    );
    ensure!(
        count > 1 || flags.sharded != Some(true),
        "--sharded true finds no two GPUs to split the model over. Give --num-shard, or leave it out"
    );
    if given.is_none() && gpus > 1 {
        info!("{gpus} GPUs are visible, and each gets a shard; --num-shard chooses fewer");
    }
    Ok(count)
}

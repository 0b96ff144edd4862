//! The flags of the `cuda` backend. The shard owns their defaults, and finds out whether there is
//! a GPU; what can be judged without one is judged here, before the download.

use anyhow::{Result, bail, ensure};

use crate::args::Shards;
use crate::host;

#[derive(clap::Args)]
pub struct Gpu {
    /// The share of the GPU's memory to use [default: 1.0]
    #[arg(long, env, value_name = "FRACTION", value_parser = parse_fraction)]
    cuda_memory_fraction: Option<f64>,
    /// Batch sizes whose decode step is captured, or 0 for none [default: 1,2,4,8,16,32]
    #[arg(long, env, value_name = "SIZES", value_delimiter = ',')]
    cuda_graphs: Vec<u32>,
    /// Keep keys and values in 8 bits [default: as the activations]
    #[arg(long, env, value_name = "DTYPE", value_parser = ["fp8_e4m3fn", "fp8_e5m2"])]
    kv_cache_dtype: Option<String>,
    /// What multiplies by quantized matrices [default: chosen at warm-up]
    #[arg(long, env, value_name = "KERNEL", value_parser = ["exllamav2", "triton", "torch"])]
    matrix_kernel: Option<String>,
    /// What computes attention [default: chosen at warm-up]
    #[arg(long, env, value_name = "KERNEL", value_parser = ["flash-attn", "triton", "torch"])]
    attention_kernel: Option<String>,
}

/// A flag, and its value if it was given.
type Setting = (&'static str, Option<String>);

impl Gpu {
    pub fn check(&self, shards: &Shards) -> Result<()> {
        ensure!(
            self.cuda_graphs == [0] || !self.cuda_graphs.contains(&0),
            "--cuda-graphs lists 0, which turns graphs off, beside other sizes. \
             Give 0 alone, or leave it out"
        );
        if let Some(backend) = other_backend(shards) {
            for (flag, value) in self.demands() {
                if let Some(value) = value {
                    bail!(
                        "{flag} {value} needs --backend cuda, not --backend {backend}. \
                         Leave one of them out"
                    );
                }
            }
        }
        Ok(())
    }

    pub fn shard_flags(&self) -> impl Iterator<Item = Setting> {
        let sizes: Vec<_> = self.cuda_graphs.iter().map(u32::to_string).collect();
        let sizes = (!sizes.is_empty()).then(|| sizes.join(","));
        let fraction = self.cuda_memory_fraction.map(|share| share.to_string());
        [
            ("--cuda-memory-fraction", fraction),
            ("--cuda-graphs", sizes),
        ]
        .into_iter()
        .chain(self.demands())
    }

    /// The settings that no other backend can honour. The rest change no answer.
    fn demands(&self) -> [Setting; 3] {
        [
            ("--kv-cache-dtype", self.kv_cache_dtype.clone()),
            ("--matrix-kernel", self.matrix_kernel.clone()),
            ("--attention-kernel", self.attention_kernel.clone()),
        ]
    }
}

/// How many GPUs the shards of this machine can use.
pub async fn count(shards: &Shards) -> u32 {
    match other_backend(shards) {
        Some(_) => 0,
        None => host::visible_gpus().await as u32,
    }
}

/// The GPU that the model will run on, as `x-compute-type` spells it: `nvidia-a10g`.
pub async fn name(shards: &Shards) -> Option<String> {
    if other_backend(shards).is_some() {
        return None;
    }
    let name = host::first_gpu_name().await?;
    Some(name.to_lowercase().replace(' ', "-"))
}

/// The backend that was asked for, unless it is `cuda`.
fn other_backend(shards: &Shards) -> Option<&str> {
    shards.backend.as_deref().filter(|name| *name != "cuda")
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(fraction) if 0.0 < fraction && fraction <= 1.0 => Ok(fraction),
        _ => Err("give a number above 0 and at most 1"),
    }
}

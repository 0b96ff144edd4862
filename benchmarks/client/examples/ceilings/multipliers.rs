//! The processor's byte dot products, issued back to back from registers.
//!
//! The loops are in assembly, since a compiler would remove work whose results nobody reads.

use std::arch::asm;

/// Runs a loop of dot products, and returns how many multiply-accumulates that was.
pub type Issue = fn() -> usize;

const ITERATIONS: usize = 20_000;
/// The destination registers in the loop, which are enough to hide the instructions' latency.
const CHAINS: usize = 14;

/// A loop of `$instruction`, whose destination is `\r`, if the processor has the feature.
#[cfg(target_arch = "x86_64")]
macro_rules! dot_product {
    ($feature:tt, $instruction:literal, $products:literal) => {
        is_x86_feature_detected!($feature).then_some::<Issue>(|| {
            // SAFETY: the processor has the instruction, and the loop touches only registers
            // that are declared as clobbered.
            unsafe {
                asm!(
                    "vzeroall",
                    "2:",
                    ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                    $instruction,
                    ".endr",
                    "dec rcx",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rcx") ITERATIONS => _,
                    clobber_abi("C"),
                    options(nomem, nostack),
                );
            }
            ITERATIONS * CHAINS * $products
        })
    };
}

/// AVX2's `vpmaddubsw` counts in full, although a kernel needs further instructions to add up
/// its results.
#[cfg(target_arch = "x86_64")]
pub fn available() -> Vec<Issue> {
    let loops = [
        dot_product!("avx512vnni", r"vpdpbusd zmm\r, zmm14, zmm15", 64),
        dot_product!("avxvnni", r"{{vex}} vpdpbusd ymm\r, ymm14, ymm15", 32),
        dot_product!("avx512bw", r"vpmaddubsw zmm\r, zmm14, zmm15", 64),
        dot_product!("avx2", r"vpmaddubsw ymm\r, ymm14, ymm15", 32),
    ];
    loops.into_iter().flatten().collect()
}

/// A loop of `$instruction`, whose destination is `\r`, if the processor has the feature.
#[cfg(target_arch = "aarch64")]
macro_rules! dot_product {
    ($feature:tt, $instruction:literal, $products:literal) => {
        std::arch::is_aarch64_feature_detected!($feature).then_some::<Issue>(|| {
            // SAFETY: the processor has the instruction, and the loop touches only registers
            // that are declared as clobbered.
            unsafe {
                asm!(
                    concat!(".arch_extension ", $feature),
                    "2:",
                    ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                    $instruction,
                    ".endr",
                    "subs x0, x0, 1",
                    "b.ne 2b",
                    inout("x0") ITERATIONS => _,
                    clobber_abi("C"),
                    options(nomem, nostack),
                );
            }
            ITERATIONS * CHAINS * $products
        })
    };
}

#[cfg(target_arch = "aarch64")]
pub fn available() -> Vec<Issue> {
    let loops = [
        dot_product!("i8mm", r"smmla v\r\().4s, v14.16b, v15.16b", 32),
        dot_product!("dotprod", r"sdot v\r\().4s, v14.16b, v15.16b", 16),
    ];
    loops.into_iter().flatten().collect()
}

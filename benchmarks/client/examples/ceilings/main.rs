//! Measures the ceilings of decode and prefill: memory's read bandwidth and the int8 multipliers.
//!
//! The argument is the number of threads. Each line of standard input is answered with a line of
//! bytes and multiply-accumulates a second, after about 0.6 s. The process sleeps in between.
//!
//! It uses the standard library alone, so that `rustc` builds it in seconds.

mod memory;
mod multipliers;

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use std::{env, io, thread};

const SLICE: Duration = Duration::from_millis(10);
const SLICES_PER_VARIANT: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let threads = env::args().nth(1).ok_or("give the number of threads")?;
    let threads = threads.parse::<NonZeroUsize>()?.get();
    let mut regions = memory::regions(threads);
    let (patterns, dot_products) = (memory::patterns(), multipliers::available());
    if dot_products.is_empty() {
        return Err("this processor has neither AVX2 nor NEON dot products".into());
    }
    for line in io::stdin().lines() {
        line?;
        let bandwidth = best_median(&mut regions, &patterns, memory::Region::read);
        let peak = best_median(&mut regions, &dot_products, |_, issue| issue());
        println!("{bandwidth:.0} {peak:.0}");
    }
    Ok(())
}

/// The median rate of the fastest variant, summed over a thread for each of `states`.
///
/// `work` runs for a fraction of a slice and returns how much it did. The variants take turns, a
/// slice each. The threads follow the clock and never wait for one another, so that a slow one
/// does not lower the ceiling.
fn best_median<S: Send, V: Copy + Sync>(
    states: &mut [S],
    variants: &[V],
    work: impl Fn(&mut S, V) -> usize + Sync,
) -> f64 {
    let started = Instant::now();
    let run = |state: &mut S| -> Vec<f64> {
        let turns = (1..).zip(variants.repeat(SLICES_PER_VARIANT));
        let rates = turns.map(|(number, variant)| {
            let (begun, mut done) = (Instant::now(), 0);
            while started.elapsed() < number * SLICE {
                done += work(state, variant);
            }
            done as f64 / begun.elapsed().max(SLICE / 2).as_secs_f64()
        });
        rates.collect()
    };
    let by_thread: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter(states.iter_mut().map(|state| scope.spawn(|| run(state))));
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    });
    let median = |variant| {
        let mut rates: [f64; SLICES_PER_VARIANT] = std::array::from_fn(|turn| {
            let slice = turn * variants.len() + variant;
            by_thread.iter().map(|rates| rates[slice]).sum()
        });
        rates.sort_by(f64::total_cmp);
        rates[SLICES_PER_VARIANT / 2]
    };
    (0..variants.len()).map(median).fold(0., f64::max)
}

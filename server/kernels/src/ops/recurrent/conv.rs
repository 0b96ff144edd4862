//! A depthwise causal convolution, whose state is its last inputs.

use std::ops::Range;

use super::{Recurrence, StateLayout};
use crate::ops::elementwise::ActFn;
use crate::simd::{Simd, vectors};
use crate::{Result, ensure};

/// Channels in a part.
const PART: usize = 256;

pub struct CausalConv {
    channels: usize,
    kernel_size: usize,
    /// For each part, a row of biases and then a row for each tap, from the oldest input's on.
    weights: Vec<[f32; PART]>,
    act_fn: ActFn,
}

impl CausalConv {
    /// `weight` is [channels, `kernel_size`].
    pub fn new(
        kernel_size: usize,
        weight: &[f32],
        bias: Option<&[f32]>,
        act_fn: ActFn,
    ) -> Result<Self> {
        let channels = weight.len().checked_div(kernel_size).unwrap_or(0);
        ensure(
            channels > 0
                && weight.len() == channels * kernel_size
                && bias.is_none_or(|bias| bias.len() == channels),
            "a convolution needs a whole kernel for each channel, and any bias a value for each",
        )?;
        let mut weights = vec![[0.0; PART]; channels.div_ceil(PART) * (1 + kernel_size)];
        for (channel, taps) in weight.chunks(kernel_size).enumerate() {
            let rows = &mut weights[channel / PART * (1 + kernel_size)..];
            let bias = bias.map_or(0.0, |bias| bias[channel]);
            for (row, &value) in rows.iter_mut().zip([bias].iter().chain(taps)) {
                row[channel % PART] = value;
            }
        }
        Ok(Self {
            channels,
            kernel_size,
            weights,
            act_fn,
        })
    }

    pub fn layout_for(channels: usize, kernel_size: usize) -> StateLayout {
        StateLayout {
            parts: channels.div_ceil(PART),
            state_len: kernel_size.saturating_sub(1) * PART,
            record_len: PART,
            output_len: PART,
        }
    }
}

impl Recurrence<1> for CausalConv {
    fn layout(&self) -> StateLayout {
        Self::layout_for(self.channels, self.kernel_size)
    }

    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        [input, output] == [self.channels; 2]
    }

    fn columns(&self, part: usize) -> Range<usize> {
        part * PART..self.channels.min((part + 1) * PART)
    }

    #[inline(always)]
    fn gather<S: Simd>(&self, _: S, part: usize, [input]: [&[f32]; 1], record: &mut [f32]) {
        let input = &input[self.columns(part)];
        let (used, padding) = record.split_at_mut(input.len());
        used.copy_from_slice(input);
        padding.fill(0.0);
    }

    #[inline(always)]
    fn absorb<S: Simd>(
        &self,
        s: S,
        (part, _): (usize, usize),
        state: &mut [f32],
        records: &[f32],
        outputs: &mut [f32],
    ) {
        let weights = &self.weights[part * (1 + self.kernel_size)..][..1 + self.kernel_size];
        let (history, inputs) = (state.as_chunks_mut::<PART>().0, records.as_chunks().0);
        for (token, output) in outputs.as_chunks_mut::<PART>().0.iter_mut().enumerate() {
            *output = weights[0];
            for (tap, weights) in weights[1..].iter().enumerate() {
                let input = (history.get(token + tap))
                    .unwrap_or_else(|| &inputs[token + tap - history.len()]);
                for at in vectors::<S>(PART) {
                    let (x, weight) = (s.load(&input[at..]), s.load(&weights[at..]));
                    let sum = s.mul_add(x, weight, s.load(&output[at..]));
                    s.store(&mut output[at..], sum);
                }
            }
            for at in vectors::<S>(PART) {
                let activated = self.act_fn.apply(s, s.load(&output[at..]));
                s.store(&mut output[at..], activated);
            }
        }
        let fresh = inputs.len().min(history.len());
        history.copy_within(fresh.., 0);
        let kept = history.len() - fresh;
        history[kept..].copy_from_slice(&inputs[inputs.len() - fresh..]);
    }
}

//! Pseudo-random inputs for the self-check.

/// A linear congruential generator.
pub(super) struct Random(pub u64);

impl Random {
    pub fn many<T>(&mut self, count: usize, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..count).map(|_| make(self)).collect()
    }

    /// The high half of the state.
    pub fn word(&mut self) -> u32 {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    /// A uniform number from -2 to 2.
    pub fn float(&mut self) -> f32 {
        self.word() as i32 as f32 / (1 << 30) as f32
    }
}

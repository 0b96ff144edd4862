//! Equal pieces of the shards' memory: who holds them, and which are kept for later requests.

use std::collections::{BTreeMap, HashMap};

use super::branch_points::Worth;
use super::prefix::PrefixId;

#[derive(Clone, Copy, Debug, Default)]
pub struct PoolSize {
    pub size: usize,
    /// Once this many pieces are idle, they are evicted before new memory is touched.
    pub max_idle: usize,
}

/// How many of a pool's pieces are in each condition.
pub struct Usage {
    pub held: usize,
    pub idle: usize,
    pub empty: usize,
}

/// A piece is held by requests, idle (computed, and kept in case its prefix comes again), or empty.
///
/// Idle pieces are evicted by GreedyDual (Young, 1994): a piece expires at the pool's age plus its
/// worth, and evicting it moves the age to that point. So a piece outlasts others in proportion to
/// its worth but not for ever, and among equals the least recently used goes first.
#[derive(Default)]
pub struct Pool {
    limits: PoolSize,
    /// Idle pieces beyond `max_idle` that the running requests have a use for.
    pub extra_idle: usize,
    /// The pieces that were ever handed out. They are the lowest, so the rest of the pool's memory
    /// stays untouched.
    touched: Vec<Piece>,
    /// Touched pieces that are empty again. The last is reused first, while it is still warm.
    emptied: Vec<u32>,
    idle: BTreeMap<Expiry, u32>,
    cached: HashMap<PrefixId, u32>,
    age: u64,
    num_releases: u64,
}

/// The age at which an idle piece expires, and then the number of its release.
type Expiry = (u64, u64);

#[derive(Default)]
struct Piece {
    num_holders: u32,
    prefix: Option<PrefixId>,
    worth: Worth,
    expiry: Expiry,
}

impl Pool {
    pub fn new(PoolSize { size, max_idle }: PoolSize) -> Self {
        let max_idle = max_idle.max(1);
        Self {
            limits: PoolSize { size, max_idle },
            ..Self::default()
        }
    }

    /// The pieces that no request holds, idle ones included.
    pub fn num_free(&self) -> usize {
        self.emptied.len() + self.idle.len() + self.limits.size - self.touched.len()
    }

    /// How many of the free pieces could be idle together.
    pub fn num_cacheable(&self) -> usize {
        self.num_free().min(self.max_idle())
    }

    pub fn usage(&self) -> Usage {
        Usage {
            held: self.limits.size - self.num_free(),
            idle: self.idle.len(),
            empty: self.num_free() - self.idle.len(),
        }
    }

    /// The pieces whose contents nobody may rely on any more.
    #[cfg(test)]
    pub fn emptied(&self) -> &[u32] {
        &self.emptied
    }

    pub fn contains(&self, prefix: PrefixId) -> bool {
        self.cached.contains_key(&prefix)
    }

    pub fn is_held(&self, prefix: PrefixId) -> bool {
        let number = self.cached.get(&prefix);
        number.is_some_and(|&number| self.touched[number as usize].num_holders > 0)
    }

    /// Returns a piece to write, and the prefix that lost it. There must be a free one.
    pub fn allocate(&mut self) -> (u32, Option<PrefixId>) {
        let number = if let Some(number) = self.emptied.pop() {
            number
        } else if self.touched.len() < self.limits.size && self.idle.len() < self.max_idle() {
            self.touched.push(Piece::default());
            self.touched.len() as u32 - 1
        } else {
            let ((age, _), number) = self.idle.pop_first().expect("there is a free piece");
            self.age = self.age.max(age);
            number
        };
        let piece = &mut self.touched[number as usize];
        (piece.num_holders, piece.worth) = (1, Worth::default());
        let evicted = piece.prefix.take();
        if let Some(prefix) = evicted {
            self.cached.remove(&prefix);
        }
        (number, evicted)
    }

    /// Adds a holder to the piece of a prefix that the pool contains.
    pub fn share(&mut self, prefix: PrefixId) -> u32 {
        let number = self.cached[&prefix];
        let piece = &mut self.touched[number as usize];
        if piece.num_holders == 0 {
            self.idle.remove(&piece.expiry);
        }
        piece.num_holders += 1;
        number
    }

    pub fn release(&mut self, number: u32) {
        let piece = &mut self.touched[number as usize];
        self.num_releases += 1;
        piece.expiry = (self.age + piece.worth as u64, self.num_releases);
        self.unpin(number);
    }

    /// A release that does not count as a use, so that the piece keeps its turn to be evicted.
    pub fn unpin(&mut self, number: u32) {
        let piece = &mut self.touched[number as usize];
        piece.num_holders -= 1;
        if piece.num_holders == 0 && piece.prefix.is_some() {
            self.idle.insert(piece.expiry, number);
        } else if piece.num_holders == 0 {
            self.emptied.push(number);
        }
    }

    /// Makes a held piece, which must have been computed, the one for `prefix`.
    ///
    /// A duplicate that is held stays. An idle one is replaced, or it could be evicted while this
    /// piece's holder adds longer prefixes, which would then be out of reach.
    pub fn cache(&mut self, prefix: PrefixId, number: u32) {
        if !self.is_held(prefix) {
            let worth = self.worth(prefix).unwrap_or_default();
            self.forget(prefix);
            self.cached.insert(prefix, number);
            let piece = &mut self.touched[number as usize];
            (piece.prefix, piece.worth) = (Some(prefix), worth);
        }
    }

    /// Takes `prefix` out of the cache. Its piece is empty as soon as no request holds it.
    pub fn forget(&mut self, prefix: PrefixId) {
        if self.contains(prefix) {
            let number = self.share(prefix);
            self.cached.remove(&prefix);
            self.touched[number as usize].prefix = None;
            self.release(number);
        }
    }

    pub fn worth(&self, prefix: PrefixId) -> Option<Worth> {
        let number = self.cached.get(&prefix);
        number.map(|&number| self.touched[number as usize].worth)
    }

    /// This counts as a use of the piece, if `prefix` has one.
    pub fn set_worth(&mut self, prefix: PrefixId, worth: Worth) {
        if self.contains(prefix) {
            let number = self.share(prefix);
            self.touched[number as usize].worth = worth;
            self.release(number);
        }
    }

    pub fn raise_worth(&mut self, prefix: PrefixId, worth: Worth) {
        self.set_worth(prefix, worth.max(self.worth(prefix).unwrap_or_default()));
    }

    fn max_idle(&self) -> usize {
        self.limits.max_idle.saturating_add(self.extra_idle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute(pool: &mut Pool, id: u64, worth: Worth) {
        let (number, _) = pool.allocate();
        pool.cache(PrefixId::Computed(id), number);
        pool.raise_worth(PrefixId::Computed(id), worth);
        pool.release(number);
    }

    #[test]
    fn a_piece_outlasts_others_in_proportion_to_its_worth() {
        let mut pool = Pool::new(PoolSize {
            size: 3,
            max_idle: 3,
        });
        compute(&mut pool, 0, Worth::PromptEnd);
        let outlasted = (1..100).take_while(|&id| {
            compute(&mut pool, id, Worth::Plain);
            pool.contains(PrefixId::Computed(0))
        });
        // The two other pieces take turns, and each turn ages the pool by one.
        assert_eq!(outlasted.count(), 2 * Worth::PromptEnd as usize);
    }

    #[test]
    fn idle_pieces_beyond_the_limit_touch_no_more_memory() {
        let mut pool = Pool::new(PoolSize {
            size: 100,
            max_idle: 3,
        });
        (0..50).for_each(|id| compute(&mut pool, id, Worth::Plain));
        assert_eq!(pool.touched.len(), 3);

        // Requests can still have every piece.
        let numbers =
            std::collections::HashSet::<u32>::from_iter((0..100).map(|_| pool.allocate().0));
        assert_eq!((numbers.len(), pool.num_free()), (100, 0));
    }
}

//! Pins threads to cores.

use std::io;

/// The logical processors on which a thread may run.
#[derive(Clone, Copy)]
pub struct Affinity(system::Set);

impl Affinity {
    pub fn new(processors: &[usize]) -> io::Result<Self> {
        system::set_of(processors).map(Self)
    }

    /// Confines the calling thread until the guard is dropped.
    ///
    /// An operator may narrow the process's mask while it runs. If that has taken these processors
    /// away, the thread stays where it is allowed.
    pub fn enter(&self) -> Option<Pinned> {
        let before = system::current().filter(|allowed| system::contains(allowed, &self.0))?;
        system::confine(&self.0).then(|| Pinned(before))
    }
}

/// Holds the mask that the thread gets back.
pub struct Pinned(system::Set);

impl Drop for Pinned {
    fn drop(&mut self) {
        system::confine(&self.0);
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::io;

    /// A `cpu_set_t`, which has a bit for each processor.
    pub type Set = [u64; 16];

    pub fn set_of(processors: &[usize]) -> io::Result<Set> {
        let mut set = Set::default();
        for processor in processors {
            let beyond = || io::Error::other(format!("cannot pin to processor {processor}"));
            *set.get_mut(processor / 64).ok_or_else(beyond)? |= 1 << (processor % 64);
        }
        Ok(set)
    }

    pub fn contains(whole: &Set, part: &Set) -> bool {
        whole.iter().zip(part).all(|(all, some)| some & !all == 0)
    }

    pub fn current() -> Option<Set> {
        let mut set = Set::default();
        // SAFETY: the call writes at most the given number of bytes, which `set` has.
        let status =
            unsafe { libc::sched_getaffinity(0, size_of::<Set>(), set.as_mut_ptr().cast()) };
        (status == 0).then_some(set)
    }

    pub fn confine(set: &Set) -> bool {
        // SAFETY: the call reads the given number of bytes, which `set` has.
        unsafe { libc::sched_setaffinity(0, size_of::<Set>(), set.as_ptr().cast()) == 0 }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io;

    #[derive(Clone, Copy)]
    pub enum Set {}

    pub fn set_of(_: &[usize]) -> io::Result<Set> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn contains(whole: &Set, _: &Set) -> bool {
        match *whole {}
    }

    pub fn current() -> Option<Set> {
        None
    }

    pub fn confine(set: &Set) -> bool {
        match *set {}
    }
}

//! Shares work between rayon's pool and the calling thread.
//!
//! A thread outside the pool that hands over all of its work goes to sleep, and waking it takes as long
//! as normalizing a megabyte. So on middling tensors it takes a share itself, and waits awake.

use std::sync::atomic::{AtomicBool, Ordering};

/// From here on, stealing work evens out more than the hand-over costs.
const POOLED_BYTES: usize = 32 << 20;
/// Some tens of microseconds.
const MOST_SPINS: usize = 4000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Threads {
    /// Any of the pool's that are free.
    Pool,
    /// This one, and others of the pool to make so many.
    Exactly(usize),
}

impl Threads {
    /// For tensors of this size together.
    pub fn sharing(bytes: usize) -> Self {
        match rayon::current_thread_index() {
            None if bytes < POOLED_BYTES => Self::Exactly(rayon::current_num_threads()),
            _ => Self::Pool,
        }
    }

    /// Whether halves of so many parts are too uneven for a thread each, and should each have all.
    pub fn would_idle(self, parts: usize) -> bool {
        self == Self::Exactly(2) && matches!(parts, 3 | 5)
    }

    pub fn join(self, first: impl FnOnce(Self) + Send, second: impl FnOnce(Self) + Send) {
        match self {
            Self::Pool => _ = rayon::join(|| first(self), || second(self)),
            Self::Exactly(..2) => {
                first(self);
                second(self);
            }
            Self::Exactly(count) => {
                let is_done = AtomicBool::new(false);
                rayon::in_place_scope(|scope| {
                    scope.spawn(|_| {
                        second(Self::Exactly(count / 2));
                        is_done.store(true, Ordering::Relaxed);
                    });
                    first(Self::Exactly(count - count / 2));
                    for _ in (0..MOST_SPINS).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                        std::hint::spin_loop();
                    }
                });
            }
        }
    }
}

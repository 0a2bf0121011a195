//! Working memory, which each thread keeps from one call to the next.

use std::cell::{Cell, RefCell};

use super::vector::LANES;

/// A thread keeps no buffer of more vectors than this.
const MOST_KEPT: usize = 4096;

/// One vector in a cache line of its own.
#[derive(Clone, Default)]
#[repr(C, align(64))]
pub(super) struct Line(pub Cell<[f32; LANES]>);

thread_local! {
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Buffer {
    lines: Vec<Line>,
    len: usize,
}

impl Buffer {
    /// Room for this many vectors, with whatever values were left there.
    #[inline]
    pub fn new(len: usize) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let mut lines = spare.ok().flatten().unwrap_or_default();
        if lines.len() < len {
            lines = vec![Line::default(); len];
        }
        Self { lines, len }
    }

    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::new(len);
        buffer.lines[..len].fill(Line::default());
        buffer
    }

    #[inline(always)]
    pub fn lines(&self) -> &[Line] {
        &self.lines[..self.len]
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if self.lines.len() <= MOST_KEPT {
            _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.lines)));
        }
    }
}

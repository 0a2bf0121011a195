//! Divides work in halves, on rayon or not, and joins the results in the same order either way.

use std::ops::Range;

/// Values for some consecutive indices. All others count as the default.
#[derive(Clone, Debug, Default)]
pub(super) struct Subarray<V> {
    pub first: usize,
    pub values: Vec<V>,
}

impl<V: Copy + Default> Subarray<V> {
    pub fn zeroed(indices: Range<usize>) -> Self {
        Self { first: indices.start, values: vec![V::default(); indices.len()] }
    }

    pub fn join(self, other: Self, combine: impl Fn(V, V) -> V) -> Self {
        if self.values.is_empty() || other.values.is_empty() {
            return if self.values.is_empty() { other } else { self };
        }
        let (mut low, high) = if self.first <= other.first { (self, other) } else { (other, self) };
        let start = high.first - low.first;
        low.values.resize(low.values.len().max(start + high.values.len()), V::default());
        for (low, high) in low.values[start..].iter_mut().zip(high.values) {
            *low = combine(*low, high);
        }
        low
    }
}

/// Runs `leaf` on each index with its share of some output, which `split` divides before an index.
pub(super) struct Tree<Split, Leaf, Join> {
    /// Ranges of at most this many indices stay on one thread.
    pub serial_len: usize,
    pub split: Split,
    pub leaf: Leaf,
    pub join: Join,
}

impl<Split: Sync, Leaf: Sync, Join: Sync> Tree<Split, Leaf, Join> {
    pub fn run<O: Send, R: Send>(&self, indices: Range<usize>, output: O) -> R
    where
        Split: Fn(O, usize) -> (O, O),
        Leaf: Fn(usize, O) -> R,
        Join: Fn(R, R) -> R,
    {
        if indices.len() == 1 {
            return (self.leaf)(indices.start, output);
        }
        let middle = indices.start.midpoint(indices.end);
        let (left, right) = (self.split)(output, middle);
        let left = || self.run(indices.start..middle, left);
        let right = || self.run(middle..indices.end, right);
        let (left, right) = if indices.len() <= self.serial_len {
            (left(), right())
        } else {
            rayon::join(left, right)
        };
        (self.join)(left, right)
    }
}

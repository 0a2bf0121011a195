//! Lays out the table: the one small buffer that holds all but the tensors.
//!
//! One buffer keeps kernels within four storage bindings. It is counted in 16-byte entries:
//!
//! ```text
//! host parameters | buffer parameters | parameter gradients | moments | sums | partials | mailbox
//! ```
//!
//! Moments and sums cover one cluster of pieces at a time, and partials one piece.

use crate::gpu::target::UNIT;
use crate::pass::OperandMap;
use crate::problem::Problem;
use crate::{Error, Lengths, Operand, Param, Result, Target};

#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    /// Where each parameter array, and the sums for each parameter gradient, start.
    pub arrays: OperandMap<usize>,
    /// Entries at the start that never change.
    pub constants: usize,
    pub moments_at: usize,
    pub sums_at: usize,
    pub partials_at: usize,
    /// Entries in all, without the mailbox.
    pub len: usize,
    /// Bytes that the cooperative kernel binds apart, as atomics.
    pub mailbox: std::ops::Range<usize>,
}

impl Table {
    pub fn empty() -> Self {
        Self { len: 1, ..Self::default() }
    }

    /// The most entries, leaving room to align a window on an array of the same size.
    pub fn capacity(target: &Target) -> usize {
        (target.binding_bytes() - target.alignment()) / UNIT
    }

    /// Places what does not depend on how the tensor is cut.
    pub fn new(problem: &Problem, target: &Target) -> Result<Self> {
        let mut table = Self::default();
        for on_host in [true, false] {
            for (operand, len) in Self::parameters(problem) {
                if problem.uses(operand) != on_host {
                    table.place(operand, len.div_ceil(4));
                }
            }
            if on_host {
                table.constants = table.len;
            }
        }
        let Problem { layer, .. } = problem;
        let wanted = problem.gradients();
        if wanted.scale {
            table.place(Operand::GradScale, problem.param_len(&layer.scale));
        }
        // One entry holds the sums for both gradients, if the two have one shape.
        let alike = problem.sample_stride(&layer.scale) == problem.sample_stride(&layer.bias);
        match table.arrays.get(Operand::GradScale) {
            _ if !wanted.bias => {}
            Some(&at) if alike => table.arrays.insert(Operand::GradBias, at),
            _ => table.place(Operand::GradBias, problem.param_len(&layer.bias)),
        }
        if table.len >= Self::capacity(target) {
            return Err(Error::TooLarge(
                "the parameters and their gradients do not fit one binding",
            ));
        }
        Ok(table)
    }

    /// The parameters that kernels read from the table, with their lengths in words.
    pub fn parameters(problem: &Problem) -> impl Iterator<Item = (Operand, usize)> {
        let params = problem.params().filter_map(|(operand, param)| {
            let is_uniform =
                matches!((operand, param), (Operand::Scale | Operand::Bias, Param::Scalar(_)));
            (!is_uniform && problem.pass != crate::Pass::Statistics)
                .then(|| (operand, problem.param_len(param)))
        });
        params.chain(problem.padding.map(|_| (Operand::Lengths, problem.geometry.size.samples)))
    }

    fn place(&mut self, operand: Operand, entries: usize) {
        self.arrays.insert(operand, self.len);
        self.len = self.len.saturating_add(entries);
    }

    /// Makes room for the records of a cluster.
    pub fn reserve_sets(&mut self, moments: usize, sums: usize) {
        self.moments_at = self.len;
        self.sums_at = self.moments_at + moments;
        self.partials_at = self.sums_at + sums;
        self.len = self.partials_at.max(1);
    }

    pub fn reserve_partials(&mut self, count: usize) {
        self.len = self.len.max(self.partials_at + count);
    }

    /// Where an array starts, in words.
    pub fn word_of(&self, operand: Operand) -> usize {
        self.arrays.get(operand).map_or(0, |entry| entry * 4)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.mailbox.end.max(self.len * UNIT)
    }

    /// The words of the entries that never change.
    pub fn constant_words(&self, problem: &Problem) -> Vec<u32> {
        let mut words = vec![0; self.constants * 4];
        for (operand, param) in problem.params().filter(|param| self.arrays.get(param.0).is_some())
        {
            let place = self.word_of(operand)..self.word_of(operand) + problem.param_len(param);
            match param {
                Param::Scalar(value) => words[place].fill(value.to_bits()),
                Param::Values(values) => words[place].copy_from_slice(bytemuck::cast_slice(values)),
                Param::Buffer(_) | Param::BufferPerSample(_) => {}
            }
        }
        if let (Some(Lengths::Values(lengths)), Some(at)) =
            (&problem.layer.lengths, self.arrays.get(Operand::Lengths))
        {
            words[at * 4..][..lengths.len()].copy_from_slice(lengths);
        }
        words
    }
}

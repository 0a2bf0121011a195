//! Turns a validated problem into dispatches. Nothing here touches a device.
//!
//! The tensor is cut into pieces that fit a binding. [`schedule`] orders the stages over those
//! pieces, [`tiling`] shares a piece among invocations, [`table`] lays out the one small buffer
//! that holds everything but the tensors, and [`step`] fills in each dispatch.

mod schedule;
mod step;
mod table;
#[cfg(test)]
mod tests;
mod tiling;
mod transfers;

pub(crate) use step::{Step, Window};
pub(crate) use table::Table;

use super::target::UNIT;
use crate::problem::Problem;
use crate::{Error, Layer, Operand, Pass, Result, Strategy, Target, TensorDesc};

/// Bounds the time and memory that planning takes.
const MAX_PIECES: usize = 1 << 14;

/// The dispatches for one pass of a layer over one tensor: plain data, made without a device.
///
/// ```
/// use gpunorm::{DType, Layer, Pass, Plan, Strategy, Target, TensorDesc};
///
/// let tensor = TensorDesc::nchw(DType::F16, [16, 256, 64, 64]);
/// let plan = Plan::new(&Layer::instance(), &tensor, Pass::Forward, &Target::default())?;
/// assert_eq!((plan.strategy(), plan.dispatches()), (Strategy::Fused, 1));
/// assert_eq!(plan.bytes_moved(), 2 * tensor.buffer_size());
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) problem: Problem,
    pub(crate) target: Target,
    pub(crate) table: Table,
    pub(crate) steps: Vec<Step>,
    /// Pieces that are reduced before the first of them is read again.
    pub(crate) cluster_len: usize,
}

impl Plan {
    /// Plans for any target. [`GpuNorm::plan`](crate::GpuNorm::plan) does so for its own device.
    ///
    /// # Errors
    /// Whatever is wrong with the descriptions, [`Error::Limits`], or [`Error::TooLarge`].
    pub fn new(layer: &Layer, tensor: &TensorDesc, pass: Pass, target: &Target) -> Result<Self> {
        Self::in_pieces(Problem::new(layer, tensor, pass)?, target, usize::MAX)
    }

    /// Plans with at most `piece_bytes` of each tensor, and of per-piece scratch, in a dispatch.
    pub(crate) fn in_pieces(problem: Problem, target: &Target, piece_bytes: usize) -> Result<Self> {
        target.check_minimum()?;
        let (table, steps, cluster_len) = if problem.geometry.size.len() == 0 {
            (Table::empty(), transfers::zero_results(&problem, target)?, 1)
        } else {
            Self::search(&problem, target, piece_bytes)?
        };
        Ok(Self { problem, target: target.clone(), table, steps, cluster_len })
    }

    /// Halves the pieces until their windows and their scratch fit.
    fn search(
        problem: &Problem,
        target: &Target,
        piece_bytes: usize,
    ) -> Result<(Table, Vec<Step>, usize)> {
        let fixed = Table::new(problem, target)?;
        let size = problem.dtype.size();
        let whole = problem.geometry.size.len();
        // The window of a later piece starts at an aligned offset before it.
        let slack =
            if whole * size <= target.binding_bytes() { 0 } else { target.alignment() + UNIT };
        let mut limit = whole.min((target.binding_bytes() - slack).min(piece_bytes) / size);
        while limit > 0 {
            let cut = problem.geometry.cut(limit);
            if cut.pieces() > MAX_PIECES {
                break;
            }
            if let Some((table, steps)) =
                schedule::schedule(problem, target, fixed.clone(), &cut, piece_bytes)
            {
                let reads_twice = !problem.frozen()
                    && !matches!(problem.pass, Pass::Statistics | Pass::Normalize);
                return Ok((table, steps, if reads_twice { cut.cluster_len() } else { 1 }));
            }
            limit /= 2;
        }
        Err(Error::TooLarge(
            "the tensor does not fit 16384 bindings, or its statistics do not fit one",
        ))
    }

    /// What will run: never [`Strategy::Auto`], and [`Strategy::Split`] if a forced strategy cannot
    /// serve the shape. Passes that do not reduce and normalize together count as split.
    pub fn strategy(&self) -> Strategy {
        self.steps.iter().find_map(Step::strategy).unwrap_or(Strategy::Split)
    }

    /// How many dispatches [`Bound::record`](crate::Bound::record) records, leaving out the tiny
    /// ones that copy parameters and statistics to and from the scratch.
    pub fn dispatches(&self) -> usize {
        self.steps.iter().filter(|step| !step.kernel.stage.is_transfer()).count()
    }

    /// How many bytes of the tensors are read and written. A copy moves two tensors' worth.
    pub fn bytes_moved(&self) -> u64 {
        self.steps.iter().map(|step| step.bytes_moved as u64).sum()
    }

    /// How many bytes a buffer given to [`Buffers::scratch`](crate::Buffers::scratch) needs.
    pub fn scratch_size(&self) -> u64 {
        self.table.scratch_bytes() as u64
    }

    /// The step that copies host parameters into scratch that the caller shares among layers. Its
    /// one window, on [`Operand::Scratch`], stands for the buffer that holds them.
    pub(crate) fn constants_step(&self) -> Option<Step> {
        let words = self.table.constants * 4;
        (words > 0).then(|| {
            transfers::gather(
                &self.target,
                &[transfers::Array::words(Operand::Scratch, 0..words, 0)],
            )
        })
    }
}

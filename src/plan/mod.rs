//! Turns a validated problem into dispatches. Nothing here touches a device.
//!
//! The tensor is cut into pieces that fit a binding. [`schedule`] orders the stages over those
//! pieces, [`tiling`] shares a piece among invocations as a [`Tuning`] advises and [`limits`] allows,
//! and [`step`] makes a kernel and its uniform block of that. [`program`] declares the bindings to suit
//! the buffers, and [`link`] writes the WGSL.

mod addressing;
mod aliasing;
mod choice;
mod kernel;
mod limits;
mod link;
mod memory;
mod operands;
mod program;
mod schedule;
mod staging;
mod step;
mod target;
#[cfg(test)]
mod tests;
mod tiling;
mod totals;
mod tuning;
mod uniform;

pub use aliasing::Aliasing;
pub use choice::Choice;
pub(crate) use memory::{Array, VECTOR_BYTES, Window, is_bound_as_chunk};
pub use program::{Binding, Dispatch, Shader};
pub(crate) use program::{buffer_type, overwrites_input};
pub(crate) use step::Step;
pub(crate) use target::subgroup_feature;
pub use target::{Strategy, Target};
pub use tuning::Tuning;

use std::sync::Arc;

use self::memory::{Constants, Location};
use self::schedule::Schedule;
use crate::Access;
use crate::problem::Problem;
use crate::{Error, Layer, Operand, OperandDesc, Pass, Result, TensorDesc};

/// Bounds the time and memory that planning takes.
const MAX_PIECES: usize = 1 << 14;

/// The dispatches for one pass of a layer over one tensor: plain data, made without a device.
/// [`program`](Self::program) gives them in full.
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
    pub(crate) target: Arc<Target>,
    pub(crate) steps: Vec<Step>,
    /// What runs instead if the output overwrites the input, which a cooperating workgroup may read
    /// at any time.
    pub(crate) in_place: Option<Box<Self>>,
    scratch_bytes: usize,
    /// Pieces that are reduced before the first of them is read again.
    pub(crate) cluster_len: usize,
}

impl Plan {
    /// Plans for any target. [`GpuNorm::plan`](crate::GpuNorm::plan) does so for its own device.
    ///
    /// # Errors
    /// Whatever is wrong with the descriptions, [`Error::Limits`], or [`Error::TooLarge`].
    pub fn new(layer: &Layer, tensor: &TensorDesc, pass: Pass, target: &Target) -> Result<Self> {
        Self::on(layer, tensor, pass, &target.checked()?)
    }

    /// The same for a target that is [`checked`](Target::checked).
    pub(crate) fn on(
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        target: &Arc<Target>,
    ) -> Result<Self> {
        Self::in_pieces(Problem::new(layer, tensor, pass)?, target, usize::MAX)
    }

    fn empty(problem: Problem, target: &Arc<Target>) -> Self {
        Self {
            target: target.clone(),
            problem,
            steps: Vec::new(),
            in_place: None,
            scratch_bytes: 0,
            cluster_len: 1,
        }
    }

    /// Joins `len` records to running ones: by a `weight`, or else by merging them.
    pub(crate) fn blend(len: usize, weight: Option<f32>, target: &Arc<Target>) -> Result<Self> {
        if len > target.binding_bytes() / VECTOR_BYTES {
            return Err(Error::TooLarge("the statistics do not fit one binding"));
        }
        let mut plan = Self::empty(Problem::of_records(len)?, target);
        plan.steps.extend(
            (len > 0).then(|| operands::blend(&plan.problem, weight, target).finish(target)),
        );
        Ok(plan)
    }

    /// Plans with at most `piece_bytes` of each tensor, and of per-piece scratch, in a dispatch.
    pub(crate) fn in_pieces(
        problem: Problem,
        target: &Arc<Target>,
        piece_bytes: usize,
    ) -> Result<Self> {
        let mut plan = Self::empty(problem, target);
        if Constants(&plan.problem.layer).bytes() > target.binding_bytes() {
            return Err(Error::TooLarge(
                "the values that the layer holds do not fit one binding; declare them as `Param::Buffer`, which can be larger",
            ));
        }
        if plan.problem.geometry.size.len() == 0 {
            plan.steps = plan.zero_results()?;
        } else {
            (plan.steps, plan.scratch_bytes, plan.cluster_len) = plan.search(piece_bytes)?;
        }
        if plan.steps.iter().any(|step| step.strategy() == Some(Strategy::Cooperative)) {
            let alone = Arc::new(Target { cooperates: false, ..Target::clone(target) });
            let in_place = Self::in_pieces(plan.problem.clone(), &alone, piece_bytes)?;
            plan.scratch_bytes = plan.scratch_bytes.max(in_place.scratch_bytes);
            plan.in_place = Some(Box::new(in_place));
        }
        Ok(plan)
    }

    /// An empty tensor has empty statistics and zero gradients.
    fn zero_results(&self) -> Result<Vec<Step>> {
        let Self { problem, target, .. } = self;
        if problem.needs.values().any(|desc| desc.bytes() > target.binding_bytes()) {
            return Err(Error::TooLarge(
                "the statistics and parameters of an empty tensor must each fit one binding",
            ));
        }
        let results = problem
            .needs
            .values()
            .filter(|desc| desc.access == Access::Write && desc.view.extent > 0);
        let zeros = results.map(|desc| {
            operands::copy(None, Location::whole(desc, target), desc.view.extent, target)
        });
        // An empty shard still follows the statistics of its batch.
        let sets = 0..problem.geometry.sets();
        let statistics = (problem.pass == Pass::NormalizeWithRunning && !sets.is_empty())
            .then(|| Location::whole(problem.need(Operand::Statistics), target));
        let update = statistics
            .and_then(|statistics| operands::update_running(problem, target, &sets, &statistics));
        Ok(zeros.chain(update).map(|builder| builder.finish(target)).collect())
    }

    /// Halves the pieces until their windows and their scratch fit.
    fn search(&self, piece_bytes: usize) -> Result<(Vec<Step>, usize, usize)> {
        let Self { problem, target, .. } = self;
        let in_buffers = problem.tensors().filter(|desc| desc.texture_format().is_none());
        let size = in_buffers.map(OperandDesc::element_size).max().unwrap_or(0);
        let whole = problem.geometry.size.len();
        // The window of a later piece starts at an aligned offset before it.
        let slack = if whole * size <= target.binding_bytes() {
            0
        } else {
            target.alignment() + VECTOR_BYTES
        };
        let most = (target.binding_bytes() - slack).min(piece_bytes).checked_div(size);
        let mut limit = whole.min(most.unwrap_or(whole));
        // A pixel is never parted.
        while limit >= problem.image_width.map_or(1, |_| problem.geometry.size.width()) {
            let cut = problem.geometry.cut(limit);
            if cut.pieces() > MAX_PIECES {
                break;
            }
            if let Ok((steps, scratch_bytes)) = Schedule::run(problem, target, &cut, piece_bytes) {
                let reads_twice = (problem.computes_moments() || problem.computes_sums())
                    && !matches!(problem.pass, Pass::Statistics | Pass::GradientSums(_));
                return Ok((steps, scratch_bytes, if reads_twice { cut.cluster_len() } else { 1 }));
            }
            limit /= 2;
        }
        Err(Error::TooLarge(
            "no cut of the tensor into 16384 pieces lets each fit a binding, with its statistics and sums; \
             run it in parts, or request a larger `max_storage_buffer_binding_size`",
        ))
    }

    /// What will run: never [`Strategy::Auto`], and [`Strategy::Split`] if a forced strategy cannot
    /// serve the shape. Passes that do not reduce and normalize together count as split.
    pub fn strategy(&self) -> Strategy {
        self.steps.iter().find_map(Step::strategy).unwrap_or(Strategy::Split)
    }

    /// The plan that runs if the output overwrites the input. It is this one, unless that is
    /// cooperative.
    pub fn in_place(&self) -> &Self {
        self.in_place.as_deref().unwrap_or(self)
    }

    /// The strategy that was asked for, and the tuning.
    pub fn choice(&self) -> Choice {
        self.target.choice()
    }

    /// How many dispatches [`Bound::record`](crate::Bound::record) records. Bound in place, those of
    /// [`in_place`](Self::in_place) run.
    pub fn dispatches(&self) -> usize {
        self.steps.len()
    }

    /// How many bytes of the tensors all dispatches read and write. A copy moves two tensors' worth.
    /// Parameters, statistics and partial sums are not tensors; [`program`](Self::program) has their
    /// bindings.
    pub fn bytes_moved(&self) -> u64 {
        self.steps.iter().map(|step| step.bytes_moved as u64).sum()
    }

    /// The arrays that the caller must give.
    pub fn operands(&self) -> impl Iterator<Item = &OperandDesc> {
        self.problem.needs.values()
    }

    /// The contents of [`Operand::Constants`]: the parameters that the layer holds.
    pub fn constants(&self) -> Vec<u8> {
        Constants(&self.problem.layer).contents()
    }

    /// How many bytes to allocate for an operand, strides included, or `None` if the pass does not
    /// use it or it is a texture. It is rounded up to 16, so that every kernel can load whole vectors.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let half = TensorDesc::nhwc(DType::F16, [1, 8, 8, 32]).output_strides(32, [4096, 512, 64, 1]);
    /// let plan = Plan::new(&Layer::instance(), &half, Pass::Forward, &Target::default())?;
    /// assert_eq!(plan.buffer_size(Operand::Input), Some(4096));
    /// assert_eq!(plan.buffer_size(Operand::Output), Some(8192));
    /// assert_eq!(plan.buffer_size(Operand::Statistics), None);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn buffer_size(&self, operand: Operand) -> Option<u64> {
        let is_used =
            self.problem.needs.get(operand).is_some_and(|desc| desc.texture_format().is_none())
                || matches!(operand, Operand::Scratch | Operand::Constants);
        is_used.then(|| self.bytes_of(operand).max(1).next_multiple_of(VECTOR_BYTES) as u64)
    }

    /// How many bytes a buffer given to [`Buffers::scratch`](crate::Buffers::scratch) needs.
    pub fn scratch_size(&self) -> u64 {
        self.scratch_bytes.max(VECTOR_BYTES) as u64
    }

    /// The least size of an operand that the pass uses, in whole words.
    pub(crate) fn bytes_of(&self, operand: Operand) -> usize {
        match operand {
            Operand::Constants => Constants(&self.problem.layer).bytes(),
            Operand::Scratch => self.scratch_bytes,
            _ => self.problem.need(operand).bytes().next_multiple_of(4),
        }
    }
}

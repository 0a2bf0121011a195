//! One dispatch, and how it sees its piece of the tensor.

use std::ops::Range;

use super::Table;
use crate::geometry::{Piece, Scope};
use crate::gpu::job::{self, Job, port};
use crate::gpu::shader::{Kernel, Stage, Switches, activation_code};
use crate::gpu::target::{GRID_SIDE, UNIT};
use crate::problem::Problem;
use crate::tensor::View;
use crate::{DType, Operand, Param, Strategy, Target};

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub kernel: Kernel,
    pub switches: Switches,
    pub job: Job,
    pub ports: [Option<Window>; port::COUNT],
    pub writes_table: bool,
    pub bytes_moved: usize,
}

/// The part of an operand that a dispatch binds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub operand: Operand,
    pub elements: Range<usize>,
    /// From an aligned offset to the last element's last byte.
    pub bytes: Range<usize>,
}

impl Window {
    pub fn new(
        operand: Operand,
        view: &View,
        size: usize,
        elements: Range<usize>,
        target: &Target,
    ) -> Self {
        let start = view.address(elements.start) * size / target.alignment() * target.alignment();
        Self { operand, bytes: start..(view.address(elements.end - 1) + 1) * size, elements }
    }
}

impl Step {
    /// A step with no tensor.
    pub fn new(stage: Stage, target: &Target) -> Self {
        let kernel = Kernel {
            stage,
            dtype: DType::F32,
            backward: false,
            by_words: stage.is_transfer(),
            subgroups: false,
            workgroup: target.workgroup() as u32,
            held: 4,
        };
        Self {
            kernel,
            switches: Switches { centred: true, ..Switches::default() },
            job: Job::default(),
            ports: Default::default(),
            writes_table: true,
            bytes_moved: 0,
        }
    }

    /// Sizes the grid for this many invocations.
    pub fn spread(mut self, invocations: usize) -> Self {
        let workgroups = invocations.div_ceil(self.kernel.workgroup as usize) as u32;
        self.job.tiling.workgroups = workgroups;
        self.job.tiling.grid_width = workgroups.div_ceil(workgroups.div_ceil(GRID_SIDE));
        self
    }

    /// Whether the scale and the bias start on a table entry in every sample.
    pub fn has_aligned_parameters(&self) -> bool {
        let Job { scale, bias, .. } = self.job;
        (scale.at | scale.per_sample | bias.at | bias.per_sample) % 4 == 0
    }

    pub fn strategy(&self) -> Option<Strategy> {
        match self.kernel.stage {
            Stage::FusedRows | Stage::FusedColumns => Some(Strategy::Fused),
            Stage::Cooperative => Some(Strategy::Cooperative),
            _ => None,
        }
    }

    pub fn windows(&self) -> impl Iterator<Item = (usize, &Window)> {
        self.ports.iter().enumerate().filter_map(|(port, window)| Some((port, window.as_ref()?)))
    }
}

/// A piece, with all that is needed to make its steps.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub problem: &'a Problem,
    pub target: &'a Target,
    pub piece: Piece,
    /// The piece's first set, counted from the first of its cluster.
    pub first_set: usize,
}

impl Place<'_> {
    /// Elements in a unit.
    pub fn lanes(&self) -> usize {
        UNIT / self.problem.dtype.size()
    }

    /// Lanes of the first unit that come before the piece.
    pub fn lead(&self) -> usize {
        self.piece.elements().start % self.lanes()
    }

    pub fn units(&self) -> usize {
        (self.lead() + self.piece.size.len()).div_ceil(self.lanes())
    }

    /// Whether runs of this length, laid end to end from the piece's start, split any unit.
    pub fn splits_units(&self, run: usize) -> bool {
        self.lead() != 0 || !run.is_multiple_of(self.lanes())
    }

    /// A step over the piece, with these operands at these ports.
    pub fn step(&self, stage: Stage, table: &Table, operands: &[(usize, Operand)]) -> Step {
        let Self { problem, target, piece, .. } = *self;
        let mut step = Step::new(stage, target);
        step.kernel.dtype = problem.dtype;
        step.kernel.backward = problem.is_backward();
        step.job = self.job(table);
        step.switches.centred = problem.centred();
        step.switches.lengths = problem.padding.is_some();
        let reduces = matches!(stage, Stage::ReduceRows | Stage::ReduceColumns);
        // Moments ignore the rest of the layer, so leaving it out lets layers share pipelines.
        if problem.is_backward() || !reduces {
            step.switches.frozen = problem.frozen();
            step.switches.scale_array = table.arrays.get(Operand::Scale).is_some();
            step.switches.bias_array = table.arrays.get(Operand::Bias).is_some();
            step.switches.row_sets = piece.whole.scope == Scope::Row;
            step.switches.activation = activation_code(problem.layer.activation).0;
        }
        step.writes_table = reduces;
        step.kernel.subgroups = target.subgroups
            && !matches!(stage, Stage::Normalize | Stage::Seams | Stage::CopyGradient);
        for &(port, operand) in operands {
            let (view, size) = (&problem.need(operand).view, problem.dtype.size());
            let window = Window::new(operand, view, size, piece.elements(), target);
            step.job.ports[port] = self.addressing(view, window.bytes.start / size);
            step.ports[port] = Some(window);
            step.kernel.by_words |= !view.keeps_vectors(self.lanes());
            step.switches.strided |= view.has_gaps();
            step.bytes_moved += if stage == Stage::Seams { 0 } else { piece.size.len() * size };
        }
        step
    }

    // The casts may wrap: the kernel's sums wrap too, and come out inside the window.
    fn addressing(&self, view: &View, window_start: usize) -> job::Addressing {
        let first = self.piece.elements().start - self.lead();
        let origin = view.offset + if view.has_gaps() { 0 } else { first };
        let mut addressing = job::Addressing {
            base: origin.wrapping_sub(window_start) as u32,
            rank: view.axes.len().max(1) as u32,
            ..Default::default()
        };
        addressing.axes[0] = job::Axis { size: u32::MAX, stride: 1, ..Default::default() };
        for (slot, (axis, start)) in addressing.axes.iter_mut().zip(view.coordinates(first)) {
            (slot.size, slot.stride, slot.start) =
                (axis.size as u32, axis.stride as u32, start as u32);
        }
        addressing
    }

    fn job(&self, table: &Table) -> Job {
        let Self { problem, piece, first_set, .. } = *self;
        let Piece { origin, size, .. } = piece;
        let (_, activation_low, activation_high) = activation_code(problem.layer.activation);
        let shift_samples = self.lead().div_ceil(size.sample_len());
        let (per_sample, per_row) = piece.whole.set_strides();
        let first_channel = |operand| table.word_of(operand) + piece.first_channel();
        let parameter = |operand, param: &Param| match *param {
            Param::Scalar(value) => job::Parameter { value, ..Default::default() },
            _ => job::Parameter {
                at: (first_channel(operand) + origin.samples * problem.sample_stride(param)) as u32,
                per_sample: problem.sample_stride(param) as u32,
                ..Default::default()
            },
        };
        Job {
            eps: problem.layer.eps,
            activation_low,
            activation_high,
            piece: job::Piece {
                lead: self.lead() as u32,
                end: (self.lead() + size.len()) as u32,
                shift: (shift_samples * size.sample_len() - self.lead()) as u32,
                shift_samples: shift_samples as u32,
                samples: size.samples as u32,
                outer: size.outer as u32,
                channels: size.channels() as u32,
                inner: size.inner as u32,
            },
            sets: job::Sets {
                group: size.group as u32,
                per_sample: per_sample as u32,
                per_row: per_row as u32,
                moments_at: (table.moments_at + first_set) as u32,
                sums_at: (table.sums_at + first_set) as u32,
                mean_at: first_channel(Operand::Mean) as u32,
                var_at: first_channel(Operand::Var) as u32,
                unused: 0,
            },
            scale: parameter(Operand::Scale, &problem.layer.scale),
            bias: parameter(Operand::Bias, &problem.layer.bias),
            lengths: problem.padding.map_or_else(Default::default, |padding| job::Lengths {
                at: (table.word_of(Operand::Lengths) + origin.samples) as u32,
                positions: padding.positions as u32,
                first_position: (origin.outer + origin.inner) as u32,
                along_outer: padding.along_outer.into(),
            }),
            tiling: job::Tiling { partials_at: table.partials_at as u32, ..Default::default() },
            ..Job::default()
        }
    }
}

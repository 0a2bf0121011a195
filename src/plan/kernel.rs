//! What a shader is compiled for. Sizes are not here but in the uniform block, so that many tensors
//! share a kernel.

use crate::pixels::Pixels;
use crate::{Activation, DType};

/// A file in `shaders/`, and its entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    ComputeMeanVar,
    Merge,
    Normalize,
    FusedRows,
    FusedColumns,
    Cooperative,
    UpdateRunning,
    Blend,
    Copy,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::ComputeMeanVar => "compute_mean_var",
            Self::Merge => "merge",
            Self::Normalize => "normalize",
            Self::FusedRows => "fused_rows",
            Self::FusedColumns => "fused_columns",
            Self::Cooperative => "cooperative",
            Self::UpdateRunning => "update_running",
            Self::Blend => "blend",
            Self::Copy => "copy",
        }
    }
}

/// An enum whose variants have a name in the shaders.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident $name:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $type { $($variant),* }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

named! {
    /// What an array is to a kernel. The kernels' `@binding` numbers follow this order.
    Role {
        Input "input", Residual "residual", GradOutput "grad_output", Output "output",
        GradInput "grad_input", GradResidual "grad_residual", Scale "scale", Bias "bias",
        Mean "mean", Variance "variance", Lengths "lengths", Statistics "statistics", Sums "sums",
        GradScale "grad_scale", GradBias "grad_bias", Partials "partials",
        PartialScale "partial_scale", PartialBias "partial_bias", RunningMean "running_mean",
        RunningVariance "running_variance", Mailbox "mailbox", Source "source",
        Destination "destination", Position "position", Addend "addend", Sum "sum", GradSum "grad_sum",
        GradAddend "grad_addend", BroadcastAddend "broadcast_addend",
    }
}

impl Role {
    /// The uniform block has binding 0.
    pub fn binding(self) -> u32 {
        self as u32 + 1
    }
}

named! {
    /// What `@if` tests. `shaders/parts/variant.wesl` and the kernels explain them.
    Flag {
        Backward "backward", Centred "centred", Frozen "frozen", TinyEps "tiny_eps", Folds "folds",
        Narrows "narrows", Repacks "repacks", RegroupsSums "regroups_sums",
        SeveralRuns "several_runs", StoresEdges "stores_edges", ColumnSums "column_sums",
        EdgesOnly "edges_only", Groups "groups", OwnsWords "owns_words",
        Accumulates "accumulates", Unbiased "unbiased",
        L2 "l2", OffsetsScale "offsets_scale", SumsParameters "sums_parameters",
        SumsGradInput "sums_grad_input", Pixels "pixels", Smooths "smooths",
        Relu "relu", LeakyRelu "leaky_relu", Clamp "clamp", Silu "silu", Gelu "gelu",
        GeluTanh "gelu_tanh",
    }
}

impl Flag {
    pub fn of(activation: Activation) -> Option<Self> {
        match activation {
            Activation::Identity => None,
            Activation::Relu => Some(Self::Relu),
            Activation::LeakyRelu(_) => Some(Self::LeakyRelu),
            Activation::Clamp(..) => Some(Self::Clamp),
            Activation::Silu => Some(Self::Silu),
            Activation::Gelu => Some(Self::Gelu),
            Activation::GeluTanh => Some(Self::GeluTanh),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Flags(u32);

impl Flags {
    #[must_use]
    pub fn with(self, flag: Flag, is_set: bool) -> Self {
        Self(self.0 | u32::from(is_set) << flag as u32)
    }

    pub fn has(self, flag: Flag) -> bool {
        self.0 >> flag as u32 & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = Flag> {
        Flag::ALL.iter().copied().filter(move |&flag| self.has(flag))
    }
}

impl std::fmt::Debug for Flags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// How invocations share the work. `shaders/parts/variant.wesl` and `walk.wesl` explain the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub columns: bool,
    pub lanes: usize,
    pub ragged: bool,
    pub workgroup: usize,
    pub team: usize,
    pub slots: usize,
    pub full_slots: usize,
}

impl Shape {
    /// An invocation for each element.
    pub fn single(workgroup: usize) -> Self {
        Self {
            columns: false,
            lanes: 1,
            ragged: false,
            workgroup,
            team: 1,
            slots: 1,
            full_slots: 0,
        }
    }

    /// How far apart the numbers of a team's members are.
    pub fn spacing(self) -> usize {
        if self.columns { self.workgroup / self.team } else { 1 }
    }

    pub fn quad_lanes(self) -> usize {
        self.lanes.min(4)
    }
}

/// How an array stores each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Float(DType),
    /// Moments or gradient sums: four words.
    Record,
}

impl Format {
    pub const WORD: Self = Self::Float(DType::F32);

    pub fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Record => 16,
        }
    }
}

/// How an operand's elements lie across a vector. `shaders/parts/operand.wesl` explains the first five, and
/// `pixels.wesl` the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spread {
    Scalar,
    Splat,
    Dense,
    Contiguous,
    Gather,
    Pixel,
    Channels,
    Interleaved,
    Planar,
}

impl Spread {
    pub fn is_of_pixels(self) -> bool {
        matches!(self, Self::Pixel | Self::Channels) || self.is_bundled()
    }

    pub fn is_bundled(self) -> bool {
        matches!(self, Self::Interleaved | Self::Planar)
    }
}

/// Mirrors `TermUse` in `shaders/parts/operand.wesl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TermUse {
    pub index: u8,
    pub coordinate: u8,
    pub divides: bool,
    pub wraps: bool,
    pub scales: bool,
}

/// How a kernel reaches one operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OperandUse {
    pub role: Role,
    pub format: Format,
    pub spread: Spread,
    pub pixels: Option<Pixels>,
    pub terms: Vec<TermUse>,
    /// Bytes in one load or store.
    pub width: usize,
    pub starts_at_zero: bool,
    /// It differs between the vectors of one invocation.
    pub varies: bool,
    pub written: bool,
    /// Two invocations may write one word.
    pub atomic: bool,
}

impl OperandUse {
    pub fn is_texture(&self) -> bool {
        self.pixels.is_some_and(|pixels| pixels.is_texture)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub stage: Stage,
    pub shape: Shape,
    pub flags: Flags,
    /// Steps of a team's sum that are shuffles within a subgroup.
    pub shuffles: u32,
    pub operands: Vec<OperandUse>,
}

impl Kernel {
    /// Whether it counts the elements that it sums, because some may be left out.
    pub fn has_masks(&self) -> bool {
        self.flags.has(Flag::Pixels)
            || self.operands.iter().any(|access| access.role == Role::Lengths)
    }
}

//! The choices of speed that differ between classes of device.

/// How work is shared out on one class of device. Any values give right results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Tuning {
    /// Invocations in a workgroup, unless a fused kernel needs more.
    pub workgroup: usize,
    pub largest_workgroup: usize,
    /// The most invocations that share one sum in a kernel that streams.
    pub streaming_team: usize,
    /// Invocations that should load neighbouring vectors.
    pub side_by_side: usize,
    /// Bytes that a team should load at once, because memory delivers no fewer.
    pub sector: usize,
    /// Invocations that keep the device busy. Beyond this, each gets more to do.
    pub full_grid: usize,
    /// The most batches that an invocation of the normalize pass takes.
    pub rounds: usize,
    /// Elements that an invocation of `compute_mean_var` loads at once.
    pub streamed_elements: usize,
    /// Vectors that an invocation of a fused kernel holds, if the workgroup can grow to allow that.
    pub slots: usize,
    /// What it may hold before registers spill, counting one for each element and each address.
    pub registers: usize,
    /// `Auto` fuses if that makes this many workgroups,
    pub fused_grid: usize,
    /// or if each has at most this many bytes.
    pub small_share: usize,
    /// `Auto` fuses only sets that a team of at most this size holds.
    pub fused_team: usize,
    /// Up to this many columns, one invocation takes them all rather than write halves of words by
    /// atomics.
    pub columns_in_turn: usize,
    /// Whether enough workgroups run at once for them to cooperate.
    pub cooperates: bool,
    /// Looks at the mailbox before a cooperating workgroup stops waiting.
    pub patience: usize,
}

impl Tuning {
    pub const DISCRETE: Self = Self {
        workgroup: 256,
        largest_workgroup: 512,
        streaming_team: 256,
        side_by_side: 32,
        sector: 32,
        full_grid: 1 << 17,
        rounds: 16,
        streamed_elements: 64,
        slots: 8,
        registers: 320,
        fused_grid: 128,
        small_share: 32 << 10,
        fused_team: 512,
        columns_in_turn: 0,
        cooperates: true,
        patience: 4096,
    };

    /// Intel's have the fewest registers, and fewer still for each invocation of a large workgroup.
    pub const INTEGRATED: Self = Self {
        largest_workgroup: 256,
        streamed_elements: 32,
        registers: 68,
        fused_grid: 32,
        ..Self::DISCRETE
    };

    /// Mali has half the registers of Intel's.
    pub const MOBILE: Self =
        Self { slots: 4, streamed_elements: 16, registers: 36, ..Self::INTEGRATED };

    /// A CPU runs eight invocations at a time to their end, or to a barrier, which is dear.
    pub const SOFTWARE: Self = Self {
        workgroup: 64,
        largest_workgroup: 64,
        streaming_team: 8,
        side_by_side: 8,
        sector: 0,
        slots: 32,
        registers: 160,
        full_grid: 1 << 9,
        rounds: 64,
        streamed_elements: 64,
        fused_grid: 1,
        fused_team: 8,
        columns_in_turn: 32,
        cooperates: false,
        ..Self::INTEGRATED
    };

    /// An adapter that does not say what it is, as in a browser, counts as integrated.
    pub(super) fn of(info: &wgpu::AdapterInfo) -> Self {
        // Imagination, Arm, Broadcom and Qualcomm.
        const MOBILE_VENDORS: [u32; 4] = [0x1010, 0x13b5, 0x14e4, 0x5143];
        match info.device_type {
            wgpu::DeviceType::DiscreteGpu => Self::DISCRETE,
            wgpu::DeviceType::Cpu => Self::SOFTWARE,
            _ if MOBILE_VENDORS.contains(&info.vendor) => Self::MOBILE,
            _ => Self::INTEGRATED,
        }
    }
}

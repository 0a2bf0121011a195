//! Every choice that affects only speed.

macro_rules! tuning {
    ($($(#[$doc:meta])* $name:ident: $least:literal..=$most:expr, $rounded:ident;)*) => {
        /// How work is shared out on a device. Start from a preset, or let
        /// [`GpuNorm::tune`](crate::GpuNorm::tune) measure.
        ///
        /// Any values give right results: each is first brought into the range that the kernels can
        /// take. Fields may come and go between releases.
        ///
        /// ```
        /// # use gpunorm::*;
        /// let tuning = Tuning { workgroup: 128, ..Tuning::INTEGRATED };
        /// let gpu = GpuNorm::new()?.with_choice(Choice { strategy: Strategy::Split, tuning });
        /// # Ok::<(), Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Tuning {
            $($(#[$doc])* pub $name: usize),*
        }

        impl Tuning {
            /// Each field with its name.
            pub fn fields(&mut self) -> impl Iterator<Item = (&'static str, &mut usize)> {
                [$((stringify!($name), &mut self.$name)),*].into_iter()
            }

            pub(super) fn in_range(self) -> Self {
                Self { $($name: $rounded(self.$name.clamp($least, $most))),* }
            }
        }
    };
}

fn any(value: usize) -> usize {
    value
}

fn power_of_two(value: usize) -> usize {
    1 << value.ilog2()
}

tuning! {
    /// Invocations in a workgroup, unless a fused kernel needs more.
    workgroup: 64..=1024, power_of_two;
    /// Invocations that keep the device busy. Beyond this, each gets more to do.
    full_grid: 8..=1 << 24, any;
    /// Bytes in a cache line.
    line: 16..=512, power_of_two;
    /// Bytes that a team should load at once, because memory delivers no fewer.
    sector: 0..=256, any;
    /// Invocations that should load neighbouring vectors.
    side_by_side: 1..=256, power_of_two;
    /// From this many narrow vectors in a run, wide ones repay the work on its edges.
    long_run: 16..=1 << 20, any;
    /// Batch norm treats shorter planes as columns, and walks across the batch.
    short_plane: 16..=1024, any;

    /// Split: the most invocations that share one sum.
    streaming_team: 1..=1024, power_of_two;
    /// Split: elements that an invocation of `compute_mean_var` loads at once.
    streamed_elements: 2..=64, power_of_two;
    /// Split: 16-byte vectors that an invocation of the normalize pass loads at once.
    normalize_slots: 1..=8, power_of_two;
    /// Split: the most batches that an invocation of the normalize pass takes.
    rounds: 2..=256, any;

    /// The most invocations that share the sums of a batch of an image's pixels.
    image_team: 1..=1024, power_of_two;
    /// Pixels that each of those loads at once. A texel takes four registers.
    image_slots: 2..=32, power_of_two;
    /// Fused: the most invocations in a workgroup.
    largest_workgroup: 64..=1024, power_of_two;
    /// Fused: the most invocations that hold one set.
    fused_team: 1..=1024, power_of_two;
    /// Fused: vectors that an invocation holds, if the team can grow to allow that.
    slots: 1..=64, any;
    /// Fused: what it may hold before registers spill, counting one for each element and address.
    registers: 0..=1024, any;
    /// Fused: beyond this many registers, too few invocations run at once to hide waits for memory.
    comfortable_registers: 0..=1024, any;
    /// Fused: the most vectors that it holds if its results need more loads, each four of which wait
    /// for memory again.
    slots_with_loads: 1..=64, any;
    /// Fused: the most bytes that it holds, of all tensors together.
    invocation_bytes: 0..=1024, any;
    /// Fused: the same for a workgroup.
    workgroup_bytes: 0..=1 << 20, any;
    /// Fused: instructions that a layer's options may add to the unrolled kernel, which must fit the
    /// instruction cache.
    extra_instructions: 0..=1 << 16, any;
    /// Fused: the longest row for which a team also holds the sums for the parameters' gradients.
    summed_row: 0..=1 << 16, any;
    /// Fused: halves of words are written by atomics, which cost more than a second read. But for
    /// columns this short, the statistics that splitting stores cost more still.
    short_column: 0..=1 << 20, any;
    /// Fused: up to this many columns, one invocation takes them all and needs no atomics.
    columns_in_turn: 0..=64, any;
    /// `Auto` fuses if that makes this many workgroups.
    fused_grid: 0..=1 << 16, any;
    /// `Auto` also fuses if each workgroup has at most this many bytes.
    small_share: 0..=1 << 24, any;

    /// Cooperative: the most workgroups that share a set, which should all be able to run at once.
    cooperating_workgroups: 0..=1024, any;
    /// Cooperative: vectors that an invocation holds, or twice as many if the set needs that.
    cooperative_slots: 1..=16, power_of_two;
    /// Cooperative: looks at the other workgroups' results before a workgroup stops waiting.
    patience: 0..=8192, any;
}

impl Tuning {
    /// For a GPU with memory of its own.
    pub const DISCRETE: Self = Self {
        workgroup: 256,
        full_grid: 1 << 17,
        line: 128,
        sector: 32,
        side_by_side: 32,
        long_run: 512,
        short_plane: 256,
        streaming_team: 256,
        streamed_elements: 64,
        normalize_slots: 4,
        rounds: 16,
        image_team: 256,
        image_slots: 16,
        largest_workgroup: 512,
        fused_team: 512,
        slots: 8,
        registers: 320,
        comfortable_registers: 80,
        slots_with_loads: 16,
        // No GPU gives an invocation more than 256 registers.
        invocation_bytes: 512,
        // Half of the registers of a large GPU's core.
        workgroup_bytes: 128 << 10,
        extra_instructions: 512,
        summed_row: 8192,
        short_column: 16,
        columns_in_turn: 0,
        fused_grid: 128,
        small_share: 32 << 10,
        cooperating_workgroups: 256,
        cooperative_slots: 8,
        patience: 4096,
    };

    /// For a laptop's GPU, and for any that does not say what it is, as in a browser. Intel's have
    /// the fewest registers, and fewer still for each invocation of a large workgroup.
    pub const INTEGRATED: Self = Self {
        largest_workgroup: 256,
        streamed_elements: 32,
        image_slots: 8,
        registers: 68,
        fused_grid: 32,
        ..Self::DISCRETE
    };

    /// For a phone's GPU. Mali has half the registers of Intel's.
    pub const MOBILE: Self =
        Self { slots: 4, streamed_elements: 16, image_slots: 4, registers: 36, ..Self::INTEGRATED };

    /// For a software adapter, which runs eight invocations at a time to their end, or to a barrier,
    /// which is dear.
    pub const SOFTWARE: Self = Self {
        workgroup: 64,
        full_grid: 1 << 9,
        sector: 0,
        side_by_side: 8,
        streaming_team: 8,
        streamed_elements: 64,
        rounds: 64,
        image_team: 1,
        image_slots: 32,
        largest_workgroup: 64,
        fused_team: 8,
        slots: 32,
        registers: 160,
        slots_with_loads: 64,
        columns_in_turn: 32,
        fused_grid: 1,
        cooperating_workgroups: 0,
        ..Self::INTEGRATED
    };

    /// The presets, with their names.
    pub const PRESETS: [(&'static str, Self); 4] = [
        ("discrete", Self::DISCRETE),
        ("integrated", Self::INTEGRATED),
        ("mobile", Self::MOBILE),
        ("software", Self::SOFTWARE),
    ];

    /// The preset for a type of adapter and its vendor's PCI number.
    pub fn of(device_type: wgpu::DeviceType, vendor: u32) -> Self {
        // Imagination, Arm, Broadcom and Qualcomm.
        const MOBILE_VENDORS: [u32; 4] = [0x1010, 0x13b5, 0x14e4, 0x5143];
        match device_type {
            wgpu::DeviceType::DiscreteGpu => Self::DISCRETE,
            wgpu::DeviceType::Cpu => Self::SOFTWARE,
            _ if MOBILE_VENDORS.contains(&vendor) => Self::MOBILE,
            _ => Self::INTEGRATED,
        }
    }

    /// `Strategy::Fused` fuses whatever a large GPU could hold.
    pub(super) fn with_large_capacity(self) -> Self {
        let large = Self::DISCRETE;
        Self {
            largest_workgroup: self.largest_workgroup.max(large.largest_workgroup),
            fused_team: self.fused_team.max(large.fused_team),
            registers: self.registers.max(large.registers),
            ..self
        }
    }
}

//! Joins the WGSL files into one module per variant, behind a short generated prelude.

use std::fmt::Write;

use super::job::port;
use crate::{Activation, DType};

/// A compute entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Gather,
    ReduceRows,
    ReduceColumns,
    Merge,
    Normalize,
    Seams,
    CopyGradient,
    FusedRows,
    FusedColumns,
    ClearMailbox,
    Cooperative,
    Publish,
}

macro_rules! wgsl {
    ($($path:literal),*) => { concat!($(include_str!(concat!("../../shaders/", $path, ".wgsl"))),*) };
}

impl Stage {
    pub fn entry_point(self) -> &'static str {
        match self {
            Self::Gather => "gather",
            Self::ReduceRows => "compute_mean_var_rows",
            Self::ReduceColumns => "compute_mean_var_columns",
            Self::Merge => "merge",
            Self::Normalize => "normalize_units",
            Self::Seams => "normalize_seams",
            Self::CopyGradient => "copy_gradient",
            Self::FusedRows => "fused_rows",
            Self::FusedColumns => "fused_columns",
            Self::ClearMailbox => "clear_mailbox",
            Self::Cooperative => "cooperative",
            Self::Publish => "publish",
        }
    }

    fn source(self) -> &'static str {
        match self {
            Self::Gather => wgsl!("parts/widen", "gather"),
            Self::Publish => wgsl!("publish"),
            Self::Merge => wgsl!("merge"),
            Self::ReduceRows | Self::ReduceColumns => {
                wgsl!("parts/rows", "parts/columns", "compute_mean_var")
            }
            Self::Normalize | Self::Seams | Self::CopyGradient => wgsl!("normalize"),
            Self::FusedRows => wgsl!("parts/rows", "parts/held_rows", "fused_rows"),
            Self::FusedColumns => wgsl!("parts/columns", "fused_columns"),
            Self::ClearMailbox | Self::Cooperative => {
                wgsl!("parts/rows", "parts/held_rows", "cooperative")
            }
        }
    }

    /// The functions that get an unrolled `each_` twin, and how many units one call handles.
    fn unrolled(self) -> (&'static [&'static str], u32) {
        const ROWS: [&str; 5] =
            ["load_held", "absorb_held", "store_held", "add_column_sums", "write_column_sums"];
        match self {
            Self::FusedRows => (&ROWS, 1),
            Self::ClearMailbox | Self::Cooperative => (&ROWS[..3], 1),
            Self::FusedColumns => (&["load_rows", "absorb_rows", "store_rows"], 4),
            _ => (&[], 1),
        }
    }

    /// Whether it only moves small arrays into or out of the table.
    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Gather | Self::Publish)
    }

    pub fn uses_mailbox(self) -> bool {
        matches!(self, Self::ClearMailbox | Self::Cooperative)
    }
}

/// How many units an invocation of a fused kernel can hold. These are the only size classes.
pub(crate) const HELD_CLASSES: [usize; 4] = [4, 8, 16, 32];

/// The choices that change a module's text, other than its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub stage: Stage,
    pub dtype: DType,
    pub backward: bool,
    /// Tensors are reached by words, not by 16-byte vectors.
    pub by_words: bool,
    pub subgroups: bool,
    pub workgroup: u32,
    pub held: u32,
}

/// How a dispatch's ports map to bindings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bindings {
    /// For each port in use, the lowest port that is bound to the same bytes.
    pub slots: [Option<u8>; port::COUNT],
    /// By slot. wgpu refuses one buffer bound both ways, so this can be more than is written.
    pub writable: [bool; port::COUNT],
    pub table_writable: bool,
}

pub(crate) const TABLE_BINDING: u32 = 1;
pub(crate) const MAILBOX_BINDING: u32 = 2;
pub(crate) const FIRST_SLOT_BINDING: u32 = 3;

impl Bindings {
    pub fn distinct_slots(&self) -> impl Iterator<Item = usize> {
        (0..port::COUNT).filter(|&port| self.slots[port] == Some(port as u8))
    }
}

/// How often the channel changes along a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum ChannelChanges {
    #[default]
    Never,
    EveryElement,
    EveryLine,
}

/// The `override` constants. `shaders/parts/job.wgsl` explains them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Switches {
    pub centred: bool,
    pub frozen: bool,
    pub scale_array: bool,
    pub bias_array: bool,
    pub lengths: bool,
    pub ragged: bool,
    pub strided: bool,
    pub row_sets: bool,
    pub column_sums: bool,
    pub activation: u8,
    pub channel_changes: ChannelChanges,
}

impl Switches {
    pub fn constants(self) -> [(&'static str, f64); 11] {
        [
            ("CENTRED", self.centred.into()),
            ("FROZEN", self.frozen.into()),
            ("SCALE_ARRAY", self.scale_array.into()),
            ("BIAS_ARRAY", self.bias_array.into()),
            ("LENGTHS", self.lengths.into()),
            ("RAGGED", self.ragged.into()),
            ("STRIDED", self.strided.into()),
            ("ROW_SETS", self.row_sets.into()),
            ("COLUMN_SUMS", self.column_sums.into()),
            ("ACTIVATION", self.activation.into()),
            ("CHANNEL_CHANGES", (self.channel_changes as u8).into()),
        ]
    }
}

/// An activation's number in `activation.wgsl`, and its two uniforms.
pub(crate) fn activation_code(activation: Activation) -> (u8, f32, f32) {
    match activation {
        Activation::Identity => (0, 0.0, 0.0),
        Activation::Relu => (1, 0.0, 0.0),
        Activation::LeakyRelu(slope) => (2, slope, 0.0),
        Activation::Clamp(low, high) => (3, low, high),
        Activation::Silu => (4, 0.0, 0.0),
        Activation::Gelu => (5, 0.0, 0.0),
        Activation::GeluTanh => (6, 0.0, 0.0),
    }
}

/// The whole WGSL text of a variant.
pub(crate) fn source(kernel: Kernel, bindings: Bindings) -> String {
    let mut text = String::new();
    prelude(&mut text, kernel, bindings).expect("writing to a string cannot fail");
    text += wgsl!("parts/job", "parts/float", "parts/moments");
    if !kernel.stage.is_transfer() {
        text += wgsl!(
            "parts/operands",
            "parts/coefficients",
            "parts/formula",
            "parts/activation",
            "parts/team"
        );
        text += match kernel.dtype {
            DType::F32 => wgsl!("parts/f32"),
            DType::F16 => wgsl!("parts/widen", "parts/half", "parts/f16"),
            DType::BF16 => wgsl!("parts/widen", "parts/half", "parts/bf16"),
        };
        text +=
            if kernel.by_words { wgsl!("parts/word_access") } else { wgsl!("parts/vector_access") };
        text += if kernel.subgroups {
            wgsl!("parts/exchange_subgroup")
        } else {
            wgsl!("parts/exchange_memory")
        };
        text += if kernel.backward { wgsl!("parts/backward") } else { wgsl!("parts/forward") };
    }
    text + kernel.stage.source()
}

/// Declares the sizes and bindings, and the functions through which kernels reach those bindings.
fn prelude(text: &mut String, kernel: Kernel, bindings: Bindings) -> std::fmt::Result {
    let ports = || (0..port::COUNT).filter_map(|port| Some((port, bindings.slots[port]? as usize)));
    let mask: u32 = ports().map(|(port, _)| 1 << port).sum();
    writeln!(
        text,
        "const WORKGROUP = {}u;\nconst HELD = {}u;\nconst PORTS = {mask}u;",
        kernel.workgroup, kernel.held
    )?;

    let mut declare = |binding: u32, name: &str, writable: bool, cell: &str| {
        let access = if writable { "read_write" } else { "read" };
        writeln!(
            text,
            "@group(0) @binding({binding}) var<storage, {access}> {name}: array<{cell}>;"
        )
    };
    declare(TABLE_BINDING, "table", bindings.table_writable, "vec4<u32>")?;
    if kernel.stage.uses_mailbox() {
        declare(MAILBOX_BINDING, "mailbox", true, "atomic<u32>")?;
    }
    let cell = if kernel.by_words { "u32" } else { "vec4<u32>" };
    // Two invocations may own the halves of one word.
    let atomic = |slot| {
        kernel.by_words
            && kernel.dtype != DType::F32
            && ports().any(|(port, at)| at == slot && port >= port::RESULT)
    };
    for slot in bindings.distinct_slots() {
        let cell = if atomic(slot) { "atomic<u32>" } else { cell };
        declare(
            FIRST_SLOT_BINDING + slot as u32,
            &format!("slot{slot}"),
            bindings.writable[slot],
            cell,
        )?;
    }

    let (mut reads, mut writes, mut bit_writes) = (String::new(), String::new(), String::new());
    for (port, slot) in ports() {
        let (when, at) = (format!("if port == {port}u"), format!("slot{slot}[index]"));
        let value = if atomic(slot) { format!("atomicLoad(&{at})") } else { at.clone() };
        write!(reads, "{when} {{ value = {value}; }} ")?;
        if port >= port::RESULT && atomic(slot) {
            write!(writes, "{when} {{ atomicStore(&{at}, value); }} ")?;
            write!(bit_writes, "{when} {{ atomicAnd(&{at}, ~mask); atomicOr(&{at}, bits); }} ")?;
        } else if port >= port::RESULT {
            write!(writes, "{when} {{ {at} = value; }} ")?;
        }
    }
    let table_write = if bindings.table_writable { "table[index] = value;" } else { "" };
    writeln!(
        text,
        "fn read_cell(port: u32, index: u32) -> {cell} {{ var value: {cell}; {reads}return value; }}"
    )?;
    writeln!(text, "fn write_cell(port: u32, index: u32, value: {cell}) {{ {writes}}}")?;
    writeln!(text, "fn write_bits(port: u32, index: u32, mask: u32, bits: u32) {{ {bit_writes}}}")?;
    writeln!(text, "fn write_table(index: u32, value: vec4<u32>) {{ {table_write} }}")?;

    // wgpu adds a guard to every loop, which can stop a driver from unrolling it.
    let (functions, units_per_call) = kernel.stage.unrolled();
    for name in functions {
        let used = kernel.backward || !name.ends_with("column_sums");
        let slots = if used { kernel.held / units_per_call } else { 0 };
        // Word access is so much code that unrolling it takes drivers minutes.
        let calls: String = if kernel.by_words {
            format!("for (var slot = job.zero; slot < {slots}u; slot++) {{ {name}(slot); }} ")
        } else {
            (0..slots).map(|slot| format!("{name}({slot}u); ")).collect()
        };
        writeln!(text, "fn each_{name}() {{ {calls}}}")?;
    }
    Ok(())
}

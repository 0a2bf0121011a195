//! Gives each operand of a tile one stride from layer to layer and one from row to row.
//!
//! Most operands lie like that already. The others, and all bytes, are staged in a dense copy.

use fearless_simd::Level;
use smallvec::SmallVec;

use super::alpha::ALPHA;
use super::array::Array;
use super::buffer::Buffer;
use super::schedule::Ahead;
use super::tile::{COLUMNS, LAYERS, ROWS, Tile};
use super::transfer::{Transfer, transfer};
use super::vector::LANES;
use crate::operand::OperandSet;
use crate::pixels::Pixels;
use crate::{DType, Operand};

/// Where an operand lies in a tile. Distances are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub first: *mut u8,
    pub layer: usize,
    /// It wraps around to go back.
    pub row: usize,
    pub field: usize,
    /// What to prefetch, counted from each load.
    pub ahead: usize,
    pub dtype: DType,
    pub fields: u8,
    /// It has an element for each column, rather than one for all.
    pub has_columns: bool,
    pub streams: bool,
}

/// Whether kernels may write an operand.
#[inline(always)]
pub(super) fn is_result(operand: Operand) -> bool {
    use Operand::*;
    matches!(
        operand,
        Output
            | Sum
            | GradInput
            | GradAddend
            | GradResidual
            | GradientSums
            | GradBias
            | GradScale
            | GradBroadcastAddend
    )
}

/// A tile's operands. Every element of every grid is valid for as long as this lives.
pub(super) struct Grids<'a> {
    pub level: Level,
    /// Whether any result bypasses the cache.
    pub streams: bool,
    tile: &'a Tile,
    all: [Option<Grid>; Operand::COUNT],
    bound: OperandSet,
    /// In the copies of the input and the output.
    alphas: [Option<*mut u8>; 2],
    /// The copies of what is read.
    gathered: SmallVec<Buffer, 6>,
    /// The copies of results, with what to do when the kernel has run.
    pending: SmallVec<Pending<'a>, 4>,
}

struct Pending<'a> {
    operand: Operand,
    how: Transfer,
    array: Array<'a>,
    strides: [usize; 3],
    copy: Buffer,
}

impl<'a> Grids<'a> {
    #[inline]
    pub fn new(level: Level, tile: &'a Tile) -> Self {
        Self {
            level,
            streams: false,
            tile,
            all: [None; _],
            bound: OperandSet::default(),
            alphas: [None; 2],
            gathered: SmallVec::new(),
            pending: SmallVec::new(),
        }
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 3] {
        self.tile.shape
    }

    #[inline(always)]
    pub fn all(&self) -> &[Option<Grid>; Operand::COUNT] {
        &self.all
    }

    #[inline(always)]
    pub fn bound(&self) -> OperandSet {
        self.bound
    }

    /// Of an image that is bound.
    pub fn alpha(&self, operand: Operand) -> Grid {
        let first = self.alphas[usize::from(operand == Operand::Output)];
        let (first, colours) = first.zip(self.all[operand as usize]).expect("the image has alpha");
        Grid { first, row: 0, ..colours }
    }

    /// Lets kernels see the input's alpha.
    pub fn bind_alpha(&mut self) {
        self.all[ALPHA as usize] = Some(self.alpha(Operand::Input));
        self.bound.insert(ALPHA);
    }

    /// Binds an operand whose values are the same for every kernel, unless it is bound already.
    #[inline]
    pub fn keep(&mut self, operand: Operand, array: &Array<'a>, ahead: Ahead) {
        if self.all[operand as usize].is_none() {
            self.bind(operand, array, Transfer::Gather, |varies| varies);
        }
        if let (Some(grid), Some(ahead)) = (&mut self.all[operand as usize], ahead) {
            let [one, other] = ahead
                .map(|(dim, steps)| steps.wrapping_mul(array.strides[dim] * array.dtype.size()));
            grid.ahead = one.wrapping_add(other);
        }
    }

    /// `how` is what a staged copy would need. `spread` is told along which levels the array varies, and
    /// may ask for a grid that has more.
    #[inline]
    pub fn bind(
        &mut self,
        operand: Operand,
        array: &Array<'a>,
        how: Transfer,
        spread: impl FnOnce([bool; 3]) -> [bool; 3],
    ) {
        let (placement, size) = (self.tile.placement(array.strides), array.dtype.size());
        assert!(array.is_writable || !is_result(operand));
        self.bound.insert(operand);
        let varies = placement.strides.map(|stride| stride != 0);
        let levels = spread(varies);
        if !placement.is_regular || levels != varies || array.is_always_staged() {
            return self.stage(operand, array, how, levels);
        }
        self.streams |= array.streams;
        self.all[operand as usize] = Some(Grid {
            first: array.locate(&self.tile.region, placement.reach),
            layer: placement.strides[LAYERS] * size,
            row: placement.strides[ROWS] * size,
            field: array.field_stride * size,
            ahead: 0,
            dtype: array.dtype,
            fields: array.fields,
            has_columns: placement.strides[COLUMNS] == 1 || self.tile.shape[COLUMNS] == 1,
            streams: array.streams,
        });
    }

    /// The copy has only these levels.
    #[inline(never)]
    fn stage(&mut self, operand: Operand, array: &Array<'a>, how: Transfer, levels: [bool; 3]) {
        let (mut strides, mut len) = ([0; 3], 1);
        for level in [COLUMNS, ROWS, LAYERS].into_iter().filter(|&level| levels[level]) {
            strides[level] = len;
            len *= self.tile.shape[level] + usize::from(level == ROWS && array.has_alpha());
            if level == COLUMNS && len >= LANES {
                // An odd number of cache lines spreads a column over the cache's sets.
                len = (len.div_ceil(LANES) | 1) * LANES;
            }
        }
        let vectors = len.div_ceil(LANES);
        let new = if how == Transfer::Add { Buffer::zeroed } else { Buffer::new };
        let copy = new(usize::from(array.fields) * vectors);
        let (mut first, mut row) =
            (copy.lines().as_ptr().cast_mut().cast::<u8>(), strides[ROWS] * size_of::<f32>());
        if array.has_alpha() {
            self.alphas[usize::from(operand == Operand::Output)] =
                Some(first.wrapping_add(3 * row));
            if array.pixels.is_some_and(Pixels::is_reversed) {
                (first, row) = (first.wrapping_add(2 * row), row.wrapping_neg());
            }
        }
        self.all[operand as usize] = Some(Grid {
            first,
            layer: strides[LAYERS] * size_of::<f32>(),
            row,
            field: vectors * LANES * size_of::<f32>(),
            ahead: 0,
            dtype: DType::F32,
            fields: array.fields,
            has_columns: strides[COLUMNS] == 1 || self.tile.shape[COLUMNS] == 1,
            streams: false,
        });
        if how == Transfer::Gather {
            transfer(self.level, how, array, self.tile, strides, copy.lines());
            self.gathered.push(copy);
        } else {
            self.pending.push(Pending { operand, how, array: *array, strides, copy });
        }
    }

    /// Moves staged results to their arrays.
    #[inline]
    pub fn finish(&mut self) {
        while let Some(Pending { operand, how, array, strides, copy }) = self.pending.pop() {
            transfer(self.level, how, &array, self.tile, strides, copy.lines());
            self.all[operand as usize] = None;
        }
    }
}

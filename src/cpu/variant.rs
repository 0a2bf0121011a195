//! Each kernel is compiled for any operands, and again for the plain cases, where its branches fall away.

use std::marker::PhantomData;

use super::block::unrolled;
use super::grids::{Grid, Grids};
use super::walk::Direction;
use crate::{DType, Element, Operand};

/// One type for all tensors, parameters in `f32`, and no addend or residual.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plain {
    pub dtype: DType,
    /// Whether the statistics change from column to column, which they do when sums run down.
    pub sets_by_column: bool,
    /// The same for the scale and the parameters' gradients. The bias may do so only with them.
    pub scale_by_column: bool,
}

/// Those that a plain variant may have.
const OPERANDS: [Operand; 10] = {
    use Operand::*;
    [
        Input,
        Output,
        GradOutput,
        GradInput,
        Statistics,
        GradientSums,
        Scale,
        Bias,
        GradScale,
        GradBias,
    ]
};

pub(super) trait Variant: Copy {
    const PLAIN: Option<Plain>;
    const IS_GENERAL: bool = Self::PLAIN.is_none();

    /// The tensors' type, if it is plain.
    type Element: Element;
}

#[derive(Clone, Copy)]
pub(super) struct General;

impl Variant for General {
    type Element = f32;

    const PLAIN: Option<Plain> = None;
}

#[derive(Clone, Copy)]
pub(super) struct PlainOf<T, const SETS: bool, const SCALE: bool>(PhantomData<T>);

impl<T: Element, const SETS: bool, const SCALE: bool> Variant for PlainOf<T, SETS, SCALE> {
    type Element = T;

    const PLAIN: Option<Plain> =
        Some(Plain { dtype: T::DTYPE, sets_by_column: SETS, scale_by_column: SCALE });
}

impl Plain {
    /// The plain variant that would serve a tile, if there were one for its operands' types.
    #[inline]
    pub fn guess(grids: &Grids, direction: Direction) -> Option<Self> {
        let grid = |operand: Operand| grids.all()[operand as usize].as_ref();
        Some(Self {
            dtype: grid(Operand::Input)?.dtype,
            sets_by_column: direction == Direction::Down,
            scale_by_column: grid(Operand::Scale).is_some_and(|scale| scale.has_columns),
        })
    }

    /// What an operand's grid is in this variant, if it may have one.
    #[inline(always)]
    pub fn constrain(self, operand: Operand, mut grid: Grid) -> Option<Grid> {
        use Operand::*;
        (grid.dtype, grid.has_columns) = match operand {
            Input | Output | GradOutput | GradInput => (self.dtype, true),
            Statistics | GradientSums => (DType::F32, self.sets_by_column),
            Scale | GradScale | GradBias => (DType::F32, self.scale_by_column),
            Bias => (DType::F32, self.scale_by_column && grid.has_columns),
            _ => return None,
        };
        // Down the rows, these stay in registers.
        if self.sets_by_column && grid.has_columns && !operand.is_tensor() {
            grid.row = 0;
        }
        Some(grid)
    }

    #[inline]
    pub fn serves(self, grids: &Grids) -> bool {
        let mut fits = true;
        unrolled!(index in OPERANDS.len(), of 16 => if let Some(grid) = grids.all()[OPERANDS[index] as usize] {
            fits &= self.constrain(OPERANDS[index], grid)
                .is_some_and(|own| (own.dtype, own.has_columns, own.row) == (grid.dtype, grid.has_columns, grid.row));
        });
        fits && grids.bound().first_not_in(OPERANDS.into_iter().collect()).is_none()
    }
}

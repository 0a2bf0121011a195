//! Hands the kernels each piece of the tensors, dense and in one type.
//!
//! Tensors that are all so already are used where they lie. Otherwise the kernels work in `f32`, and
//! each tensor that is not dense `f32` is staged in the cache, a piece at a time. So is `x + addend`.

use std::borrow::Cow;

use fearless_simd::Level;

use super::arrays::Array;
use super::parameters::{Parameter, sums_by};
use super::segments::for_segments;
use super::spans::Results;
use super::tree::Subarray;
use super::vector::dispatch;
use crate::geometry::Piece;
use crate::host_arrays::HostArrays;
use crate::operand::OperandSet;
use crate::problem::Problem;
use crate::{Access, DType, Element, Operand};

/// An output this large would not stay in the cache anyway.
const STREAMED_BYTES: usize = 24 << 20;

/// The slices of the tensors that are written, so that the others can be borrowed beside them.
pub(super) type Written<'a> = Vec<(Operand, Array<'a>)>;

pub(super) fn take_written<'a>(problem: &'a Problem, arrays: &mut HostArrays<'a>) -> Written<'a> {
    let written = problem.tensors().filter(|desc| desc.access != Access::Read);
    let array = |desc: &'a crate::OperandDesc| {
        Some((
            desc.operand,
            Array::exclusive(arrays.take_mut(desc.operand), desc.dtype?, &desc.view),
        ))
    };
    written.filter_map(array).collect()
}

pub(super) struct Tensors<'a> {
    level: Level,
    problem: &'a Problem,
    all: Vec<(Operand, Array<'a>)>,
    broadcast_addend: Option<Parameter<'a>>,
    staged: OperandSet,
    /// The kernels' type.
    pub dtype: DType,
    /// The kernels read the input from the output.
    is_in_place: bool,
}

impl<'a> Tensors<'a> {
    pub fn new(
        level: Level,
        problem: &'a Problem,
        arrays: &'a HostArrays,
        written: &Written<'a>,
    ) -> Self {
        let array = |desc: &'a crate::OperandDesc| {
            let home = written.iter().find(|result| result.0 == arrays.home(desc.operand));
            let mut array = home.map_or(
                Array::shared(arrays.bytes(desc.operand), desc.dtype?, &desc.view),
                |home| home.1,
            );
            array.dtype = desc.dtype?;
            Some((desc.operand, array))
        };
        let all: Vec<_> = problem.tensors().filter_map(array).collect();
        let broadcast_addend = Parameter::new(problem, arrays, Operand::BroadcastAddend);
        let adds = broadcast_addend.is_some() || problem.layer.addend || problem.layer.sum;
        let must_stage = |&(operand, array): &(Operand, Array), dtype| {
            let home = arrays.home(operand);
            array.dtype != dtype
                || !array.view.is_dense(&problem.geometry)
                || (adds && matches!(operand, Operand::Input | Operand::GradInput))
                || (home != operand && (operand, home) != (Operand::Input, Operand::Output))
        };
        let dtype = if all.iter().any(|own| must_stage(own, all[0].1.dtype)) {
            DType::F32
        } else {
            all[0].1.dtype
        };
        let mut staged = OperandSet::default();
        all.iter().filter(|own| must_stage(own, dtype)).for_each(|own| staged.insert(own.0));
        let is_overwritten = arrays.home(Operand::Input) == Operand::Output;
        if is_overwritten && staged.contains(Operand::Output) {
            staged.insert(Operand::Input);
        }
        let is_in_place = is_overwritten && !staged.contains(Operand::Input);
        Self { level, problem, all, broadcast_addend, staged, dtype, is_in_place }
    }

    fn get(&self, operand: Operand) -> Option<Array<'a>> {
        self.all.iter().find(|own| own.0 == operand).map(|own| own.1)
    }

    fn is_large(&self, dtype: DType) -> bool {
        self.problem.geometry.size.len() * dtype.size() >= STREAMED_BYTES
    }

    pub fn stages_input(&self) -> bool {
        self.staged.contains(Operand::Input)
    }

    /// Whether the kernels' own stores should bypass the cache.
    pub fn streams(&self) -> bool {
        self.is_large(self.dtype) && !self.staged.contains(Operand::Output)
    }

    fn add(&self, array: Option<Array>, piece: &Piece, values: &mut [f32]) {
        if let Some(array) = array {
            self.gather(array, piece, true, values);
        }
    }

    fn gather(&self, array: Array, piece: &Piece, adds: bool, values: &mut [f32]) {
        dispatch!(self.level, simd => array.gather(simd, piece, adds, values));
    }

    fn scatter(&self, operand: Operand, piece: &Piece, values: &[f32]) {
        if let Some(array) = self.get(operand) {
            dispatch!(self.level, simd => array.scatter(simd, piece, self.is_large(array.dtype), values));
        }
    }

    fn zero_padding(&self, piece: &Piece, values: &mut [f32]) {
        if self.problem.padding.is_some() {
            for_segments(self.problem, piece, false, |segment| {
                values[segment.valid.end..segment.end].fill(0.0)
            });
        }
    }

    /// A piece of a tensor that is read, or nothing if the pass lacks it. The input has its addends.
    pub fn read<T: Element>(&self, operand: Operand, piece: &Piece) -> Cow<'a, [T]> {
        let Some(array) = self.get(operand) else { return Cow::default() };
        if !self.staged.contains(operand) {
            return array.part(array.dense_range(piece)).into();
        }
        let mut staged = vec![T::zeroed(); piece.size.len()];
        let values = bytemuck::cast_slice_mut(&mut staged);
        self.gather(array, piece, false, values);
        if operand == Operand::Input {
            self.add(self.get(Operand::Addend), piece, values);
            self.add(self.broadcast_addend.as_ref().map(Parameter::array), piece, values);
            self.zero_padding(piece, values);
        }
        staged.into()
    }

    /// Has a kernel write a piece of the results, given its input, which is empty in place. Returns the
    /// piece's sums for the broadcast addend's gradient.
    pub fn write<T: Element>(
        &self,
        piece: &Piece,
        input: Cow<[T]>,
        kernel: impl FnOnce(&[T], Results<T>),
    ) -> Subarray<f64> {
        let problem = self.problem;
        // In place, the input must be let go before the output is borrowed.
        let input = if self.is_in_place {
            drop(input);
            Cow::default()
        } else {
            input
        };
        let operands = [
            if problem.is_backward() { Operand::GradInput } else { Operand::Output },
            Operand::GradResidual,
        ];
        let [mut first, mut second] = operands.map(|operand| {
            let is_only_for_addends =
                operand == Operand::GradInput && problem.reaches_input() && !problem.uses(operand);
            let is_staged = self.staged.contains(operand) || is_only_for_addends;
            vec![T::zeroed(); if is_staged { piece.size.len() } else { 0 }]
        });
        let direct = |operand| {
            let array = self.get(operand).filter(|_| !self.staged.contains(operand));
            array.map(|array| array.part_mut(array.dense_range(piece)))
        };
        kernel(
            &input,
            Results {
                first: direct(operands[0]).unwrap_or(&mut first),
                second: direct(operands[1]).unwrap_or(&mut second),
            },
        );

        if problem.uses(Operand::Sum) {
            self.scatter(Operand::Sum, piece, bytemuck::cast_slice(&input));
        }
        if !second.is_empty() {
            self.scatter(Operand::GradResidual, piece, bytemuck::cast_slice(&second));
        }
        if first.is_empty() {
            return Subarray::default();
        }
        let values: &mut [f32] = bytemuck::cast_slice_mut(&mut first);
        self.add(self.get(Operand::GradSum), piece, values);
        self.zero_padding(piece, values);
        self.scatter(operands[0], piece, values);
        self.scatter(Operand::GradAddend, piece, values);
        let view = problem.view(Operand::GradBroadcastAddend);
        view.map(|view| sums_by(view, piece, |index| values[index].into())).unwrap_or_default()
    }
}

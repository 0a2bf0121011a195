//! Runs the three stages over the tensors, one cluster of pieces at a time, so that the
//! elementwise stage finds its input in the cache.
//!
//! Pieces depend only on the shape, and results are joined in a fixed order, so the bits do not
//! depend on the number of threads.

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::Level;

use super::backward::{PieceSums, add_sums, piece_gradient_sums, write_gradients};
use super::forward::{is_plain, write_output, write_plain_output};
use super::moments::piece_moments;
use super::parameters::Parameter;
use super::segments::{Affine, Pattern, Statistics, is_clamped};
use super::spans::{Context, Results, Sources};
use super::tensors::Tensors;
use super::tree::{Subarray, Tree};
use super::vector::{LANES, dispatch};
use crate::geometry::{Cut, Part, Piece};
use crate::host_arrays::HostArrays;
use crate::layer::Measure;
use crate::moments::WideMoments;
use crate::problem::Problem;
use crate::{Element, GradientSums, Moments, Operand};

/// Small enough for the second look at a piece to come from the nearest caches.
const PIECE_BYTES: usize = 32 << 10;
/// Work on less than this is not worth another thread.
const SERIAL_BYTES: usize = 256 << 10;

/// The sums for the gradients of the bias, the scale and the broadcast addend.
pub(super) type ParameterSums = [Subarray<f64>; 3];

fn join_each<const N: usize>(a: [Subarray<f64>; N], b: [Subarray<f64>; N]) -> [Subarray<f64>; N] {
    let mut b = b.into_iter();
    a.map(|a| a.join(b.next().unwrap_or_default(), |a, b| a + b))
}

/// The records that are left to write, from some set on. They are empty if nobody wants them.
pub(super) struct Unwritten<'a> {
    pub moments: &'a mut [Moments],
    pub sums: &'a mut [GradientSums],
    pub first_set: usize,
}

impl Unwritten<'_> {
    fn split(self, first_set: usize) -> (Self, Self) {
        fn halves<V>(all: &mut [V], at: usize) -> (&mut [V], &mut [V]) {
            all.split_at_mut(at.min(all.len()))
        }
        let moments = halves(self.moments, first_set - self.first_set);
        let sums = halves(self.sums, first_set - self.first_set);
        (
            Self { moments: moments.0, sums: sums.0, ..self },
            Self { moments: moments.1, sums: sums.1, first_set },
        )
    }
}

pub(super) struct Stages<'a, T> {
    level: Level,
    problem: &'a Problem,
    tensors: &'a Tensors<'a>,
    /// The records that the caller gave, if the pass reads any, or those of a given mean and variance.
    saved: Cow<'a, [Moments]>,
    saved_sums: &'a [GradientSums],
    affine: Affine<Parameter<'a>>,
    cut: Cut<'a>,
    serial_pieces: usize,
    streaming: Option<usize>,
    element: std::marker::PhantomData<T>,
}

impl<'a, T: Element> Stages<'a, T> {
    pub fn new(
        level: Level,
        problem: &'a Problem,
        tensors: &'a Tensors<'a>,
        arrays: &'a HostArrays,
    ) -> Self {
        let size = problem.geometry.size;
        let mut limit = PIECE_BYTES / size_of::<T>();
        // Work for each channel has to be spread over many rows, but gradients are summed down a piece
        // in f32, which bears little more than a hundred of those.
        match Pattern::of(&problem.geometry) {
            Pattern::Columns => {
                let most = if problem.is_backward() { 1 << 15 } else { 1 << 16 };
                limit = (4 * limit).min(most).max(size.width().min(1 << 14) * 128)
            }
            Pattern::Rows if problem.sums_parameters() => {
                limit = limit.max(size.group.min(1 << 14) * 16).min(size.group.max(LANES) * 128)
            }
            _ => {}
        }
        let cut = problem.geometry.cut(limit);
        let parameter = |operand| Parameter::new(problem, arrays, operand);
        let [scale, bias] = [Operand::Scale, Operand::Bias]
            .map(|own| parameter(own).expect("every layer has both"));
        let given = parameter(Operand::Mean).zip(parameter(Operand::Var)).map(|(mean, var)| {
            let channels = problem.geometry.whole().along(|part| part == Part::Groups);
            let [mean, var] = [&mean, &var].map(|values| values.values_in(level, &channels, 0));
            let both = mean.iter().zip(var.iter()).take(size.groups);
            both.map(|(&pivot, &m2)| Moments { count: 1, pivot, offset: 0.0, m2 }).collect()
        });
        let serial_pieces = SERIAL_BYTES / (cut.piece(0).size.len() * size_of::<T>());
        // While one cluster is written the next is fetched, if the cache has room for both.
        let cluster_bytes = size.len() / (cut.pieces() / cut.cluster_len()) * size_of::<T>();
        let ahead = if problem.computes_moments() && cluster_bytes <= SERIAL_BYTES {
            cluster_bytes
        } else {
            2048
        };
        Self {
            level,
            problem,
            tensors,
            saved: given.unwrap_or(arrays.elements(Operand::Statistics).into()),
            saved_sums: arrays.elements(Operand::GradientSums),
            affine: Affine { scale, bias },
            cut,
            serial_pieces,
            streaming: tensors.streams().then_some(ahead),
            element: std::marker::PhantomData,
        }
    }

    /// Writes all tensors and records.
    pub fn run(&self, unwritten: Unwritten<'_>) -> ParameterSums {
        let len = self.cut.cluster_len();
        let clusters = Tree {
            serial_len: self.serial_pieces / len,
            split: |unwritten, cluster| {
                Unwritten::split(unwritten, self.cut.piece(cluster * len).sets().start)
            },
            leaf: |cluster, unwritten| self.cluster(cluster * len..(cluster + 1) * len, unwritten),
            join: join_each,
        };
        clusters.run(0..self.cut.pieces() / len, unwritten)
    }

    fn reduce<R: Send>(
        &self,
        pieces: Range<usize>,
        leaf: impl Fn(Piece) -> R + Sync,
        join: impl Fn(R, R) -> R + Sync,
    ) -> R {
        let leaf = |index, ()| leaf(self.cut.piece(index));
        Tree { serial_len: self.serial_pieces, split: |(), _| ((), ()), leaf, join }.run(pieces, ())
    }

    /// `staged` is the input of a cluster's only piece, if it had to be staged.
    fn input<'b>(&'b self, piece: &Piece, staged: Option<&'b [T]>) -> Cow<'b, [T]> {
        staged.map_or_else(|| self.tensors.read(Operand::Input, piece), Cow::Borrowed)
    }

    fn moments(&self, pieces: Range<usize>, staged: Option<&[T]>) -> Vec<Moments> {
        if !self.problem.computes_moments() {
            return self.saved[self.cut.sets(pieces)].to_vec();
        }
        let leaf = |piece: Piece| {
            let input = self.input(&piece, staged);
            let values =
                dispatch!(self.level, simd => piece_moments(simd, self.problem, &piece, &input));
            Subarray { first: piece.sets().start, values }
        };
        let wide = self.reduce(pieces, leaf, |a, b| a.join(b, WideMoments::join));
        wide.values.into_iter().map(Moments::from).collect()
    }

    /// The tensors that a piece reads beside its input.
    fn others(&self, piece: &Piece) -> [Cow<'a, [T]>; 2] {
        [Operand::Residual, Operand::GradOutput].map(|operand| self.tensors.read(operand, piece))
    }

    fn with_context<R>(
        &self,
        piece: &Piece,
        input: &[T],
        [residual, gradient]: &[Cow<[T]>; 2],
        sets: &Subarray<Statistics>,
        work: impl FnOnce(Context<'_, T>) -> R,
    ) -> R {
        work(Context {
            problem: self.problem,
            piece,
            sources: Sources { input, residual, gradient },
            sets: &sets.values[piece.sets().start - sets.first..],
            affine: &self.affine.of(self.level, self.problem, piece),
            streaming: self.streaming,
        })
    }

    fn cluster(&self, pieces: Range<usize>, mut unwritten: Unwritten<'_>) -> ParameterSums {
        let problem = self.problem;
        let stages_once = pieces.len() == 1 && self.tensors.stages_input();
        let staged = stages_once.then(|| self.input(&self.cut.piece(pieces.start), None));
        let staged = staged.as_deref();
        let moments = self.moments(pieces.clone(), staged);
        let kept = std::mem::take(&mut unwritten.moments);
        kept.iter_mut().zip(&moments).for_each(|(kept, moments)| *kept = *moments);
        let values = moments.iter().map(|&moments| Statistics::new(moments, problem)).collect();
        let mut sets = Subarray { first: unwritten.first_set, values };

        let mut sums = PieceSums::default();
        if problem.sums_parameters() || problem.computes_sums() {
            let leaf = |piece: Piece| {
                let sum = |context: Context<'_, T>| dispatch!(self.level, simd => piece_gradient_sums(simd, context));
                self.with_context(
                    &piece,
                    &self.input(&piece, staged),
                    &self.others(&piece),
                    &sets,
                    sum,
                )
            };
            let join = |a: PieceSums, b: PieceSums| PieceSums {
                sets: a.sets.join(b.sets, add_sums),
                parameters: join_each(a.parameters, b.parameters),
            };
            sums = self.reduce(pieces.clone(), leaf, join);
        }
        let kept = std::mem::take(&mut unwritten.sums);
        if let Some(count_of) = problem.valid_counts().filter(|_| !kept.is_empty()) {
            for ((kept, &[sum, projection]), set) in
                kept.iter_mut().zip(&sums.sets.values).zip(sets.first..)
            {
                let sum = if problem.centred() { sum as f32 } else { 0.0 };
                *kept = GradientSums::new(count_of(set) as u32, sum, projection as f32);
            }
        }
        if problem.reaches_input() && !problem.frozen() {
            for (index, (set, moments)) in sets.values.iter_mut().zip(&moments).enumerate() {
                let given = self.saved_sums.get(sets.first + index);
                let [sum, projection] = given.map_or_else(
                    || sums.sets.values[index],
                    |given| [given.gradient.into(), given.projection.into()],
                );
                let share = match problem.measure() {
                    Measure::Length => f64::from(!is_clamped(*moments, problem)),
                    _ => f64::from(moments.count.max(1)).recip(),
                };
                set.mean_gradient = if problem.centred() { (sum * share) as f32 } else { 0.0 };
                set.mean_projection = (projection * share) as f32;
            }
        }

        let mut of_addend = Subarray::default();
        if problem.uses(Operand::Output)
            || problem.uses(Operand::GradResidual)
            || problem.reaches_input()
        {
            let leaf = |piece: Piece| {
                let others = self.others(&piece);
                self.tensors.write(&piece, self.input(&piece, staged), |input, results| {
                    self.with_context(&piece, input, &others, &sets, |context| {
                        self.write(context, results)
                    });
                })
            };
            of_addend = self.reduce(pieces, leaf, |a, b| a.join(b, |a, b| a + b));
        }
        let [of_bias, of_scale] = sums.parameters;
        [of_bias, of_scale, of_addend]
    }

    fn write(&self, context: Context<'_, T>, results: Results<'_, T>) {
        let layer = &self.problem.layer;
        if self.problem.is_backward() {
            dispatch!(self.level, simd => write_gradients(simd, context, results))
        } else if is_plain(layer) {
            dispatch!(self.level, simd => write_plain_output(simd, context, results))
        } else {
            dispatch!(self.level, simd => write_output(simd, context, results))
        }
    }
}

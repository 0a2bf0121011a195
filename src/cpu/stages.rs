//! Runs the three stages over a dense tensor, one cluster of pieces at a time, so that the
//! elementwise stage finds its input in the cache.
//!
//! Pieces depend only on the shape, and results are joined in a fixed order, so the bits do not
//! depend on the number of threads.

use std::ops::Range;

use fearless_simd::Level;

use super::backward::{PieceSums, Sums, add_sums, piece_gradient_sums, write_gradients};
use super::forward::{is_plain, write_output, write_plain_output};
use super::moments::piece_moments;
use super::segments::{Affine, Channels, Pattern, Statistics};
use super::spans::{Context, Results, Sources};
use super::tree::{Subarray, Tree};
use super::vector::{LANES, dispatch};
use crate::geometry::{Cut, Piece};
use crate::layer::Kind;
use crate::moments::WideMoments;
use crate::problem::Problem;
use crate::{Element, GradientSums, Moments};

/// Small enough for the second look at a piece to come from the nearest caches.
const PIECE_BYTES: usize = 32 << 10;
/// Work on less than this is not worth another thread.
const SERIAL_BYTES: usize = 256 << 10;

/// An output this large would not stay in the cache anyway.
const STREAMED_BYTES: usize = 24 << 20;

/// What is left to write, from some element and some set on.
pub(super) struct Unwritten<'a, T> {
    pub results: Results<'a, T>,
    /// Empty if nobody wants them.
    pub moments: &'a mut [Moments],
    pub sums: &'a mut [GradientSums],
    pub first_element: usize,
    pub first_set: usize,
}

impl<T> Unwritten<'_, T> {
    fn split(self, piece: &Piece) -> (Self, Self) {
        fn halves<V>(all: &mut [V], at: usize) -> (&mut [V], &mut [V]) {
            all.split_at_mut(at.min(all.len()))
        }
        let (first_element, first_set) =
            (piece.elements().start, piece.sets().start.max(self.first_set));
        let first = halves(self.results.first, first_element - self.first_element);
        let second = halves(self.results.second, first_element - self.first_element);
        let moments = halves(self.moments, first_set - self.first_set);
        let sums = halves(self.sums, first_set - self.first_set);
        (
            Self {
                results: Results { first: first.0, second: second.0 },
                moments: moments.0,
                sums: sums.0,
                ..self
            },
            Self {
                results: Results { first: first.1, second: second.1 },
                moments: moments.1,
                sums: sums.1,
                first_element,
                first_set,
            },
        )
    }
}

pub(super) struct Stages<'a, T> {
    level: Level,
    problem: &'a Problem,
    sources: Sources<'a, T>,
    /// The records that the caller gave, if the pass reads any.
    saved: &'a [Moments],
    saved_sums: &'a [GradientSums],
    affine: Affine<Channels<'a>>,
    cut: Cut,
    serial_pieces: usize,
    streaming: Option<usize>,
}

impl<'a, T: Element> Stages<'a, T> {
    pub fn new(
        level: Level,
        problem: &'a Problem,
        sources: Sources<'a, T>,
        (saved, saved_sums): (&'a [Moments], &'a [GradientSums]),
    ) -> Self {
        let size = problem.geometry.size;
        let mut limit = PIECE_BYTES / size_of::<T>();
        // Work for each channel has to be spread over many rows, but gradients are summed down a piece
        // in f32, which bears little more than a hundred of those.
        match Pattern::of(problem.geometry) {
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
        let affine = Affine {
            scale: Channels::new(problem, &problem.layer.scale),
            bias: Channels::new(problem, &problem.layer.bias),
        };
        let serial_pieces = SERIAL_BYTES / (cut.piece(0).size.len() * size_of::<T>());
        // While one cluster is written the next is fetched, if the cache has room for both.
        let cluster_bytes = size.len() / cut.clusters() * size_of::<T>();
        let ahead = if problem.computes_moments() && cluster_bytes <= SERIAL_BYTES {
            cluster_bytes
        } else {
            2048
        };
        let streaming = (size.len() * size_of::<T>() >= STREAMED_BYTES).then_some(ahead);
        Self { level, problem, sources, saved, saved_sums, affine, cut, serial_pieces, streaming }
    }

    /// Writes all results, and returns the sums for the parameter gradients.
    pub fn run(&self, unwritten: Unwritten<'_, T>) -> Subarray<Sums> {
        let clusters = Tree {
            serial_len: self.serial_pieces / self.cut.cluster_len(),
            split: |unwritten, cluster| {
                Unwritten::split(unwritten, &self.cut.piece(self.cut.cluster(cluster).start))
            },
            leaf: |cluster, unwritten| self.cluster(self.cut.cluster(cluster), unwritten),
            join: |a: Subarray<Sums>, b| a.join(b, add_sums),
        };
        clusters.run(0..self.cut.clusters(), unwritten)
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

    fn moments(&self, pieces: Range<usize>, unwritten: &Unwritten<'_, T>) -> Vec<Moments> {
        let sets = self.cut.sets(pieces.clone());
        if let Kind::Batch { mean, var } = &self.problem.layer.kind {
            let [mean, var] = [mean, var].map(|param| Channels::new(self.problem, param));
            let given = |set| Moments {
                count: 1,
                pivot: mean.from(0, set)[0],
                offset: 0.0,
                m2: var.from(0, set)[0],
            };
            return sets.map(given).collect();
        }
        if !self.problem.computes_moments() {
            return self.saved[sets].to_vec();
        }
        let in_place = self.sources.input.is_empty();
        let (input, start) = if in_place {
            (&*unwritten.results.first, unwritten.first_element)
        } else {
            (self.sources.input, 0)
        };
        let leaf = |piece: Piece| {
            let input = &input[piece.elements().start - start..][..piece.size.len()];
            Subarray {
                first: piece.sets().start,
                values: dispatch!(self.level, simd => piece_moments(simd, self.problem, &piece, input)),
            }
        };
        let wide = self.reduce(pieces, leaf, |a, b| a.join(b, WideMoments::join));
        wide.values.into_iter().map(Moments::from).collect()
    }

    fn context<'b>(&'b self, piece: &'b Piece, sets: &'b Subarray<Statistics>) -> Context<'b, T> {
        let sources = self.sources.part(&piece.elements());
        Context {
            problem: self.problem,
            piece,
            sources,
            sets: &sets.values[piece.sets().start - sets.first..],
            affine: &self.affine,
            streaming: self.streaming,
        }
    }

    fn cluster(&self, pieces: Range<usize>, mut unwritten: Unwritten<'_, T>) -> Subarray<Sums> {
        let problem = self.problem;
        let moments = self.moments(pieces.clone(), &unwritten);
        let kept = std::mem::take(&mut unwritten.moments);
        kept.iter_mut().zip(&moments).for_each(|(kept, moments)| *kept = *moments);
        let values = moments.iter().map(|&moments| Statistics::new(moments, problem)).collect();
        let mut sets = Subarray { first: unwritten.first_set, values };

        let mut sums = PieceSums::default();
        if problem.sums_parameters() || problem.computes_sums() {
            let leaf = |piece| dispatch!(self.level, simd => piece_gradient_sums(simd, self.context(&piece, &sets)));
            let join = |a: PieceSums, b: PieceSums| PieceSums {
                sets: a.sets.join(b.sets, add_sums),
                parameters: a.parameters.join(b.parameters, add_sums),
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
        if problem.gradients().input && !problem.frozen() {
            for (index, (set, moments)) in sets.values.iter_mut().zip(&moments).enumerate() {
                let given = self.saved_sums.get(sets.first + index);
                let [sum, projection] = given.map_or_else(
                    || sums.sets.values[index],
                    |given| [given.gradient.into(), given.projection.into()],
                );
                let share = f64::from(moments.count.max(1)).recip();
                set.mean_gradient = if problem.centred() { (sum * share) as f32 } else { 0.0 };
                set.mean_projection = (projection * share) as f32;
            }
        }

        if !(unwritten.results.first.is_empty() && unwritten.results.second.is_empty()) {
            let pass = Tree {
                serial_len: self.serial_pieces,
                split: |unwritten, index| Unwritten::split(unwritten, &self.cut.piece(index)),
                leaf: |index, unwritten: Unwritten<'_, T>| {
                    self.write(self.context(&self.cut.piece(index), &sets), unwritten.results)
                },
                join: |(), ()| (),
            };
            pass.run(pieces, unwritten);
        }
        sums.parameters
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

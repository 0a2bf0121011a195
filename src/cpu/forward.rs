//! The forward pass's elementwise stage over a piece.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::activation::{between, bounds};
use super::cache::{Streamer, prefetch};
use super::parameters::Spread;
use super::segments::{Affine, Segment, Statistics, set_strides};
use super::spans::{Block, Context, Results, Span, blocks};
use super::vector::{Coefficient, LANES, Place, Vector, narrow, vectors, widen};
use super::walk::{Visitor, walk};
use crate::{Activation, Element, Layer};

/// Writes the output of any layer.
struct Forward<'a, T>(Results<'a, T>, Block);

impl<T: Element> Visitor<T> for Forward<'_, T> {
    const FOLDS: bool = true;

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    ) {
        let (len, output) = (range.len(), &mut self.0.first[range]);
        let (input, in_place) = (span.sources.input, span.sources.input.is_empty());
        for places in blocks(len) {
            span.activate(
                simd,
                if in_place { output } else { input },
                places.clone(),
                false,
                &mut self.1,
            );
            for (index, values) in places.zip(&self.1.0) {
                Place::nth(index, len).store(Vector::load_array(simd, *values), output);
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        self.0.zero_padding(segment);
    }
}

#[inline(always)]
pub(super) fn write_output<S: Simd, T: Element>(
    simd: S,
    context: Context<'_, T>,
    results: Results<'_, T>,
) {
    walk(simd, context, &mut Forward(results, Block::default()));
}

/// Whether a layer has no residual, and no activation but bounds.
pub(super) fn is_plain(layer: &Layer) -> bool {
    !layer.residual
        && (layer.activation == Activation::Identity || bounds(layer.activation).is_some())
}

#[inline(always)]
fn bounded<S: Simd>(z: Vector<S>, bounds: Option<(f32, f32)>) -> Vector<S> {
    if let Some((low, high)) = bounds { between(z, low, high) } else { z }
}

/// Writes the output of a plain layer, in the tightest loop there is.
struct Plain<'a, 'b, T> {
    /// The output from element `written` on.
    unwritten: &'a mut [T],
    written: usize,
    /// With how many bytes ahead to prefetch.
    streamer: Option<(&'b Streamer<'a>, usize)>,
    /// The last vector of a streamed span, whose end waits here for the next span's first vector.
    /// An ordinary store would fetch the cache line that they share.
    seam: [[T; LANES]; 2],
}

/// Shorter spans are not worth aligning or streaming.
const LONG_SPAN: usize = 256;

impl<'a, T: Element> Plain<'a, '_, T> {
    #[inline(always)]
    fn take_until(&mut self, end: usize) -> &'a mut [T] {
        let taken;
        (taken, self.unwritten) =
            std::mem::take(&mut self.unwritten).split_at_mut(end - self.written);
        self.written = end;
        taken
    }

    /// Writes what waits in the seam, which ends at `end`.
    #[inline(always)]
    fn close_seam(&mut self, end: usize) {
        if self.written < end {
            let output = self.take_until(end);
            output.copy_from_slice(&self.seam[0][LANES - output.len()..]);
        }
    }

    /// Streams the seam with the span before, and returns the span's aligned vectors.
    #[inline(always)]
    fn stream_seam<S: Simd>(
        &mut self,
        simd: S,
        streamer: &Streamer<'a>,
        range: Range<usize>,
        start: usize,
        [first, last]: [Vector<S>; 2],
    ) -> &'a mut [T] {
        let waiting = range.start - self.written;
        let head = self.take_until(range.start + start);
        self.seam[1] = narrow(first);
        let joined = &self.seam.as_flattened()[LANES - waiting..LANES + start];
        match joined.try_into() {
            Ok(whole) => streamer.fill(simd, head.as_chunks_mut().0, |_| whole),
            Err(_) => head.copy_from_slice(joined),
        }
        self.seam[0] = narrow(last);
        self.take_until(range.end - (range.len() - start) % LANES)
    }
}

impl<T: Element> Visitor<T> for Plain<'_, '_, T> {
    const FOLDS: bool = true;
    const CYCLES: bool = true;

    #[inline(always)]
    fn aligned_start(&self, range: &Range<usize>) -> usize {
        let first = self.unwritten.as_ptr().wrapping_add(range.start - self.written);
        let to_aligned = first.align_offset(size_of::<[T; LANES]>()) % LANES;
        if range.len() >= LONG_SPAN { to_aligned } else { range.len().min(LANES) }
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    ) {
        let (len, start) = (range.len(), self.aligned_start(&range));
        let input = span.sources.input;
        let streamer = self.streamer.filter(|_| len >= LONG_SPAN);
        // The two ends overlap the middle. In place they are read first and written last.
        let [first, last] = [Place::nth(0, len), Place::nth((len - 1) / LANES, len)];
        let source = if input.is_empty() { &self.unwritten[..len] } else { input };
        let bounds = bounds(span.activation);
        let first_value = bounded(span.scaled(first, span.normalized(simd, first, source)), bounds);
        let last_value = bounded(span.scaled(last, span.normalized(simd, last, source)), bounds);

        let (Statistics { pivot, rstd, shift, .. }, Affine { scale, bias }) =
            (span.statistics, span.affine);
        let count = pivot.period().min((len - start) / LANES);
        let (pivot, rstd, shift) = (
            pivot.vectors(simd, start, count),
            rstd.vectors(simd, start, count),
            shift.vectors(simd, start, count),
        );
        let (scale, bias) = (scale.vectors(simd, start, count), bias.vectors(simd, start, count));
        // An attribute is allowed on a closure only as an argument.
        let result = std::convert::identity(
            #[inline(always)]
            |index: usize, input: &[T; LANES]| {
                let normalized =
                    (widen(simd, input) - pivot(index)).mul_add(rstd(index), shift(index));
                narrow::<S, T>(bounded(normalized.mul_add(scale(index), bias(index)), bounds))
            },
        );
        if input.is_empty() {
            let output = self.take_until(range.end);
            for period in output[start..].as_chunks_mut().0.chunks_mut(count.max(1)) {
                for (index, values) in (0..count).zip(period) {
                    *values = result(index, values);
                }
            }
            first.store(first_value, output);
            return last.store(last_value, output);
        }
        let middle = if let Some((streamer, _)) = streamer {
            self.stream_seam(simd, streamer, range, start, [first_value, last_value])
        } else {
            self.close_seam(range.start);
            let output = self.take_until(range.end);
            first.store(first_value, output);
            last.store(last_value, output);
            &mut output[start..]
        };
        let (mut output, mut input) = (middle.as_chunks_mut().0, &input[start..]);
        while !output.is_empty() {
            let (period, count) = (input, count.min(output.len()));
            let (values, period) =
                (output.split_off_mut(..count).unwrap_or_default(), vectors(period, count));
            input = &input[count * LANES..];
            match streamer {
                Some((streamer, ahead)) => streamer.fill(
                    simd,
                    values,
                    #[inline(always)]
                    |index| {
                        prefetch(&period[index], ahead);
                        result(index, &period[index])
                    },
                ),
                _ => {
                    for (index, (values, input)) in values.iter_mut().zip(period).enumerate() {
                        *values = result(index, input);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        if segment.valid.end < segment.end {
            self.close_seam(segment.valid.end);
            self.take_until(segment.end).fill(T::zeroed());
        }
    }
}

#[inline(always)]
pub(super) fn write_plain_output<S: Simd, T: Element>(
    simd: S,
    context: Context<'_, T>,
    results: Results<'_, T>,
) {
    let (size, is_padded) = (context.piece.size, context.problem.padding.is_some());
    if (LANES..LONG_SPAN).contains(&size.inner)
        && size.group == 1
        && !is_padded
        && context.affine.spread != Spread::Element
        && !context.sources.input.is_empty()
    {
        return write_small_planes(simd, context, results.first);
    }
    let streamer = context.streaming.map(|_| Streamer::default());
    let streamer = streamer.as_ref().zip(context.streaming);
    let mut plain =
        Plain { unwritten: results.first, written: 0, streamer, seam: [[T::zeroed(); LANES]; 2] };
    walk(simd, context, &mut plain);
    plain.close_seam(size.len());
}

/// On planes such as 7 × 7, the general walk would cost more than the work.
#[inline(always)]
fn write_small_planes<S: Simd, T: Element>(simd: S, context: Context<'_, T>, output: &mut [T]) {
    let Context { problem, piece, sources, sets, affine, .. } = context;
    let bounds = bounds(problem.layer.activation);
    let (len, width) = (piece.size.inner, piece.size.width());
    for (row, (input, output)) in
        sources.input.chunks_exact(width).zip(output.chunks_exact_mut(width)).enumerate()
    {
        let sample = row / piece.size.outer;
        let sets = &sets[sample * set_strides(piece).0..];
        let Affine { scale, bias } = affine.from(sample * affine.sample_stride);
        let planes = input.chunks_exact(len).zip(output.chunks_exact_mut(len));
        for ((input, output), (&statistics, (&scale, &bias))) in
            planes.zip(sets.iter().zip(scale.iter().zip(bias)))
        {
            let span = Span {
                sources,
                statistics,
                affine: Affine { scale, bias },
                activation: Default::default(),
            };
            for index in 0..len.div_ceil(LANES) {
                let place = Place::nth(index, len);
                let z = span.scaled(place, span.normalized(simd, place, input));
                place.store(bounded(z, bounds), output);
            }
        }
    }
}

//! The forward pass's elementwise stage over a piece.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::cache::{Streamer, prefetch};
use super::segments::{Affine, Segment, Statistics};
use super::spans::{Block, Context, EMPTY_BLOCK, Results, Span, Visitor, blocks, walk};
use super::vector::{Coefficient, LANES, Place, Vector, narrow, vectors, widen};
use crate::Element;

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
            for (index, values) in places.zip(&self.1) {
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
    walk(simd, context, &mut Forward(results, EMPTY_BLOCK));
}

/// Writes the output of a layer with no residual and no activation, in the tightest loop there is.
struct Plain<'a, 'b, T> {
    /// The output from element `written` on.
    unwritten: &'a mut [T],
    written: usize,
    /// With how many bytes ahead to prefetch.
    streamer: Option<(&'b Streamer<'a>, usize)>,
}

/// Shorter spans are not worth aligning or streaming.
const LONG_SPAN: usize = 256;

impl<'a, T> Plain<'a, '_, T> {
    #[inline(always)]
    fn take_until(&mut self, end: usize) -> &'a mut [T] {
        let taken;
        (taken, self.unwritten) =
            std::mem::take(&mut self.unwritten).split_at_mut(end - self.written);
        self.written = end;
        taken
    }
}

impl<T: Element> Visitor<T> for Plain<'_, '_, T> {
    const FOLDS: bool = true;
    const CYCLES: bool = true;

    #[inline(always)]
    fn aligned_start(&self, range: &Range<usize>) -> usize {
        let to_aligned = self.unwritten.as_ptr().align_offset(size_of::<[T; LANES]>()) % LANES;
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
        let (output, input) = (self.take_until(range.end), span.sources.input);
        // The two ends overlap the middle. In place they are read first and written last.
        let [first, last] = [Place::nth(0, len), Place::nth((len - 1) / LANES, len)];
        let source = if input.is_empty() { &*output } else { input };
        let first_value = span.scaled(first, span.normalized(simd, first, source));
        let last_value = span.scaled(last, span.normalized(simd, last, source));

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
                narrow::<S, T>(normalized.mul_add(scale(index), bias(index)))
            },
        );
        if input.is_empty() {
            for period in output[start..].as_chunks_mut().0.chunks_mut(count.max(1)) {
                for (index, values) in (0..count).zip(period) {
                    *values = result(index, values);
                }
            }
            first.store(first_value, output);
            return last.store(last_value, output);
        }
        first.store(first_value, output);
        last.store(last_value, output);
        let (mut output, mut input) = (output[start..].as_chunks_mut().0, &input[start..]);
        while !output.is_empty() {
            let (period, count) = (input, count.min(output.len()));
            let (values, period) =
                (output.split_off_mut(..count).unwrap_or_default(), vectors(period, count));
            input = &input[count * LANES..];
            match self.streamer {
                Some((streamer, ahead)) if len >= LONG_SPAN => streamer.fill(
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
        if self.written < segment.end {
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
        && !context.sources.input.is_empty()
    {
        return write_small_planes(simd, context, results.first);
    }
    let streamer = context.streaming.map(|_| Streamer::default());
    walk(
        simd,
        context,
        &mut Plain {
            unwritten: results.first,
            written: 0,
            streamer: streamer.as_ref().zip(context.streaming),
        },
    );
}

/// On planes such as 7 × 7, the general walk would cost more than the work.
#[inline(always)]
fn write_small_planes<S: Simd, T: Element>(simd: S, context: Context<'_, T>, output: &mut [T]) {
    let Context { piece, sources, sets, affine, .. } = context;
    let (len, width, channel) = (piece.size.inner, piece.size.width(), piece.first_channel());
    for (row, (input, output)) in
        sources.input.chunks_exact(width).zip(output.chunks_exact_mut(width)).enumerate()
    {
        let sample = row / piece.size.outer;
        let sets = &sets[sample * piece.whole.set_strides().0..];
        let [scale, bias] = [&affine.scale, &affine.bias]
            .map(|values| values.from(piece.origin.samples + sample, channel));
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
                place.store(span.scaled(place, span.normalized(simd, place, input)), output);
            }
        }
    }
}

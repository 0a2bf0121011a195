//! Rounds an `f64` or integer input to `f32` without losing its spread.
//!
//! Timestamps that differ by seconds are all one `f32`. But a layer that subtracts a mean gives the
//! same result if each set is first moved by any number, so that is done before rounding.

use anyhow::Result;
use gpunorm::Layout;

use crate::case::Kind;
use crate::files::{Number, Tensor};

/// Which elements share statistics.
pub struct Sets {
    count: usize,
    /// Elements in a sample, and in a row that the sets repeat along.
    sample_len: usize,
    row_len: usize,
    /// Elements of a row in each set.
    span: usize,
    by_sample: bool,
    /// Elements in a step along the first spatial axis, its length, and the valid length of each sample.
    padding: Option<(usize, usize, Vec<u32>)>,
}

impl Sets {
    /// For a valid tensor that is not empty.
    pub fn new(kind: Kind, layout: Layout, shape: &[usize], lengths: Option<Vec<u32>>) -> Self {
        let product = |axes: &[usize]| axes.iter().product::<usize>();
        if let Kind::Layer(axis) | Kind::Rms(axis) = kind {
            let (leading, normalized) =
                shape.split_at(axis.rem_euclid(shape.len() as isize) as usize);
            let (count, span) = (product(leading), product(normalized));
            return Self {
                count,
                sample_len: span,
                row_len: span,
                span,
                by_sample: true,
                padding: None,
            };
        }
        let sample_len = product(&shape[1..]);
        let (channels, row_len, spatial) = match layout {
            Layout::Nchw => (shape[1], sample_len, 2),
            Layout::Nhwc => (shape[shape.len() - 1], shape[shape.len() - 1], 1),
        };
        let groups = if let Kind::Group(groups) = kind { groups } else { channels };
        let by_sample = !matches!(kind, Kind::Batch | Kind::BatchTraining);
        let padding =
            lengths.map(|lengths| (product(&shape[spatial + 1..]), shape[spatial], lengths));
        let count = groups * if by_sample { shape[0] } else { 1 };
        Self { count, sample_len, row_len, span: row_len / groups, by_sample, padding }
    }

    /// An element's set, unless it is padding.
    fn of(&self, index: usize) -> Option<usize> {
        let sample = index / self.sample_len;
        let is_padding = |(step, steps, lengths): &(usize, usize, Vec<u32>)| {
            index / step % steps >= lengths[sample] as usize
        };
        let first = if self.by_sample { sample * (self.row_len / self.span) } else { 0 };
        (!self.padding.as_ref().is_some_and(is_padding))
            .then(|| first + index % self.row_len / self.span)
    }
}

/// What was subtracted from one set: one of its values, and then the mean's distance from that.
#[derive(Clone, Copy, Default)]
pub struct Centre {
    anchor: Number,
    offset: f64,
    pub count: usize,
}

impl Centre {
    pub fn value(self) -> f64 {
        self.anchor.value() + self.offset
    }
}

/// Where a layer wants its sets.
pub enum Around<'a> {
    /// RMS norm subtracts nothing.
    Zero,
    OwnMean,
    GivenMean(&'a Tensor),
}

/// The input less the centre of each set, and those centres. Padding becomes 0.
pub fn centred(input: &Tensor, sets: &Sets, around: Around) -> Result<(Vec<f32>, Vec<Centre>)> {
    let mut centres = vec![Centre::default(); sets.count];
    let is_finite = |number: &Number| number.value().is_finite();
    for (index, number) in input.numbers().enumerate() {
        let Some(centre) = sets.of(index).map(|set| &mut centres[set]) else { continue };
        number.check_range("--input")?;
        if matches!(around, Around::OwnMean) && is_finite(&number) {
            centre.anchor = if centre.count == 0 { number } else { centre.anchor };
            centre.offset += number.minus(centre.anchor);
        }
        centre.count += usize::from(is_finite(&number));
    }
    centres.iter_mut().for_each(|centre| centre.offset /= centre.count.max(1) as f64);
    if let Around::GivenMean(mean) = around {
        centres.iter_mut().zip(mean.numbers()).for_each(|(centre, mean)| centre.anchor = mean);
    }
    let moved = |(index, number): (usize, Number)| {
        sets.of(index)
            .map_or(0.0, |set| (number.minus(centres[set].anchor) - centres[set].offset) as f32)
    };
    Ok((input.numbers().enumerate().map(moved).collect(), centres))
}

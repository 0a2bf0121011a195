//! Rounds an `f64` or integer input to `f32` without losing its spread.
//!
//! Timestamps that differ by seconds are all one `f32`. But a layer that subtracts a mean gives the
//! same result if each set is first moved by any number, so that is done before rounding. Where
//! the squares would overflow, epsilon is nothing beside them, and the set can be shrunk as well.

use anyhow::{Result, ensure};

use crate::files::{Number, Tensor};
use gpunorm::reference::{Kind, Shapes};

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
    pub fn new(kind: Kind, shapes: &Shapes, shape: &[usize], lengths: Option<Vec<u32>>) -> Self {
        let product = |axes: &[usize]| axes.iter().product::<usize>();
        let (count, own) = (shapes.sets(), shapes.axes.clone());
        let (row_len, inner) = (product(&shape[own.start..]), product(&shape[own.end..]));
        if shapes.are_normalized {
            return Self {
                count,
                sample_len: row_len,
                row_len: inner,
                span: 1,
                by_sample: true,
                padding: None,
            };
        }
        let groups = if let Kind::Group(groups) = kind { groups } else { shape[own.start] };
        let by_sample = !matches!(kind, Kind::Batch | Kind::BatchTraining);
        let spatial = if own.start == 1 { 2 } else { 1 };
        let padding =
            lengths.map(|lengths| (product(&shape[spatial + 1..]), shape[spatial], lengths));
        Self {
            count,
            sample_len: product(&shape[1..]),
            row_len,
            span: row_len / groups,
            by_sample,
            padding,
        }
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

/// A variance whose sum over any set fits `f32`, and the largest epsilon that is lost beside it.
const SHRUNK_VARIANCE: f64 = 1e24;
const NEGLIGIBLE_EPS: f32 = 1e15;

/// What was subtracted from one set, as one of its values and the mean's distance from that, and what
/// it was then divided by.
#[derive(Clone, Copy, Default)]
pub struct Centre {
    anchor: Number,
    offset: f64,
    pub divisor: f64,
    pub count: usize,
}

impl Centre {
    pub fn value(self) -> f64 {
        self.anchor.value() + self.offset
    }

    fn distance(self, number: Number) -> f64 {
        number.minus(self.anchor) - self.offset
    }
}

/// An input in `f32`, and how each set got there.
pub struct Centred {
    pub values: Vec<f32>,
    pub centres: Vec<Centre>,
    sets: Sets,
}

impl Centred {
    /// Whether any set was divided, which changes its gradient.
    pub fn is_shrunk(&self) -> bool {
        self.centres.iter().any(|centre| centre.divisor != 1.0)
    }

    /// Rounds numbers of the input's shape as they are, with 0 for padding.
    pub fn rounded(&self, numbers: impl Iterator<Item = Number>) -> Vec<f32> {
        let each = |(index, number): (_, Number)| {
            self.sets.of(index).map_or(0.0, |_| number.value() as f32)
        };
        numbers.enumerate().map(each).collect()
    }

    /// Turns the gradient of `values` into that of the input.
    pub fn restore_gradient(&self, gradient: &mut [f32]) {
        for (index, gradient) in gradient.iter_mut().enumerate() {
            let divisor = self.sets.of(index).map_or(1.0, |set| self.centres[set].divisor);
            *gradient = (f64::from(*gradient) / divisor) as f32;
        }
    }
}

/// Where a layer wants its sets.
pub enum Around<'a> {
    /// RMS and L2 norm subtract nothing.
    Zero,
    OwnMean,
    GivenMean(&'a Tensor),
}

/// Padding becomes 0.
pub fn centred<Numbers: Iterator<Item = Number>>(
    numbers: impl Fn() -> Numbers,
    sets: Sets,
    around: Around,
    eps: f32,
) -> Result<Centred> {
    let mut centres = vec![Centre::default(); sets.count];
    let is_finite = |number: &Number| number.value().is_finite();
    for (index, number) in numbers().enumerate() {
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
    let mut squares = vec![0.0; sets.count];
    let may_overflow = !matches!(around, Around::GivenMean(_));
    for (index, number) in numbers().enumerate().take_while(|_| may_overflow) {
        if let Some(set) = sets.of(index).filter(|_| is_finite(&number)) {
            squares[set] += centres[set].distance(number).powi(2);
        }
    }
    for (centre, squares) in centres.iter_mut().zip(squares) {
        let ratio = squares / centre.count.max(1) as f64 / SHRUNK_VARIANCE;
        centre.divisor = if squares > 1e36 { ratio.sqrt() } else { 1.0 };
        ensure!(
            centre.divisor == 1.0 || eps <= NEGLIGIBLE_EPS,
            "--eps is too large for an input whose squares are near the end of f32's range"
        );
    }
    let moved = |(index, number)| {
        sets.of(index)
            .map_or(0.0, |set| (centres[set].distance(number) / centres[set].divisor) as f32)
    };
    Ok(Centred { values: numbers().enumerate().map(moved).collect(), centres, sets })
}

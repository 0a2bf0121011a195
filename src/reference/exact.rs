//! The plain formulas in f64, and how far a result may be from them. They share no code with the
//! back ends.

use rayon::prelude::*;

use super::{Affine, Case, Data, EARLIER_GRADIENT, Kind, Outcome};
use crate::{Activation, DType, Layout, Moments, Operand};

/// The error allowed, relative to a value's magnitude, before it is rounded to its type.
const TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy, Default)]
struct Set {
    count: f64,
    mean: f64,
    var: f64,
    /// The means of `g`, `g * normalized` and `g²`, where `g` is the scaled gradient.
    gradient: [f64; 3],
}

/// A value, and the size of the terms that made it.
type Expected = (f64, f64);

struct Element {
    set: usize,
    /// Indices into the scale and the bias.
    affine: [usize; 2],
    rstd: f64,
    normalized: f64,
    scale: f64,
    before_activation: f64,
    magnitude: f64,
}

pub struct Reference<'a> {
    case: &'a Case,
    data: &'a Data,
    /// Elements in a sample, channels, and elements between two channels.
    sizes: [usize; 3],
    sets: Vec<Set>,
    /// The shapes of the scale, the bias and the broadcast addend, and their gradients.
    shapes: [Vec<usize>; 3],
    grad_parameters: [Vec<Expected>; 3],
}

impl<'a> Reference<'a> {
    pub fn new(case: &'a Case, data: &'a Data) -> Self {
        let mut reference = Self::forward(case, data);
        if case.backward.is_some() {
            reference.sum_gradients();
        }
        reference
    }

    fn forward(case: &'a Case, data: &'a Data) -> Self {
        let shapes = case.shapes();
        let (sample_len, channels) =
            (case.elements() / shapes.samples.max(1), shapes.channels.iter().product::<usize>());
        let sizes = [sample_len, channels, case.shape[shapes.axes.end..].iter().product()];
        let mut sets = vec![Set::default(); shapes.sets()];
        let earlier = if case.accumulates { EARLIER_GRADIENT.into() } else { 0.0 };
        let grad_parameters = [&data.scale, &data.bias, &data.broadcast_addend]
            .map(|values| vec![(earlier, earlier); values.len()]);
        let shapes =
            [case.scale, case.bias, case.broadcast_addend().unwrap_or(Affine::Scalar(0.0))]
                .map(|affine| case.shape_of(affine));
        let mut reference = Self { case, data, sizes, sets: Vec::new(), shapes, grad_parameters };
        let values = || {
            (0..case.elements())
                .filter(|&index| data.is_hidden.get(index) != Some(&true))
                .filter_map(|index| Some((reference.set_of(index)?, reference.sum(index))))
        };
        if case.kind == Kind::Batch {
            for (set, (&mean, &var)) in sets.iter_mut().zip(data.mean.iter().zip(&data.var)) {
                (set.mean, set.var) = (mean.into(), var.into());
            }
        } else {
            for (set, x) in values() {
                sets[set].count += 1.0;
                sets[set].mean += if case.kind.has_mean() { x } else { 0.0 };
            }
            sets.iter_mut().for_each(|set| set.mean /= set.count.max(1.0));
            values().for_each(|(set, x)| {
                sets[set].var += (x - sets[set].mean).powi(2) / sets[set].count
            });
        }
        reference.sets = sets;
        reference
    }

    /// An element's index into the scale, the bias or the broadcast addend.
    fn address(&self, which: usize, index: usize) -> usize {
        super::broadcast_address(&self.case.shape, &self.shapes[which], index)
    }

    /// The formula rounds this one addition to `f32`.
    fn sum(&self, index: usize) -> f64 {
        let Data { input, addend, broadcast_addend, .. } = self.data;
        let addend = addend.get(index).or_else(|| broadcast_addend.get(self.address(2, index)));
        (input[index] + addend.unwrap_or(&0.0)).into()
    }

    /// An element's set, unless it is padding.
    fn set_of(&self, index: usize) -> Option<usize> {
        let [sample_len, channels, step] = self.sizes;
        let (sample, channel) = (index / sample_len, index / step % channels);
        if self.case.lengths {
            let position = if self.case.layout == Layout::Nchw {
                index % step
            } else {
                index % sample_len / channels
            };
            let per_length = sample_len / channels / self.case.positions();
            if position >= self.data.lengths[sample] as usize * per_length {
                return None;
            }
        }
        Some(match self.case.kind {
            Kind::Instance => sample * channels + channel,
            Kind::Batch | Kind::BatchTraining => channel,
            Kind::Group(groups) => sample * groups + channel / (channels / groups),
            Kind::Layer(_) | Kind::Rms(_) | Kind::L2(_) => {
                index / step / channels * step + index % step
            }
        })
    }

    fn element(&self, index: usize) -> Option<Element> {
        let (data, set) = (self.data, self.set_of(index)?);
        let affine = [0, 1].map(|which| self.address(which, index));
        let (scale, bias) = (
            f64::from(data.scale[affine[0]] + self.case.scale_offset),
            f64::from(data.bias[affine[1]]),
        );
        let residual = data.residual.get(index).copied().map_or(0.0, f64::from);
        let (Set { mean, var, count, .. }, eps) = (self.sets[set], f64::from(self.case.eps));
        let (rstd, unit) = match self.case.kind {
            _ if !var.is_finite() => (f64::NAN, 1.0),
            _ if count == 0.0 && self.case.kind != Kind::Batch => (0.0, 1.0),
            Kind::L2(_) => ((var * count).sqrt().max(eps).recip(), count.sqrt().recip()),
            _ => ((var + eps).sqrt().recip(), 1.0),
        };
        let normalized = (self.sum(index) - mean) * rstd;
        let magnitude = scale.abs() * (unit + normalized.abs()) + bias.abs() + residual.abs();
        Some(Element {
            set,
            affine,
            rstd,
            normalized,
            scale,
            before_activation: normalized * scale + bias + residual,
            magnitude,
        })
    }

    /// The elements whose activation is about to change its slope abruptly.
    pub fn near_kinks(case: &Case, data: &Data) -> Vec<usize> {
        let kinks = match case.activation {
            Activation::Relu | Activation::LeakyRelu(_) => [0.0; 2],
            Activation::Clamp(low, high) => [low, high].map(f64::from),
            _ => return Vec::new(),
        };
        let reference = Reference::forward(case, data);
        let is_near = |element: Element| {
            kinks
                .iter()
                .any(|kink| (element.before_activation - kink).abs() <= 1e-3 * element.magnitude)
        };
        (0..case.elements())
            .filter(|&index| reference.element(index).is_some_and(is_near))
            .collect()
    }

    pub fn output(&self, index: usize) -> Expected {
        self.element(index).map_or((0.0, 0.0), |element| {
            (activate(self.case.activation, element.before_activation).0, element.magnitude)
        })
    }

    /// The gradient before the activation, and the one that came in.
    fn gradient(&self, index: usize, element: &Element) -> (f64, f64) {
        let incoming = f64::from(self.data.grad_output[index]);
        (incoming * activate(self.case.activation, element.before_activation).1, incoming)
    }

    fn sum_gradients(&mut self) {
        for index in 0..self.case.elements() {
            let Some(element) = self.element(index) else { continue };
            let (dz, incoming) = self.gradient(index, &element);
            let (g, set) = (dz * element.scale, &mut self.sets[element.set]);
            for (mean, term) in set.gradient.iter_mut().zip([
                g,
                g * element.normalized,
                (incoming * element.scale).powi(2),
            ]) {
                *mean += term / set.count.max(1.0);
            }
            for (which, term) in [dz * element.normalized, dz].into_iter().enumerate() {
                let (sum, magnitude) = &mut self.grad_parameters[which][element.affine[which]];
                *sum += term;
                *magnitude += term.abs() + incoming.abs();
            }
        }
        for index in
            (0..self.case.elements()).take_while(|_| !self.data.broadcast_addend.is_empty())
        {
            let ((term, size), address) = (self.grad_input(index), self.address(2, index));
            let (sum, magnitude) = &mut self.grad_parameters[2][address];
            (*sum, *magnitude) = (*sum + term, *magnitude + size);
        }
    }

    fn grad_input(&self, index: usize) -> Expected {
        let Some(element) = self.element(index) else { return (0.0, 0.0) };
        let (dz, incoming) = self.gradient(index, &element);
        let Set { gradient: [mean, projection, squares], count, var, .. } = self.sets[element.set];
        let (correction, size) = match self.case.kind {
            Kind::Batch => (0.0, 0.0),
            Kind::L2(_) if (var * count).sqrt() < self.case.eps.into() => (0.0, 0.0),
            Kind::L2(_) => (element.normalized * projection * count, squares.sqrt()),
            Kind::Rms(_) => (element.normalized * projection, squares.sqrt()),
            _ => (mean + element.normalized * projection, squares.sqrt()),
        };
        let magnitude = (incoming * element.scale).abs() + size * (1.0 + element.normalized.abs());
        let at_sum = self.data.grad_sum.get(index).copied().map_or(0.0, f64::from);
        (
            (dz * element.scale - correction) * element.rstd + at_sum,
            magnitude * element.rstd + at_sum.abs(),
        )
    }

    fn grad_residual(&self, index: usize) -> Expected {
        self.element(index).map_or((0.0, 0.0), |element| {
            let (dz, incoming) = self.gradient(index, &element);
            (dz, incoming.abs())
        })
    }

    fn running(&self, index: usize) -> [Expected; 2] {
        let (running, set) = (self.case.running.unwrap_or_default(), self.sets[index]);
        let weight = if set.count < 2.0 { 0.0 } else { f64::from(running.weight) };
        let var =
            set.var * if running.unbiased { set.count / (set.count - 1.0).max(1.0) } else { 1.0 };
        let blend = |old: f32, new: f64, size: f64| {
            ((1.0 - weight) * f64::from(old) + weight * new, f64::from(old).abs() + size)
        };
        [
            blend(self.data.mean[index], set.mean, set.mean.abs() + var.sqrt()),
            blend(self.data.var[index], var, var),
        ]
    }

    /// The worst error in an outcome, as a share of what is allowed, or the first wrong value. A
    /// result that is rounded to 16 bits counts only what one step of its type does not explain.
    pub fn verify(&self, outcome: &Outcome) -> Result<f64, String> {
        self.verify_only(outcome, |_| true)
    }

    /// The same for the results of these names. Each must be whole, and the others empty.
    pub fn verify_only(
        &self,
        outcome: &Outcome,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<f64, String> {
        let lengths = outcome.floats().into_iter().map(|(operand, values)| (operand, values.len()));
        for (operand, actual) in lengths.chain([(Operand::Statistics, outcome.statistics.len())]) {
            let expected = if wanted(operand.name()) { self.case.result_len(operand) } else { 0 };
            if actual != expected {
                return Err(format!("{operand} has {actual} values, not {expected}"));
            }
        }
        let mut errors = Vec::new();
        for (operand, values) in outcome.floats() {
            let expected = |index| self.expected(operand, index);
            errors.push(compare(operand.name(), self.case.dtype_of(operand), values, expected)?);
        }
        let mut statistic =
            |name, of: fn(Moments) -> f64, expected: &(dyn Fn(Set) -> Expected + Sync)| {
                let values: Vec<_> =
                    outcome.statistics.iter().map(|&moments| of(moments) as f32).collect();
                compare(name, DType::F32, &values, |index| expected(self.sets[index]))
                    .map(|error| errors.push(error))
            };
        statistic("count", |moments| moments.count.into(), &|set| (set.count, 0.0))?;
        statistic("mean", Moments::mean, &|set| (set.mean, set.var.sqrt()))?;
        statistic("var", Moments::variance, &|set| (set.var, set.var + f64::from(self.case.eps)))?;
        Ok(errors.into_iter().fold(0.0, f64::max))
    }

    fn expected(&self, result: Operand, index: usize) -> Expected {
        match result {
            Operand::RunningMean => self.running(index)[0],
            Operand::RunningVar => self.running(index)[1],
            Operand::Sum => (self.set_of(index).map_or(0.0, |_| self.sum(index)), 0.0),
            Operand::GradBroadcastAddend => self.grad_parameters[2][index],
            Operand::GradInput | Operand::GradAddend => self.grad_input(index),
            Operand::GradResidual => self.grad_residual(index),
            Operand::GradScale => self.grad_parameters[0][index],
            Operand::GradBias => self.grad_parameters[1][index],
            _ => self.output(index),
        }
    }
}

pub(super) fn compare(
    name: &str,
    dtype: DType,
    values: &[f32],
    expected: impl Fn(usize) -> Expected + Sync,
) -> Result<f64, String> {
    // A step of the type, its smallest normal value, and its largest value.
    let (step, tiny, largest) = match dtype {
        DType::F32 => (f32::EPSILON, f32::MIN_POSITIVE, f32::MAX),
        DType::F16 => (2f32.powi(-10), 2f32.powi(-14), 65504.0),
        DType::BF16 => (2f32.powi(-7), f32::MIN_POSITIVE, f32::MAX),
        // Bytes round to nearest.
        DType::U8 => (0.0, 0.5, 255.0),
    };
    let error = |(index, &value): (usize, &f32)| {
        let (mut want, magnitude) = expected(index);
        if dtype == DType::U8 {
            want = if want > 0.0 { want.min(255.0) } else { 0.0 };
        }
        let excess =
            (f64::from(value) - want).abs() - f64::from(step) * want.abs() - f64::from(tiny);
        let overflowed =
            value.is_infinite() && want * f64::from(value.signum()) > f64::from(largest);
        let both_spoiled = if name == "output" {
            value.is_nan() && want.is_nan()
        } else {
            !value.is_finite() && !want.is_finite()
        };
        if excess <= 0.0 || overflowed || both_spoiled {
            return Ok(0.0);
        }
        let share = excess / (TOLERANCE * magnitude);
        if share <= 1.0 {
            Ok(share)
        } else {
            Err(format!("{name}[{index}] is {value}, not {want}"))
        }
    };
    values
        .par_iter()
        .enumerate()
        .with_min_len(1 << 14)
        .map(error)
        .try_reduce(|| 0.0, |a, b| Ok(a.max(b)))
}

/// The activation's value and slope.
fn activate(activation: Activation, z: f64) -> (f64, f64) {
    let gated = |gate: f64, gate_slope: f64| (z * gate, gate + z * gate_slope);
    let logistic = |t: f64, t_slope: f64| {
        let s = 0.5 + 0.5 * (t / 2.0).tanh();
        gated(s, s * (1.0 - s) * t_slope)
    };
    let root = (2.0 / std::f64::consts::PI).sqrt();
    match activation {
        Activation::Relu => (z.clamp(0.0, f64::INFINITY), (z > 0.0).into()),
        Activation::LeakyRelu(slope) => gated(if z > 0.0 { 1.0 } else { slope.into() }, 0.0),
        Activation::Clamp(low, high) => {
            (z.clamp(low.into(), high.into()), (z > low.into() && z < high.into()).into())
        }
        Activation::Silu => logistic(z, 1.0),
        Activation::Gelu => {
            gated(0.5 + 0.5 * libm::erf(z / 2f64.sqrt()), root / 2.0 * (-z * z / 2.0).exp())
        }
        Activation::GeluTanh => logistic(
            2.0 * root * (z + 0.044715 * z.powi(3)),
            2.0 * root * (1.0 + 3.0 * 0.044715 * z * z),
        ),
        Activation::Identity => (z, 1.0),
    }
}

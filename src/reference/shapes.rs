//! The kinds of layer, and the shapes of their parameters and statistics.

use std::ops::Range;

use crate::problem::Meaning;
use crate::{Layer, Layout, Param};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Instance,
    Batch,
    BatchTraining,
    Group(usize),
    Layer(isize),
    Rms(isize),
    L2(isize),
}

impl Kind {
    pub fn has_mean(self) -> bool {
        !matches!(self, Self::Rms(_) | Self::L2(_))
    }

    /// Any `axes` stand in for the kind's own axis. Only `Batch` uses `mean` and `var`.
    pub fn layer(self, axes: &[isize], mean: Param, var: Param) -> Layer {
        match (self, axes) {
            (Self::Instance, _) => Layer::instance(),
            (Self::Batch, _) => Layer::batch(mean, var),
            (Self::BatchTraining, _) => Layer::batch_training(),
            (Self::Group(groups), _) => Layer::group(groups),
            (Self::Layer(axis), []) => Layer::layer(axis),
            (Self::Rms(axis), []) => Layer::rms(axis),
            (Self::L2(axis), []) => Layer::l2(axis),
            (Self::Layer(_), _) => Layer::layer_over(axes),
            (Self::Rms(_), _) => Layer::rms_over(axes),
            (Self::L2(_), _) => Layer::l2_over(axes),
        }
    }
}

/// The shapes that go with a valid tensor.
#[derive(Clone, Debug)]
pub struct Shapes {
    pub rank: usize,
    pub samples: usize,
    /// The axis of the channels, or the normalized axes.
    pub axes: Range<usize>,
    /// The sizes of those, which is the shape of a plain scale or bias.
    pub channels: Vec<usize>,
    pub statistics: Vec<usize>,
    /// Whether the layer normalizes `axes`, and so has no channels.
    pub are_normalized: bool,
}

impl Shapes {
    pub fn new(kind: Kind, axes: &[isize], layout: Layout, shape: &[usize]) -> Self {
        let (rank, resolve) =
            (shape.len(), |axis: isize| axis.rem_euclid(shape.len() as isize) as usize);
        let normalized = match (kind, axes.iter().map(|&axis| resolve(axis)).min()) {
            (_, Some(first)) => Some(first..first + axes.len()),
            (Kind::Layer(axis) | Kind::Rms(axis) | Kind::L2(axis), _) => Some(resolve(axis)..rank),
            _ => None,
        };
        let are_normalized = normalized.is_some();
        let axes = normalized.unwrap_or(if layout == Layout::Nchw { 1..2 } else { rank - 1..rank });
        let (samples, channels) =
            (if axes.start > 0 { shape[0] } else { 1 }, shape[axes.clone()].to_vec());
        let statistics = match kind {
            Kind::Instance => vec![samples, channels[0]],
            Kind::Group(groups) => vec![samples, groups],
            Kind::Batch | Kind::BatchTraining => channels.clone(),
            _ => [&shape[..axes.start], &shape[axes.end..]].concat(),
        };
        Self { rank, samples, axes, channels, statistics, are_normalized }
    }

    pub fn sets(&self) -> usize {
        self.statistics.iter().product()
    }

    /// The shape, in the tensor's rank, of a parameter that fits it.
    pub fn lined_up(&self, parameter: &[usize], tensor: &[usize]) -> Vec<usize> {
        let meaning = Meaning { channels: self.axes.clone(), are_normalized: self.are_normalized };
        let mut shape = vec![1; self.rank];
        meaning
            .axes_of(parameter, tensor)
            .into_iter()
            .zip(parameter)
            .for_each(|(axis, &size)| shape[axis] = size);
        shape
    }

    /// The shape, in the tensor's rank, of a parameter with values for this many samples.
    pub fn broadcast(&self, samples: usize) -> Vec<usize> {
        let mut shape = vec![1; self.rank];
        shape[0] = samples;
        shape[self.axes.clone()].copy_from_slice(&self.channels);
        shape
    }
}

/// Where a tensor's element finds its value in a dense parameter of the same rank.
pub fn broadcast_address(tensor: &[usize], parameter: &[usize], mut index: usize) -> usize {
    let (mut address, mut stride) = (0, 1);
    for (&size, &own) in tensor.iter().zip(parameter).rev() {
        address += if own > 1 { index % size * stride } else { 0 };
        (index, stride) = (index / size, stride * own);
    }
    address
}

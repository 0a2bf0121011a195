//! The file that is added before the statistics.

use anyhow::Result;
use gpunorm::reference::Shapes;
use gpunorm::{Layer, Param};

use crate::files::{Number, Tensor};

pub struct Addend {
    pub file: Tensor,
    /// It has the input's shape, so it is a tensor and not a parameter.
    pub is_whole: bool,
}

impl Addend {
    pub fn open(argument: &str, input: &Tensor) -> Result<Self> {
        let file = Tensor::open("--add", argument)?;
        file.check_range("--add")?;
        Ok(Self { is_whole: file.shape == input.shape, file })
    }

    /// A centred input already holds the addend. The layer then adds zeros, for their gradient.
    pub fn add_to(&self, layer: Layer, is_centred: bool) -> Layer {
        if self.is_whole {
            return layer.addend().addend_gradients();
        }
        let mut values = self.file.to_f32();
        if is_centred {
            values.fill(0.0);
        }
        layer.broadcast_addend(Param::from(values).shape(&self.file.shape)).addend_gradients()
    }

    /// Its shape in the input's rank, by the rules of [`Param::shape`], which it must have passed.
    fn lined_up(&self, shapes: &Shapes) -> Vec<usize> {
        let (own, mut shape) = (&self.file.shape[..], vec![1; shapes.rank]);
        match *own {
            _ if own.len() == shapes.rank => shape.copy_from_slice(own),
            _ if own.len() == shapes.axes.len() => shape[shapes.axes.clone()].copy_from_slice(own),
            [samples, channels] if !shapes.are_normalized && [channels] == *shapes.channels => {
                shape = shapes.broadcast(samples);
            }
            _ => shape[shapes.rank - own.len()..].copy_from_slice(own),
        }
        shape
    }
}

/// The input's elements with the addend's, before anything is rounded.
pub fn exact_sums(
    input: &Tensor,
    addend: Option<&Addend>,
    shapes: &Shapes,
) -> impl Iterator<Item = Number> {
    let addend = addend.map(|addend| {
        let values: Vec<_> = addend.file.numbers().collect();
        (values, addend.lined_up(shapes))
    });
    input.numbers().enumerate().map(move |(mut index, number)| {
        let Some((values, shape)) = &addend else { return number };
        let (mut address, mut stride) = (0, 1);
        for (&size, &own) in input.shape.iter().zip(shape).rev() {
            address += index % size % own * stride;
            (index, stride) = (index / size, stride * own);
        }
        number.plus(values[address])
    })
}

//! The file that is added before the statistics.

use anyhow::Result;
use gpunorm::reference::{Shapes, broadcast_address};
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
}

/// The input's elements with the addend's, before anything is rounded.
pub fn exact_sums(
    input: &Tensor,
    addend: Option<&Addend>,
    shapes: &Shapes,
) -> impl Iterator<Item = Number> {
    let addend = addend.map(|addend| {
        let values: Vec<_> = addend.file.numbers().collect();
        (values, shapes.lined_up(&addend.file.shape, &input.shape))
    });
    input.numbers().enumerate().map(move |(index, number)| {
        let Some((values, shape)) = &addend else { return number };
        number.plus(values[broadcast_address(&input.shape, shape, index)])
    })
}

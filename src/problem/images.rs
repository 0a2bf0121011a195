//! Checks the tensors that are images, and gives them their strides.

use super::order::Meaning;
use super::strided::Strided;
use crate::pixels::Pixels;
use crate::tensor::Placement;
use crate::{Error, Layer, Operand, Pass, Result, TensorDesc};

/// The width of the images in a tensor, once the layer and the pass are known to suit those.
pub(super) fn width(
    layer: &Layer,
    tensor: &TensorDesc,
    pass: Pass,
    meaning: &Meaning,
) -> Result<Option<usize>> {
    let Some(operand) = tensor.images().next() else { return Ok(None) };
    let reason = if meaning.are_normalized {
        "is an image, which needs instance, batch or group norm; other layers take bytes as `DType::U8`"
    } else if pass.is_backward() {
        "is an image, which has no backward pass; describe it by a `DType`"
    } else if layer.lengths.is_some() {
        "is an image, which has no lengths; make the padding transparent"
    } else if tensor.shape.len() != 4 {
        "is an image, so the shape must be [N, H, W, C] or [N, C, H, W]"
    } else {
        return Ok(Some(tensor.shape[meaning.first_spatial() + 1]));
    };
    Err(Error::Unsupported { operand, reason })
}

/// Unless it has strides, an image lies row by row with its channels last, whatever the layout.
pub(super) fn strided(
    operand: Operand,
    pixels: Pixels,
    tensor: &TensorDesc,
    meaning: &Meaning,
) -> Result<Strided> {
    let (shape, channel, stored) = (&tensor.shape[..], meaning.channels.start, pixels.stored());
    let unsupported = |reason| Err(Error::Unsupported { operand, reason });
    if shape[channel] != pixels.colours() {
        let (format, colours, channels) = (pixels.format(), pixels.colours(), shape[channel]);
        return Err(Error::Colours { operand, format, colours, channels });
    }
    if pixels.is_texture && (shape[0] != 1 || shape.contains(&0)) {
        return unsupported("is a texture, which is one image and is not empty");
    }
    if pixels.is_texture && shape.iter().product::<usize>() > i32::MAX as usize {
        return Err(Error::TooLarge("a texture has 2^31 values or more"));
    }
    let given = tensor.placement_of(operand);
    let (mut strides, mut stride) = (vec![1; 4], stored);
    for axis in (0..4).rev().filter(|&axis| axis != channel) {
        (strides[axis], stride) = (stride, stride * shape[axis]);
    }
    let dense = Placement { offset: 0, strides };
    let mut array = Strided::tensor(shape, given.unwrap_or(&dense))?;
    array.is_placed = given.is_some();
    if given.is_some() && pixels.is_texture {
        return unsupported("is a texture, which takes no strides");
    }
    if pixels.has_alpha() && array.extent > 0 {
        let others = (0..4).filter(|&axis| axis != channel).map(|axis| array.strides[axis]);
        if array.strides[channel] != 1
            || !others.chain([array.offset]).all(|step| step.is_multiple_of(stored))
        {
            return Err(Error::Strides(
                "in pixels with alpha, the channels' stride is 1, and the offset and the other strides are multiples of 4",
            ));
        }
        array.extent += 1;
    }
    Ok(array)
}

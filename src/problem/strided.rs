//! Gives each tensor and parameter a stride along each axis of the tensor's shape.

use smallvec::SmallVec;

use super::order::Meaning;
use crate::tensor::Placement;
use crate::{Error, Operand, Param, Result};

type PerAxis = SmallVec<usize, 5>;

#[derive(Clone, Debug)]
pub(super) struct Strided {
    pub offset: usize,
    pub strides: PerAxis,
    /// The least length of the array.
    pub extent: usize,
    /// The caller gave the strides.
    pub is_placed: bool,
}

/// No array may have more elements, so that no size in bytes overflows.
fn checked(elements: Option<usize>) -> Result<usize> {
    let fits = |&elements: &usize| elements <= isize::MAX as usize / size_of::<f32>();
    elements.filter(fits).ok_or(Error::TooLarge("the tensor's size in bytes overflows"))
}

impl Strided {
    #[inline]
    pub fn dense(shape: &[usize]) -> Result<Self> {
        let (mut strides, mut stride) = (PerAxis::from(shape), 1usize);
        // Zeros are left out so that no product of some of the axes can overflow either.
        for axis in strides.iter_mut().rev() {
            let size = std::mem::replace(axis, stride);
            stride = checked(stride.checked_mul(size.max(1)))?;
        }
        Ok(Self {
            offset: 0,
            strides,
            extent: if shape.contains(&0) { 0 } else { stride },
            is_placed: false,
        })
    }

    /// One that steps by 1 along one axis, and broadcasts along the others.
    pub fn along(axis: usize, shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|other| usize::from(other == axis)).collect();
        Self { offset: 0, strides, extent: shape[axis], is_placed: false }
    }

    /// Elements may share an address.
    fn placed(shape: &[usize], Placement { offset, strides }: &Placement) -> Result<Self> {
        if strides.len() != shape.len() {
            return Err(Error::Strides("there must be one for each axis of the shape"));
        }
        if shape.contains(&0) {
            return Ok(Self { is_placed: true, ..Self::dense(shape)? });
        }
        let strides: PerAxis = strides
            .iter()
            .zip(shape)
            .map(|(&stride, &size)| if size > 1 { stride } else { 0 })
            .collect();
        let mut axes = shape.iter().zip(&strides);
        let last = axes.try_fold(*offset, |last, (size, stride)| {
            last.checked_add(stride.checked_mul(size - 1)?)
        });
        if shape.iter().any(|&size| size > 1 << 31) {
            return Err(Error::TooLarge("with strides, an axis has at most 2^31 elements"));
        }
        Ok(Self {
            offset: *offset,
            strides,
            extent: checked(last.and_then(|last| last.checked_add(1)))?,
            is_placed: true,
        })
    }

    /// Each element has an address of its own.
    pub fn tensor(shape: &[usize], placement: &Placement) -> Result<Self> {
        let placed = Self::placed(shape, placement)?;
        let mut axes: SmallVec<_, 5> =
            placed.strides.iter().zip(shape).filter(|axis| *axis.1 > 1).collect();
        axes.sort_unstable();
        let nested = axes.into_iter().try_fold(1, |reach, (&stride, size)| {
            (stride >= reach).then(|| reach + stride * (size - 1))
        });
        match nested {
            Some(_) => Ok(placed),
            None => Err(Error::Strides(
                "elements would overlap; in any order of the axes, each stride must step over all of the axes with smaller ones",
            )),
        }
    }
}

/// A parameter that is an array, lined up with the tensor.
pub(super) struct Broadcast<'a> {
    shape: PerAxis,
    /// The tensor's axis for each of the parameter's.
    axes: PerAxis,
    rank: usize,
    placement: Option<&'a Placement>,
}

impl<'a> Broadcast<'a> {
    #[inline]
    pub fn new(
        operand: Operand,
        param: &'a Param,
        tensor: &[usize],
        meaning: &Meaning,
    ) -> Result<Self> {
        let Param::Shaped(shaped) = param else {
            return Self::flat(operand, param, tensor, meaning);
        };
        let shape = shaped.shape.as_deref().ok_or(Error::Unsupported {
            operand,
            reason: "has strides, so it needs a `shape` too",
        })?;
        let (rank, axes) = (tensor.len(), meaning.axes_of(shape, tensor));
        if axes.len() != shape.len()
            || shape.iter().zip(&axes).any(|(&size, &axis)| size != 1 && size != tensor[axis])
        {
            let (shape, channels) = (shape.into(), tensor[meaning.channels.clone()].into());
            return Err(Error::Shape { operand, shape, channels, tensor: tensor.into() });
        }
        let broadcast =
            Self { shape: shape.into(), axes, rank, placement: shaped.placement.as_ref() };
        if param.given().is_none() {
            let (expected, actual) = (broadcast.values()?.extent, param.on_host().len());
            if actual < expected || (actual > expected && broadcast.placement.is_none()) {
                return Err(Error::Length { operand, expected, actual });
            }
        }
        Ok(broadcast)
    }

    #[inline]
    fn flat(operand: Operand, param: &Param, tensor: &[usize], meaning: &Meaning) -> Result<Self> {
        let own = meaning.channels.clone();
        let expected: usize = tensor[own.clone()].iter().product();
        let by_sample = match param {
            Param::Values(values) if values.len() != expected => {
                let actual = values.len();
                if meaning.are_normalized && actual > expected {
                    return Err(Error::NeedsShape { operand, expected, actual });
                }
                if meaning.are_normalized
                    || actual != tensor[0] * expected
                    || matches!(operand, Operand::Mean | Operand::Var)
                {
                    return Err(Error::Length { operand, expected, actual });
                }
                true
            }
            _ => matches!(param, Param::BufferPerSample(_)) && own.start > 0,
        };
        let axes: PerAxis = (0..usize::from(by_sample)).chain(own).collect();
        Ok(Self {
            shape: axes.iter().map(|&axis| tensor[axis]).collect(),
            axes,
            rank: tensor.len(),
            placement: None,
        })
    }

    /// Where its values lie.
    #[inline]
    pub fn values(&self) -> Result<Strided> {
        self.placement.map_or_else(
            || self.gradient(),
            |own| Ok(self.lined_up(Strided::placed(&self.shape, own)?)),
        )
    }

    /// Its gradient is dense.
    #[inline]
    pub fn gradient(&self) -> Result<Strided> {
        Ok(self.lined_up(Strided::dense(&self.shape)?))
    }

    #[inline]
    fn lined_up(&self, own: Strided) -> Strided {
        let mut strides = smallvec::from_elem(0, self.rank);
        for ((&axis, &size), &stride) in self.axes.iter().zip(&self.shape).zip(&own.strides) {
            strides[axis] = if size > 1 { stride } else { 0 };
        }
        Strided { strides, ..own }
    }
}

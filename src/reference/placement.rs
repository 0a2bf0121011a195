//! Places a case's tensors in larger arrays, with guards in the gaps.

use super::{Case, Data, Outcome};
use crate::{Operand, TensorDesc};

/// What the gaps hold. It is exact in every type.
const GUARD: f32 = 232.0;

/// Where a tensor's elements lie in a larger array.
#[derive(Clone, Debug)]
struct Placement {
    offset: usize,
    strides: Vec<usize>,
    addresses: Vec<usize>,
}

impl Placement {
    fn new(shape: &[usize], spacing: &Spacing) -> Self {
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        order[..=spacing.moved_inside % shape.len()].rotate_right(1);
        let (mut strides, mut extent) = (vec![0; shape.len()], 1);
        for (index, axis) in order.into_iter().enumerate() {
            strides[axis] = extent + spacing.gaps.get(index).unwrap_or(&0);
            extent = strides[axis] * shape[axis];
        }
        let mut addresses = vec![spacing.offset];
        for (&size, stride) in shape.iter().zip(&strides).rev() {
            addresses = (0..size)
                .flat_map(|step| addresses.iter().map(move |address| address + step * stride))
                .collect();
        }
        Self { offset: spacing.offset, strides, addresses }
    }

    /// The larger array, with guards in the gaps.
    fn scatter(&self, values: &[f32]) -> Vec<f32> {
        let mut array =
            vec![GUARD; values.len().checked_sub(1).map_or(0, |last| self.addresses[last] + 1)];
        self.addresses.iter().zip(values).for_each(|(&address, &value)| array[address] = value);
        array
    }

    /// The tensor's elements, if the guards are whole.
    fn gather(&self, array: &mut [f32]) -> Option<Vec<f32>> {
        let used = self.addresses.iter().take(array.len());
        let values = used.map(|&address| std::mem::replace(&mut array[address], GUARD)).collect();
        array.iter().all(|&value| value == GUARD).then_some(values)
    }
}

/// A case's tensors, placed in larger arrays.
#[derive(Clone, Debug)]
pub struct Placements {
    input: Placement,
    output: Placement,
}

/// How a tensor is spread over a larger array.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spacing {
    pub offset: usize,
    /// The elements after each step along each axis, from the innermost in memory.
    pub gaps: Vec<usize>,
    /// This axis, counted from the last and round again, lies innermost in memory.
    pub moved_inside: usize,
}

/// For the input and the output.
pub type Gaps = [Spacing; 2];

impl Placements {
    pub fn new(case: &Case, gaps: &Gaps) -> Self {
        let place = |spacing| Placement::new(&case.shape, spacing);
        Self { input: place(&gaps[0]), output: place(&gaps[usize::from(!case.in_place)]) }
    }

    pub fn tensor(&self, case: &Case) -> TensorDesc {
        case.tensor()
            .input_strides(self.input.offset, &self.input.strides)
            .output_strides(self.output.offset, &self.output.strides)
    }

    fn of(&self, operand: Operand) -> Option<&Placement> {
        let is_input = matches!(operand, Operand::Input | Operand::GradInput);
        operand.is_tensor().then_some(if is_input { &self.input } else { &self.output })
    }

    /// The data and blank results, in their larger arrays.
    pub fn scatter(&self, case: &Case, data: &Data) -> (Data, Outcome) {
        let (mut scattered, mut blank) = (data.clone(), Outcome::blank(case, data));
        for (operand, values) in scattered.floats_mut().into_iter().chain(blank.floats_mut()) {
            if let Some(placement) = self.of(operand) {
                *values = placement.scatter(values);
            }
        }
        (scattered, blank)
    }

    /// Takes the results out of their larger arrays.
    pub fn gather(&self, mut outcome: Outcome) -> Result<Outcome, String> {
        for (operand, array) in outcome.floats_mut() {
            if let Some(placement) = self.of(operand) {
                *array =
                    placement.gather(array).ok_or(format!("a gap in {operand} was written"))?;
            }
        }
        Ok(outcome)
    }
}

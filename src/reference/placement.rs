//! Places a case's tensors in larger arrays, with guards in the gaps.

use super::{Case, Data, Outcome};
use crate::{Operand, TensorDesc};

/// What the gaps hold. It is exact in every type.
const GUARD: f32 = 1232.0;

/// Where a tensor's elements lie in a larger array.
#[derive(Clone, Debug)]
struct Placement {
    offset: usize,
    strides: Vec<usize>,
    addresses: Vec<usize>,
}

impl Placement {
    /// Leaves `gaps[k]` elements after each step along the k-th axis from the innermost.
    fn new(shape: &[usize], offset: usize, gaps: &[usize]) -> Self {
        let (mut strides, mut addresses, mut extent) = (Vec::new(), vec![offset], 1);
        for (axis, &size) in shape.iter().rev().enumerate() {
            let stride = extent + gaps.get(axis).unwrap_or(&0);
            addresses = (0..size)
                .flat_map(|step| addresses.iter().map(move |address| address + step * stride))
                .collect();
            strides.insert(0, stride);
            extent = stride * size;
        }
        Self { offset, strides, addresses }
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

/// For the input and the output: an offset, and the gap after each axis from the innermost.
pub type Gaps = [(usize, Vec<usize>); 2];

impl Placements {
    pub fn new(case: &Case, gaps: &Gaps) -> Self {
        let place =
            |(offset, gaps): &(usize, Vec<usize>)| Placement::new(&case.shape, *offset, gaps);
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

//! Places a case's tensors in larger arrays, with guards in the gaps.

use gpunorm::{AutoNorm, DType};

use crate::case::{Case, Data, Outcome};

/// Where a tensor's elements lie in a larger array.
#[derive(Clone, Debug)]
pub struct Placement {
    pub offset: usize,
    pub strides: Vec<usize>,
    pub addresses: Vec<usize>,
}

impl Placement {
    /// Leaves `gaps[k]` elements after each step along the k-th axis from the innermost.
    pub fn new(shape: &[usize], offset: usize, gaps: &[usize]) -> Self {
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

    pub const GUARD: f32 = 1234.0;

    /// The larger array, with guards in the gaps.
    pub fn scatter(&self, values: &[f32]) -> Vec<f32> {
        let mut array =
            vec![
                Self::GUARD;
                if values.is_empty() { 0 } else { self.addresses[values.len() - 1] + 1 }
            ];
        self.addresses.iter().zip(values).for_each(|(&address, &value)| array[address] = value);
        array
    }

    /// The tensor's elements, once the guards are seen to be whole.
    pub fn gather(&self, mut array: Vec<f32>, dtype: DType) -> Vec<f32> {
        let guard =
            crate::case::from_bytes(dtype, &crate::case::to_bytes(dtype, &[Self::GUARD]))[0];
        let used = self.addresses.iter().take(array.len());
        let values = used.map(|&address| std::mem::replace(&mut array[address], guard)).collect();
        assert!(array.iter().all(|&value| value == guard), "a gap was written");
        values
    }
}

/// A case's tensors, placed in larger arrays.
#[derive(Clone, Debug)]
pub struct Placements {
    pub input: Placement,
    pub output: Placement,
}

pub type Gaps = [(usize, Vec<usize>); 2];

impl Placements {
    pub fn new(case: &Case, gaps: &Gaps) -> Self {
        let place =
            |(offset, gaps): &(usize, Vec<usize>)| Placement::new(&case.shape, *offset, gaps);
        Self { input: place(&gaps[0]), output: place(&gaps[usize::from(!case.in_place)]) }
    }

    pub fn tensor(&self, case: &Case) -> gpunorm::TensorDesc {
        case.tensor()
            .input_strides(self.input.offset, &self.input.strides)
            .output_strides(self.output.offset, &self.output.strides)
    }

    /// Runs `fill` on scattered copies of the data and of blank results, and gathers what it wrote.
    pub fn around(
        &self,
        case: &Case,
        data: &Data,
        fill: impl FnOnce(&Data, Outcome) -> Outcome,
    ) -> Outcome {
        let Self { input, output } = self;
        let change = |outcome: Outcome, with: &dyn Fn(&Placement, Vec<f32>) -> Vec<f32>| Outcome {
            output: with(output, outcome.output),
            grad_input: with(input, outcome.grad_input),
            grad_residual: with(output, outcome.grad_residual),
            ..outcome
        };
        let scattered = Data {
            input: input.scatter(&data.input),
            residual: output.scatter(&data.residual),
            grad_output: output.scatter(&data.grad_output),
            ..data.clone()
        };
        let blank =
            change(Outcome::blank(case, data), &|placement, values| placement.scatter(&values));
        change(fill(&scattered, blank), &|placement, array| placement.gather(array, case.dtype))
    }

    pub fn on_slices(&self, case: &Case, data: &Data, norm: &AutoNorm) -> Outcome {
        self.around(case, data, |data, blank| {
            pollster::block_on(blank.fill(case, &self.tensor(case), data, norm))
                .unwrap_or_else(|error| panic!("{error}: {case:?}"))
        })
    }
}

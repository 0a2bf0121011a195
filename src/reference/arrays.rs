//! Host arrays by operand, which become the slices of any pass.

use std::collections::BTreeMap;

use crate::host_arrays::Bytes;
use crate::operand::OperandSet;
use crate::{
    Access, Aliasing, Element, Error, GpuNorm, Layer, Operand, OperandDesc, Pass, Result, Slices,
    TensorDesc,
};

/// Whatever runs a pass on slices.
pub trait BackEnd {
    fn run_pass<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        slices: Slices<'_, T>,
    ) -> impl Future<Output = Result<()>>;
}

macro_rules! back_end {
    ($type:ty) => {
        impl BackEnd for $type {
            async fn run_pass<T: Element>(
                &self,
                layer: &Layer,
                tensor: &TensorDesc,
                pass: Pass,
                slices: Slices<'_, T>,
            ) -> Result<()> {
                self.run(layer, tensor, pass, slices).await.map(drop)
            }
        }
    };
}

back_end!(GpuNorm);
#[cfg(feature = "cpu")]
back_end!(crate::AutoNorm);

#[derive(Clone)]
enum Array<'a> {
    Borrowed(&'a [u8]),
    /// Words, so that it is aligned, and its length in bytes.
    Owned(Vec<u32>, usize),
}

impl Array<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(words, len) => &bytemuck::cast_slice(words)[..*len],
        }
    }

    fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let Self::Owned(words, len) = self else { return None };
        Some(&mut bytemuck::cast_slice_mut(words)[..*len])
    }
}

/// The bytes of each operand of one or more passes.
#[derive(Clone, Default)]
pub struct Arrays<'a>(BTreeMap<Operand, Array<'a>>);

impl<'a> Arrays<'a> {
    /// Keeps a copy.
    pub fn insert(&mut self, operand: Operand, bytes: &[u8]) {
        self.0.insert(operand, Array::Owned(bytemuck::pod_collect_to_vec(bytes), bytes.len()));
    }

    /// For an array that is only read, and is aligned.
    pub fn borrow(&mut self, operand: Operand, bytes: &'a [u8]) {
        self.0.insert(operand, Array::Borrowed(bytes));
    }

    /// Makes a result start as a copy of another operand.
    pub fn copy(&mut self, from: Operand, to: Operand) {
        let bytes = self.get(from).unwrap_or_default();
        self.0.insert(to, Array::Owned(bytemuck::pod_collect_to_vec(bytes), bytes.len()));
    }

    /// Adds zeros for each result that is not here yet.
    pub fn make_room(&mut self, operands: &[OperandDesc]) -> Result<()> {
        for desc in operands.iter().filter(|desc| desc.access == Access::Write) {
            if let std::collections::btree_map::Entry::Vacant(entry) = self.0.entry(desc.operand) {
                let words = bytemuck::try_zeroed_vec(desc.bytes().div_ceil(4));
                let words =
                    words.map_err(|()| Error::TooLarge("the results do not fit in memory"))?;
                entry.insert(Array::Owned(words, desc.bytes()));
            }
        }
        Ok(())
    }

    pub fn get(&self, operand: Operand) -> Option<&[u8]> {
        self.0.get(&operand).map(Array::bytes)
    }

    pub fn get_mut(&mut self, operand: Operand) -> Option<&mut [u8]> {
        self.0.get_mut(&operand)?.bytes_mut()
    }

    /// Lends the input and the output, as to a copy that is timed beside the layer.
    pub fn with_input_and_output(&mut self, work: impl FnOnce(&[u8], &mut [u8])) {
        let mut both = self.0.range_mut(..=Operand::Output).map(|(_, array)| array);
        if let (Some(input), Some(output)) =
            (both.next(), both.next_back().and_then(Array::bytes_mut))
        {
            work(input.bytes(), output);
        }
    }

    /// The slices for these operands. Where a result overwrites another operand, it must hold that.
    pub fn slices(&mut self, operands: &[OperandDesc], aliasing: &Aliasing) -> Slices<'_, f32> {
        let mut slices = Slices::untyped();
        let used: OperandSet = operands.iter().map(|desc| desc.operand).collect();
        for (&operand, array) in self.0.iter_mut().filter(|(operand, _)| used.contains(**operand)) {
            let bytes = match array {
                Array::Borrowed(bytes) => Bytes::Shared(bytes),
                Array::Owned(words, len) => {
                    Bytes::Exclusive(&mut bytemuck::cast_slice_mut(words)[..*len])
                }
            };
            slices.arrays.insert(operand, bytes, None);
        }
        for (read, result) in overwritten(operands, aliasing) {
            slices.arrays.insert(read, Bytes::SameAs(result), None);
        }
        slices
    }
}

/// Each operand that a result overwrites, and that result.
fn overwritten<'a>(
    operands: &'a [OperandDesc],
    aliasing: &'a Aliasing,
) -> impl Iterator<Item = (Operand, Operand)> {
    let with = move |access| {
        operands.iter().filter(move |desc| desc.access == access).map(|desc| desc.operand)
    };
    with(Access::Read).filter_map(move |read| {
        let is_same = |&result: &Operand| aliasing.array_of(result) == aliasing.array_of(read);
        Some((read, with(Access::Write).find(is_same)?))
    })
}

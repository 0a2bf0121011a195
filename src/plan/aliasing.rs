//! Which operands share a buffer.

use crate::Operand;
use crate::operand::OperandSet;

/// How a pass's operands lie in buffers, as far as its shaders depend on that.
///
/// By default each has a buffer of its own, of [`Plan::buffer_size`](crate::Plan::buffer_size) bytes.
/// Binding works this out from the buffers, so you need it only to compile ahead of time, or to run a
/// [`program`](crate::Plan::program) yourself.
///
/// ```
/// use gpunorm::{Aliasing, Operand};
///
/// let over_the_residual = Aliasing::default().same_array(Operand::Residual, Operand::Output);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Aliasing {
    /// For each operand, the first one in its buffer, and the first that also starts where it does.
    buffers: [Operand; Operand::COUNT],
    arrays: [Operand; Operand::COUNT],
    /// Those whose buffers end inside their last 16 bytes.
    unpadded: OperandSet,
    input_layer: Option<u32>,
}

impl Default for Aliasing {
    fn default() -> Self {
        let each = const { *Operand::ALL.first_chunk().expect("that is their number") };
        Self { buffers: each, arrays: each, unpadded: OperandSet::default(), input_layer: None }
    }
}

fn join(firsts: &mut [Operand; Operand::COUNT], a: Operand, b: Operand) {
    let (a, b) = (firsts[a as usize], firsts[b as usize]);
    firsts.iter_mut().filter(|first| **first == a.max(b)).for_each(|first| *first = a.min(b));
}

impl Aliasing {
    /// The output overwrites the input, and the sum the addend. The input's gradient overwrites the
    /// output's, and the addend's the sum's.
    pub fn in_place() -> Self {
        Self::default()
            .same_array(Operand::Input, Operand::Output)
            .same_array(Operand::Addend, Operand::Sum)
            .same_array(Operand::GradOutput, Operand::GradInput)
            .same_array(Operand::GradSum, Operand::GradAddend)
    }

    /// These two are parts of one buffer.
    pub fn same_buffer(mut self, a: Operand, b: Operand) -> Self {
        join(&mut self.buffers, a, b);
        self
    }

    /// These two start at the same place in one buffer.
    pub fn same_array(mut self, a: Operand, b: Operand) -> Self {
        join(&mut self.arrays, a, b);
        self.same_buffer(a, b)
    }

    /// This one's buffer ends with the last word that it needs, short of a multiple of 16 bytes.
    pub fn unpadded(mut self, operand: Operand) -> Self {
        self.unpadded.insert(operand);
        self
    }

    /// Any operands may lie in one buffer, as they do if an allocator shares buffers out.
    pub fn one_buffer() -> Self {
        Self { buffers: [Operand::Input; _], ..Self::default() }
    }

    /// The input is this layer of a texture that is bound as a whole array, as OpenGL needs.
    pub fn input_layer(self, layer: u32) -> Self {
        Self { input_layer: Some(layer), ..self }
    }

    pub(crate) fn layer_of(&self, operand: Operand) -> Option<u32> {
        self.input_layer.filter(|_| operand == Operand::Input)
    }

    /// The first operand that is the same array as this one.
    pub fn array_of(&self, operand: Operand) -> Operand {
        self.arrays[operand as usize]
    }

    /// The first operand that is in the same buffer as this one.
    pub fn buffer_of(&self, operand: Operand) -> Operand {
        self.buffers[operand as usize]
    }

    /// Whether this one's buffer has room for a whole last vector.
    pub fn is_padded(&self, operand: Operand) -> bool {
        !self.unpadded.contains(operand)
    }
}

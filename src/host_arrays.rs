//! What [`Slices`](crate::Slices) holds, and the checks on it.

use crate::operand::OperandSet;
use crate::problem::Problem;
use crate::{Access, DType, Error, GradientSums, Moments, Operand, OperandDesc, Result};

/// A plain array, so that the borrow checker treats `Slices` as it does the slices themselves.
#[derive(Default)]
pub(crate) struct HostArrays<'a> {
    keys: OperandSet,
    all: [Option<Bytes<'a>>; Operand::COUNT],
    /// Of those that were not given as bytes.
    dtypes: [Option<DType>; Operand::COUNT],
    /// The results were just allocated, so zeroing each page brings it into the cache.
    #[cfg(feature = "cpu")]
    pub are_fresh: bool,
}

pub(crate) enum Bytes<'a> {
    Shared(&'a [u8]),
    Exclusive(&'a mut [u8]),
    /// It is the slice of this result.
    SameAs(Operand),
}

impl<'a> HostArrays<'a> {
    #[inline]
    pub fn insert(&mut self, operand: Operand, bytes: Bytes<'a>, dtype: Option<DType>) {
        self.keys.insert(operand);
        (self.all[operand as usize], self.dtypes[operand as usize]) = (Some(bytes), dtype);
    }

    /// The operand whose slice holds this one.
    #[inline]
    pub fn home(&self, operand: Operand) -> Operand {
        if let Some(Bytes::SameAs(result)) = self.all[operand as usize] { result } else { operand }
    }

    /// An operand's bytes, or none if it was not given.
    #[inline]
    pub fn bytes(&self, operand: Operand) -> &[u8] {
        match &self.all[self.home(operand) as usize] {
            Some(Bytes::Shared(bytes)) => bytes,
            Some(Bytes::Exclusive(bytes)) => bytes,
            _ => &[],
        }
    }

    #[inline]
    pub fn elements<V: bytemuck::Pod>(&self, operand: Operand) -> &[V] {
        let bytes = self.bytes(operand);
        // An empty slice of bytes need not be aligned.
        if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
    }

    #[inline]
    pub fn bytes_mut(&mut self, operand: Operand) -> &mut [u8] {
        match &mut self.all[operand as usize] {
            Some(Bytes::Exclusive(bytes)) => bytes,
            _ => &mut [],
        }
    }

    /// Takes the slice of an operand that is read.
    #[cfg(feature = "cpu")]
    #[inline]
    pub fn take<V: bytemuck::Pod>(&mut self, operand: Operand) -> &'a [V] {
        match self.all[operand as usize] {
            Some(Bytes::Shared(bytes)) => bytemuck::try_cast_slice(bytes).unwrap_or_default(),
            _ => self.take_mut(operand),
        }
    }

    /// Takes a result's slice, and leaves an empty one.
    pub fn take_mut<V: bytemuck::Pod>(&mut self, operand: Operand) -> &'a mut [V] {
        match &mut self.all[operand as usize] {
            Some(Bytes::Exclusive(bytes)) => {
                bytemuck::try_cast_slice_mut(std::mem::take(bytes)).unwrap_or_default()
            }
            _ => &mut [],
        }
    }

    /// Fails unless the problem can run on these arrays.
    #[inline]
    pub fn check(&self, problem: &Problem) -> Result<()> {
        if let Some(operand) = [Operand::Mean, Operand::Var, Operand::Lengths]
            .into_iter()
            .find(|&own| problem.uses(own))
        {
            let reason =
                "is declared as a GPU buffer, but a call on slices needs its values in the layer";
            return Err(Error::Unsupported { operand, reason });
        }
        let is_of_records =
            |&own: &Operand| problem.needs.get(own).is_some_and(|desc| desc.dtype.is_none());
        if let Some(operand) = [Operand::Scale, Operand::Bias].into_iter().find(is_of_records) {
            let reason = "is declared as statistics in a GPU buffer; on slices, give the layer their deviations and means";
            return Err(Error::Unsupported { operand, reason });
        }
        problem.check_given(self.keys)?;
        problem.needs.values().try_for_each(|desc| self.check_array(problem, desc))?;
        if problem.uses(Operand::Statistics) && !problem.computes_moments() {
            self.check_statistics(problem)?;
        }
        let running: &[f32] = self.elements(Operand::RunningVar);
        // Without an early exit, the usual case takes a vector at a time.
        let has_negative = running.iter().fold(false, |any, &var| any | (var < 0.0));
        match has_negative.then(|| running.iter().position(|&var| var < 0.0)).flatten() {
            Some(channel) => Err(Error::NegativeVariance { channel, var: running[channel] }),
            None => Ok(()),
        }
    }

    #[inline]
    fn check_array(&self, problem: &Problem, desc: &OperandDesc) -> Result<()> {
        let operand = desc.operand;
        if desc.texture_format().is_some() {
            let reason =
                "is described as a texture, but a call on slices needs `TensorDesc::pixels`";
            return Err(Error::Unsupported { operand, reason });
        }
        match (desc.dtype, self.dtypes[operand as usize]) {
            (Some(described), Some(given)) if described != given => {
                return Err(Error::ElementType { described, given });
            }
            (None, Some(_)) => {
                return Err(Error::Unsupported { operand, reason: "are records, not numbers" });
            }
            _ => {}
        }
        match self.all[operand as usize] {
            Some(Bytes::Shared(_)) if desc.access != Access::Read => {
                let reason = match operand {
                    Operand::Statistics => {
                        "are written by this pass, so give them to `statistics_out`"
                    }
                    Operand::GradientSums => {
                        "are written by this pass, so give them to `gradient_sums_out`"
                    }
                    _ => "is written by this pass, so give it to `writes` or `bytes_mut`",
                };
                return Err(Error::Unsupported { operand, reason });
            }
            Some(Bytes::SameAs(result)) => {
                return problem
                    .needs
                    .get(result)
                    .ok_or(Error::Unused(result))?
                    .check_overwrites(desc);
            }
            _ => {}
        }
        let (bytes, size) = (self.bytes(operand), desc.element_size());
        if bytes.len() != desc.bytes()
            && !(desc.is_placed && bytes.len() > desc.bytes() && bytes.len().is_multiple_of(size))
        {
            let actual = if bytes.len() < desc.bytes() {
                bytes.len() / size
            } else {
                bytes.len().div_ceil(size)
            };
            return Err(Error::Length { operand, expected: desc.view.extent, actual });
        }
        let (offset, alignment) = (bytes.as_ptr().addr() as u64, size.min(4) as u64);
        if offset & (alignment - 1) != 0 && !bytes.is_empty() {
            return Err(Error::Misaligned { operand, offset, alignment });
        }
        Ok(())
    }

    fn check_statistics(&self, problem: &Problem) -> Result<()> {
        let records: &[Moments] = self.elements(Operand::Statistics);
        // Without padding or transparency every set has elements, so an empty record was never filled in.
        let are_all_empty = || records.iter().all(|record| record.count == 0);
        let must_be_filled = problem.padding.is_none()
            && problem.geometry.size.len() > 0
            && (!problem.has_transparency()
                || (are_all_empty() && self.has_visible_pixel(problem)));
        let whole = problem.geometry.set_len() as u32;
        let are_all_whole = records.iter().fold(true, |all, record| all & (record.count == whole));
        if must_be_filled && are_all_whole && !problem.uses(Operand::GradientSums) {
            return Ok(());
        }
        if must_be_filled && records.iter().any(|record| record.count == 0) {
            let reason = "have a record with no elements; an earlier pass must write them";
            return Err(Error::Unsupported { operand: Operand::Statistics, reason });
        }
        // The input's gradient needs sums over exactly the elements that the statistics cover.
        let Some(own) = problem.valid_counts().filter(|_| problem.reaches_input()) else {
            return Ok(());
        };
        let given: &[GradientSums] = self.elements(Operand::GradientSums);
        for (set, moments) in records.iter().enumerate() {
            let (statistics, sums) = (
                moments.count as usize,
                given.get(set).map_or_else(|| own(set), |sums| sums.count as usize),
            );
            if sums != statistics {
                return Err(Error::CountMismatch { set, statistics, sums });
            }
        }
        Ok(())
    }

    #[cold]
    fn has_visible_pixel(&self, problem: &Problem) -> bool {
        let (input, bytes) = (problem.need(Operand::Input), self.bytes(self.home(Operand::Input)));
        let (stored, size) = (input.stored(&problem.geometry), input.element_size());
        // A float's last byte has its sign.
        let is_visible = |pixel: &[u8]| match &pixel[3 * size..] {
            [low @ .., last] if size > 1 => last & 0x7f != 0 || low.iter().any(|&byte| byte != 0),
            byte => byte != [0],
        };
        let mut parts = input.view.contiguous_parts(&stored, 0..stored.size.len());
        parts.any(|(_, part)| {
            bytes[part.start * size..part.end * size].chunks(4 * size).any(is_visible)
        })
    }
}

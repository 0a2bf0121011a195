//! Turns the arrays that the passes wrote into the tensors of the output file.

use std::borrow::Cow;

use gpunorm::reference::Arrays;
use gpunorm::{Access, DType, Moments, Operand, OperandDesc, Running};

use super::addend::exact_sums;
use super::centre::Centre;
use super::job::Job;
use crate::files::Named;

fn moments(arrays: &Arrays) -> Vec<Moments> {
    bytemuck::pod_collect_to_vec(arrays.get(Operand::Statistics).unwrap_or_default())
}

impl Job {
    /// Makes the sum, the gradient and the running statistics those of the input as it is in its file.
    pub fn undo_centring(&self, arrays: &mut Arrays, Running { weight, unbiased }: Running) {
        let Some(centred) = &self.centred else { return };
        if let Some(gradient) = arrays.get_mut(Operand::GradInput) {
            centred.restore_gradient(bytemuck::cast_slice_mut(gradient));
        }
        if let Some(sum) = arrays.get_mut(Operand::Sum) {
            let exact = exact_sums(&self.input, self.addend.as_ref(), &self.shapes);
            sum.copy_from_slice(bytemuck::cast_slice(&centred.rounded(exact)));
        }
        let moments = moments(arrays);
        let mut add = |operand, rest: &dyn Fn(&Centre, &Moments) -> f64| {
            let Some(running) = arrays.get_mut(operand) else { return };
            let sets = centred.centres.iter().zip(&moments);
            for (old, (centre, moments)) in
                bytemuck::cast_slice_mut::<_, f32>(running).iter_mut().zip(sets)
            {
                if centre.count > 1 {
                    *old = (f64::from(*old) + f64::from(weight) * rest(centre, moments)) as f32;
                }
            }
        };
        add(Operand::RunningMean, &|centre, _| centre.value());
        add(Operand::RunningVar, &|centre, moments| {
            let seen = f64::from(moments.m2) / (centre.count - usize::from(unbiased)) as f64;
            seen * (centre.divisor.powi(2) - 1.0)
        });
    }

    /// The output comes first.
    pub fn results<'a>(&'a self, arrays: &'a Arrays, operands: &[OperandDesc]) -> Vec<Named<'a>> {
        let written = operands.iter().filter(|desc| desc.access != Access::Read);
        let tensors = written.filter_map(|desc| {
            let (operand, computed, bytes) = (desc.operand, desc.dtype?, arrays.get(desc.operand)?);
            // A centred input is computed in f32, whatever its type.
            let dtype = if operand.is_tensor() { self.stored.dtype_of(operand) } else { computed };
            let bytes = if dtype == computed {
                bytes.into()
            } else {
                dtype.narrow(&computed.widen(bytes)).into()
            };
            let is_of_addend =
                matches!(operand, Operand::GradAddend | Operand::GradBroadcastAddend);
            Some(Named {
                name: if is_of_addend { "grad_add" } else { operand.name() },
                dtype,
                shape: self.shape_of(operand),
                bytes,
            })
        });
        tensors.chain(self.statistics(arrays).into_iter().flatten()).collect()
    }

    fn shape_of(&self, result: Operand) -> &[usize] {
        if let (Operand::GradBroadcastAddend, Some(addend)) = (result, &self.addend) {
            return &addend.file.shape;
        }
        let file = match result {
            Operand::GradScale => self.affine[0].as_ref(),
            Operand::GradBias => self.affine[1].as_ref(),
            Operand::RunningMean => self.running.as_ref().map(|both| &both[0]),
            Operand::RunningVar => self.running.as_ref().map(|both| &both[1]),
            _ => None,
        };
        file.map_or(&self.input.shape, |file| &file.shape)
    }

    fn statistics(&self, arrays: &Arrays) -> Option<[Named<'_>; 2]> {
        arrays.get(Operand::Statistics).filter(|_| self.kind.has_mean())?;
        let (moments, centres) =
            (moments(arrays), self.centred.as_ref().map(|centred| &centred.centres));
        let named = |name, of: &dyn Fn(Moments, Option<Centre>) -> f64| {
            let each = moments.iter().enumerate();
            let values: Vec<_> = each
                .map(|(set, &moments)| of(moments, centres.map(|all| all[set])) as f32)
                .collect();
            Named {
                name,
                dtype: DType::F32,
                shape: &self.shapes.statistics,
                bytes: Cow::Owned(DType::F32.narrow(&values)),
            }
        };
        Some([
            named("mean", &|moments, centre| moments.mean() + centre.map_or(0.0, Centre::value)),
            named("var", &|moments, centre| {
                moments.variance() * centre.map_or(1.0, |centre| centre.divisor.powi(2))
            }),
        ])
    }
}

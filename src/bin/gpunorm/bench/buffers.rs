//! Times plans on GPU buffers.

use anyhow::Result;
use gpunorm::reference::{Arrangement, Outcome, on_buffers};
use gpunorm::{GpuNorm, Plan, Rig};
use pollster::block_on;

use super::{Job, Row};

pub fn measure(
    gpu: &GpuNorm,
    plans: &[(String, Plan)],
    rotation: Option<u64>,
    job: &Job,
) -> Result<Vec<Row>> {
    let Job { case, data, .. } = job;
    let rig = Rig::new(gpu, &plans[0].1, rotation.unwrap_or_else(|| Rig::usual_rotation(gpu)))?;
    let programs: Vec<_> = plans.iter().map(|(_, plan)| plan.program(&case.aliasing())).collect();
    let (mut rows, mut contenders) = (Vec::<Row>::new(), vec![rig.copy()?]);
    for ((asked, plan), program) in plans.iter().zip(&programs) {
        // Checking a large tensor takes seconds, and several rows often have one program.
        let error = match programs.iter().zip(&rows).find(|(earlier, _)| *earlier == program) {
            Some((_, row)) => row.error,
            None => {
                let (gpu, blank) = (gpu.with_choice(plan.choice()), Outcome::blank(case, data));
                job.verify(&block_on(on_buffers(
                    &gpu,
                    case,
                    &case.tensor(),
                    data,
                    blank,
                    Arrangement::default(),
                ))?)?
            }
        };
        rows.push(Row::planned(asked, if case.in_place { plan.in_place() } else { plan }, error));
        contenders.push(rig.bind(plan, &case.aliasing())?);
    }
    Ok(Row::timed(rows, &block_on(rig.median_micros(&contenders, job.turns))?))
}

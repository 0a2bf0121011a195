//! Finds the fastest plan by timing candidates on the device.
//!
//! The strategies race first. Each later race sets the winner so far against plans that differ in one
//! size from the best ones. A race's contenders are all compiled before it starts, because a GPU drops
//! its clocks in every pause.

use std::time::Duration;

use web_time::Instant;

use crate::{
    Aliasing, Bound, Choice, Error, GpuNorm, Layer, Pass, Plan, Result, Rig, Strategy, TensorDesc,
    Turns,
};

/// The fields of a tuning that are tried larger and smaller, by these factors. Those that most often
/// matter come first.
const SIZES: [(&str, usize); 16] = [
    ("slots", 2),
    ("cooperative_slots", 2),
    ("workgroup", 2),
    ("full_grid", 4),
    ("streamed_elements", 2),
    ("normalize_slots", 2),
    ("streaming_team", 4),
    ("side_by_side", 4),
    ("line", 2),
    ("largest_workgroup", 2),
    ("fused_team", 4),
    ("comfortable_registers", 2),
    ("registers", 2),
    ("rounds", 4),
    ("short_plane", 8),
    ("long_run", 16),
];
/// A challenger must be this many times as fast as the best so far, since less may be noise.
const LEAD: f64 = 1.02;
/// Candidates this near the best are varied too.
const PROMISING: f64 = 1.25;
const MOST_CHALLENGERS: usize = 12;

/// What [`GpuNorm::tune`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The fastest plan. Print its [`choice`](Plan::choice) to keep it.
    pub plan: Plan,
    /// All that were timed, in the order in which they were tried.
    pub candidates: Vec<Candidate>,
}

/// A plan that [`GpuNorm::tune`] timed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The plan.
    pub plan: Plan,
    /// Its time per call.
    pub micros: f64,
}

impl GpuNorm {
    /// Times plans for a pass on this device, and returns the fastest. A second is a good `budget`.
    ///
    /// The budget includes compiling, so more is tried once the driver has cached its shaders. It is
    /// overrun by at most one compilation and a few calls of each plan. The plans run out of place, on a [`Rig`] of
    /// their own, and the device should be idle otherwise. Except in a browser, this blocks the thread.
    ///
    /// ```
    /// # use gpunorm::*;
    /// # use std::time::Duration;
    /// let (gpu, layer) = (GpuNorm::new()?, Layer::instance());
    /// let tensor = TensorDesc::nhwc(DType::F16, [1, 64, 64, 32]);
    /// let tuned = gpu.tune_blocking(&layer, &tensor, Pass::Forward, Duration::from_secs(1))?;
    /// let saved = tuned.plan.choice().to_string();
    ///
    /// // At the next start:
    /// let plan = gpu.with_choice(saved.parse()?).plan(&layer, &tensor, Pass::Forward)?;
    /// assert_eq!(plan.strategy(), tuned.plan.strategy());
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`plan`](Self::plan) and [`Rig::new`].
    pub async fn tune(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        budget: Duration,
    ) -> Result<Tuned> {
        let start = Instant::now();
        let left = || budget.saturating_sub(start.elapsed());
        let mut tuned = Tuned { plan: self.plan(layer, tensor, pass)?, candidates: Vec::new() };
        if tuned.plan.problem.geometry.size.len() == 0 || tuned.plan.steps.is_empty() {
            return Ok(tuned);
        }
        let rig = Rig::new(self, &tuned.plan, Rig::usual_rotation(self))?;
        let own = tuned.plan.choice();
        let strategies = Strategy::ALL.map(|strategy| Choice { strategy, ..own });
        let mut choices: Vec<_> = [own].into_iter().chain(strategies).collect();
        // The index of the best candidate so far, and its bindings.
        let mut leader: Option<(usize, Vec<Bound>)> = None;

        loop {
            let (mut entrants, mut contenders): (Vec<_>, Vec<_>) = leader.into_iter().unzip();
            let (tried, is_first) = (tuned.candidates.len(), entrants.is_empty());
            // The first race matters most, so it may compile for longer.
            let mut reserved = if is_first { left() / 8 } else { left() / 3 };
            for choice in choices {
                if !entrants.is_empty() && (left() <= reserved || entrants.len() > MOST_CHALLENGERS)
                {
                    break;
                }
                let is_new =
                    |plan: &Plan| tuned.candidates.iter().all(|old| old.plan.steps != plan.steps);
                let plan = self.with_choice(choice).plan(layer, tensor, pass);
                let Some(plan) = plan.ok().filter(is_new) else { continue };
                let bound = match rig.bind(&plan, &Aliasing::default()) {
                    // A driver that rejects a challenger's shader can still run the others.
                    Err(Error::Device(_)) if !entrants.is_empty() => continue,
                    bound => bound?,
                };
                // Some drivers compile only now.
                rig.time(|pass| bound[0].record_in_pass(pass)).await?;
                if let Some(&best) = entrants.first().filter(|_| !is_first) {
                    reserved += Duration::from_secs_f64(3e-6 * tuned.candidates[best].micros);
                }
                entrants.push(tuned.candidates.len());
                contenders.push(bound);
                tuned.candidates.push(Candidate { plan, micros: f64::NAN });
            }
            if tuned.candidates.len() == tried {
                return Ok(tuned);
            }

            let turns =
                Turns::race((left() / 2).max(reserved).min(budget / 20 * entrants.len() as u32));
            let micros = rig.median_micros(&contenders, turns).await?;
            // Clocks drift between races, so times are carried over by the one who ran in both.
            let drift =
                if is_first { 1.0 } else { tuned.candidates[entrants[0]].micros / micros[0] };
            for (&index, micros) in entrants.iter().zip(&micros) {
                tuned.candidates[index].micros = micros * drift;
            }
            let handicapped =
                |entrant: &usize| micros[*entrant] * if *entrant == 0 { 1.0 } else { LEAD };
            let winner = (0..entrants.len())
                .min_by(|a, b| handicapped(a).total_cmp(&handicapped(b)))
                .unwrap_or(0);
            tuned.plan = tuned.candidates[entrants[winner]].plan.clone();
            leader = Some((entrants[winner], contenders.swap_remove(winner)));
            choices = variations(&tuned.candidates);
        }
    }

    /// [`tune`](Self::tune), for code that is not async.
    #[cfg(not(target_arch = "wasm32"))]
    #[expect(clippy::missing_errors_doc, reason = "the async twin lists them")]
    pub fn tune_blocking(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        budget: Duration,
    ) -> Result<Tuned> {
        pollster::block_on(self.tune(layer, tensor, pass, budget))
    }
}

/// The choices that differ in one size from a promising candidate's, from the fastest on.
fn variations(candidates: &[Candidate]) -> Vec<Choice> {
    let mut ranked: Vec<_> = candidates.iter().collect();
    ranked.sort_by(|a, b| a.micros.total_cmp(&b.micros));
    let promising =
        ranked.iter().take_while(|candidate| candidate.micros <= PROMISING * ranked[0].micros);
    promising.flat_map(|candidate| candidate.plan.choice().variations()).collect()
}

impl Choice {
    /// The choices that [`GpuNorm::tune`] tries after this one: each has one size larger or smaller.
    pub fn variations(self) -> impl Iterator<Item = Self> {
        SIZES.into_iter().flat_map(move |(name, factor)| {
            [(1, factor), (factor, 1)].map(|(times, over)| {
                let mut varied = self;
                for (_, value) in varied.tuning.fields().filter(|field| field.0 == name) {
                    *value = value.saturating_mul(times) / over;
                }
                varied
            })
        })
    }
}

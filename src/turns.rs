//! Times several things fairly: in turns, once the clocks are steady.

use std::time::Duration;

use web_time::Instant;

use crate::Result;

/// Short bursts let a GPU drop its clocks.
const LONGEST_BURST: Duration = Duration::from_millis(10);
const SHORTEST_BURST: Duration = Duration::from_millis(1);
const MOST_CALLS: usize = 1 << 20;
const RACE_ROUNDS: usize = 15;
/// A median of fewer would be at the mercy of one disturbance.
const LEAST_RACE_ROUNDS: usize = 3;
/// A contender leaves a race once even its best time is this far behind the leader's median.
const HOPELESS: f64 = 1.2;

/// How to time contenders against each other. Each takes its turn with a burst of calls, so that
/// noise and changing clocks hit all alike, and its median counts.
///
/// ```
/// let calls = async |contender, calls| {
///     Ok(std::time::Duration::from_micros(calls as u64 * [3, 5][contender]))
/// };
/// let micros = pollster::block_on(gpunorm::Turns::rounds(11).median_micros(2, calls))?;
/// assert_eq!(micros, [3.0, 5.0]);
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Turns {
    rounds: usize,
    race: Option<Duration>,
}

struct Contender {
    calls: usize,
    /// Microseconds per call, sorted.
    samples: Vec<f64>,
}

impl Contender {
    fn median(&self) -> f64 {
        self.samples[(self.samples.len() - 1) / 2]
    }

    /// Makes more calls until they fill half of a burst.
    async fn sample(
        &mut self,
        burst: Duration,
        mut time: impl AsyncFnMut(usize) -> Result<Duration>,
    ) -> Result<f64> {
        loop {
            let taken = time(self.calls).await?;
            if taken >= burst / 2 || self.calls == MOST_CALLS {
                return Ok(taken.as_nanos() as f64 / 1e3 / self.calls as f64);
            }
            let more = burst.div_duration_f64(taken).min(64.0) as usize;
            self.calls = (self.calls * more).min(MOST_CALLS);
        }
    }
}

impl Turns {
    /// Every contender takes this many turns, and at least one.
    pub fn rounds(rounds: usize) -> Self {
        Self { rounds: rounds.max(1), race: None }
    }

    /// Finds the fastest within about this time. Those that fall far behind take no more turns.
    pub fn race(budget: Duration) -> Self {
        Self { rounds: RACE_ROUNDS, race: Some(budget) }
    }

    /// The microseconds per call of each contender. `time` is given a contender and a number of
    /// calls, makes them, and says how long they took. The first contender also warms the device up.
    ///
    /// # Errors
    /// The first that `time` returns.
    pub async fn median_micros(
        self,
        contenders: usize,
        mut time: impl AsyncFnMut(usize, usize) -> Result<Duration>,
    ) -> Result<Vec<f64>> {
        let (start, budget) = (Instant::now(), self.race.unwrap_or(Duration::MAX));
        let burst = budget / (contenders.max(1) * RACE_ROUNDS) as u32;
        let burst = burst.clamp(SHORTEST_BURST, LONGEST_BURST);
        let mut all: Vec<_> =
            (0..contenders).map(|_| Contender { calls: 1, samples: Vec::new() }).collect();

        let mut last = f64::INFINITY;
        for _ in (0..20).take_while(|_| contenders > 0 && start.elapsed() < budget / 8) {
            let now = all[0].sample(burst, async |calls| time(0, calls).await).await?;
            if (std::mem::replace(&mut last, now) - now).abs() < now / 50.0 {
                break;
            }
        }

        let mut running: Vec<_> = (0..contenders).collect();
        for round in 0..self.rounds {
            for &index in &running {
                let micros =
                    all[index].sample(burst, async |calls| time(index, calls).await).await?;
                let samples = &mut all[index].samples;
                samples.insert(samples.partition_point(|&sample| sample < micros), micros);
            }
            if self.race.is_some() && round > 0 {
                let leader = all.iter().map(Contender::median).fold(f64::INFINITY, f64::min);
                running.retain(|&index| all[index].samples[0] < HOPELESS * leader);
            }
            let is_late = start.elapsed() > budget && round + 1 >= LEAST_RACE_ROUNDS;
            if is_late || (self.race.is_some() && running.len() < 2) {
                break;
            }
        }
        Ok(all.iter().map(Contender::median).collect())
    }
}

//! Times several things fairly: in turns, once the clocks are steady.

use std::time::{Duration, Instant};

/// Makes this many calls, and says how long they took.
pub type Timer<'a> = Box<dyn FnMut(usize) -> Duration + 'a>;

/// Short bursts let a GPU drop its clocks.
const BURST: Duration = Duration::from_millis(10);

/// A timer by the host's clock.
pub fn on_host<'a>(mut call: impl FnMut() + 'a) -> Timer<'a> {
    Box::new(move |calls| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed()
    })
}

/// The median microseconds per call of each timer. The first one also warms the device up.
pub fn medians(timers: &mut [Timer], rounds: usize) -> Vec<f64> {
    let calls_for = |timer: &mut Timer| {
        timer(1);
        let mut calls = 1;
        while calls < 1 << 20 && timer(calls) < BURST {
            calls *= 2;
        }
        calls
    };
    let (calls, mut last) = (calls_for(&mut timers[0]), Duration::MAX);
    for _ in 0..20 {
        let now = timers[0](calls);
        if std::mem::replace(&mut last, now).abs_diff(now) < now / 50 {
            break;
        }
    }
    let calls: Vec<_> = timers.iter_mut().map(calls_for).collect();
    let mut samples = vec![Vec::new(); timers.len()];
    for _ in 0..rounds {
        for ((timer, &calls), samples) in timers.iter_mut().zip(&calls).zip(&mut samples) {
            samples.push(timer(calls).as_secs_f64() * 1e6 / calls as f64);
        }
    }
    samples
        .iter_mut()
        .map(|samples| *samples.select_nth_unstable_by(rounds / 2, f64::total_cmp).1)
        .collect()
}

/// The CPU's yardstick. A small copy stays on one thread, where it is quickest.
pub fn parallel_copy(source: &[u8], destination: &mut [u8]) {
    use rayon::prelude::*;
    const CHUNK: usize = 256 << 10;
    if source.len() <= CHUNK {
        return destination.copy_from_slice(source);
    }
    destination
        .par_chunks_mut(CHUNK)
        .zip(source.par_chunks(CHUNK))
        .for_each(|(to, from)| to.copy_from_slice(from));
}

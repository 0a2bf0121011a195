//! Timing by the host's clock, and the CPU's yardstick.

use rayon::prelude::*;
use web_time::Instant;

use crate::Turns;

/// The microseconds that each of these takes.
pub fn host_micros(turns: Turns, contenders: &mut [&mut dyn FnMut()]) -> Vec<f64> {
    let count = contenders.len();
    let time = async |index: usize, calls| {
        let (call, start) = (&mut contenders[index], Instant::now());
        (0..calls).for_each(|_| call());
        Ok(start.elapsed())
    };
    pollster::block_on(turns.median_micros(count, time)).expect("the calls cannot fail")
}

/// A small copy stays on one thread, where it is quickest.
pub fn parallel_copy(source: &[u8], destination: &mut [u8]) {
    const CHUNK: usize = 256 << 10;
    if source.len() <= CHUNK {
        return destination.copy_from_slice(source);
    }
    let pairs = destination.par_chunks_mut(CHUNK).zip(source.par_chunks(CHUNK));
    pairs.for_each(|(to, from)| to.copy_from_slice(from));
}

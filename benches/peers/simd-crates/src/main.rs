//! Times one normalization kernel on three SIMD crates, on one thread and a plane that fits the L2.

mod crates;
mod kernel;

use std::hint::black_box;
use std::time::Instant;

use crates::{on_fearless, on_pulp, on_rten};
use half::f16;
use kernel::Plane;

const ELEMENTS: usize = 256 * 192;
const CALLS: u32 = 50;
const ROUNDS: usize = 201;

fn compare<T: bytemuck::Pod + Into<f64>>(name: &str, convert: fn(f32) -> T) {
    let input: Vec<_> = (0..ELEMENTS).map(|index| convert(3.0 + (index as f32).sin())).collect();
    let mut output = input.clone();
    let runs: [fn(Plane<T>); 3] = [on_fearless::run, on_pulp::run, on_rten::run];
    let mut micros = [[0.0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        for (run, micros) in runs.iter().zip(&mut micros) {
            output.fill(T::zeroed());
            let start = Instant::now();
            (0..CALLS).for_each(|_| run(black_box(Plane(&input, 3.5, &mut output))));
            micros[round] = start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS);
            // A sine has a mean of 0 and a variance of 1/2.
            let error = |(&x, &y): (&T, &T)| ((x.into() - 3.0) * 2f64.sqrt() - y.into()).abs();
            assert!(input.iter().zip(&output).map(error).all(|error| error < 2e-3));
        }
    }
    let [a, b, c] =
        micros.map(|mut micros| *micros.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    println!("| {name} | {a:.2} | {b:.2} | {c:.2} |");
}

fn main() {
    println!("| µs for {ELEMENTS} elements | fearless_simd | pulp | rten-simd |");
    println!("| --- | --- | --- | --- |");
    compare("f32", |value| value);
    compare("f16", f16::from_f32);
}

//! A Rust peer's side of the protocol in `compare/process.py`.

use std::time::Instant;

pub const EPS: f64 = 1e-5;

pub struct Case {
    pub layer: String,
    /// N,C,... whatever the layout.
    pub shape: Vec<usize>,
    pub half: bool,
    pub nhwc: bool,
    pub groups: usize,
    pub silu: bool,
    pub input: Vec<u8>,
    /// The scale, bias, mean and variance, one after another, in the input's type.
    pub parameters: Vec<u8>,
}

/// One case, loaded into one library.
pub trait Layer: Sized {
    /// The error says why the library cannot run the case.
    fn load(case: Case) -> Result<Self, &'static str>;
    fn describe(&self) -> String;
    /// Makes so many calls and waits for them.
    fn run(&mut self, calls: usize);
    /// The last call's output.
    fn output(&self) -> Vec<u8>;
}

/// Answers requests until they end. A panic ends the process, which the harness reports.
pub fn serve<L: Layer>() {
    std::panic::set_hook(Box::new(|panic| eprintln!("{}", panic.to_string().replace('\n', " "))));
    let number = |word: &str| word.parse().expect("a number");
    let read = |name| std::fs::read(name).expect("the harness writes it");
    let mut loaded: Option<L> = None;
    for line in std::io::stdin().lines().map_while(Result::ok) {
        match (&line.split(' ').collect::<Vec<_>>()[..], &mut loaded) {
            (&["load", _, _, dtype, .., work], _) if dtype == "bf16" || work != "plain" => {
                println!("unsupported it is timed only on plain forward passes in f32 and f16");
            }
            (&["load", layer, shape, dtype, layout, groups, silu, _], loaded) => {
                *loaded = None;
                *loaded = L::load(Case {
                    layer: layer.into(),
                    shape: shape.split(',').map(number).collect(),
                    half: dtype == "f16",
                    nhwc: layout == "nhwc",
                    groups: number(groups),
                    silu: silu == "1",
                    input: read("input.bin"),
                    parameters: read("parameters.bin"),
                })
                .inspect(|_| println!("ok standard"))
                .inspect_err(|reason| println!("unsupported {reason}"))
                .ok();
            }
            (["check", _], Some(layer)) => {
                layer.run(1);
                std::fs::write("output.bin", layer.output()).expect("the folder is writable");
                println!("ok {}", layer.describe());
            }
            (["time", _, calls], Some(layer)) => {
                let start = Instant::now();
                layer.run(number(calls));
                println!("ok {}", start.elapsed().as_secs_f64());
            }
            _ => println!("failed unexpected request: {line}"),
        }
    }
}

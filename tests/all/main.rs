//! The integration tests, in one binary so that they link once and share compiled pipelines.

#[allow(dead_code, unused_imports, reason = "the command line uses the rest")]
#[path = "../../src/bin/gpunorm/case/mod.rs"]
mod case;
#[path = "../../src/bin/gpunorm/bench/read_back.rs"]
mod read_back;
#[path = "../../benches/shared/workloads.rs"]
mod workloads;

mod arena;
mod draws;
mod placement;
mod support;

mod cli;
mod cli_files;
mod cpu;
mod device_faults;
mod embedding;
mod extremes;
mod gradients;
mod numerics;
mod random_layers;
mod refusals;
mod shaders;
mod shards;
mod statistics;
mod workload_counts;

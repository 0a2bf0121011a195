//! The integration tests, in one binary so that they link once and share compiled pipelines.

mod draws;
mod support;

mod blocks;
mod checks;
mod cli;
mod cli_files;
mod cpu;
mod device_faults;
mod embedding;
mod extremes;
mod gradients;
mod numerics;
mod pictures;
mod plain_wgpu;
mod prepared;
mod random_layers;
mod refusals;
mod shaders;
mod shards;
mod statistics;
mod tuning;
mod workload_counts;

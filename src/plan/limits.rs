//! What no tuning may exceed, because results would be wrong.
//!
//! The first four bound serial sums in `f32`, whose rounding errors grow with their length. With the
//! ranges in [`Tuning`](super::Tuning), they also keep every invocation far from 65,535 loop
//! iterations, after which lavapipe and llvmpipe silently stop it.

/// Runs whose parameter gradients a team sums one after another.
pub(super) const SUMMED_RUNS: usize = 64;
/// Channels that one invocation merges into a group.
pub(super) const MERGED_CHANNELS: usize = 128;
/// Partials, or batches of an image, that one invocation merges.
pub(super) const MERGED_PARTIALS: usize = 64;
/// Pieces whose sums are added one after another.
pub(super) const ACCUMULATED_PIECES: usize = 64;

/// Batches that are summed around one pivot. The first gives it, and must be a quarter of them all.
pub(super) const SUMMED_BATCHES: usize = 4;

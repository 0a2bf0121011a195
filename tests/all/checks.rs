//! `gpunorm check` passes, and reaches every kernel.

use std::collections::BTreeSet;

use gpunorm::Shader;
use gpunorm::reference::{checks, shader_catalogue};

use crate::support::new_gpu;

/// A kernel in one direction and memory pattern, and each path that its flags turn on.
fn paths(shader: &Shader) -> Vec<String> {
    // What is said of an operand is one path, whichever operand it is.
    const OF_OPERAND: [&str; 25] = [
        "u8",
        "records",
        "texture",
        "pixel",
        "channels",
        "interleaved",
        "planar",
        "alpha",
        "unorm",
        "srgb",
        "reversed",
        "f32",
        "bf16",
        "f16",
        "scalar",
        "splat",
        "dense",
        "contiguous",
        "parts_words",
        "starts_at_zero",
        "varies",
        "atomic",
        "words",
        "pairs",
        "whole",
    ];
    let flags = shader.flags();
    let of_kernel =
        ["backward", "columns", "edges_only"].map(|flag| flags.iter().find(|own| *own == flag));
    let kernel =
        format!("{} {:?}", shader.entry_point(), Vec::from_iter(of_kernel.iter().flatten()));
    let path = |flag: &String| {
        let general = OF_OPERAND
            .iter()
            .find(|path| flag.ends_with(&format!("_{path}")) && flag != "owns_words");
        general.map_or(flag.clone(), |path| path.to_string())
    };
    flags.iter().map(path).chain([kernel]).collect()
}

#[test]
fn check_reaches_every_kernel_that_the_planner_can_pick() {
    let gpu = new_gpu();
    for check in checks(false) {
        pollster::block_on(check.on_gpu(&gpu)).unwrap_or_else(|fault| panic!("{check}: {fault}"));
    }
    let mut unreached: BTreeSet<_> = shader_catalogue().iter().flat_map(paths).collect();
    let kernels = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders")).unwrap();
    for file in kernels.map(|file| file.unwrap().file_name().into_string().unwrap()) {
        let is_listed = |name| unreached.iter().any(|path| path.starts_with(&format!("{name} [")));
        assert!(file.strip_suffix(".wesl").is_none_or(is_listed), "the catalogue lacks {file}");
    }
    gpu.compiled_shaders().iter().flat_map(paths).for_each(|path| _ = unreached.remove(&path));
    unreached.retain(|path| path != "subgroups" || gpu.target().subgroup_size > 1);
    assert!(unreached.is_empty(), "{unreached:?}");
}

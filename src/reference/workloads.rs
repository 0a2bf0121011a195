//! Reads `workloads.txt`, which `scripts/compare` reads too.

use super::{Case, Kind};
use crate::{Activation, DType, Layout};

/// Each workload in these types and in each layout that it has, with its name.
pub fn workloads(types: &[DType]) -> Vec<(String, Case)> {
    let mut all = Vec::new();
    for line in include_str!("workloads.txt").lines().filter(|line| !line.starts_with('#')) {
        let (name, kind, shape, options) = parse(line).expect("the list is well-formed");
        let activation =
            if options.contains(&"silu") { Activation::Silu } else { Activation::Identity };
        let layouts = [(Layout::Nchw, "nchw"), (Layout::Nhwc, "nhwc")];
        for &dtype in types {
            for &(layout, label) in &layouts[..if shape.len() > 2 { 2 } else { 1 }] {
                let case = Case { activation, ..Case::new(kind, dtype, layout, &shape) };
                all.push((format!("{name}-{dtype}-{label}"), case));
            }
        }
    }
    all
}

fn parse(line: &str) -> Option<(&str, Kind, Vec<usize>, Vec<&str>)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [name, layer, shape, options @ ..] = &words[..] else { return None };
    let kind = match *layer {
        "instance" => Kind::Instance,
        "batch" => Kind::Batch,
        "batch-training" => Kind::BatchTraining,
        "group" => {
            Kind::Group(options.iter().find_map(|word| word.strip_prefix("groups="))?.parse().ok()?)
        }
        "layer" => Kind::Layer(-1),
        "rms" => Kind::Rms(-1),
        _ => return None,
    };
    let shape = shape.split(',').map(|size| size.parse().ok()).collect::<Option<_>>()?;
    Some((name, kind, shape, options.into()))
}

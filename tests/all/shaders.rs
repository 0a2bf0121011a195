//! naga validates the listed shader variants, and translates them for every back end.

use naga::back::{glsl, hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;

#[test]
fn every_variant_validates_and_translates() {
    let variants = gpunorm::reference::shader_catalogue();
    assert!(variants.len() > 100);
    variants.par_iter().for_each(|variant| {
        translate(variant).unwrap_or_else(|error| panic!("{variant:?}: {error:#}"))
    });
}

fn translate(variant: &gpunorm::Shader) -> anyhow::Result<()> {
    let (source, stage, entry_point) = (
        variant.wgsl_in_order(gpunorm::wgpu::Backend::Vulkan),
        naga::ShaderStage::Compute,
        variant.entry_point(),
    );
    let module = naga::front::wgsl::parse_str(&source)
        .map_err(|error| anyhow::anyhow!(error.emit_to_string(&source)))?;
    let uses_subgroups = variant.flags().contains(&"subgroups".into());
    let subgroups = if uses_subgroups { Capabilities::SUBGROUP } else { Capabilities::empty() };
    let info =
        Validator::new(ValidationFlags::all(), Capabilities::SHADER_FLOAT16_IN_FLOAT32 | subgroups)
            .validate(&module)?;

    let used = module
        .global_variables
        .iter()
        .filter(|(global, _)| !info.get_entry_point(0)[*global].is_empty());
    let mut numbers: Vec<_> =
        used.filter_map(|(_, global)| Some((global.binding?.binding, global.space))).collect();
    numbers.sort_by_key(|own| own.0);
    anyhow::ensure!(numbers.iter().zip(0..).all(|(own, next)| own.0 == next), "{numbers:?}");
    anyhow::ensure!(numbers.last().is_some_and(|last| last.1 == naga::AddressSpace::Uniform));

    spv::write_vec(
        &module,
        &info,
        &spv::Options { lang_version: (1, 3), ..Default::default() },
        None,
    )?;
    msl::write_string(
        &module,
        &info,
        &msl::Options { lang_version: (2, 2), ..Default::default() },
        &Default::default(),
    )?;
    // Direct3D is offered neither of these, and may have only FXC's shader model.
    if !uses_subgroups && entry_point != "cooperative" {
        assert!(!source.contains("workgroupUniformLoad"));
        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V5_1, ..Default::default() };
        hlsl::Writer::new(&mut String::new(), &options, &Default::default())
            .write(&module, &info, None)?;
    }
    let options = glsl::Options { version: glsl::Version::new_gles(310), ..Default::default() };
    let pipeline = glsl::PipelineOptions {
        shader_stage: stage,
        entry_point: entry_point.into(),
        multiview: None,
    };
    glsl::Writer::new(&mut String::new(), &module, &info, &options, &pipeline, Default::default())?
        .write()?;
    Ok(())
}

//! A plan is a complete program: plain wgpu runs it from the plan's data alone.

use std::collections::HashMap;

use gpunorm::reference::{Arrays, Case, Kind, Outcome};
use gpunorm::wgpu::{self, BufferUsages, util::DeviceExt};
use gpunorm::{Aliasing, DType, Layout, Operand, Plan, Strategy, Target};

use crate::support::{assert_right, gpu, read};

/// Runs a plan on these arrays, and returns each operand's buffer.
fn execute(
    (device, queue): (&wgpu::Device, &wgpu::Queue),
    plan: &Plan,
    arrays: &Arrays,
) -> HashMap<Operand, wgpu::Buffer> {
    let filled = |contents: &[u8], usage| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    };
    let given =
        plan.operands().map(|desc| (desc.operand, arrays.get(desc.operand).unwrap().into()));
    let own = [(Operand::Constants, plan.constants()), (Operand::Scratch, Vec::new())];
    let mut buffers = HashMap::new();
    for (operand, mut contents) in given.chain(own) {
        contents.resize(plan.buffer_size(operand).unwrap() as usize, 0xff);
        buffers.insert(operand, filled(&contents, BufferUsages::STORAGE | BufferUsages::COPY_SRC));
    }

    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    for dispatch in plan.program(&Aliasing::default()) {
        let source =
            wgpu::ShaderSource::Wgsl(dispatch.shader.wgsl(device.adapter_info().backend).into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: Some(dispatch.shader.entry_point()),
            compilation_options: Default::default(),
            cache: None,
        });
        let uniform = filled(dispatch.uniform, BufferUsages::UNIFORM);
        let mut entries =
            vec![wgpu::BindGroupEntry { binding: 0, resource: uniform.as_entire_binding() }];
        for binding in &dispatch.bindings {
            let slice =
                buffers[&binding.operand].slice(binding.offset..binding.offset + binding.size);
            entries.push(wgpu::BindGroupEntry {
                binding: binding.index,
                resource: slice.try_into().unwrap(),
            });
        }
        let (layout, entries) = (&pipeline.get_bind_group_layout(0), &entries);
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(
            0,
            &device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries }),
            &[],
        );
        pass.dispatch_workgroups(dispatch.grid[0], dispatch.grid[1], dispatch.grid[2]);
    }
    drop(pass);
    queue.submit([encoder.finish()]);
    buffers
}

#[test]
fn plain_wgpu_runs_a_plan() {
    let cases = [
        (
            Case::new(Kind::BatchTraining, DType::F16, Layout::Nhwc, &[2, 6, 2001]).with_backward(),
            Strategy::Split,
        ),
        (Case::new(Kind::Layer(-1), DType::F32, Layout::Nchw, &[300, 130]), Strategy::Fused),
    ];
    for (case, strategy) in cases {
        let mut target = Target::default();
        (target.strategy, target.limits.max_storage_buffer_binding_size) = (strategy, 1 << 15);
        let data = case.data();
        let mut arrays = Outcome::blank(&case, &data).into_arrays(&case, &data);
        for pass in case.passes() {
            let plan = Plan::new(&case.layer(&data), &case.tensor(), pass, &target).unwrap();
            assert!(plan.dispatches() > 1 && plan.strategy() == strategy);
            let buffers = execute((gpu().device(), gpu().queue()), &plan, &arrays);
            for desc in plan.operands() {
                arrays.insert(desc.operand, &read(gpu(), &buffers[&desc.operand])[..desc.bytes()]);
            }
        }
        assert_right(&case, &data, &Outcome::from_arrays(&case, &arrays));
    }
}

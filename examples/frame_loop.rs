//! An app with its own device records group norm and SiLU between two of its own dispatches.

use gpunorm::{Activation, Buffers, DType, GpuNorm, Layer, Pass, TensorDesc, wgpu};

const APP_SHADER: &str = "
@group(0) @binding(0) var<storage, read_write> features: array<f32>;
@group(0) @binding(1) var<storage, read_write> probe: array<f32>;

@compute @workgroup_size(64)
fn draw(@builtin(global_invocation_id) id: vec3<u32>) {
    features[id.x] = 100.0 + 20.0 * sin(f32(id.x) + probe[0]);
}

@compute @workgroup_size(1)
fn sample_features() {
    probe[0] += 1.0;
    probe[1] = features[0];
}";

fn main() -> anyhow::Result<()> {
    // The app's own set-up.
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: GpuNorm::useful_features(&adapter),
        required_limits: GpuNorm::useful_limits(&adapter, wgpu::Limits::downlevel_defaults()),
        ..Default::default()
    }))?;
    let tensor = TensorDesc::nhwc(DType::F32, [1, 64, 64, 32]);
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
    let [features, probe] = [tensor.buffer_size(), 8].map(|size| {
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    });
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(APP_SHADER.into()),
    });
    let [draw, sample] = ["draw", "sample_features"].map(|name| {
        let descriptor = wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: Some(name),
            compilation_options: Default::default(),
            cache: None,
        };
        let pipeline = device.create_compute_pipeline(&descriptor);
        let entries = [(0, &features), (1, &probe)].map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        });
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        move |pass: &mut wgpu::ComputePass<'_>, workgroups| {
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &group, &[]);
            pass.dispatch_workgroups(workgroups, 1, 1);
        }
    });

    // Plan once and bind once.
    let gpu = GpuNorm::from_device(&device, &queue)?;
    let plan = gpu.plan(&Layer::group(8).activation(Activation::Silu), &tensor, Pass::Forward)?;
    let group_norm = gpu.bind(&plan, &Buffers::in_place(&features))?;
    println!(
        "{} in {} dispatches, with {} bytes of scratch",
        plan.strategy(),
        plan.dispatches(),
        plan.scratch_size()
    );

    for frame in 0..5 {
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        draw(&mut pass, 64 * 32);
        group_norm.record_in_pass(&mut pass);
        sample(&mut pass, 1);
        drop(pass);
        queue.submit([encoder.finish()]);

        wgpu::util::DownloadBuffer::read_buffer(&device, &queue, &probe.slice(4..), move |bytes| {
            let value: f32 = bytemuck::pod_read_unaligned(&bytes.expect("the probe should map"));
            println!("frame {frame}: the first feature is {value:.4}");
        });
        device.poll(wgpu::PollType::wait_indefinitely())?;
    }
    Ok(())
}

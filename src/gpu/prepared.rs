//! Does all that a plan needs from the device before its buffers are known.

use std::sync::{Arc, PoisonError, RwLock};

use super::bound::{Bound, Compiled, entry};
use super::reserve::Uniforms;
use crate::plan::overwrites_input;
use crate::{Aliasing, Binding, Buffers, GpuNorm, Operand, Pass, Plan, Result, TensorDesc};

/// A plan whose weights, uniforms and scratch are on the device, so that binding it only makes bind
/// groups.
///
/// ```
/// # use gpunorm::*;
/// # let gpu = GpuNorm::new()?;
/// # let descriptor = wgpu::BufferDescriptor { label: None, size: 1 << 20, usage: wgpu::BufferUsages::STORAGE, mapped_at_creation: false };
/// # let [x, y] = [0; 2].map(|_| gpu.device().create_buffer(&descriptor));
/// let tokens = |count| TensorDesc::nchw(DType::F16, [count, 576]);
/// let layer = Layer::rms(-1).scale(vec![1.0; 576]);
/// let prepared = gpu.prepare(gpu.plan(&layer, &tokens(1), Pass::Forward)?)?;
///
/// // New buffers:
/// let bound = prepared.bind(&Buffers::new(&x).output(&y))?;
/// // A new length, with the same weights:
/// let bound = prepared.replan(&tokens(7), Pass::Forward)?.bind(&Buffers::new(&x).output(&y))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Prepared {
    gpu: GpuNorm,
    plan: Plan,
    constants: Option<wgpu::Buffer>,
    scratch: Option<wgpu::Buffer>,
    uniforms: Option<Uniforms>,
    /// The pipelines for each aliasing that has been met.
    programs: RwLock<Vec<(Aliasing, Arc<[Compiled]>)>>,
}

impl GpuNorm {
    /// Compiles a plan's pipelines now, so that binding finds them ready.
    ///
    /// This covers operands in buffers of their own, and [`Aliasing::in_place`]. For any other
    /// aliasing, such as an output over the residual, use [`Prepared::warm_up`].
    ///
    /// # Errors
    /// [`Error::Limits`](crate::Error::Limits) if the plan was made for a more capable device, or an
    /// error of the device.
    pub fn warm_up(&self, plan: &Plan) -> Result<()> {
        plan.target.check_within(&self.shared.capabilities)?;
        let programs = [Aliasing::default(), Aliasing::in_place()].map(|each| plan.program(&each));
        programs.iter().flatten().try_for_each(|dispatch| self.pipeline(dispatch).map(drop))
    }

    /// Uploads a plan's weights and uniforms, and grows the context's scratch to fit it. It compiles
    /// nothing: [`warm_up`](Self::warm_up) or the first binding does.
    ///
    /// # Errors
    /// As for `warm_up`.
    pub fn prepare(&self, plan: Plan) -> Result<Prepared> {
        self.upload(plan)?.with_scratch()
    }

    fn upload(&self, plan: Plan) -> Result<Prepared> {
        plan.target.check_within(&self.shared.capabilities)?;
        let (usage, contents) = (wgpu::BufferUsages::STORAGE, plan.constants());
        let upload = || self.guarded(|| self.filled_buffer("gpunorm constants", usage, &contents));
        Prepared::new(self, plan, (!contents.is_empty()).then(upload).transpose()?, None)
    }

    /// [`prepare`](Self::prepare) and [`Prepared::bind`] in one, for a layer that is bound once.
    ///
    /// ```
    /// use gpunorm::{Buffers, DType, GpuNorm, Layer, Pass, TensorDesc, wgpu};
    ///
    /// let gpu = GpuNorm::new()?;
    /// let tensor = TensorDesc::nhwc(DType::F16, [1, 64, 64, 32]);
    /// let image = gpu.device().create_buffer(&wgpu::BufferDescriptor {
    ///     label: Some("image"),
    ///     size: tensor.buffer_size(),
    ///     usage: wgpu::BufferUsages::STORAGE,
    ///     mapped_at_creation: false,
    /// });
    /// let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward)?;
    /// let layer = gpu.bind(&plan, &Buffers::in_place(&image))?;
    ///
    /// // On every frame:
    /// let mut encoder = gpu.device().create_command_encoder(&Default::default());
    /// layer.record(&mut encoder);
    /// gpu.queue().submit([encoder.finish()]);
    /// # Ok::<(), gpunorm::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for those two.
    pub fn bind(&self, plan: &Plan, buffers: &Buffers) -> Result<Bound> {
        let aliasing = buffers.check(self, plan)?;
        let (uploaded, lent) = (self.upload(plan.clone())?, buffers.range(Operand::Scratch));
        let prepared = if lent.is_some() { uploaded } else { uploaded.with_scratch()? };
        prepared.bind_checked(buffers, &aliasing)
    }
}

impl Prepared {
    /// Uploads the uniforms, unless they are given.
    fn new(
        gpu: &GpuNorm,
        plan: Plan,
        constants: Option<wgpu::Buffer>,
        uniforms: Option<Uniforms>,
    ) -> Result<Self> {
        let uniforms = uniforms
            .map_or_else(|| gpu.guarded(|| gpu.upload_uniforms(&plan)), |known| Ok(Some(known)))?;
        Ok(Self {
            gpu: gpu.clone(),
            plan,
            constants,
            scratch: None,
            uniforms,
            programs: RwLock::default(),
        })
    }

    fn with_scratch(mut self) -> Result<Self> {
        self.scratch = self.gpu.reserve_scratch(&self.plan)?;
        Ok(self)
    }

    /// What will run.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The same layer for another tensor or pass. The two share their weights.
    ///
    /// # Errors
    /// As for [`Plan::new`], or an error of the device. A lost device may go unnoticed here.
    pub fn replan(&self, tensor: &TensorDesc, pass: Pass) -> Result<Self> {
        let plan = Plan::on(&self.plan.problem.layer, tensor, pass, &self.plan.target)?;
        let uniforms = self.gpu.recent_uniforms(&plan);
        Self::new(&self.gpu, plan, self.constants.clone(), uniforms)?.with_scratch()
    }

    /// Compiles now what buffers with this aliasing will need.
    ///
    /// # Errors
    /// An error of the device.
    pub fn warm_up(&self, aliasing: &Aliasing) -> Result<()> {
        self.program(aliasing).map(drop)
    }

    /// Binds it to buffers, compiling whatever has not been compiled yet. It allocates no GPU memory.
    ///
    /// # Errors
    /// A missing or unused operand, a missing usage flag, a short buffer, a misaligned offset, an
    /// overlap, a texture of another format or size, a buffer of another device, or an error of the device. wgpu does not tell this call of
    /// a lost device.
    pub fn bind(&self, buffers: &Buffers) -> Result<Bound> {
        self.bind_checked(buffers, &buffers.check(&self.gpu, &self.plan)?)
    }

    fn bind_checked(&self, buffers: &Buffers, aliasing: &Aliasing) -> Result<Bound> {
        let program = self.program(aliasing)?;
        let views = buffers.views(&self.gpu, aliasing)?;
        let locate = |&Binding { index, operand, offset, size, .. }: &Binding| {
            if let Some((_, view)) = views.iter().find(|view| view.0 == operand) {
                return wgpu::BindGroupEntry {
                    binding: index,
                    resource: wgpu::BindingResource::TextureView(view),
                };
            }
            let (buffer, start) = match (buffers.range(operand), operand) {
                (Some(range), _) => (Some(&range.buffer), range.offset),
                (None, Operand::Scratch) => (self.scratch.as_ref(), 0),
                (None, _) => (self.constants.as_ref(), 0),
            };
            entry(
                index,
                (buffer.expect("every array of the plan was checked or made"), start + offset),
                size,
            )
        };
        let stands_in = self.plan.in_place.is_some() && overwrites_input(aliasing);
        let first = if stands_in { self.plan.steps.len() } else { 0 };
        let blocks =
            self.uniforms.iter().flat_map(|uniforms| (first..).map(|at| uniforms.block(at)));
        let each = program.iter().zip(blocks);
        let bound = each.map(|(compiled, block)| compiled.bind(self.gpu.device(), block, locate));
        self.gpu.guarded(|| Ok(Bound { dispatches: bound.collect() }))
    }

    fn program(&self, aliasing: &Aliasing) -> Result<Arc<[Compiled]>> {
        let known = self.programs.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, program)) = known.iter().find(|(known, _)| known == aliasing) {
            return Ok(program.clone());
        }
        drop(known);
        let each = self.plan.program(aliasing).into_iter().map(|own| Compiled::new(&self.gpu, own));
        let program: Arc<[_]> = each.collect::<Result<_>>()?;
        let mut known = self.programs.write().unwrap_or_else(PoisonError::into_inner);
        known.push((*aliasing, program.clone()));
        Ok(program)
    }
}

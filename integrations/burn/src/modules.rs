//! burn's own modules, with another `forward`. All else is passed on, so their records are the same.

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, Param,
};
use burn::nn;
use burn::tensor::{Device, Tensor};
use gpunorm::Layer;

use crate::Norm;

macro_rules! modules {
    ($($name:ident from $config:ident),*) => {$(
        #[doc = concat!("Stands in for [`burn::nn::", stringify!($name), "`], whose fields it lends through `Deref`.")]
        #[derive(Clone, Debug)]
        pub struct $name {
            inner: nn::$name,
            /// burn's layer norm does not tell its own.
            eps: f32,
        }

        impl $name {
            #[doc = concat!("In place of [`burn::nn::", stringify!($config), "::init`].")]
            pub fn new(config: &nn::$config, device: &Device) -> Self {
                Self { inner: config.init(device), eps: config.epsilon as f32 }
            }

            /// Where gpunorm's kernels cannot run or gain nothing, this calls burn's own.
            pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
                self.with_gpunorm(&input).unwrap_or_else(|| self.inner.forward(input))
            }
        }

        impl std::ops::Deref for $name {
            type Target = nn::$name;

            fn deref(&self) -> &nn::$name {
                &self.inner
            }
        }

        impl std::ops::DerefMut for $name {
            fn deref_mut(&mut self) -> &mut nn::$name {
                &mut self.inner
            }
        }

        impl Module for $name {
            fn collect_devices(&self, devices: Devices) -> Devices {
                self.inner.collect_devices(devices)
            }

            fn fork(self, device: &Device) -> Self {
                Self { inner: self.inner.fork(device), ..self }
            }

            fn to_device(self, device: &Device) -> Self {
                Self { inner: self.inner.to_device(device), ..self }
            }

            fn train(self) -> Self {
                Self { inner: self.inner.train(), ..self }
            }

            fn valid(&self) -> Self {
                Self { inner: self.inner.valid(), eps: self.eps }
            }

            fn materialize(self) -> Self {
                Self { inner: self.inner.materialize(), ..self }
            }

            fn num_params(&self) -> usize {
                Module::num_params(&self.inner)
            }

            fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
                self.inner.visit(visitor);
            }

            fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
                Self { inner: self.inner.map(mapper), ..self }
            }
        }

        impl ModuleDisplayDefault for $name {
            fn content(&self, content: Content) -> Option<Content> {
                self.inner.content(content)
            }
        }

        impl ModuleDisplay for $name {
            fn format(&self, settings: DisplaySettings) -> String {
                self.inner.format(settings)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.inner.fmt(f)
            }
        }
    )*};
}

modules!(
    InstanceNorm from InstanceNormConfig,
    GroupNorm from GroupNormConfig,
    BatchNorm from BatchNormConfig,
    LayerNorm from LayerNormConfig,
    RmsNorm from RmsNormConfig
);

/// On fewer elements, updating the running statistics is most of the work, and burn's does that as fast.
const LEAST_TRAINED: usize = 4096;

type Weight = Param<Tensor<1>>;

fn affine(mut norm: Norm, gamma: Option<&Weight>, beta: Option<&Weight>) -> Norm {
    if let Some(gamma) = gamma {
        norm = norm.scale(gamma.val());
    }
    if let Some(beta) = beta {
        norm = norm.bias(beta.val());
    }
    norm
}

macro_rules! per_channel {
    ($name:ident, $layer:expr) => {
        impl $name {
            fn with_gpunorm<const D: usize>(&self, input: &Tensor<D>) -> Option<Tensor<D>> {
                let layer: fn(&Self) -> Layer = $layer;
                let [gamma, beta] =
                    [&self.gamma, &self.beta].map(|own| own.as_ref().filter(|_| self.affine));
                let norm = affine(Norm::new(layer(self).eps(self.epsilon as f32)), gamma, beta);
                (input.dims().get(1) == Some(&self.num_channels))
                    .then(|| norm.forward(input.clone()).ok())?
            }
        }
    };
}

per_channel!(InstanceNorm, |_| Layer::instance());
per_channel!(GroupNorm, |own| Layer::group(own.num_groups));

impl LayerNorm {
    fn with_gpunorm<const D: usize>(&self, input: &Tensor<D>) -> Option<Tensor<D>> {
        affine(Norm::new(Layer::layer(-1).eps(self.eps)), Some(&self.gamma), self.beta.as_ref())
            .forward(input.clone())
            .ok()
    }
}

impl RmsNorm {
    fn with_gpunorm<const D: usize>(&self, input: &Tensor<D>) -> Option<Tensor<D>> {
        affine(Norm::new(Layer::rms(-1).eps(self.epsilon as f32)), Some(&self.gamma), None)
            .forward(input.clone())
            .ok()
    }
}

impl BatchNorm {
    fn with_gpunorm<const D: usize>(&self, input: &Tensor<D>) -> Option<Tensor<D>> {
        let (device, eps) = (input.device(), self.epsilon as f32);
        let affine = |norm| affine(norm, Some(&self.gamma), Some(&self.beta));
        if !(device.is_autodiff() && self.training.is_enabled()) {
            let [mean, var] =
                [&self.running_mean, &self.running_var].map(|own| own.value().to_device(&device));
            return affine(Norm::batch(mean, var, eps)).forward(input.clone()).ok();
        }
        // burn's own does not take mixed types.
        if input.shape().num_elements() < LEAST_TRAINED && input.dtype() == self.gamma.dtype() {
            return None;
        }
        let results =
            affine(Norm::new(Layer::batch_training().eps(eps))).run(input.clone(), true).ok()?;
        let records = results.statistics?.reshape([-1, 4]);
        let word = |index: usize| records.clone().narrow(1, index, 1).squeeze_dim::<1>(1);
        let count = input.shape().num_elements() / input.dims()[1];
        // burn keeps the biased variance.
        for (running, new) in
            [(&self.running_mean, word(1) + word(2)), (&self.running_var, word(3) / count as f64)]
        {
            let old = running.value_sync().to_device(&device);
            let new = new.cast(old.dtype());
            running.update((old * (1.0 - self.momentum) + new * self.momentum).detach());
        }
        Some(results.output)
    }
}

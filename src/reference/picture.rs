//! A case whose input or output is an image, and how to compare what comes back with `f64`.

use wgpu::TextureFormat;

use super::exact::compare;
use super::{Arrays, BackEnd, Case, Data, Kind, Outcome, Reference};
use crate::pixels::{FORMATS, Pixels};
use crate::{Aliasing, DType, Layout, Moments, Operand, TensorDesc};

/// Where a picture's input or output lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Texture(TextureFormat),
    Pixels(TextureFormat),
    /// In the case's layout.
    Tensor(DType),
}

impl Store {
    /// Every format that an image can have.
    pub fn formats() -> impl Iterator<Item = TextureFormat> + Clone {
        FORMATS.into_iter().map(|format| format.0)
    }

    fn pixels(self) -> Option<Pixels> {
        let (Self::Texture(format) | Self::Pixels(format)) = self else { return None };
        Pixels::new(Operand::Input, format, true).ok()
    }

    pub fn colours(self) -> Option<usize> {
        self.pixels().map(Pixels::colours)
    }

    fn dtype(self) -> DType {
        if let Self::Tensor(dtype) = self {
            dtype
        } else {
            self.pixels().map_or(DType::F32, Pixels::dtype)
        }
    }

    fn has_alpha(self) -> bool {
        self.pixels().is_some_and(Pixels::has_alpha)
    }

    /// The stored number that stands for 1.
    fn one(self) -> f64 {
        if self.pixels().is_some() && self.dtype() == DType::U8 { 255.0 } else { 1.0 }
    }

    fn is_srgb(self) -> bool {
        self.pixels().is_some_and(|pixels| pixels.format().is_srgb())
    }

    fn decode(self, stored: f32) -> f32 {
        let value = f64::from(stored) / self.one();
        (match value {
            _ if !self.is_srgb() => value,
            ..=0.04045 => value / 12.92,
            _ => ((value + 0.055) / 1.055).powf(2.4),
        }) as f32
    }

    fn encode(self, value: f64) -> f64 {
        self.one()
            * match value {
                _ if !self.is_srgb() => value,
                ..=0.0031308 => value * 12.92,
                _ => 1.055 * value.powf(1.0 / 2.4) - 0.055,
            }
    }
}

/// How the tensors of a case of rank 4 are images.
#[derive(Clone, Copy, Debug)]
pub struct Picture {
    pub input: Store,
    pub output: Store,
    /// The part of both textures.
    pub mip_level: u32,
    pub layer: u32,
    /// Pixels that are left out before the first row and after each, except in a texture.
    pub gap: usize,
    /// The share of the input's pixels that are fully transparent, from the first on. So are a few others.
    pub hidden: f32,
    /// On buffers, the scale and the bias are given as statistics.
    pub is_styled: bool,
}

/// What the output holds where nothing may be written. Every type has it.
const UNWRITTEN: f32 = 77.0;

/// Where the elements of a store lie.
struct Grid {
    offset: usize,
    /// Along samples, rows, columns and channels.
    strides: [usize; 4],
    len: usize,
    is_reversed: bool,
}

impl Grid {
    fn address(&self, mut at: [usize; 4]) -> usize {
        at[3] = if self.is_reversed && at[3] < 3 { 2 - at[3] } else { at[3] };
        self.offset + at.iter().zip(self.strides).map(|(at, stride)| at * stride).sum::<usize>()
    }
}

/// Samples, rows, columns and channels.
pub(super) fn extent(case: &Case) -> [usize; 4] {
    let order = if case.layout == Layout::Nchw { [0, 2, 3, 1] } else { [0, 1, 2, 3] };
    order.map(|axis| case.shape[axis])
}

/// The same coordinates for each element of a case.
fn position(case: &Case, index: usize) -> [usize; 4] {
    let at: [usize; 4] = std::array::from_fn(|axis| {
        index / case.shape[axis + 1..].iter().product::<usize>() % case.shape[axis]
    });
    if case.layout == Layout::Nchw { [at[0], at[2], at[3], at[1]] } else { at }
}

/// A picture's random data.
pub(super) struct Painted {
    pub data: Data,
    /// As it is stored.
    input: Vec<f32>,
}

impl Picture {
    pub fn new(input: Store, output: Store) -> Self {
        Self { input, output, mip_level: 0, layer: 0, gap: 0, hidden: 0.0, is_styled: false }
    }

    /// A case that suits it.
    pub fn case(&self, kind: Kind, layout: Layout, [samples, height, width]: [usize; 3]) -> Case {
        let colours = self.input.colours().or(self.output.colours()).unwrap_or(3);
        Case {
            running: None,
            ..Case::new(kind, DType::F32, layout, &[samples, colours, height, width])
        }
    }

    fn grid(&self, case: &Case, store: Store) -> Grid {
        let [samples, height, width, colours] = extent(case);
        let gap = if matches!(store, Store::Texture(_)) { 0 } else { self.gap };
        let (row, stored) = (width + gap, store.pixels().map_or(colours, Pixels::stored));
        let sample = height * row * stored;
        let strides = match (store, case.layout) {
            (Store::Tensor(_), Layout::Nchw) => [sample, row, 1, height * row],
            _ => [sample, row * stored, stored, 1],
        };
        let is_reversed = store
            .pixels()
            .is_some_and(|own| own.format().remove_srgb_suffix() == TextureFormat::Bgra8Unorm);
        Grid { offset: gap * stored, strides, len: gap * stored + samples * sample, is_reversed }
    }

    pub fn tensor(&self, case: &Case) -> TensorDesc {
        let mut tensor = case.tensor();
        for (operand, store) in [(Operand::Input, self.input), (Operand::Output, self.output)] {
            tensor = match (operand, store) {
                (_, Store::Tensor(dtype)) => tensor.with_dtype(operand, dtype),
                (Operand::Input, Store::Texture(format)) => tensor.input_texture(format),
                (Operand::Input, Store::Pixels(format)) => tensor.input_pixels(format),
                (_, Store::Texture(format)) => tensor.output_texture(format),
                (_, Store::Pixels(format)) => tensor.output_pixels(format),
            };
            if let Grid { offset: offset @ 1.., mut strides, .. } = self.grid(case, store) {
                strides[1..].rotate_right(usize::from(case.layout == Layout::Nchw));
                tensor = tensor.with_strides(operand, offset, strides);
            }
        }
        tensor
    }

    /// Most results lie from 0 to 1, and some beyond.
    pub(super) fn paint(&self, case: &Case) -> Painted {
        let (mut rng, mut data, store) =
            (fastrand::Rng::with_seed(case.seed), case.data(), self.input);
        let grid = self.grid(case, store);
        let top = if store.dtype() == DType::U8 { 255.0 } else { 1.0 };
        let drawn = (0..grid.len)
            .map(|index| top * (0.7 * rng.f32() + 0.3 * index as f32 / grid.len as f32));
        let mut input = store.dtype().widen(&store.dtype().narrow(&drawn.collect::<Vec<_>>()));
        if store.has_alpha() {
            let hidden = self.hidden * grid.len as f32;
            for (index, pixel) in input.chunks_mut(4).enumerate() {
                if ((4 * index) as f32) < hidden || (hidden > 0.0 && rng.u8(..8) == 0) {
                    pixel.copy_from_slice(&[255.0, 255.0, 200.0, 0.0]);
                }
            }
        }
        let stored = |index, channel: Option<usize>| {
            let [sample, row, column, own] = position(case, index);
            input[grid.address([sample, row, column, channel.unwrap_or(own)])]
        };
        let all = 0..case.elements();
        data.input = all.clone().map(|index| store.decode(stored(index, None))).collect();
        data.is_hidden =
            all.map(|index| store.has_alpha() && stored(index, Some(3)) == 0.0).collect();
        let unit = if self.output == Store::Tensor(DType::U8) { 255.0 } else { 1.0 };
        data.scale.iter_mut().for_each(|scale| *scale = unit * (0.3 + 0.05 * *scale));
        data.bias.iter_mut().for_each(|bias| *bias = unit * (0.5 + 0.2 * *bias));
        Painted { data, input }
    }

    /// What a forward pass reads, and room for what it writes.
    pub(super) fn arrays(&self, case: &Case, painted: &Painted) -> Arrays<'static> {
        let mut arrays = Outcome::blank(case, &painted.data).into_arrays(case, &painted.data);
        arrays.insert(Operand::Input, &self.input.dtype().narrow(&painted.input));
        arrays.insert(Operand::Output, &self.output.dtype().narrow(&self.blank(case, painted)));
        arrays
    }

    fn blank(&self, case: &Case, painted: &Painted) -> Vec<f32> {
        if case.in_place {
            painted.input.clone()
        } else {
            vec![UNWRITTEN; self.grid(case, self.output).len]
        }
    }

    /// The records whose means and spreads are the data's bias and scale.
    pub(super) fn style(case: &Case, data: &Data) -> Vec<Moments> {
        let record = |(scale, bias): (&f32, &f32)| Moments {
            count: 8,
            pivot: bias - 0.25,
            offset: 0.25,
            m2: 8.0 * (scale * scale - case.eps),
        };
        data.scale.iter().zip(&data.bias).map(record).collect()
    }

    /// The worst error as a share of what is allowed, or what went wrong.
    pub async fn on_slices(&self, case: &Case, norm: &impl BackEnd) -> Result<f64, String> {
        let (painted, tensor, pass) = (self.paint(case), self.tensor(case), case.last_pass());
        let (layer, mut arrays) = (case.layer(&painted.data), self.arrays(case, &painted));
        let run = async {
            let aliasing: Aliasing = case.aliasing();
            norm.run_pass(
                &layer,
                &tensor,
                pass,
                arrays.slices(&layer.operands(&tensor, pass)?, &aliasing),
            )
            .await
        };
        run.await.map_err(|error| error.to_string())?;
        self.verify(case, &painted, &arrays)
    }

    pub(super) fn verify(
        &self,
        case: &Case,
        painted: &Painted,
        arrays: &Arrays,
    ) -> Result<f64, String> {
        let (store, reference) = (self.output, Reference::new(case, &painted.data));
        let (source, grid) = (self.grid(case, self.input), self.grid(case, store));
        let mut expected: Vec<_> =
            self.blank(case, painted).into_iter().map(|value| (value.into(), 0.0)).collect();
        for index in 0..case.elements() {
            let (at @ [sample, row, column, _], (value, magnitude)) =
                (position(case, index), reference.output(index));
            // That is the sRGB curve's steepest slope.
            let slope = store.one() * if store.is_srgb() { 12.92 } else { 1.0 };
            expected[grid.address(at)] = (store.encode(value), slope * magnitude);
            if store.has_alpha() {
                let at = [sample, row, column, 3];
                let alpha = if self.input.has_alpha() {
                    f64::from(painted.input[source.address(at)]) / self.input.one()
                } else {
                    1.0
                };
                expected[grid.address(at)] = (alpha * store.one(), store.one());
            }
        }
        let bytes = |operand| arrays.get(operand).unwrap_or_default();
        let output = store.dtype().widen(bytes(Operand::Output));
        if output.len() != expected.len() {
            return Err(format!("output has {} values, not {}", output.len(), expected.len()));
        }
        let of_output = compare("output", store.dtype(), &output, |index| expected[index])?;
        let statistics = bytemuck::pod_collect_to_vec(bytes(Operand::Statistics));
        let outcome = Outcome { statistics, ..Outcome::default() };
        Ok(of_output.max(reference.verify_only(&outcome, |name| name == "statistics")?))
    }
}

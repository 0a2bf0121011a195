//! What the demo page calls: it gives frames the colours of a style, on WebGPU or on the CPU.
//!
//! Both engines take the same steps: measure the frame, smooth that over time, and normalize.

mod cpu;
mod gpu;

use gpunorm::Moments;
use gpunorm::wgpu::TextureFormat;

const FORMAT: TextureFormat = TextureFormat::Rgba8Unorm;

/// Mid-grey, with 2.5 standard deviations either way before it clips.
const NEUTRAL: [Moments; 3] = [Moments { count: 1, pivot: 0.5, offset: 0.0, m2: 0.2 * 0.2 }; 3];

/// How far each frame moves the smoothed statistics.
const FRAME_WEIGHT: f32 = 0.15;

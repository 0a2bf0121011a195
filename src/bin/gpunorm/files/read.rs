//! Reads one tensor from a file, without copying it where its bytes can be used as they are.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::pod_read_unaligned as read;
use gpunorm::{DType, Element, bf16, f16};
use memmap2::Mmap;
use npyz::{Endianness, TypeChar};
use safetensors::Dtype;

use super::{STRATEGY_KEY, has_extension, split_name};

/// How a file stores each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stored {
    Float(DType),
    Double,
    Integer { bytes: usize, signed: bool },
}

impl Stored {
    fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Double => 8,
            Self::Integer { bytes, .. } => bytes,
        }
    }

    /// The type that the tensor is computed in.
    pub fn dtype(self) -> DType {
        if let Self::Float(dtype) = self { dtype } else { DType::F32 }
    }

    fn decode(self, little_endian: &[u8]) -> f64 {
        match self {
            Self::Float(DType::F32) => read::<f32>(little_endian).into(),
            Self::Float(DType::F16) => read::<f16>(little_endian).into(),
            Self::Float(DType::BF16) => read::<bf16>(little_endian).into(),
            Self::Double => read(little_endian),
            Self::Integer { bytes, signed } => {
                let bits =
                    little_endian.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let spare = 64 - 8 * bytes;
                if signed { ((bits << spare).cast_signed() >> spare) as f64 } else { bits as f64 }
            }
        }
    }
}

pub struct Tensor {
    pub shape: Vec<usize>,
    pub stored: Stored,
    file: Mmap,
    bytes: Range<usize>,
    big_endian: bool,
    column_major: bool,
}

impl Tensor {
    /// Opens `FILE.npy` or `FILE.safetensors:NAME`, which `option` gave.
    pub fn open(option: &str, argument: &str) -> Result<Self> {
        let tensor = match split_name(argument) {
            Some((path, name)) => Self::safetensors(path, Some(name)),
            None if has_extension(argument, ".safetensors") => Self::safetensors(argument, None),
            None if has_extension(argument, ".npy") => Self::npy(argument),
            None => Err(anyhow::anyhow!("expected FILE.npy or FILE.safetensors:NAME")),
        };
        tensor.with_context(|| format!("{option} {argument}"))
    }

    fn npy(path: &str) -> Result<Self> {
        let file = map(path)?;
        let mut rest = &file[..];
        let header = npyz::NpyHeader::from_reader(&mut rest).context("not a valid .npy file")?;
        let npyz::DType::Plain(scalar) = header.dtype() else {
            bail!("structured arrays are not tensors")
        };
        let stored = match (scalar.type_char(), scalar.size_field() as usize) {
            (TypeChar::Float, 2) => Stored::Float(DType::F16),
            (TypeChar::Float, 4) => Stored::Float(DType::F32),
            (TypeChar::Float, 8) => Stored::Double,
            (TypeChar::Int, bytes @ 1..=8) => Stored::Integer { bytes, signed: true },
            (TypeChar::Uint | TypeChar::Bool, bytes @ 1..=8) => {
                Stored::Integer { bytes, signed: false }
            }
            (TypeChar::RawData, 2) => {
                bail!("the type {scalar} does not say what it holds; save bf16 as .safetensors")
            }
            _ => bail!("the type {scalar} is not supported; use f16, f32, f64 or integers"),
        };
        let shape = header
            .shape()
            .iter()
            .map(|&axis| usize::try_from(axis))
            .collect::<Result<Vec<_>, _>>()?;
        let needed = shape.iter().try_fold(stored.size(), |bytes, &axis| bytes.checked_mul(axis));
        let needed = needed.with_context(|| format!("the size of shape {shape:?} overflows"))?;
        ensure!(
            needed <= rest.len(),
            "the file is cut short: shape {shape:?} needs {needed} bytes of data, but it has {}",
            rest.len()
        );
        let start = file.len() - rest.len();
        let (big_endian, column_major) =
            (scalar.endianness() == Endianness::Big, header.order() == npyz::Order::Fortran);
        Ok(Self { shape, stored, file, bytes: start..start + needed, big_endian, column_major })
    }

    fn safetensors(path: &str, name: Option<&str>) -> Result<Self> {
        let file = map(path)?;
        let (header_len, header) = safetensors::SafeTensors::read_metadata(&file)
            .context("not a valid .safetensors file")?;
        let mut names = header.offset_keys();
        let only = names.first().filter(|_| names.len() == 1).map(String::as_str);
        let Some(info) = name.or(only).and_then(|name| header.info(name)) else {
            let fault = name.map_or("name a tensor, as in FILE.safetensors:NAME".into(), |name| {
                format!("no tensor is named {name:?}")
            });
            names.sort_by_cached_key(|other| name.map(|name| strsim::levenshtein(name, other)));
            bail!(
                "{fault}; the file has {}, such as {:?}",
                names.len(),
                &names[..names.len().min(5)]
            );
        };
        let bytes = info.dtype.bitsize() / 8;
        let stored = match info.dtype {
            Dtype::F32 => Stored::Float(DType::F32),
            Dtype::F16 => Stored::Float(DType::F16),
            Dtype::BF16 => Stored::Float(DType::BF16),
            Dtype::F64 => Stored::Double,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => {
                Stored::Integer { bytes, signed: true }
            }
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => {
                Stored::Integer { bytes, signed: false }
            }
            other => {
                bail!("the type {other} is not supported; use f16, bf16, f32, f64 or integers")
            }
        };
        let (start, (first, end)) = (8 + header_len, info.data_offsets);
        Ok(Self {
            shape: info.shape.clone(),
            stored,
            file,
            bytes: start + first..start + end,
            big_endian: false,
            column_major: false,
        })
    }

    /// The elements in row-major order.
    pub fn elements<T: Element>(&self) -> Cow<'_, [T]> {
        let bytes = &self.file[self.bytes.clone()];
        if self.stored != Stored::Float(T::DTYPE) || self.big_endian || self.column_major {
            return self.numbers().map(|number| T::from_f32(number as f32)).collect();
        }
        bytemuck::try_cast_slice(bytes)
            .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
    }

    /// The same, one by one, as wide as can be.
    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        let (bytes, size) = (&self.file[self.bytes.clone()], self.stored.size());
        (0..bytes.len() / size).map(move |index| {
            let stored = &bytes
                [if self.column_major { self.transposed(index) } else { index } * size..][..size];
            if !self.big_endian {
                return self.stored.decode(stored);
            }
            let mut swapped = [0; 8];
            swapped.iter_mut().zip(stored.iter().rev()).for_each(|(to, from)| *to = *from);
            self.stored.decode(&swapped[..size])
        })
    }

    fn transposed(&self, mut index: usize) -> usize {
        self.shape.iter().rev().fold(0, |at, &axis| {
            let coordinate = index % axis;
            index /= axis;
            at * axis + coordinate
        })
    }
}

/// Whether a `.safetensors` file holds several tensors and is not a result of ours.
pub(super) fn is_checkpoint(path: &str) -> Result<bool> {
    let (_, header) = safetensors::SafeTensors::read_metadata(&map(path)?)?;
    let is_result = header.info("output").is_some()
        && header.metadata().iter().flat_map(|all| all.keys()).eq([STRATEGY_KEY]);
    Ok(header.tensors().len() > 1 && !is_result)
}

fn map(path: &str) -> Result<Mmap> {
    let file = std::fs::File::open(path)?;
    ensure!(file.metadata()?.is_file(), "not a regular file");
    // SAFETY: the map is only read, and outputs are written by renaming, never into a mapped file.
    // Like every reader of checkpoints, this trusts other programs not to change one in use.
    let file = unsafe { Mmap::map(&file) }?;
    ensure!(
        !file.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer; run `git lfs pull` to fetch the data"
    );
    Ok(file)
}

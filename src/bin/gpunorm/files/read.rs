//! Finds a tensor in a file.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpunorm::DType;
use memmap2::Mmap;
use npyz::{Endianness, TypeChar};
use safetensors::Dtype;

use super::{Stored, Tensor, has_extension};

/// The files that hold named tensors.
const ARCHIVES: [&str; 3] = [".safetensors", ".npz", ".safetensors.index.json"];

/// The path and the tensor's name. Either may have colons, so it takes a path that exists.
fn split_name(argument: &str) -> (&str, Option<&str>) {
    let is_archive = |path: &str| ARCHIVES.iter().any(|extension| has_extension(path, extension));
    let named =
        argument.match_indices(':').map(|(at, _)| (&argument[..at], Some(&argument[at + 1..])));
    let readings: Vec<_> =
        named.filter(|(path, _)| is_archive(path)).chain([(argument, None)]).collect();
    let exists =
        |(path, _): &&(&str, _)| Path::new(path).metadata().is_ok_and(|found| !found.is_dir());
    *readings.iter().find(exists).unwrap_or(&readings[0])
}

/// The name that was asked for, or the only one.
fn pick<'a>(name: Option<&str>, mut names: Vec<&'a str>) -> Result<&'a str> {
    let is_wanted = |other: &&&str| name.map_or(names.len() == 1, |name| name == **other);
    if let Some(found) = names.iter().find(is_wanted) {
        return Ok(found);
    }
    let fault = name.map_or("name a tensor, as in FILE:NAME".into(), |name| {
        format!("no tensor is named {name:?}")
    });
    names.sort_by_cached_key(|other| name.map(|name| strsim::levenshtein(name, other)));
    bail!("{fault}; the file has {}, such as {:?}", names.len(), &names[..names.len().min(5)])
}

/// Says which shard of a checkpoint holds each tensor.
#[derive(serde::Deserialize)]
pub(super) struct Index {
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn open(path: &Path) -> Result<Self> {
        let file = map_input(path)?;
        let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
        serde_json::from_slice(text).context("not a valid index")
    }
}

impl Tensor {
    /// Opens `FILE.npy` or `FILE:NAME`, which `option` gave.
    pub fn open(option: &str, argument: &str) -> Result<Self> {
        let (path, name) = split_name(argument);
        let is = |extension| has_extension(path, extension);
        let tensor = match Path::new(path) {
            path if is(".npy") => map_input(path).and_then(|file| Self::npy(Box::new(file))),
            path if is(".npz") => Self::npz(path, name),
            path if is(".safetensors") => Self::safetensors(path, name),
            path if is(".safetensors.index.json") => Self::sharded(path, name),
            _ => Err(anyhow!("expected FILE.npy, or FILE:NAME for {}", ARCHIVES.join(", "))),
        };
        tensor.with_context(|| format!("{option} {argument}"))
    }

    pub(super) fn npy(file: Box<dyn Deref<Target = [u8]>>) -> Result<Self> {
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

    fn npz(path: &Path, name: Option<&str>) -> Result<Self> {
        let mut archive =
            zip::ZipArchive::new(Cursor::new(map_input(path)?)).context("not a valid .npz file")?;
        let entries: Vec<String> =
            archive.file_names().filter_map(|name| Some(name.ok()?.into_owned())).collect();
        let names = entries.iter().filter_map(|entry| entry.strip_suffix(".npy"));
        let name = pick(name, names.collect())?;
        let entry = archive.by_name(&format!("{name}.npy")).context("not a valid .npz file")?;
        let (size, mut bytes) = (entry.size(), Vec::new());
        bytes.try_reserve_exact(size.try_into()?).context("it does not fit in memory")?;
        // Reading past the end is what checks the checksum.
        entry
            .take(size.saturating_add(1))
            .read_to_end(&mut bytes)
            .context("the .npz file is damaged")?;
        Self::npy(Box::new(bytes))
    }

    fn sharded(path: &Path, name: Option<&str>) -> Result<Self> {
        let Index { weight_map } = Index::open(path)?;
        let name = pick(name, weight_map.keys().map(String::as_str).collect())?;
        let shard = &weight_map[name];
        // Not beside a link's target: in a model cache, the index and its shards are all links.
        let beside = path.parent().unwrap_or(path).join(shard);
        Self::safetensors(&beside, Some(name)).with_context(|| format!("its shard {shard}"))
    }

    fn safetensors(path: &Path, name: Option<&str>) -> Result<Self> {
        let file = map_input(path)?;
        let (header_len, header) = safetensors::SafeTensors::read_metadata(&file)
            .context("not a valid .safetensors file")?;
        let names = header.offset_keys();
        let info = header.info(pick(name, names.iter().map(String::as_str).collect())?);
        let info = info.context("not a valid .safetensors file")?;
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
            file: Box::new(file),
            bytes: start + first..start + end,
            big_endian: false,
            column_major: false,
        })
    }
}

pub(super) fn map(path: &Path) -> Result<Mmap> {
    // Opening a named pipe would wait for a writer.
    ensure!(path.metadata()?.is_file(), "not a regular file");
    let file = std::fs::File::open(path)?;
    // SAFETY: the map is only read, and outputs are written by renaming, never into a mapped file.
    // Like every reader of checkpoints, this trusts other programs not to change one in use.
    Ok(unsafe { Mmap::map(&file) }?)
}

fn map_input(path: &Path) -> Result<Mmap> {
    let file = map(path)?;
    ensure!(
        !file.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer; run `git lfs pull` to fetch the data"
    );
    Ok(file)
}

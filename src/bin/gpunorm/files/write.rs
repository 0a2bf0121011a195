//! Writes results so that a failure or an interrupt leaves any existing file as it was.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use atomic_write_file::AtomicWriteFile;
use gpunorm::DType;
use npyz::WriterBuilder;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::read::{Index, map};
use super::{Tensor, has_extension};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";

/// The metadata key that says what ran.
const STRATEGY_KEY: &str = "strategy";

/// Every tensor that a result can have.
const RESULT_NAMES: [&str; 11] = [
    "output",
    "sum",
    "grad_add",
    "mean",
    "var",
    "running_mean",
    "running_var",
    "grad_input",
    "grad_residual",
    "grad_scale",
    "grad_bias",
];

pub struct Named<'a> {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: Cow<'a, [u8]>,
}

/// An output file that is known to be writable, and has not been touched yet.
pub struct Output {
    path: PathBuf,
    pub is_npy: bool,
}

impl Output {
    pub fn prepare(path: &str) -> Result<Self> {
        Self::try_prepare(path).with_context(|| format!("--output {path}"))
    }

    fn try_prepare(name: &str) -> Result<Self> {
        let is_npy = has_extension(name, ".npy");
        ensure!(
            is_npy || has_extension(name, ".safetensors"),
            "the name must end in .npy or .safetensors"
        );
        // A link keeps pointing at the result.
        let path = std::fs::canonicalize(name).or_else(|_| std::path::absolute(name))?;
        ensure!(!path.is_symlink(), "it is a link to a file that does not exist");
        if let Ok(existing) = path.metadata() {
            ensure!(existing.is_file(), "it exists and is not a regular file");
            ensure!(!existing.permissions().readonly(), "it exists and is read-only");
            ensure!(
                !is_checkpoint(&path)?,
                "it is not an earlier result, and its other tensors would be lost"
            );
        }
        ensure!(
            !path.exists() || !is_shard(&std::path::absolute(name)?),
            "it is a shard of a checkpoint, whose tensor would be lost"
        );
        ensure!(path.parent().is_some_and(Path::is_dir), "its folder does not exist");
        AtomicWriteFile::open(&path)?.discard()?;
        Ok(Self { path, is_npy })
    }

    /// A `.npy` file gets only the first tensor.
    pub fn write(self, tensors: &[Named], strategy: &str) -> Result<()> {
        let context = format!("--output {}", self.path.display());
        self.try_write(tensors, strategy).context(context)
    }

    fn try_write(self, tensors: &[Named], strategy: &str) -> Result<()> {
        // On Linux the draft has no name until it is whole and synced, so nothing can leave it behind.
        let mut draft = AtomicWriteFile::open(&self.path)?;
        if self.is_npy {
            write_npy(&mut draft, &tensors[0])?;
        } else {
            write_safetensors(&mut draft, tensors, strategy)?;
        }
        Ok(draft.commit()?)
    }
}

fn write_npy(file: &mut impl Write, &Named { dtype, shape, ref bytes, .. }: &Named) -> Result<()> {
    let descr = match dtype {
        DType::F32 => "<f4",
        DType::F16 => "<f2",
        DType::U8 => "|u1",
        DType::BF16 => bail!(".npy cannot hold bf16"),
    };
    let shape: Vec<_> = shape.iter().map(|&axis| axis as u64).collect();
    let header = npyz::WriteOptions::new_header_only()
        .dtype(npyz::DType::new_scalar(descr.parse()?))
        .shape(&shape);
    Ok(header.writer(file).write_header_only()?.write_all(bytes)?)
}

/// The crate itself writes only to a path, or to a copy in memory.
fn write_safetensors(file: &mut impl Write, tensors: &[Named], strategy: &str) -> Result<()> {
    // Wider types come first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.size()));
    let mut end = 0;
    let infos = tensors.iter().map(|&&Named { name, dtype, shape, ref bytes }| {
        let dtype = match dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::U8 => Dtype::U8,
        };
        end += bytes.len();
        (
            name.into(),
            TensorInfo { dtype, shape: shape.into(), data_offsets: (end - bytes.len(), end) },
        )
    });
    let metadata = [(STRATEGY_KEY.into(), strategy.into())].into();
    let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), infos.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    Ok(tensors.iter().try_for_each(|tensor| file.write_all(&tensor.bytes))?)
}

/// Whether a file, whatever its name, holds several tensors and is not a result of ours.
fn is_checkpoint(path: &Path) -> Result<bool> {
    let file = map(path)?;
    if file.starts_with(b"PK") {
        return Ok(zip::ZipArchive::new(Cursor::new(file)).is_ok_and(|archive| archive.len() > 1));
    }
    if file.starts_with(NPY_MAGIC) {
        // NumPy saves a dictionary as a pickled object, and can append one array to another.
        let is_pickle = file[..file.len().min(128)].windows(4).any(|text| text == b"'|O'");
        return Ok(is_pickle
            || Tensor::npy(Box::new(file))
                .is_ok_and(|first| first.file[first.bytes.end..].starts_with(NPY_MAGIC)));
    }
    // Only the names are read, so that types which the crate does not know are safe too.
    let header = file.split_first_chunk().and_then(|(len, rest)| {
        serde_json::from_slice(rest.get(..usize::try_from(u64::from_le_bytes(*len)).ok()?)?).ok()
    });
    let mut entries: BTreeMap<String, serde_json::Value> = header.unwrap_or_default();
    let metadata = entries.remove("__metadata__").unwrap_or_default();
    let is_result = metadata.as_object().is_some_and(|keys| keys.keys().eq([STRATEGY_KEY]))
        && entries.contains_key("output")
        && entries.keys().all(|name| RESULT_NAMES.contains(&name.as_str()));
    Ok(entries.len() > 1 && !is_result)
}

/// Whether an index beside the file lists it. A checkpoint's last shard often has a single tensor.
fn is_shard(path: &Path) -> bool {
    let beside =
        path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let indexes = beside.filter(|file| {
        has_extension(&file.file_name().to_string_lossy(), ".safetensors.index.json")
    });
    let mut shards = indexes
        .filter_map(|file| Index::open(&file.path()).ok())
        .flat_map(|index| index.weight_map.into_values());
    shards.any(|shard| path.file_name() == Some(shard.as_ref()))
}

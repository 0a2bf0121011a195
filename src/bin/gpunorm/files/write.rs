//! Writes results so that a failure leaves any existing file as it was.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpunorm::{DType, Element};
use npyz::WriterBuilder;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::read::is_checkpoint;
use super::{STRATEGY_KEY, has_extension, split_name};

pub struct Named<'a> {
    name: &'static str,
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl<'a> Named<'a> {
    pub fn new<T: Element>(name: &'static str, shape: &'a [usize], values: &'a [T]) -> Self {
        Self { name, dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice(values) }
    }
}

/// An output file that is known to be writable, and has not been touched yet.
pub struct Output {
    path: PathBuf,
    draft: tempfile::NamedTempFile,
    pub is_npy: bool,
}

impl Output {
    /// `sources` are the arguments that name tensors to read.
    pub fn prepare(path: &str, sources: &[&str]) -> Result<Self> {
        Self::try_prepare(path, sources).with_context(|| format!("--output {path}"))
    }

    fn try_prepare(name: &str, sources: &[&str]) -> Result<Self> {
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
        }
        for (source, _) in sources.iter().filter_map(|source| split_name(source)) {
            let is_same = std::fs::canonicalize(source).is_ok_and(|source| source == path);
            ensure!(
                !is_same || !is_checkpoint(source)?,
                "this run reads that file, and its other tensors would be lost"
            );
        }
        let folder = path.parent().unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "its folder does not exist");
        let draft = tempfile::Builder::new()
            .prefix(".gpunorm")
            .make_in(folder, |path| std::fs::File::create_new(path))?;
        Ok(Self { path, draft, is_npy })
    }

    /// A `.npy` file gets only the first tensor.
    pub fn write(self, tensors: &[Named], strategy: &str) -> Result<()> {
        let context = format!("--output {}", self.path.display());
        self.try_write(tensors, strategy).context(context)
    }

    fn try_write(mut self, tensors: &[Named], strategy: &str) -> Result<()> {
        let permissions =
            self.path.metadata().or_else(|_| self.draft.as_file().metadata())?.permissions();
        if self.is_npy {
            let Named { dtype, shape, bytes, .. } = tensors[0];
            let descr = match dtype {
                DType::F32 => "<f4",
                DType::F16 => "<f2",
                DType::BF16 => bail!(".npy cannot hold bf16"),
            };
            let shape: Vec<_> = shape.iter().map(|&axis| axis as u64).collect();
            let header = npyz::WriteOptions::new_header_only()
                .dtype(npyz::DType::new_scalar(descr.parse()?))
                .shape(&shape);
            self.draft.as_file().set_permissions(permissions.clone())?;
            header.writer(&mut self.draft).write_header_only()?.write_all(bytes)?;
        }
        let draft = self.draft.into_temp_path();
        if !self.is_npy {
            let views = tensors.iter().map(|&Named { name, dtype, shape, bytes }| {
                let dtype = match dtype {
                    DType::F32 => Dtype::F32,
                    DType::F16 => Dtype::F16,
                    DType::BF16 => Dtype::BF16,
                };
                Ok((name, TensorView::new(dtype, shape.to_vec(), bytes)?))
            });
            let metadata = [(STRATEGY_KEY.into(), strategy.into())].into();
            safetensors::serialize_to_file(
                views.collect::<Result<Vec<_>>>()?,
                Some(metadata),
                &draft,
            )?;
            std::fs::set_permissions(&draft, permissions)?;
        }
        Ok(draft.persist(&self.path)?)
    }
}

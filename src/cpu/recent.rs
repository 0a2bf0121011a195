//! Remembers the last passes that a thread prepared, since a model runs the same few again and again.
//!
//! Layers that differ only in their parameters' values share an entry, which keeps none of those values.

use std::cell::RefCell;
use std::rc::Rc;

use fearless_simd::Level;
use smallvec::SmallVec;

use super::CpuPrepared;
use crate::{Layer, Pass, Result, TensorDesc};

const MOST_ENTRIES: usize = 8;

struct Entry {
    tensor: TensorDesc,
    /// How many values each parameter held.
    lens: SmallVec<usize, 5>,
    prepared: Rc<CpuPrepared>,
}

thread_local! {
    /// The oldest is first, and makes way when there are too many.
    static RECENT: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

#[inline]
fn lens(layer: &Layer) -> impl Iterator<Item = usize> {
    layer.params().map(|(_, param)| param.on_host().len())
}

/// It must be run with `layer`'s values.
#[inline]
pub(super) fn prepared(
    level: Level,
    layer: &Layer,
    tensor: &TensorDesc,
    pass: Pass,
) -> Result<Rc<CpuPrepared>> {
    let fits = |entry: &&Entry| {
        let problem = &entry.prepared.problem;
        problem.pass == pass
            && entry.tensor == *tensor
            && problem.layer.differs_only_in_values(layer)
            && lens(layer).eq(entry.lens.iter().copied())
    };
    let found = RECENT.try_with(|recent| {
        recent.borrow().iter().rev().find(fits).map(|entry| entry.prepared.clone())
    });
    match found {
        Ok(Some(prepared)) => {
            prepared.problem.check_variances(layer)?;
            Ok(prepared)
        }
        _ => remember(level, layer, tensor, pass),
    }
}

#[inline(never)]
fn remember(
    level: Level,
    layer: &Layer,
    tensor: &TensorDesc,
    pass: Pass,
) -> Result<Rc<CpuPrepared>> {
    let mut prepared = CpuPrepared::new(level, layer, tensor, pass)?;
    // Each batch has other lengths.
    if layer.lengths.is_some() {
        return Ok(Rc::new(prepared));
    }
    prepared.problem.layer.drop_values();
    let prepared = Rc::new(prepared);
    _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        if recent.len() == MOST_ENTRIES {
            recent.remove(0);
        }
        recent.push(Entry {
            tensor: tensor.clone(),
            lens: lens(layer).collect(),
            prepared: prepared.clone(),
        });
    });
    Ok(prepared)
}

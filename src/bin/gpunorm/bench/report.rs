//! The rows that `bench` prints.

use std::io::Write;

use anyhow::Result;
use gpunorm::reference::Case;
use gpunorm::{AutoNorm, Plan};

#[derive(Default, serde::Serialize)]
pub struct Row {
    asked: String,
    /// What ran.
    strategy: String,
    /// The text that `--tuning` takes to plan the same again.
    choice: String,
    micros: f64,
    copy_micros: f64,
    dispatches: usize,
    bytes_moved: u64,
    scratch_bytes: u64,
    /// The worst error against f64, as a share of what is allowed.
    pub error: f64,
    device: String,
}

impl Row {
    pub fn planned(asked: &str, plan: &Plan, error: f64) -> Self {
        Self {
            asked: asked.into(),
            strategy: plan.strategy().to_string(),
            choice: plan.choice().to_string(),
            dispatches: plan.dispatches(),
            bytes_moved: plan.bytes_moved(),
            scratch_bytes: plan.scratch_size(),
            error,
            ..Self::default()
        }
    }

    pub fn on_cpu(bytes_moved: u64, error: f64) -> Self {
        Self { asked: "cpu".into(), strategy: "cpu".into(), bytes_moved, error, ..Self::default() }
    }

    /// `micros` starts with the copy's.
    pub fn timed(rows: Vec<Self>, micros: &[f64]) -> Vec<Self> {
        let each = rows.into_iter().zip(&micros[1..]);
        each.map(|(row, &own)| Self { micros: own, copy_micros: micros[0], ..row }).collect()
    }
}

pub fn print(rows: Vec<Row>, case: &Case, norm: &AutoNorm, json: bool) -> Result<()> {
    let mut out = std::io::stdout();
    if json {
        for row in rows {
            writeln!(out, "{}", serde_json::to_string(&Row { device: norm.to_string(), ..row })?)?;
        }
        return Ok(());
    }
    let (bytes, copy) = ((case.elements() * case.dtype.size()) as f64, rows[0].copy_micros);
    let width = rows.iter().map(|row| row.asked.len()).fold(12, usize::max);
    writeln!(out, "{case} on {norm}\ncopy: {copy:.1} µs, {:.1} GB/s", 2.0 * bytes / copy / 1e3)?;
    writeln!(
        out,
        "{:<width$} {:<12} {:>12} {:>8} {:>11} {:>14}",
        "asked", "ran", "µs", "copies", "dispatches", "tensors moved"
    )?;
    for Row { asked, strategy, micros, dispatches, bytes_moved, .. } in &rows {
        let (copies, moved) = (micros / copy, *bytes_moved as f64 / bytes);
        writeln!(
            out,
            "{asked:<width$} {strategy:<12} {micros:>12.1} {copies:>8.2} {dispatches:>11} {moved:>14.1}"
        )?;
    }
    if let Some(tuned) = rows.iter().find(|row| row.asked == "tuned") {
        writeln!(out, "to plan the same again: --tuning {}", tuned.choice)?;
    }
    Ok(())
}

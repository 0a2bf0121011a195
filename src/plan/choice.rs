//! A strategy and a tuning, as text.

use super::{Strategy, Tuning};
use crate::{Error, Result};

/// All that decides how fast a plan is. It can be printed and parsed, so that an app can keep what
/// [`GpuNorm::tune`](crate::GpuNorm::tune) found.
///
/// The text is a strategy, a preset and the fields that differ from it, with commas between. One
/// of them is enough. Any choice gives right results on any device.
///
/// ```
/// use gpunorm::{Choice, Strategy, Tuning};
///
/// let choice: Choice = "split,integrated,workgroup=128".parse()?;
/// assert_eq!(choice.strategy, Strategy::Split);
/// assert_eq!(choice.tuning, Tuning { workgroup: 128, ..Tuning::INTEGRATED });
/// assert_eq!(choice.to_string(), "split,integrated,workgroup=128");
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The strategy to ask for.
    pub strategy: Strategy,
    /// How its kernels share out the work.
    pub tuning: Tuning,
}

impl Choice {
    /// This choice with the parts that a text names, which apply from left to right. A preset sets
    /// every field, so it comes before them.
    ///
    /// # Errors
    /// [`Error::Choice`] for a part that is not known.
    pub fn changed(mut self, text: &str) -> Result<Self> {
        for part in text.split(',').map(str::trim) {
            self.change(part).ok_or_else(|| Error::Choice(part.into()))?;
        }
        Ok(self)
    }

    fn change(&mut self, part: &str) -> Option<()> {
        if let Some((name, value)) = part.split_once('=') {
            *self.tuning.fields().find(|field| field.0 == name.trim())?.1 =
                value.trim().parse().ok()?;
        } else if let Some((_, preset)) = Tuning::PRESETS.iter().find(|preset| preset.0 == part) {
            self.tuning = *preset;
        } else {
            self.strategy = Strategy::ALL.into_iter().find(|known| known.to_string() == part)?;
        }
        Some(())
    }
}

impl std::str::FromStr for Choice {
    type Err = Error;

    /// What the text leaves out is `auto` and `discrete`. [`Choice::changed`] starts from any other.
    fn from_str(text: &str) -> Result<Self> {
        Self { strategy: Strategy::Auto, tuning: Tuning::DISCRETE }.changed(text)
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let from_each_preset = Tuning::PRESETS.map(|(name, mut preset)| {
            let mut own = self.tuning;
            let changed = own.fields().zip(preset.fields()).filter(|(own, preset)| own != preset);
            let fields = changed.map(|((field, value), _)| format!("{field}={value}"));
            [self.strategy.to_string(), name.into()].into_iter().chain(fields).collect::<Vec<_>>()
        });
        f.pad(&from_each_preset.into_iter().min_by_key(Vec::len).unwrap_or_default().join(","))
    }
}

//! The spectrum that a case starts from, as a table on the modes of its box.
//!
//! A dataset keeps this table, and draws every run from it. So its runs stay alike even if a later version reads the
//! user's table, or fits the built-in spectrum, differently.

use std::fmt::Write;

use itertools::Itertools;

use crate::cosmology::interpolate;
use crate::field::Grid;

/// The table has a row for every |k|², in fundamentals, up to twice this number. Beyond that, the rows keep about the
/// same spacing in ln k. The rows do not depend on the grid, so a seed gives the same universe on every grid.
const DENSE_SQUARES: usize = 1024;
/// A power below this counts as zero, whose logarithm would not be finite.
const MIN_POWER: f64 = 1e-300;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InitialSpectrum {
    /// The rows `(k, P)`, with k rising in h/Mpc, and P in (Mpc/h)³.
    rows: Vec<(f64, f64)>,
}

impl InitialSpectrum {
    pub(crate) fn tabulate(power: impl Fn(f64) -> f64, grid: Grid) -> Self {
        let max_square = 3 * (grid.side / 2).pow(2);
        let squares = std::iter::successors(Some(1), |&square| {
            (square < max_square).then(|| square + (square / DENSE_SQUARES).max(1))
        });
        let row = |square: usize| {
            let k = grid.fundamental() * (square as f64).sqrt();
            (k, power(k))
        };
        Self { rows: squares.map(row).collect() }
    }

    /// Returns P as a function of k. It is zero outside the box's modes.
    pub(crate) fn power(&self) -> impl Fn(f64) -> f64 + use<> {
        let logarithms = self.rows.iter().map(|(k, power)| (k.ln(), power.max(MIN_POWER).ln())).collect_vec();
        move |k| interpolate(&logarithms, k.ln()).map(f64::exp).filter(|&power| power > 2.0 * MIN_POWER).unwrap_or(0.0)
    }

    /// Writes the table with every digit, so that [`Self::parse`] gives it back exactly.
    pub(crate) fn to_text(&self, redshift: f64) -> String {
        let mut text =
            format!("# The linear spectrum that the runs start from, at z = {redshift}\n# k [h/Mpc]  P [(Mpc/h)^3]\n");
        self.rows.iter().for_each(|(k, power)| writeln!(text, "{k:e} {power:e}").expect("a string takes any text"));
        text
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let row = |line: &str| line.split_once(' ').and_then(|(k, power)| Some((k.parse().ok()?, power.parse().ok()?)));
        Some(Self { rows: text.lines().filter(|line| !line.starts_with('#')).map(row).collect::<Option<_>>()? })
    }

    /// Whether the two spectra differ only by rounding.
    pub(crate) fn is_close_to(&self, other: &Self) -> bool {
        self.rows.iter().zip(&other.rows).all(|(a, b)| (a.1 - b.1).abs() <= 1e-9 * a.1.max(b.1))
    }
}

//! What the columns of a spectrum table mean. The layout is stated and checked, never guessed.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::columns::{Columns, KEY, refuse};
use crate::error::{Error, Result, check_range};

const LAYOUT: &str = "initial.spectrum.layout";
const COLUMN: &str = "initial.spectrum.column";

/// A linear spectrum in a text file, with k in h/Mpc.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableSettings {
    /// The table's path, relative to the pipeline file, as in `file = "pk.dat"`.
    pub file: PathBuf,
    /// The redshift that the table was computed for, as in `redshift = 127`.
    pub redshift: f64,
    /// What the columns hold, as in `layout = "camb-transfer"`. Left out: k and P(k).
    pub layout: Option<Layout>,
    /// The column to read, counted from 1, where the layout does not settle it, as in `column = 6`.
    pub column: Option<usize>,
    /// Whether to apply the fuzzy cutoff, for a table of cold matter, as in `fuzzy_cutoff = true`.
    #[serde(default)]
    pub fuzzy_cutoff: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// k, and P(k) in (Mpc/h)³.
    Power,
    /// log₁₀ k and log₁₀ P(k).
    Log10Power,
    /// CAMB's transfer functions, δ/k², with the total in column 7.
    CambTransfer,
    /// axionCAMB's and AxiECAMB's transfer functions, δ/k², with the total in column 9.
    AxioncambTransfer,
    /// CLASS's transfer functions, δ, with the total under `d_tot`.
    ClassTransfer,
}

impl TableSettings {
    fn layout(&self) -> Layout {
        self.layout.unwrap_or(Layout::Power)
    }

    /// Whether the table gives only a shape, which σ8 must scale.
    pub fn is_transfer(&self) -> bool {
        !matches!(self.layout(), Layout::Power | Layout::Log10Power)
    }

    /// `(k, P)` with k rising. For a transfer table, P is `k^n_s·T²`.
    pub(super) fn points(&self, table: &Columns, n_s: f64) -> Result<Vec<(f64, f64)>> {
        check_range("initial.spectrum.redshift", self.redshift, 0.0..=1e4, "give the table's own redshift")?;
        check_units(table)?;
        let column = self.value_column(table)?;
        let mut points = Vec::new();
        for row in &table.rows {
            let (k, value) = (row.values[0], row.values[column - 1]);
            let (k, power) = match self.layout() {
                Layout::Power => (k, value),
                Layout::Log10Power => (10f64.powf(k), 10f64.powf(value)),
                Layout::CambTransfer | Layout::AxioncambTransfer => (k, k.powf(n_s) * value * value),
                Layout::ClassTransfer => (k, k.powf(n_s - 4.0) * value * value),
            };
            if !(k > 0.0 && k.is_finite() && power >= 0.0 && power.is_finite()) {
                let problem = format!("expected k > 0 and a finite P ≥ 0, found k = {k:?} and P = {power:?}");
                let fix =
                    "set `layout = \"log10-power\"` if, and only if, the columns are logarithms; or remove the row";
                return Err(refuse(row.line, problem, fix));
            }
            points.push((k, power));
        }
        let falling = points[0].0 > points[points.len() - 1].0;
        let out_of_order =
            |pair: &[(f64, f64)]| pair[0] != pair[1] && (pair[0].0 == pair[1].0 || (pair[0].0 > pair[1].0) != falling);
        if let Some(index) = points.windows(2).position(out_of_order) {
            let fix = "give one redshift's table, sorted by k, with k in the first column";
            return Err(refuse(table.rows[index + 1].line, "k repeats or changes direction", fix));
        }
        points.dedup();
        if falling {
            points.reverse();
        }
        self.check_slope(&points)?;
        Ok(points)
    }

    fn value_column(&self, table: &Columns) -> Result<usize> {
        let width = table.width();
        if width < 2 {
            return Err(refuse(table.rows[0].line, "found one column", "give k and P(k) on each line"));
        }
        if let Some(column) = self.column {
            check_range(COLUMN, column, 2..=width, "count the table's columns from 1, which is k")?;
            return Ok(column);
        }
        // On the largest scales every kind of matter has the same transfer function. CAMB's
        // column 8 is one of them, and axionCAMB's is a growth rate.
        let largest = table.rows.iter().map(|row| &row.values).min_by(|a, b| a[0].total_cmp(&b[0]));
        let is_camb = largest.filter(|_| width >= 8).map(|row| (row[7] / row[6] - 1.0).abs() < 0.5);
        let mismatch =
            |fix: &str| Err(Error::setting(LAYOUT, format!("the table's {width} columns do not fit the layout"), fix));
        match self.layout() {
            Layout::Power | Layout::Log10Power if width == 2 => Ok(2),
            Layout::Power | Layout::Log10Power => Err(Error::setting(
                LAYOUT,
                format!("the table has {width} columns, and a P(k) table has two"),
                "for transfer functions set `layout` to \"camb-transfer\", \"axioncamb-transfer\" or \
                 \"class-transfer\"; for P(k) among other columns set `column`",
            )),
            Layout::ClassTransfer => class_total(table),
            _ if table.header.iter().any(|line| line.contains(":d_tot")) => {
                mismatch("its header is CLASS's; try \"class-transfer\"")
            }
            Layout::CambTransfer if width == 2 => Ok(2),
            Layout::CambTransfer if width >= 7 && is_camb != Some(false) => Ok(7),
            Layout::AxioncambTransfer if width == 9 && is_camb == Some(false) => Ok(9),
            Layout::CambTransfer => {
                mismatch("CAMB writes 7 or more transfer functions; try \"axioncamb-transfer\", or set `column`")
            }
            Layout::AxioncambTransfer => {
                mismatch("axionCAMB writes 9, with a growth rate in the 8th; try \"camb-transfer\", or set `column`")
            }
        }
    }

    /// Far outside the horizon P rises about as k, and a transfer function is flat. A table that is
    /// stated to hold P may have any shape.
    fn check_slope(&self, points: &[(f64, f64)]) -> Result<()> {
        let from = |k: f64| points.iter().find(|point| point.0 >= k).filter(|point| point.0 < 5e-3);
        let Some((low, high)) = from(2e-4).and_then(|low| Some((low, from(2.0 * low.0)?))) else { return Ok(()) };
        let slope = (high.1 / low.1).ln() / (high.0 / low.0).ln();
        let is_odd =
            if self.is_transfer() { !(0.3..2.5).contains(&slope) } else { self.layout.is_none() && slope.abs() < 0.2 };
        if !is_odd {
            return Ok(());
        }
        let problem = format!(
            "read this way, P goes as k^{slope:.1} on the largest scales, where a matter spectrum goes about as k"
        );
        let fix = "set `layout` to what the table holds: \"power\" for P(k), \"camb-transfer\" for δ/k², \"class-transfer\" for δ";
        Err(Error::setting(LAYOUT, problem, fix))
    }
}

/// The column that CLASS's header calls `d_tot`, if the header fits the rows.
fn class_total(table: &Columns) -> Result<usize> {
    let words = table.header.iter().rev().find(|line| line.contains(":d_tot")).into_iter();
    let names: Vec<(usize, &str)> = words
        .flat_map(|line| line.split([' ', '\t', ',', ';', '#', '"']))
        .filter_map(|word| word.split_once(':').and_then(|(number, name)| Some((number.parse().ok()?, name))))
        .collect();
    let problem = match names.iter().position(|&(_, name)| name == "d_tot") {
        Some(index) if names.len() == table.width() => return Ok(index + 1),
        Some(_) => format!("the header names {} columns, but the rows have {}", names.len(), table.width()),
        None => "no header says which column is d_tot".into(),
    };
    Err(Error::setting(COLUMN, problem, "set `column` to that of the total density contrast, counted from 1"))
}

fn check_units(table: &Columns) -> Result<()> {
    let header: String = table.header.concat().split_whitespace().collect();
    let says = |units: &[&str]| units.iter().any(|unit| header.contains(unit));
    if says(&["1/Mpc", "Mpc^-1", "Mpc^{-1}"]) && !says(&["h/Mpc", "hMpc", "Mpc/h"]) {
        let fix = "convert k to h/Mpc and P to (Mpc/h)³, and say so in the header";
        return Err(Error::setting(KEY, "the table's header gives k in 1/Mpc", fix));
    }
    Ok(())
}

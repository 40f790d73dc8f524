//! Works out what the columns of a spectrum table mean, from the settings and the header, which must agree.

use std::f64::consts::PI;
use std::path::PathBuf;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Cosmology;
use super::columns::{Columns, FILE_KEY, line_error};
use super::header::{Header, Logarithm, Quantity};
use crate::error::{Error, Result, check_range};

pub(super) const LAYOUT_KEY: &str = "initial.spectrum.layout";
const COLUMN_KEY: &str = "initial.spectrum.column";

/// A linear spectrum in a text file. k is in h/Mpc, unless the header says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TableSettings {
    /// The table's path, relative to the pipeline file, as in `file = "pk.dat"`.
    pub file: PathBuf,
    /// The redshift that the table was computed for, as in `redshift = 127`.
    pub redshift: f64,
    /// What the columns hold, as in `layout = "camb-transfer"`. Left out: k and P(k).
    pub layout: Option<TableLayout>,
    /// The column to read, counted from 1, where the layout does not settle it, as in `column = 6`.
    pub column: Option<usize>,
    /// Whether to apply the fuzzy cutoff, for a table of cold matter, as in `fuzzy_cutoff = true`.
    #[serde(default)]
    pub fuzzy_cutoff: bool,
    /// Takes a table whose amplitude, cutoff, spacing or header would be refused, as in `allow_unusual = true`.
    #[serde(default)]
    pub allow_unusual: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TableLayout {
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
    fn layout(&self) -> TableLayout {
        self.layout.unwrap_or(TableLayout::Power)
    }

    /// Whether the table gives only a shape, which σ8 must scale.
    pub(crate) fn is_transfer(&self) -> bool {
        !matches!(self.layout(), TableLayout::Power | TableLayout::Log10Power)
    }

    /// The rows `(k, P)`, with k rising and lengths in Mpc/h. For a transfer table, P is `k^n_s·T²`.
    pub(super) fn points(&self, table: &Columns, header: &Header, cosmology: &Cosmology) -> Result<Vec<(f64, f64)>> {
        check_range("initial.spectrum.redshift", self.redshift, 0.0..=1e4, "give the table's own redshift")?;
        let [k_column, value_column] = self.find_columns(table, header)?;
        self.check_redshift(header, value_column)?;
        check_linear(header, value_column)?;
        let to_wavenumber = self.undo_logarithm(header, k_column)?;
        let to_value = self.undo_logarithm(header, value_column)?;
        // If the header gives the unit of only k or only P, the other has the same length unit.
        let [k_unit, power_unit] =
            [header.wavenumber_unit.or(header.power_unit), header.power_unit.or(header.wavenumber_unit)]
                .map(|unit| unit.map_or(1.0, |unit| unit.in_mpc_h(cosmology.h)));
        let mut points = Vec::new();
        for row in &table.rows {
            let k = to_wavenumber(row.values[k_column]) / k_unit;
            let value = to_value(row.values[value_column]);
            let power = match self.layout() {
                TableLayout::CambTransfer | TableLayout::AxioncambTransfer => k.powf(cosmology.n_s) * value * value,
                TableLayout::ClassTransfer => k.powf(cosmology.n_s - 4.0) * value * value,
                _ if header.quantity(value_column) == Some(Quantity::DimensionlessPower) => {
                    2.0 * PI * PI * value / k.powi(3)
                }
                TableLayout::Power | TableLayout::Log10Power => value * power_unit.powi(3),
            };
            if !(k > 0.0 && k.is_finite() && power >= 0.0 && power.is_finite()) {
                let problem = format!("expected k > 0 and a finite P ≥ 0, found k = {k:?} and P = {power:?}");
                let fix =
                    "set `layout = \"log10-power\"` if, and only if, the columns are logarithms; or remove the row";
                return Err(line_error(row.line, problem, fix));
            }
            points.push((k, power));
        }
        let falling = points[0].0 > points[points.len() - 1].0;
        let out_of_order =
            |pair: &[(f64, f64)]| pair[0] != pair[1] && (pair[0].0 == pair[1].0 || (pair[0].0 > pair[1].0) != falling);
        if let Some(index) = points.windows(2).position(out_of_order) {
            let fix = "give one redshift's table, sorted by k, with k in the first column or named in a header";
            return Err(line_error(table.rows[index + 1].line, "k repeats or changes direction", fix));
        }
        points.dedup();
        if falling {
            points.reverse();
        }
        Ok(points)
    }

    fn check_redshift(&self, header: &Header, column: usize) -> Result<()> {
        let agrees = |redshift: &f64| ((1.0 + redshift) / (1.0 + self.redshift) - 1.0).abs() < 3e-3;
        let of_column = header.names.get(column).and_then(|name| name.redshift);
        let redshifts = if of_column.is_some() { of_column.as_slice() } else { &header.redshifts };
        match redshifts.first() {
            // A header that does not fit the rows was copied from another table.
            Some(stated) if !redshifts.iter().any(agrees) && header.mismatched_width.is_none() => {
                let stated = (stated * 1e3).round() / 1e3;
                Err(Error::setting(
                    "initial.spectrum.redshift",
                    format!("it is {}, but the table's header says z = {stated}", self.redshift),
                    format!("set it to {stated}, or correct the header; `initial.redshift` is where the run starts"),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Returns the function that undoes a column's logarithm, or the identity if it has none.
    fn undo_logarithm(&self, header: &Header, column: usize) -> Result<fn(f64) -> f64> {
        let name = header.names.get(column);
        match (name.and_then(|name| name.logarithm), self.layout() == TableLayout::Log10Power) {
            (None, false) => Ok(|x| x),
            (Some(Logarithm::Natural), false) => Ok(f64::exp),
            (Some(Logarithm::Decimal), _) | (None | Some(Logarithm::Unstated), true) => Ok(|x| 10f64.powf(x)),
            (Some(Logarithm::Unstated), false) | (Some(Logarithm::Natural), true) => Err(Error::setting(
                LAYOUT_KEY,
                format!(
                    "it and the header's {:?} do not settle the logarithm's base",
                    name.map_or("", |name| &name.text)
                ),
                "write log10 or ln in the header, and leave `layout` out",
            )),
        }
    }

    /// Finds the column of k and the column of the values, counted from 0.
    fn find_columns(&self, table: &Columns, header: &Header) -> Result<[usize; 2]> {
        let is_label = |column| match header.quantity(column) {
            Some(quantity) => matches!(quantity, Quantity::Index | Quantity::Redshift),
            None => table.is_row_index(column) && table.rows[0].values[column] == 0.0,
        };
        let mut candidates =
            (0..table.width()).filter(|&column| !table.is_text(column) && !is_label(column)).collect_vec();
        if candidates.len() < 2 {
            return Err(line_error(table.rows[0].line, "found one column of numbers", "give k and P(k) on each line"));
        }
        let named = candidates.iter().position(|&column| header.quantity(column) == Some(Quantity::Wavenumber));
        let k_column = candidates.remove(named.unwrap_or(0));
        let value = match self.column {
            Some(column) if candidates.contains(&column.wrapping_sub(1)) => column - 1,
            Some(column) => {
                let candidates = candidates.iter().map(|column| column + 1).take(30).join(", ");
                let problem = format!("expected one of the table's columns of values, {candidates}; found {column}");
                return Err(Error::setting(COLUMN_KEY, problem, "count the table's columns from 1"));
            }
            None if self.is_transfer() => self.transfer_column(table, header, k_column, &candidates)?,
            None => power_column(header, &candidates)?,
        };
        let fix = match header.quantity(value) {
            Some(Quantity::Power | Quantity::DimensionlessPower) if self.is_transfer() => "leave `layout` out",
            Some(Quantity::Transfer | Quantity::TotalTransfer) if !self.is_transfer() => {
                "set it to \"camb-transfer\" for δ/k², or \"class-transfer\" for δ"
            }
            _ => return Ok([k_column, value]),
        };
        let problem = format!("it does not fit the column that the header calls {:?}", header.names[value].text);
        Err(Error::setting(LAYOUT_KEY, problem, fix))
    }

    /// Finds the transfer function of all matter among the `candidates`, which are the data columns other than k's.
    fn transfer_column(
        &self,
        table: &Columns,
        header: &Header,
        k_column: usize,
        candidates: &[usize],
    ) -> Result<usize> {
        let width = candidates.len() + 1;
        let mismatch = |fix: &str| {
            Err(Error::setting(LAYOUT_KEY, format!("the table's {width} columns do not fit the layout"), fix))
        };
        let is_class = table.header.iter().any(|line| line.contains(":d_tot"));
        if is_class && self.layout() != TableLayout::ClassTransfer {
            return mismatch("its header is CLASS's; try \"class-transfer\"");
        }
        if let Some(&total) =
            candidates.iter().find(|&&column| header.quantity(column) == Some(Quantity::TotalTransfer))
        {
            return Ok(total);
        }
        // On the largest scales every kind of matter has the same transfer function. CAMB's column 8 is such a transfer
        // function, and axionCAMB's is a growth rate.
        let lowest_k_row = table.rows.iter().map(|row| &row.values).min_by(|a, b| a[k_column].total_cmp(&b[k_column]));
        let is_camb =
            lowest_k_row.filter(|_| width >= 8).map(|row| (row[candidates[6]] / row[candidates[5]] - 1.0).abs() < 0.5);
        match self.layout() {
            TableLayout::ClassTransfer => {
                let problem = match header.mismatched_width {
                    Some(named) => format!("the header names {named} columns, but the rows have {}", table.width()),
                    None => "no header says which column is d_tot".into(),
                };
                Err(Error::setting(
                    COLUMN_KEY,
                    problem,
                    "set `column` to that of the total density contrast, counted from 1",
                ))
            }
            TableLayout::CambTransfer if width == 2 => Ok(candidates[0]),
            TableLayout::CambTransfer if width >= 7 && is_camb != Some(false) => Ok(candidates[5]),
            TableLayout::CambTransfer => {
                mismatch("CAMB writes 7 or more transfer functions; try \"axioncamb-transfer\", or set `column`")
            }
            _ if width == 9 && is_camb == Some(false) => Ok(candidates[7]),
            _ => mismatch("axionCAMB writes 9, with a growth rate in the 8th; try \"camb-transfer\", or set `column`"),
        }
    }
}

/// Refuses a column that the header calls nonlinear.
fn check_linear(header: &Header, column: usize) -> Result<()> {
    let is_named_linear = header.names.get(column).is_some_and(|name| name.text.contains("lin"));
    if header.quantity(column) == Some(Quantity::NonlinearPower) || (header.is_nonlinear && !is_named_linear) {
        return Err(Error::setting(
            FILE_KEY,
            "the table's header says that its spectrum is nonlinear",
            "give the linear one",
        ));
    }
    Ok(())
}

/// Finds P among the `candidates`, which are the data columns other than k's. It is the only one that the header names
/// as P, or else as Δ², or else the only candidate.
fn power_column(header: &Header, candidates: &[usize]) -> Result<usize> {
    let named =
        |quantity| candidates.iter().copied().filter(|&column| header.quantity(column) == Some(quantity)).collect();
    let choices: [Vec<_>; 3] = [named(Quantity::Power), named(Quantity::DimensionlessPower), candidates.into()];
    match choices.iter().find(|columns| !columns.is_empty()).map(Vec::as_slice) {
        Some(&[only]) => Ok(only),
        _ => Err(Error::setting(
            LAYOUT_KEY,
            format!("the table has {} columns, and no header says which one is P(k)", candidates.len() + 1),
            "for transfer functions set `layout` to \"camb-transfer\", \"axioncamb-transfer\" or \
             \"class-transfer\"; for P(k) among other columns set `column`",
        )),
    }
}

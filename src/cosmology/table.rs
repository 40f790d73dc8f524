//! What the columns of a spectrum table mean. The settings and the header say so, and must agree.

use std::f64::consts::PI;
use std::path::PathBuf;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Cosmology;
use super::columns::{Columns, KEY, refuse};
use super::header::{Header, Logarithm, Quantity};
use crate::error::{Error, Result, check_range};

pub(super) const LAYOUT: &str = "initial.spectrum.layout";
const COLUMN: &str = "initial.spectrum.column";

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

    /// `(k, P)` in Mpc/h, with k rising. For a transfer table, P is `k^n_s·T²`.
    pub(super) fn points(&self, table: &Columns, header: &Header, cosmology: &Cosmology) -> Result<Vec<(f64, f64)>> {
        check_range("initial.spectrum.redshift", self.redshift, 0.0..=1e4, "give the table's own redshift")?;
        let columns = self.columns(table, header)?;
        self.check_redshift(header, columns[1])?;
        check_linear(header, columns[1])?;
        let [to_wavenumber, to_value] = [self.decoding(header, columns[0])?, self.decoding(header, columns[1])?];
        // One unit alone stands for both.
        let [k_unit, power_unit] =
            [header.wavenumber_unit.or(header.power_unit), header.power_unit.or(header.wavenumber_unit)]
                .map(|unit| unit.map_or(1.0, |unit| unit.in_mpc_h(cosmology.h)));
        let mut points = Vec::new();
        for row in &table.rows {
            let k = to_wavenumber(row.values[columns[0]]) / k_unit;
            let value = to_value(row.values[columns[1]]);
            let power = match self.layout() {
                TableLayout::CambTransfer | TableLayout::AxioncambTransfer => k.powf(cosmology.n_s) * value * value,
                TableLayout::ClassTransfer => k.powf(cosmology.n_s - 4.0) * value * value,
                _ if header.quantity(columns[1]) == Some(Quantity::DimensionlessPower) => {
                    2.0 * PI * PI * value / k.powi(3)
                }
                TableLayout::Power | TableLayout::Log10Power => value * power_unit.powi(3),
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
            let fix = "give one redshift's table, sorted by k, with k in the first column or named in a header";
            return Err(refuse(table.rows[index + 1].line, "k repeats or changes direction", fix));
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
            Some(stated) if !redshifts.iter().any(agrees) && header.stale_width.is_none() => {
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

    /// What undoes the logarithm of a column, if it has one.
    fn decoding(&self, header: &Header, column: usize) -> Result<fn(f64) -> f64> {
        let name = header.names.get(column);
        match (name.and_then(|name| name.logarithm), self.layout() == TableLayout::Log10Power) {
            (None, false) => Ok(|x| x),
            (Some(Logarithm::Natural), false) => Ok(f64::exp),
            (Some(Logarithm::Decimal), _) | (None | Some(Logarithm::Unstated), true) => Ok(|x| 10f64.powf(x)),
            (Some(Logarithm::Unstated), false) | (Some(Logarithm::Natural), true) => Err(Error::setting(
                LAYOUT,
                format!(
                    "it and the header's {:?} do not settle the logarithm's base",
                    name.map_or("", |name| &name.text)
                ),
                "write log10 or ln in the header, and leave `layout` out",
            )),
        }
    }

    /// That of k and that of the values, counted from 0.
    fn columns(&self, table: &Columns, header: &Header) -> Result<[usize; 2]> {
        let is_label = |column| match header.quantity(column) {
            Some(quantity) => matches!(quantity, Quantity::Index | Quantity::Redshift),
            None => table.counts_rows(column) && table.rows[0].values[column] == 0.0,
        };
        let mut others = (0..table.width()).filter(|&column| !table.is_text(column) && !is_label(column)).collect_vec();
        if others.len() < 2 {
            return Err(refuse(table.rows[0].line, "found one column of numbers", "give k and P(k) on each line"));
        }
        let named = others.iter().position(|&column| header.quantity(column) == Some(Quantity::Wavenumber));
        let wavenumber = others.remove(named.unwrap_or(0));
        let value = match self.column {
            Some(column) if others.contains(&column.wrapping_sub(1)) => column - 1,
            Some(column) => {
                let others = others.iter().map(|column| column + 1).take(30).join(", ");
                let problem = format!("expected one of the table's columns of values, {others}; found {column}");
                return Err(Error::setting(COLUMN, problem, "count the table's columns from 1"));
            }
            None if self.is_transfer() => self.transfer_column(table, header, wavenumber, &others)?,
            None => power_column(header, &others)?,
        };
        let fix = match header.quantity(value) {
            Some(Quantity::Power | Quantity::DimensionlessPower) if self.is_transfer() => "leave `layout` out",
            Some(Quantity::Transfer | Quantity::TotalTransfer) if !self.is_transfer() => {
                "set it to \"camb-transfer\" for δ/k², or \"class-transfer\" for δ"
            }
            _ => return Ok([wavenumber, value]),
        };
        let problem = format!("it does not fit the column that the header calls {:?}", header.names[value].text);
        Err(Error::setting(LAYOUT, problem, fix))
    }

    /// That of all matter, among the `others` than k's.
    fn transfer_column(&self, table: &Columns, header: &Header, wavenumber: usize, others: &[usize]) -> Result<usize> {
        let width = others.len() + 1;
        let mismatch =
            |fix: &str| Err(Error::setting(LAYOUT, format!("the table's {width} columns do not fit the layout"), fix));
        let is_class = table.header.iter().any(|line| line.contains(":d_tot"));
        if is_class && self.layout() != TableLayout::ClassTransfer {
            return mismatch("its header is CLASS's; try \"class-transfer\"");
        }
        if let Some(&total) = others.iter().find(|&&column| header.quantity(column) == Some(Quantity::TotalTransfer)) {
            return Ok(total);
        }
        // On the largest scales every kind of matter has the same transfer function. CAMB's
        // column 8 is one of them, and axionCAMB's is a growth rate.
        let largest = table.rows.iter().map(|row| &row.values).min_by(|a, b| a[wavenumber].total_cmp(&b[wavenumber]));
        let is_camb = largest.filter(|_| width >= 8).map(|row| (row[others[6]] / row[others[5]] - 1.0).abs() < 0.5);
        match self.layout() {
            TableLayout::ClassTransfer => {
                let problem = match header.stale_width {
                    Some(named) => format!("the header names {named} columns, but the rows have {}", table.width()),
                    None => "no header says which column is d_tot".into(),
                };
                Err(Error::setting(
                    COLUMN,
                    problem,
                    "set `column` to that of the total density contrast, counted from 1",
                ))
            }
            TableLayout::CambTransfer if width == 2 => Ok(others[0]),
            TableLayout::CambTransfer if width >= 7 && is_camb != Some(false) => Ok(others[5]),
            TableLayout::CambTransfer => {
                mismatch("CAMB writes 7 or more transfer functions; try \"axioncamb-transfer\", or set `column`")
            }
            _ if width == 9 && is_camb == Some(false) => Ok(others[7]),
            _ => mismatch("axionCAMB writes 9, with a growth rate in the 8th; try \"camb-transfer\", or set `column`"),
        }
    }
}

fn check_linear(header: &Header, column: usize) -> Result<()> {
    let is_named_linear = header.names.get(column).is_some_and(|name| name.text.contains("lin"));
    if header.quantity(column) == Some(Quantity::NonlinearPower) || (header.is_nonlinear && !is_named_linear) {
        return Err(Error::setting(
            KEY,
            "the table's header says that its spectrum is nonlinear",
            "give the linear one",
        ));
    }
    Ok(())
}

/// The only one of the `others` than k's, or the only one that the header names as P or else as Δ².
fn power_column(header: &Header, others: &[usize]) -> Result<usize> {
    let named = |quantity| others.iter().copied().filter(|&column| header.quantity(column) == Some(quantity)).collect();
    let choices: [Vec<_>; 3] = [named(Quantity::Power), named(Quantity::DimensionlessPower), others.into()];
    match choices.iter().find(|columns| !columns.is_empty()).map(Vec::as_slice) {
        Some(&[only]) => Ok(only),
        _ => Err(Error::setting(
            LAYOUT,
            format!("the table has {} columns, and no header says which one is P(k)", others.len() + 1),
            "for transfer functions set `layout` to \"camb-transfer\", \"axioncamb-transfer\" or \
             \"class-transfer\"; for P(k) among other columns set `column`",
        )),
    }
}

//! The linear matter spectrum, from a fit or a table, at the start of a run.

use std::f64::consts::PI;

use super::columns::{Columns, FILE_KEY};
use super::growth::LinearGrowth;
use super::header::Header;
use super::table::{TableLayout, TableSettings};
use super::{Cosmology, builtin, integrate};
use crate::error::{Error, Result};

pub(super) const DEFAULT_SIGMA8: f64 = 0.8;
/// A table may end where k³P has fallen to this share of its peak.
const NEGLIGIBLE_SHARE: f64 = 1e-6;
/// How far a table's ends may fall short in ln k, because of rounding when they were printed or converted.
const END_TOLERANCE: f64 = 1e-5;
/// The number of even steps in k², up to the Jeans wavenumber, at which growth with quantum pressure is computed.
const GROWTH_NODES: usize = 64;

/// A linear matter power spectrum, from the built-in fit or from a table.
#[derive(Clone, Debug)]
pub(crate) struct Spectrum {
    pub(super) cosmology: Cosmology,
    /// The rows `(ln k, ln P)`, with k rising. It is `None` for the built-in fit.
    pub(super) table: Option<Vec<(f64, f64)>>,
    /// The table's own scale factor, if the table is to be moved in time with quantum pressure.
    table_a: Option<f64>,
    fuzzy_cutoff: bool,
    /// The factor that turns the fit or the table into P at z = 0.
    amplitude: f64,
}

impl Spectrum {
    pub(crate) fn builtin(cosmology: Cosmology) -> Result<Self> {
        Self::fit(cosmology, true).normalised()
    }

    /// The built-in fit, with an arbitrary amplitude.
    pub(super) fn fit(cosmology: Cosmology, fuzzy_cutoff: bool) -> Self {
        Self { cosmology, table: None, table_a: None, fuzzy_cutoff, amplitude: 1.0 }
    }

    pub(crate) fn from_table(cosmology: Cosmology, settings: &TableSettings) -> Result<Self> {
        let table = Columns::read(&settings.file)?;
        let spectrum =
            match Header::of(&table).and_then(|header| Self::from_columns(cosmology, settings, &table, &header)) {
                Err(refusal) if settings.allow_unusual => {
                    Self::ignoring_header(cosmology, settings, &table).or(Err(refusal))
                }
                read => read,
            }?;
        Ok(Self { table_a: Some(1.0 / (1.0 + settings.redshift)), ..spectrum })
    }

    /// Reads a table as datasets of format 1 did: in Mpc/h whatever its header says, and growing as cold matter does.
    pub(crate) fn from_table_of_format_1(cosmology: Cosmology, settings: &TableSettings) -> Result<Self> {
        Self::ignoring_header(cosmology, settings, &Columns::read(&settings.file)?)
    }

    /// Reads a table without its header, except that a CLASS table's column names still say where its total is.
    fn ignoring_header(cosmology: Cosmology, settings: &TableSettings, table: &Columns) -> Result<Self> {
        let names =
            if settings.layout == Some(TableLayout::ClassTransfer) { Header::names_of(table) } else { Vec::new() };
        Self::from_columns(cosmology, settings, table, &Header { names, ..Header::default() })
    }

    fn from_columns(cosmology: Cosmology, settings: &TableSettings, table: &Columns, header: &Header) -> Result<Self> {
        let points = settings.points(table, header, &cosmology)?;
        let logarithms = points.iter().map(|(k, p)| (k.ln(), p.max(f64::MIN_POSITIVE).ln()));
        let growth = cosmology.growth_factor(1.0) / cosmology.growth_factor(1.0 / (1.0 + settings.redshift));
        let spectrum = Self {
            cosmology,
            table: Some(logarithms.collect()),
            table_a: None,
            fuzzy_cutoff: settings.fuzzy_cutoff,
            amplitude: growth * growth,
        };
        if settings.is_transfer() || cosmology.sigma8.is_some() { spectrum.normalised() } else { Ok(spectrum) }
    }

    /// Rescales the spectrum to the cosmology's σ8, or to the default one.
    fn normalised(mut self) -> Result<Self> {
        let Some(sigma8) = self.sigma8().filter(|&sigma8| sigma8 > 1e-100) else {
            let fix = "give a table with power from k = 0.01 to 2 h/Mpc, or a P(k) table without `cosmology.sigma8`";
            return Err(Error::setting(FILE_KEY, "the spectrum does not cover the scales that set σ8", fix));
        };
        self.amplitude *= (self.cosmology.sigma8.unwrap_or(DEFAULT_SIGMA8) / sigma8).powi(2);
        Ok(self)
    }

    /// The spectrum that cold matter has at the same amplitude. A table must be one of cold matter.
    pub(crate) fn without_cutoff(self) -> Self {
        Self { fuzzy_cutoff: false, table_a: None, ..self }
    }

    /// Returns P(k) in (Mpc/h)³ for a run that starts at `a`. It is zero outside a table's range.
    pub(crate) fn at_start(&self, a: f64) -> impl Fn(f64) -> f64 {
        let cold_growth = self.cosmology.growth_factor(a) / self.cosmology.growth_factor(1.0);
        let jeans = self.cosmology.jeans_wavenumber(a);
        let corrections = self.table_a.filter(|&table_a| table_a != a).map(|table_a| {
            let growth = LinearGrowth::new(a.min(table_a), a.max(table_a), &self.cosmology).factor();
            let ratio = |k2_over_jeans2: f64| growth(jeans * k2_over_jeans2.max(1e-8).sqrt()) / growth(1e-4 * jeans);
            let nodes = (0..=GROWTH_NODES).map(|node| node as f64 / GROWTH_NODES as f64);
            nodes
                .map(|k2_over_jeans2| (k2_over_jeans2, ratio(k2_over_jeans2).powi(if table_a > a { -2 } else { 2 })))
                .collect::<Vec<_>>()
        });
        move |k| {
            // Above the Jeans wavenumber the growth has zeros, so the correction keeps its value at that wavenumber.
            let correction = corrections.as_ref().and_then(|nodes| interpolate(nodes, (k / jeans).powi(2).min(1.0)));
            cold_growth * cold_growth * self.power_today(k) * correction.unwrap_or(1.0)
        }
    }

    /// P(k), scaled to z = 0 by the growth factor of cold matter.
    pub(super) fn power_today(&self, k: f64) -> f64 {
        let shape = match &self.table {
            None => k.powf(self.cosmology.n_s) * builtin::cold_transfer(&self.cosmology, k).powi(2),
            Some(table) => interpolate(table, k.ln()).map_or(0.0, f64::exp),
        };
        let cutoff = if self.fuzzy_cutoff { builtin::fuzzy_cutoff(&self.cosmology, k) } else { 1.0 };
        self.amplitude * shape * cutoff * cutoff
    }

    /// The RMS contrast today in spheres of 8 Mpc/h. It is `None` if a table does not cover the scales that set it.
    pub(crate) fn sigma8(&self) -> Option<f64> {
        self.check_covers(1e-2, 2.0).ok()?;
        let k_min = 1e-4;
        let span = 1e6f64.ln();
        let variance = |u: f64| {
            let k = k_min * (span * u).exp();
            let x = 8.0 * k;
            let window = 3.0 * (x.sin() - x * x.cos()) / x.powi(3);
            k.powi(3) * self.power_today(k) * window * window / (2.0 * PI * PI)
        };
        Some((span * integrate(variance, 400)).sqrt())
    }

    /// Refuses a table that would have to be extrapolated to reach from `k_min` to `k_max`.
    pub(super) fn check_covers(&self, k_min: f64, k_max: f64) -> Result<()> {
        let Some(table) = &self.table else { return Ok(()) };
        let first = (table[0].0 - END_TOLERANCE).exp();
        let last = (table[table.len() - 1].0 + END_TOLERANCE).exp();
        let peak_from = |start: f64| {
            let rows = table.iter().map(|row| row.0.exp()).filter(|&k| k >= start);
            rows.map(|k| k.powi(3) * self.power_today(k)).fold(0.0, f64::max)
        };
        // The whole last tenth in k is tested, so that a zero of the oscillating tail is not mistaken for its end.
        let has_died_out = peak_from(0.9 * last) < NEGLIGIBLE_SHARE * peak_from(0.0);
        let fix = if first > k_min {
            "compute the table from a lower k, or make `simulation.box_mpc_h` smaller"
        } else if last < k_min || (last < k_max && !has_died_out) {
            "compute the table to a higher k, or make `simulation.box_mpc_h` larger or `simulation.grid` smaller"
        } else {
            return Ok(());
        };
        let problem = format!(
            "the table runs from k = {first:.3e} to {last:.3e} h/Mpc, but the box has modes from {k_min:.3e} to {k_max:.3e}"
        );
        Err(Error::setting(FILE_KEY, problem, fix))
    }
}

/// Interpolates linearly between rows `(x, y)` of rising x. Returns `None` outside them.
pub(crate) fn interpolate(table: &[(f64, f64)], x: f64) -> Option<f64> {
    let above = table.partition_point(|row| row.0 < x).max(1).min(table.len().checked_sub(1)?);
    let &(x0, y0) = table.get(above.checked_sub(1)?)?;
    let &(x1, y1) = table.get(above)?;
    (x0 - END_TOLERANCE..=x1 + END_TOLERANCE).contains(&x).then(|| y0 + (y1 - y0) * (x - x0) / (x1 - x0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cosmology of the tables in `data/`.
    const AXIONCAMB: Cosmology =
        Cosmology { omega_m: 0.27, omega_b: 0.0224 / 0.49, h: 0.7, axion_mass_ev: 2.5e-22, sigma8: None, n_s: 0.9655 };

    fn table(name: &str, redshift: f64, layout: TableLayout, cosmology: Cosmology) -> Spectrum {
        let file = format!("{}/data/axioncamb_m2.5e-22_{name}.dat", env!("CARGO_MANIFEST_DIR")).into();
        Spectrum::from_table(
            cosmology,
            &TableSettings {
                file,
                redshift,
                layout: Some(layout),
                column: None,
                fuzzy_cutoff: false,
                allow_unusual: false,
            },
        )
        .unwrap()
    }

    fn worst_ratio(a: &Spectrum, b: &Spectrum, k_min: f64, k_max: f64) -> f64 {
        let wavenumbers = (0..=300).map(|i| k_min * (k_max / k_min).powf(f64::from(i) / 300.0));
        wavenumbers.map(|k| (a.power_today(k) / b.power_today(k) - 1.0).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn sigma8_is_the_one_that_axioncamb_reports() {
        let sigma8 = table("matterpower_z0", 0.0, TableLayout::Power, AXIONCAMB).sigma8().unwrap();
        assert!((sigma8 - 0.8021).abs() < 1e-3, "{sigma8}");
    }

    #[test]
    fn the_builtin_spectrum_is_within_12_percent_of_axioncamb() {
        let builtin = Spectrum::builtin(Cosmology { sigma8: Some(0.8021), ..AXIONCAMB }).unwrap();
        let worst = worst_ratio(&builtin, &table("matterpower_z0", 0.0, TableLayout::Power, AXIONCAMB), 1.1e-4, 12.0);
        assert!(worst < 0.12, "{worst}");
    }

    #[test]
    fn a_transfer_table_gives_the_spectrum_of_its_power_table() {
        let cosmology = Cosmology { sigma8: Some(0.8), ..AXIONCAMB };
        // Past k = 11 the two tables sample the first zero of T differently.
        let transfer = table("transfer_z127", 127.0, TableLayout::AxioncambTransfer, cosmology);
        let worst =
            worst_ratio(&transfer, &table("matterpower_z127", 127.0, TableLayout::Power, cosmology), 1e-3, 11.0);
        assert!(worst < 0.01, "{worst}");
    }
}

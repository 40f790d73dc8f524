//! The linear matter spectrum, from a fit or a table, at any scale factor.

use std::f64::consts::PI;

use super::columns::{Columns, KEY};
use super::{Cosmology, TableSettings, builtin, integrate};
use crate::error::{Error, Result};

const DEFAULT_SIGMA8: f64 = 0.8;
/// A table may end where k³P has fallen to this share of its peak.
const NEGLIGIBLE: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct Spectrum {
    cosmology: Cosmology,
    /// `(ln k, ln P)` with k rising; `None` for the built-in fit.
    table: Option<Vec<(f64, f64)>>,
    fuzzy_cutoff: bool,
    /// Scales the shape to P at z = 0.
    amplitude: f64,
}

impl Spectrum {
    pub fn builtin(cosmology: Cosmology) -> Self {
        let shape = Self { cosmology, table: None, fuzzy_cutoff: true, amplitude: 1.0 };
        shape.normalised().expect("the fit holds at every k")
    }

    pub fn from_table(cosmology: Cosmology, settings: &TableSettings) -> Result<Self> {
        let points = settings.points(&Columns::read(&settings.file)?, cosmology.n_s)?;
        let logarithms = points.iter().map(|(k, p)| (k.ln(), p.max(f64::MIN_POSITIVE).ln()));
        let growth = cosmology.growth(1.0) / cosmology.growth(1.0 / (1.0 + settings.redshift));
        let spectrum = Self {
            cosmology,
            table: Some(logarithms.collect()),
            fuzzy_cutoff: settings.fuzzy_cutoff,
            amplitude: growth * growth,
        };
        if settings.is_transfer() || cosmology.sigma8.is_some() { spectrum.normalised() } else { Ok(spectrum) }
    }

    fn normalised(mut self) -> Result<Self> {
        let Some(sigma8) = self.sigma8().filter(|&sigma8| sigma8 > 1e-100) else {
            let fix = "give a table with power from k = 0.01 to 2 h/Mpc, or a P(k) table without `cosmology.sigma8`";
            return Err(Error::setting(KEY, "the table does not cover the scales that set σ8", fix));
        };
        self.amplitude *= (self.cosmology.sigma8.unwrap_or(DEFAULT_SIGMA8) / sigma8).powi(2);
        Ok(self)
    }

    /// P(k) in (Mpc/h)³ at `a`, scaled by the cold growth factor. Zero outside a table.
    pub fn at(&self, a: f64) -> impl Fn(f64) -> f64 {
        let growth = self.cosmology.growth(a) / self.cosmology.growth(1.0);
        move |k| growth * growth * self.today(k)
    }

    fn today(&self, k: f64) -> f64 {
        let shape = match &self.table {
            None => k.powf(self.cosmology.n_s) * builtin::cold_transfer(&self.cosmology, k).powi(2),
            Some(table) => interpolate(table, k.ln()).map_or(0.0, f64::exp),
        };
        let cutoff = if self.fuzzy_cutoff { builtin::fuzzy_cutoff(&self.cosmology, k) } else { 1.0 };
        self.amplitude * shape * cutoff * cutoff
    }

    /// The RMS contrast today in spheres of 8 Mpc/h, if a table covers the scales that set it.
    pub fn sigma8(&self) -> Option<f64> {
        self.check_covers(1e-2, 2.0).ok()?;
        let (low, span) = (1e-4, 1e6f64.ln());
        let variance = |u: f64| {
            let k = low * (span * u).exp();
            let x = 8.0 * k;
            let window = 3.0 * (x.sin() - x * x.cos()) / x.powi(3);
            k.powi(3) * self.today(k) * window * window / (2.0 * PI * PI)
        };
        Some((span * integrate(variance, 400)).sqrt())
    }

    /// Refuses a table that would have to be extrapolated to reach from `low` to `high`.
    pub fn check_covers(&self, low: f64, high: f64) -> Result<()> {
        let Some(table) = &self.table else { return Ok(()) };
        let (first, last) = (table[0].0.exp(), table[table.len() - 1].0.exp());
        let peak_from = |start: f64| {
            let rows = table.iter().map(|row| row.0.exp()).filter(|&k| k >= start);
            rows.map(|k| k.powi(3) * self.today(k)).fold(0.0, f64::max)
        };
        // The last tenth in k, so that a zero of the oscillating tail does not pass for its end.
        let has_died_out = peak_from(0.9 * last) < NEGLIGIBLE * peak_from(0.0);
        let fix = if first > low {
            "compute the table from a lower k, or make `simulation.box_mpc_h` smaller"
        } else if last < low || (last < high && !has_died_out) {
            "compute the table to a higher k, or make `simulation.box_mpc_h` larger or `simulation.grid` smaller"
        } else {
            return Ok(());
        };
        let problem = format!(
            "the table runs from k = {first:.3e} to {last:.3e} h/Mpc, but the box has modes from {low:.3e} to {high:.3e}"
        );
        Err(Error::setting(KEY, problem, fix))
    }
}

fn interpolate(table: &[(f64, f64)], x: f64) -> Option<f64> {
    let above = table.partition_point(|row| row.0 < x).max(1);
    let (&(x0, y0), &(x1, y1)) = (table.get(above - 1)?, table.get(above)?);
    (x >= x0).then(|| y0 + (y1 - y0) * (x - x0) / (x1 - x0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::Layout;

    /// That of the tables in `data/`.
    const AXIONCAMB: Cosmology =
        Cosmology { omega_m: 0.27, omega_b: 0.0224 / 0.49, h: 0.7, axion_mass_ev: 2.5e-22, sigma8: None, n_s: 0.9655 };

    fn table(name: &str, redshift: f64, layout: Layout, cosmology: Cosmology) -> Spectrum {
        let file = format!("{}/data/axioncamb_m2.5e-22_{name}.dat", env!("CARGO_MANIFEST_DIR")).into();
        Spectrum::from_table(
            cosmology,
            &TableSettings { file, redshift, layout: Some(layout), column: None, fuzzy_cutoff: false },
        )
        .unwrap()
    }

    fn worst_ratio(a: &Spectrum, b: &Spectrum, low: f64, high: f64) -> f64 {
        let wavenumbers = (0..=300).map(|i| low * (high / low).powf(f64::from(i) / 300.0));
        wavenumbers.map(|k| (a.today(k) / b.today(k) - 1.0).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn sigma8_is_the_one_that_axioncamb_reports() {
        let sigma8 = table("matterpower_z0", 0.0, Layout::Power, AXIONCAMB).sigma8().unwrap();
        assert!((sigma8 - 0.8021).abs() < 1e-3, "{sigma8}");
    }

    #[test]
    fn the_builtin_spectrum_is_within_12_percent_of_axioncamb() {
        let builtin = Spectrum::builtin(Cosmology { sigma8: Some(0.8021), ..AXIONCAMB });
        let worst = worst_ratio(&builtin, &table("matterpower_z0", 0.0, Layout::Power, AXIONCAMB), 1.1e-4, 12.0);
        assert!(worst < 0.12, "{worst}");
    }

    #[test]
    fn a_transfer_table_gives_the_spectrum_of_its_power_table() {
        let cosmology = Cosmology { sigma8: Some(0.8), ..AXIONCAMB };
        // Past k = 11 the two tables sample the first zero of T differently.
        let transfer = table("transfer_z127", 127.0, Layout::AxioncambTransfer, cosmology);
        let worst = worst_ratio(&transfer, &table("matterpower_z127", 127.0, Layout::Power, cosmology), 1e-3, 11.0);
        assert!(worst < 0.01, "{worst}");
    }
}

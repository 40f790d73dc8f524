//! Checks that a table could be the spectrum of these settings. A table that was misread, or made for another universe,
//! shows it in its slope, its amplitude or its cutoff.

use itertools::Itertools;

use super::Cosmology;
use super::builtin::half_mode_wavenumber;
use super::columns::FILE_KEY;
use super::spectrum::{DEFAULT_SIGMA8, Spectrum, interpolate};
use super::table::{LAYOUT_KEY, TableSettings};
use crate::error::{Error, Result};

/// The σ8 that a table may imply. Simulation suites span 0.6 to 1.
const USUAL_SIGMA8: std::ops::RangeInclusive<f64> = 0.5..=1.25;
/// The factor by which [`USUAL_SIGMA8`] is widened when σ8 can only be estimated from small scales.
const ESTIMATE_MARGIN: f64 = 2.5;
/// The factor in k by which a table's cutoff may differ from that of the fit.
const CUTOFF_TOLERANCE: f64 = 1.2;
/// Settings with `h = 1` give no h of their own, so a table may have been computed with this one.
const USUAL_H: f64 = 0.7;
const OR_ALLOW: &str = "or set `allow_unusual = true` in `initial.spectrum` if you mean it";

impl Spectrum {
    /// Refuses a table that does not suit its settings, for a box with modes from `k_min` to `k_max`.
    pub(crate) fn check(&self, settings: &TableSettings, k_min: f64, k_max: f64) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| !settings.allow_unusual) else {
            return self.check_covers(k_min, k_max);
        };
        check_slope(table, settings)?;
        self.check_covers(k_min, k_max)?;
        check_gaps(table, k_min, k_max)?;
        self.check_amplitude(table, settings)?;
        self.check_cutoff(table, settings, k_max)
    }

    /// Refuses a P(k) table that keeps its own amplitude and implies an unusual σ8.
    fn check_amplitude(&self, table: &[(f64, f64)], settings: &TableSettings) -> Result<()> {
        if settings.is_transfer() || self.cosmology.sigma8.is_some() {
            return Ok(());
        }
        let [cold, fuzzy] = [false, true].map(|cutoff| Self::fit(with_capped_baryons(self.cosmology), cutoff));
        let fit_sigma8 = |fit: &Self| fit.sigma8().expect("the fit holds at every k");
        let (sigma8, margin) = match self.sigma8() {
            Some(sigma8) => (sigma8, 1.0),
            None => {
                let k = table[0].0.exp().max(0.1);
                if k > 0.5 * half_mode_wavenumber(&self.cosmology) {
                    return Ok(());
                }
                (fit_sigma8(&cold) * (self.power_today(k) / fuzzy.power_today(k)).sqrt(), ESTIMATE_MARGIN)
            }
        };
        // The cutoff of a very light particle lowers σ8 itself.
        let min_sigma8 = || USUAL_SIGMA8.start() / margin * fit_sigma8(&fuzzy) / fit_sigma8(&cold);
        if sigma8 <= USUAL_SIGMA8.end() * margin && (sigma8 >= *USUAL_SIGMA8.start() || sigma8 >= min_sigma8()) {
            return Ok(());
        }
        let problem = format!(
            "read as P(k) in (Mpc/h)³ at z = {}, the table implies σ8 = {} today, and not about {DEFAULT_SIGMA8}",
            settings.redshift,
            if (1e-3..1e3).contains(&sigma8) { format!("{sigma8:.3}") } else { format!("{sigma8:.1e}") },
        );
        let fix = format!(
            "check its `redshift`, its units and any factor of (2π)³; set `cosmology.sigma8` to rescale it; {OR_ALLOW}"
        );
        Err(Error::setting(FILE_KEY, problem, fix))
    }

    /// Refuses a table whose cutoff is missing, would be applied twice, or belongs to another particle mass.
    fn check_cutoff(&self, table: &[(f64, f64)], settings: &TableSettings, k_max: f64) -> Result<()> {
        let cosmology = self.cosmology;
        let found = cutoff(table, cosmology.n_s);
        let expected = fitted_cutoff(cosmology);
        // Modes well below both cutoffs are those of cold matter either way.
        if k_max < 0.4 * found.unwrap_or(expected).min(expected) {
            return Ok(());
        }
        let mass = cosmology.axion_mass_ev;
        match (found, settings.fuzzy_cutoff) {
            (None, false) if table[table.len() - 1].0.exp() > CUTOFF_TOLERANCE * expected => {
                let problem = format!("the table has no cutoff, and {mass:e} eV has one at k = {expected:.1} h/Mpc");
                let fix = format!("for a table of cold matter set `fuzzy_cutoff = true`; {OR_ALLOW}");
                Err(Error::setting(FILE_KEY, problem, fix))
            }
            (None, _) => Ok(()),
            (Some(found), true) => Err(Error::setting(
                "initial.spectrum.fuzzy_cutoff",
                format!("the table already has a cutoff, at k = {found:.1} h/Mpc, and would be cut twice"),
                format!("remove `fuzzy_cutoff`, or give a table of cold matter; {OR_ALLOW}"),
            )),
            (Some(found), false) => {
                let table_cosmology =
                    if cosmology.h == 1.0 { Cosmology { h: USUAL_H, ..cosmology } } else { cosmology };
                let fits = |expected: f64| (found / expected).ln().abs() < CUTOFF_TOLERANCE.ln();
                if fits(expected) || fits(fitted_cutoff(table_cosmology)) {
                    return Ok(());
                }
                let problem = format!(
                    "the table's cutoff, at k = {found:.1} h/Mpc, is that of {:.1e} eV for h = {}, so the initial \
                     spectrum would not follow a mass of {mass:e} eV",
                    mass_with_cutoff(table_cosmology, found),
                    table_cosmology.h
                );
                let fix = format!(
                    "give the table's own mass; check the units of k; use the built-in spectrum, or a cold table with \
                     `fuzzy_cutoff = true`; {OR_ALLOW}"
                );
                Err(Error::setting("cosmology.axion_mass_ev", problem, fix))
            }
        }
    }
}

/// The same cosmology, with no more baryons than the built-in fit allows.
fn with_capped_baryons(cosmology: Cosmology) -> Cosmology {
    Cosmology { omega_b: cosmology.omega_b.min(0.2 * cosmology.omega_m), ..cosmology }
}

/// Refuses a table whose slope on large scales shows that its layout is wrong.
///
/// Far outside the horizon P rises about as k, and just inside it P falls about as 1/k. If a column of δ is taken for
/// δ/k², or the reverse, P is off by k⁴. In the Newtonian gauge, δ stays finite outside the horizon.
fn check_slope(table: &[(f64, f64)], settings: &TableSettings) -> Result<()> {
    let slope = |k: f64| Some((interpolate(table, (2.0 * k).ln())? - interpolate(table, k.ln())?) / 2f64.ln());
    let outside = slope(table[0].0.exp().max(2e-4)).filter(|_| table[0].0.exp() < 2.5e-3);
    let inside = slope(0.03);
    let wrong_slope = match (outside, inside) {
        (Some(slope), _) if settings.layout.is_none() && slope.abs() < 0.2 => slope,
        _ if !settings.is_transfer() => return Ok(()),
        (Some(slope), _) if slope > 2.5 => slope,
        (_, Some(slope)) if slope > 1.0 => slope,
        (Some(slope), inside) if slope < 0.3 && inside.is_none_or(|inside| inside < -3.0) => slope,
        _ => return Ok(()),
    };
    let problem = format!("read this way, P goes as k^{wrong_slope:.1} on large scales, which no matter spectrum does");
    let fix = "set `layout` to what the table holds: \"power\" for P(k), \"camb-transfer\" for δ/k², \"class-transfer\" for δ";
    Err(Error::setting(LAYOUT_KEY, problem, fix))
}

/// Refuses a table whose rows, within the box's modes, lie too far apart for linear interpolation.
fn check_gaps(table: &[(f64, f64)], k_min: f64, k_max: f64) -> Result<()> {
    let is_in_box = |row: usize| table[row + 1].0 > k_min.ln() && table[row].0 < k_max.ln();
    let ln_variance =
        |row: usize| [row, row + 1].map(|row| 3.0 * table[row].0 + table[row].1).into_iter().fold(f64::MIN, f64::max);
    let rows = (0..table.len() - 1).filter(|&row| is_in_box(row)).collect_vec();
    let peak = rows.iter().map(|&row| ln_variance(row)).fold(f64::MIN, f64::max);
    let width = |row: usize| table[row + 1].0 - table[row].0;
    let slope = |row: usize| (table[row + 1].1 - table[row].1) / width(row);
    // Linear interpolation errs by width²/8 times the curvature, which is estimated from the slopes on either side.
    let error = |row: usize| {
        let neighbours = [row.checked_sub(1), Some(row + 1).filter(|&next| next + 1 < table.len())];
        let curvature = |other: usize| 2.0 * (slope(other) - slope(row)).abs() / (width(other) + width(row));
        neighbours.into_iter().flatten().map(curvature).reduce(f64::min).unwrap_or(1.0) * width(row).powi(2) / 8.0
    };
    let is_wide = |&row: &usize| width(row) > 3f64.ln() || (width(row) > 1.3f64.ln() && error(row) > 0.05);
    match rows.into_iter().filter(|&row| ln_variance(row) > peak + 1e-3f64.ln()).find(is_wide) {
        None => Ok(()),
        Some(row) => {
            let [from, to] = [row, row + 1].map(|row| table[row].0.exp());
            let problem = format!("the table has a gap from k = {from:.3} to {to:.3} h/Mpc, across the box's modes");
            Err(Error::setting(
                FILE_KEY,
                problem,
                format!("compute it with 20 or more rows for each decade of k; {OR_ALLOW}"),
            ))
        }
    }
}

/// The table's cutoff: the last k at which δ², or k^(4 − n_s)·P, is a quarter of its peak. Cold matter has none,
/// because its δ² only rises.
fn cutoff(table: &[(f64, f64)], n_s: f64) -> Option<f64> {
    let ln_delta_squared = table.iter().map(|&(k, power)| (k, power + (4.0 - n_s) * k)).collect_vec();
    let quarter = ln_delta_squared.iter().map(|row| row.1).fold(f64::MIN, f64::max) - 4f64.ln();
    let last = ln_delta_squared.iter().rposition(|row| row.1 >= quarter)?;
    let &(k0, y0) = &ln_delta_squared[last];
    let &(k1, y1) = ln_delta_squared.get(last + 1)?;
    Some((k0 + (k1 - k0) * (quarter - y0) / (y1 - y0)).exp())
}

/// The cutoff of the built-in spectrum, as [`cutoff`] measures it.
fn fitted_cutoff(cosmology: Cosmology) -> f64 {
    let fit = Spectrum::fit(with_capped_baryons(cosmology), true);
    let half_mode = half_mode_wavenumber(&cosmology);
    let wavenumbers = (-60..40).map(|step| half_mode * (0.02 * f64::from(step)).exp());
    cutoff(&wavenumbers.map(|k| (k.ln(), fit.power_today(k).ln())).collect_vec(), cosmology.n_s).unwrap_or(half_mode)
}

/// The particle mass whose cutoff is at `k`. The cutoff goes about as m^0.46, so a few iterations converge.
fn mass_with_cutoff(cosmology: Cosmology, k: f64) -> f64 {
    (0..4).fold(cosmology.axion_mass_ev, |axion_mass_ev, _| {
        (axion_mass_ev * (k / fitted_cutoff(Cosmology { axion_mass_ev, ..cosmology })).powf(2.17)).clamp(1e-30, 1e-14)
    })
}

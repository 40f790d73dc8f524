//! The background that a box evolves in, and the linear spectrum of its matter.
//!
//! Solvers and stores see the background as a [`Clock`]. [`Cosmology`] is the clock of a flat ΛCDM universe.
//! Lengths are comoving Mpc/h and velocities km/s, so that H₀ = 100.

mod builtin;
mod clock;
mod columns;
mod growth;
mod header;
mod plausibility;
mod second_order;
mod spectrum;
mod table;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Result, check_range};
pub(crate) use builtin::half_mode_wavenumber;
pub(crate) use clock::{Axes, AxisLabel, Clock};
pub(crate) use growth::LinearGrowth;
pub(crate) use second_order::ColdGrowth;
pub(crate) use spectrum::{Spectrum, interpolate};
pub(crate) use table::TableSettings;

/// The Hubble constant in km/s per Mpc/h.
pub(crate) const H0: f64 = 100.0;
/// 3H₀²/8πG, in M☉/h for each (Mpc/h)³.
const CRITICAL_DENSITY: f64 = 2.775_366e11;
/// ħ / (10⁻²² eV/c²), in Mpc·km/s.
const HBAR_OVER_M22: f64 = 1.91715e-2;

/// A flat universe whose matter is one fuzzy field.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Cosmology {
    /// The density of all matter, as in `omega_m = 0.27`.
    pub omega_m: f64,
    /// The density of baryons, which only shapes the built-in spectrum, as in `omega_b = 0.045`.
    pub omega_b: f64,
    /// The Hubble constant over 100 km/s/Mpc, as in `h = 0.7`.
    pub h: f64,
    /// The particle's mass in eV, as in `axion_mass_ev = 2.5e-22`.
    pub axion_mass_ev: f64,
    /// The linear amplitude today, as in `sigma8 = 0.8`. Left out, a P(k) table keeps its own
    /// and any other spectrum gets 0.8.
    pub sigma8: Option<f64>,
    /// The primordial slope, for the built-in spectrum and transfer tables, as in `n_s = 0.965`.
    pub n_s: f64,
}

impl Default for Cosmology {
    fn default() -> Self {
        Self { omega_m: 0.27, omega_b: 0.0, h: 1.0, axion_mass_ev: 2.5e-22, sigma8: None, n_s: 0.965 }
    }
}

impl Cosmology {
    pub(crate) fn validate(&self) -> Result<()> {
        check_range("cosmology.omega_m", self.omega_m, 0.01..=1.0, "give Ωm as a fraction, such as 0.27")?;
        let fix = "baryons are part of omega_m; give Ωb as a fraction, such as 0.045";
        check_range("cosmology.omega_b", self.omega_b, 0.0..=self.omega_m, fix)?;
        check_range("cosmology.h", self.h, 0.1..=2.0, "give H0 / (100 km/s/Mpc), such as 0.7")?;
        let fix = "give the mass in eV, such as 2.5e-22";
        check_range("cosmology.axion_mass_ev", self.axion_mass_ev, 1e-28..=1e-16, fix)?;
        if let Some(sigma8) = self.sigma8 {
            check_range("cosmology.sigma8", sigma8, 1e-6..=10.0, "give σ8 at z = 0, such as 0.8")?;
        }
        check_range("cosmology.n_s", self.n_s, 0.0..=2.0, "give a slope such as 0.965")
    }

    /// The mass in units of 10⁻²² eV.
    pub(crate) fn m22(&self) -> f64 {
        self.axion_mass_ev / 1e-22
    }

    /// The Hubble rate H at `a`, in km/s per Mpc/h.
    pub(crate) fn hubble(&self, a: f64) -> f64 {
        H0 * (self.omega_m / a.powi(3) + 1.0 - self.omega_m).sqrt()
    }

    /// The matter density parameter Ωm(a).
    pub(crate) fn omega_m_at(&self, a: f64) -> f64 {
        self.omega_m / a.powi(3) * (H0 / self.hubble(a)).powi(2)
    }

    /// The linear growth factor D of cold matter, normalised to equal `a` at early times.
    pub(crate) fn growth_factor(&self, a: f64) -> f64 {
        // D = (5/2) Ωm (H/H₀) ∫ (H₀/xH)³ dx; with x = a·u² the integrand is smooth at zero.
        let integrand = |u: f64| 2.0 * a * u * (H0 / (a * u * u * self.hubble(a * u * u))).powi(3);
        2.5 * self.omega_m * self.hubble(a) / H0 * integrate(integrand, 16)
    }

    /// f = d ln D / d ln a.
    pub(crate) fn growth_rate(&self, a: f64) -> f64 {
        self.omega_m_at(a) * (2.5 * a / self.growth_factor(a) - 1.5)
    }

    /// The mean density of matter, in M☉/h for each comoving (Mpc/h)³.
    pub(crate) fn mean_density(&self) -> f64 {
        CRITICAL_DENSITY * self.omega_m
    }

    /// The mean density of a virialised halo over that of all matter, from Bryan & Norman (1998).
    pub(crate) fn virial_overdensity(&self, a: f64) -> f64 {
        let x = self.omega_m_at(a) - 1.0;
        (18.0 * std::f64::consts::PI.powi(2) + 82.0 * x - 39.0 * x * x) / (1.0 + x)
    }

    /// The mass inside the core radius that Schive et al. (2014) find in a halo of this mass. Both are in M☉/h.
    pub(crate) fn expected_core_mass(&self, halo_mass: f64, a: f64) -> f64 {
        0.25 * self.min_halo_mass(a).powf(2.0 / 3.0) * halo_mass.cbrt()
    }

    /// The mass in M☉/h of a halo that is nothing but its soliton, from Schive et al. (2014). No wave halo is lighter.
    pub(crate) fn min_halo_mass(&self, a: f64) -> f64 {
        let overdensity_ratio = self.virial_overdensity(a) / self.virial_overdensity(1.0);
        4.4e7 * self.h * self.m22().powf(-1.5) * a.powf(-0.75) * overdensity_ratio.powf(0.25)
    }

    /// The same universe with a particle so heavy that it has no wave effects.
    pub(crate) fn cold(self) -> Self {
        Self { axion_mass_ev: 1e-10, ..self }
    }

    /// The wavenumber above which quantum pressure stops growth, in h/Mpc.
    pub(crate) fn jeans_wavenumber(&self, a: f64) -> f64 {
        (6.0 * self.omega_m * a).powf(0.25) * (H0 / self.hbar_over_m()).sqrt()
    }

    /// Returns the ratio θ̂/δ̂ of the growing mode as a function of k². By the continuity equation it is
    /// a²H·f(k)/(λk²), with λ = ħ/m and f(k) = f/(1 + (k/k_J)⁴).
    pub(crate) fn growing_phase(&self, a: f64) -> impl Fn(f64) -> f64 + use<> {
        let rate = self.dlna_dtau(a) * self.growth_rate(a) / self.hbar_over_m();
        let jeans_squared = self.jeans_wavenumber(a).powi(2);
        move |k2| if k2 > 0.0 { rate / (k2 * (1.0 + (k2 / jeans_squared).powi(2))) } else { 0.0 }
    }

    /// The factor β for which linear theory gives ψ the phase −βV.
    pub(crate) fn phase_per_potential(&self, a: f64) -> f64 {
        self.dlna_dtau(a) * self.growth_rate(a) / (self.hbar_over_m() * self.poisson_coefficient())
    }
}

/// The time is the scale factor a, and τ is the super-comoving time, with dτ = dt/a².
impl Clock for Cosmology {
    fn axes(&self) -> Axes {
        Axes {
            time: AxisLabel { name: "a", units: "1", long_name: "scale factor" },
            length_units: "Mpc/h",
            position_name: "comoving position",
        }
    }

    /// ħ/m in (Mpc/h)·km/s.
    fn hbar_over_m(&self) -> f64 {
        HBAR_OVER_M22 * self.h / self.m22()
    }

    /// (3/2) Ωm H₀².
    fn poisson_coefficient(&self) -> f64 {
        1.5 * self.omega_m * H0 * H0
    }

    fn tau(&self, a0: f64, a1: f64) -> f64 {
        let span = ((a1 - a0) / a0).ln_1p();
        let panels = 1 + (span.abs() / 0.2) as usize;
        span * integrate(|u| 1.0 / self.dlna_dtau(a0 * (span * u).exp()), panels)
    }

    /// Inverts [`Self::tau`] by Newton's method in ln a.
    fn advance(&self, a: f64, dtau: f64) -> f64 {
        let mut end = a;
        for _ in 0..50 {
            let correction = (dtau - self.tau(a, end)) * self.dlna_dtau(end);
            end *= correction.exp();
            if correction.abs() < 1e-9 {
                break;
            }
        }
        end
    }

    fn scale_factor(&self, a: f64) -> f64 {
        a
    }

    /// a²H.
    fn dlna_dtau(&self, a: f64) -> f64 {
        a * a * self.hubble(a)
    }

    fn tau_to_expand(&self, a: f64, dlna: f64) -> f64 {
        self.tau(a, a * dlna.exp())
    }
}

/// ∫₀¹ f, by the five-point Gauss–Legendre rule on each of `panels` parts.
fn integrate(f: impl Fn(f64) -> f64, panels: usize) -> f64 {
    const RULE: [(f64, f64); 5] = [
        (-0.906_179_845_938_664, 0.236_926_885_056_189_1),
        (-0.538_469_310_105_683_1, 0.478_628_670_499_366_5),
        (0.0, 128.0 / 225.0),
        (0.538_469_310_105_683_1, 0.478_628_670_499_366_5),
        (0.906_179_845_938_664, 0.236_926_885_056_189_1),
    ];
    let width = 1.0 / panels as f64;
    let panel = |i: usize| RULE.map(|(x, weight)| weight * f((i as f64 + 0.5 + 0.5 * x) * width));
    0.5 * width * (0..panels).flat_map(panel).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_universe_of_matter_alone_has_closed_forms() {
        let flat = Cosmology { omega_m: 1.0, ..Cosmology::default() };
        let tau = 2.0 / H0 * (0.01f64.powf(-0.5) - 0.5f64.powf(-0.5));
        assert!((flat.tau(0.01, 0.5) / tau - 1.0).abs() < 1e-13);
        assert!((flat.advance(0.01, tau) / 0.5 - 1.0).abs() < 1e-12);
        assert!((flat.growth_factor(0.3) / 0.3 - 1.0).abs() < 1e-13);
    }

    #[test]
    fn the_growth_rate_is_the_slope_of_the_growth_factor() {
        let cosmology = Cosmology::default();
        for a in [0.01, 0.4, 1.0] {
            let slope = (cosmology.growth_factor(a * 1.0001) / cosmology.growth_factor(a / 1.0001)).ln()
                / (2.0 * 1.0001f64.ln());
            assert!((cosmology.growth_rate(a) - slope).abs() < 1e-7);
        }
    }
}

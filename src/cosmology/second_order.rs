//! The growth of cold matter's displacements, to second order. With p = (3/2)ΩmH₀²,
//!
//! ```text
//! d²D/dτ² = a·p·D        d²E/dτ² = a·p·(E − D²)
//! ```

use std::array::from_fn;

use super::Cosmology;
use super::clock::Clock;

/// The integration starts at this share of the scale factor, where Λ is negligible.
const EARLY: f64 = 1e-3;
const STEPS: u32 = 200;

/// The growth factors at one time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColdGrowth {
    /// D, which equals a at early times.
    pub first: f64,
    /// dD/dτ.
    pub first_rate: f64,
    /// E, which equals −(3/7)a² at early times.
    pub second: f64,
    /// dE/dD.
    pub second_slope: f64,
}

impl ColdGrowth {
    /// Integrates both equations in ln a, by the classical Runge–Kutta method.
    pub(crate) fn at(a: f64, cosmology: &Cosmology) -> Self {
        let slope = |ln_a: f64, [d, d_rate, e, e_rate]: [f64; 4]| {
            let a = ln_a.exp();
            let gravity = a * cosmology.poisson_coefficient();
            [d_rate, gravity * d, e_rate, gravity * (e - d * d)].map(|rate| rate / cosmology.dlna_dtau(a))
        };
        let early = EARLY * a;
        let expansion = cosmology.dlna_dtau(early);
        let second = -3.0 / 7.0 * early * early;
        let mut y = [early, expansion * early, second, 2.0 * expansion * second];
        let step = -EARLY.ln() / f64::from(STEPS);
        for ln_a in (0..STEPS).map(|index| early.ln() + f64::from(index) * step) {
            let ahead = |share: f64, k: [f64; 4]| slope(ln_a + share * step, from_fn(|i| y[i] + share * step * k[i]));
            let k1 = slope(ln_a, y);
            let k2 = ahead(0.5, k1);
            let k3 = ahead(0.5, k2);
            let k4 = ahead(1.0, k3);
            y = from_fn(|i| y[i] + step / 6.0 * (k1[i] + 2.0 * (k2[i] + k3[i]) + k4[i]));
        }
        Self { first: y[0], first_rate: y[1], second: y[2], second_slope: y[3] / y[1] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_integral_for_d_and_with_bouchets_fit_for_e() {
        let cosmology = Cosmology::default();
        for a in [0.01, 0.4, 1.0] {
            let growth = ColdGrowth::at(a, &cosmology);
            assert!((growth.first / cosmology.growth_factor(a) - 1.0).abs() < 1e-6);
            let rate = growth.first_rate / growth.first / cosmology.dlna_dtau(a);
            assert!((rate - cosmology.growth_rate(a)).abs() < 1e-6);
            let fit = -3.0 / 7.0 * growth.first.powi(2) * cosmology.omega_m_at(a).powf(-1.0 / 143.0);
            assert!((growth.second / fit - 1.0).abs() < 1e-3);
        }
    }
}

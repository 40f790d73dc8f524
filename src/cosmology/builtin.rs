//! Fitted transfer functions. Wavenumbers are in h/Mpc.

use super::Cosmology;

/// The CMB's temperature over 2.7 K.
const THETA: f64 = 2.7255 / 2.7;

/// The transfer function of cold matter without baryon wiggles, from Eisenstein & Hu (1998), equations 26 to 31.
pub(crate) fn cold_transfer(cosmology: &Cosmology, k: f64) -> f64 {
    let Cosmology { omega_m, omega_b, h, .. } = *cosmology;
    let omega_m_h2 = omega_m * h * h;
    let omega_b_h2 = omega_b * h * h;
    let baryon_fraction = omega_b / omega_m;
    let sound_horizon = 44.5 * (9.83 / omega_m_h2).ln() / (1.0 + 10.0 * omega_b_h2.powf(0.75)).sqrt();
    let alpha = 1.0 - 0.328 * (431.0 * omega_m_h2).ln() * baryon_fraction
        + 0.38 * (22.3 * omega_m_h2).ln() * baryon_fraction * baryon_fraction;
    let shape = omega_m * h * (alpha + (1.0 - alpha) / (1.0 + (0.43 * k * h * sound_horizon).powi(4)));
    let q = k * THETA * THETA / shape;
    let log = (2.0 * std::f64::consts::E + 1.8 * q).ln();
    log / (log + (14.2 + 731.0 / (1.0 + 62.5 * q)) * q * q)
}

/// The transfer function of fuzzy matter over that of cold matter, from Passaglia & Hu (2022). Their fit takes k in
/// 1/Mpc.
pub(crate) fn fuzzy_cutoff(cosmology: &Cosmology, k: f64) -> f64 {
    let m22 = cosmology.m22();
    let a = 2.22 * m22.powf(1.0 / 25.0 - m22.ln() / 1000.0);
    let b = 0.16 * m22.powf(-1.0 / 20.0);
    let x = a * k * cosmology.h / (9.0 * m22.sqrt());
    x.powf(2.5).sin() / (x.powf(2.5) * (1.0 + b * x.powf(3.5)))
}

/// The wavenumber at which the fuzzy cutoff has halved the transfer function.
pub(crate) fn half_mode_wavenumber(cosmology: &Cosmology) -> f64 {
    let mut k = cosmology.m22().sqrt();
    for step in [1.05, 1.0005] {
        while fuzzy_cutoff(cosmology, k * step) > 0.5 {
            k *= step;
        }
    }
    k
}

//! A Gaussian random field whose every mode depends on the seed and that mode alone.

use std::f64::consts::TAU;

use rand::RngExt;

use crate::field::{Complex, Grid, Modes, Real, complex};
use crate::random;

/// The identity of one random field, which is the same on every grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Realization {
    pub seed: u64,
    /// Whether δ is replaced by −δ, as in the second run of a pair.
    pub inverted: bool,
}

/// Draws modes with ⟨|δ̂|²⟩ = P(k)/L³. The mean and the Nyquist planes are zero.
pub(crate) fn draw<T: Real>(
    grid: Grid,
    power: impl Fn(f64) -> f64,
    realization: Realization,
    fixed_amplitude: bool,
) -> Modes<T> {
    let nyquist = grid.side as i64 / 2;
    let sign = if realization.inverted { -1.0 } else { 1.0 };
    let rms = |square: usize| match square {
        0 => 0.0,
        _ => sign * (power(grid.fundamental() * (square as f64).sqrt()) / grid.box_size.powi(3)).sqrt(),
    };
    let rms: Vec<f64> = (0..=Modes::<T>::square([nyquist; 3])).map(rms).collect();
    let mut modes = Modes::real(grid.side);
    modes.update(|mode, zero| {
        let rms = rms[Modes::<T>::square(mode)];
        if rms == 0.0 || mode.contains(&-nyquist) {
            return zero;
        }
        // A real field has δ̂(−k) = δ̂(k)*, so k and −k both take the random numbers of whichever sorts last.
        let key = mode.max(mode.map(|k| -k));
        let packed = key.iter().fold(0, |packed, &k| packed << 20 | (k as u64 & 0xf_ffff));
        let mut random = random::keyed(&[realization.seed, packed]);
        let turns: f64 = random.random();
        let quantile: f64 = random.random();
        let amplitude = if fixed_amplitude { 1.0 } else { (-(-quantile).ln_1p()).sqrt() };
        complex(Complex::from_polar(rms * amplitude, if key == mode { TAU } else { -TAU } * turns))
    });
    modes
}

//! Moves a field to a finer or a coarser grid, by padding or truncating its Fourier modes.

use super::{Complex, Fft3, Nyquist, Real};

/// Resamples a complex field from side `from` to side `to`, by Fourier interpolation or truncation.
pub(crate) fn resample<T: Real>(field: &[Complex<T>], from: usize, to: usize, nyquist: Nyquist) -> Vec<Complex<T>> {
    let modes = Fft3::new(from).forward(field).resized(to, nyquist);
    Fft3::new(to).inverse(modes)
}

pub(crate) fn resample_real<T: Real>(field: &[T], from: usize, to: usize) -> Vec<T> {
    let modes = Fft3::new(from).forward_real(field).resized(to, Nyquist::Drop);
    Fft3::new(to).inverse_real(modes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::Grid;
    use crate::field::testing::{distance, noise};

    fn wave(side: usize) -> Vec<Complex<f64>> {
        let value = |cell| {
            let [x, y, z] = Grid::new(side, 1.0).node(cell).map(|i| std::f64::consts::TAU * i as f64 / side as f64);
            Complex::cis(2.0 * x - y + z) + 0.5 * Complex::cis(2.0 * (y - z))
        };
        (0..side.pow(3)).map(value).collect()
    }

    #[test]
    fn resampling_is_exact_for_a_field_that_both_grids_hold() {
        for (from, to) in [(6, 20), (20, 6), (8, 8)] {
            assert!(distance(&resample(&wave(from), from, to, Nyquist::Drop), &wave(to)) < 1e-13);
            let real = |side| wave(side).iter().map(|z| z.re).collect::<Vec<_>>();
            let resampled = resample_real(&real(from), from, to);
            assert!(resampled.iter().zip(real(to)).all(|(a, b)| (a - b).abs() < 1e-13));
        }
    }

    #[test]
    fn keeping_nyquist_loses_nothing() {
        let field = noise::<f64>(6 * 6 * 6, 0);
        let upsampled = resample(&field, 6, 10, Nyquist::Keep);
        assert!(distance(&resample(&upsampled, 10, 6, Nyquist::Keep), &field) < 1e-14);
    }
}

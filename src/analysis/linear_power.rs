//! The power that linear theory expects in each shell of a spectrum.

use crate::cosmology::{Cosmology, LinearGrowth};
use crate::field::Grid;

/// Each shell is divided into this many thinner ones, across which the growth barely varies.
const SUBSHELLS: usize = 8;

/// The initial spectrum, averaged over the grid's own modes, since it falls steeply across a shell.
pub(crate) struct LinearPower {
    cosmology: Cosmology,
    start: f64,
    /// For each shell, the mean wavenumber of each of its subshells, and that subshell's part of the shell's power.
    shells: Vec<Vec<(f64, f64)>>,
}

impl LinearPower {
    /// `power` is P(k) at the scale factor `start`.
    pub(crate) fn new(power: impl Fn(f64) -> f64, grid: Grid, cosmology: Cosmology, start: f64) -> Self {
        let shell_count = grid.side / 2;
        // Each subshell sums its modes, their power, and their power times k.
        let mut sums = vec![[0.0; 3]; shell_count * SUBSHELLS];
        for (square, modes) in mode_counts(shell_count).into_iter().enumerate().filter(|&(_, modes)| modes > 0.0) {
            let fundamentals = (square as f64).sqrt();
            let k = fundamentals * grid.fundamental();
            if let Some(sum) = sums.get_mut(((fundamentals + 0.5) * SUBSHELLS as f64) as usize) {
                let power = modes * power(k);
                *sum = [sum[0] + modes, sum[1] + power, sum[2] + power * k];
            }
        }
        let shell = |subshells: &[[f64; 3]]| {
            let modes: f64 = subshells.iter().map(|sum| sum[0]).sum();
            subshells.iter().filter(|sum| sum[1] > 0.0).map(|sum| (sum[2] / sum[1], sum[1] / modes)).collect()
        };
        Self { cosmology, start, shells: sums.chunks(SUBSHELLS).skip(1).map(shell).collect() }
    }

    /// The power in each shell at the scale factor `a`, with quantum pressure.
    pub(crate) fn at(&self, a: f64) -> Vec<f64> {
        let growth = LinearGrowth::new(self.start, a, &self.cosmology).factor();
        let grown = |sum: f64, &(k, power): &(f64, f64)| sum + power * growth(k).powi(2);
        self.shells.iter().map(|subshells| subshells.iter().fold(0.0, grown)).collect()
    }
}

/// The number of integer vectors with each square below `radius²`. It adds one axis at a time.
fn mode_counts(radius: usize) -> Vec<f64> {
    let len = radius * radius;
    let mut counts = vec![0.0; len];
    counts[0] = 1.0;
    for _ in 0..3 {
        let fewer_axes = counts.clone();
        for k in 1..radius {
            counts[k * k..].iter_mut().zip(&fewer_axes).for_each(|(count, fewer)| *count += 2.0 * fewer);
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::density::shells;
    use crate::field::{Complex, Modes};

    #[test]
    fn it_is_the_spectrum_of_a_field_whose_every_mode_has_grown_linearly() {
        let grid = Grid::new(24, 3.0);
        let cosmology = Cosmology::default();
        let power = |k: f64| (-0.3 * k).exp();
        let growth = LinearGrowth::new(0.01, 0.08, &cosmology).factor();
        let mut modes = Modes::<f64>::real(grid.side);
        modes.update(|mode, _| {
            let k = grid.fundamental() * (Modes::<f64>::square(mode) as f64).sqrt();
            Complex::from(growth(k) * (power(k) / grid.box_size.powi(3)).sqrt())
        });
        let found = LinearPower::new(power, grid, cosmology, 0.01).at(0.08);
        for (shell, found) in itertools::zip_eq(shells(&modes, grid).0, found) {
            assert!((found / shell.power - 1.0).abs() < 1e-4, "{shell:?}: {found}");
        }
    }
}

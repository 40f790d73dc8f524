//! Exact symmetries of the equations, and the coarse samples that networks are given.

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::field::{Complex, Real, Snapshot, complex};

/// How a fine snapshot becomes a coarse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Downsample {
    /// Every n-th node.
    #[default]
    Sample,
}

/// One of the cube's 48 symmetries, a periodic shift and a global phase. Conjugation is not among
/// them, since it reverses time.
#[derive(Clone, Copy, Debug)]
pub struct Symmetry {
    axes: [usize; 3],
    mirrored: [bool; 3],
    shift: [usize; 3],
    phase: f64,
}

impl Symmetry {
    pub const IDENTITY: Self = Self { axes: [0, 1, 2], mirrored: [false; 3], shift: [0; 3], phase: 0.0 };

    pub fn draw(random: &mut impl Rng, n: usize) -> Self {
        let mut axes = [0, 1, 2];
        axes.shuffle(random);
        Self {
            axes,
            mirrored: random.random(),
            shift: std::array::from_fn(|_| random.random_range(0..n)),
            phase: random.random_range(0.0..std::f64::consts::TAU),
        }
    }

    /// Transforms `fine` and keeps every `stride`-th node. Only the nodes that are kept are read.
    pub fn sample<T: Real>(&self, fine: &Snapshot<T>, stride: usize) -> Snapshot<T> {
        let n = fine.grid.n;
        let [xs, ys, zs] = [0, 1, 2].map(|axis| {
            let step = n.pow(2 - self.axes[axis] as u32);
            let source = move |i| (if self.mirrored[axis] { n - i } else { i } + self.shift[axis]) % n * step;
            (0..n).step_by(stride).map(source)
        });
        let (zs, turn): (Vec<_>, Complex<T>) = (zs.collect(), complex(Complex::cis(self.phase)));
        let cells = itertools::iproduct!(xs, ys, &zs).map(|(x, y, z)| x + y + z);
        let (psi, potential) = cells.map(|cell| (fine.psi[cell] * turn, fine.potential[cell])).unzip();
        Snapshot { grid: fine.grid.with_side(n / stride), a: fine.a, psi, potential }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Gravity, normalise};
    use crate::cosmology::Cosmology;
    use crate::field::Grid;
    use crate::field::testing::{distance, noise};
    use crate::solver::{Simulation, Solver};

    #[test]
    fn every_symmetry_commutes_with_the_solver_and_with_sampling() {
        let (grid, cosmology) = (Grid::new(12, 1.0), Cosmology::default());
        let mut psi = noise::<f64>(grid.cells(), 0);
        normalise(&mut psi, grid);
        let start = Snapshot { grid, a: 0.01, potential: Gravity::with_potential(&psi, grid, &cosmology).1, psi };
        let evolve = |start: &Snapshot<f64>| {
            let settings = Simulation { steps: Some(1), ..Simulation::new(1.0, 12, Vec::new()) };
            let mut solver = Solver::new(start.psi.clone(), start.a, cosmology, &settings);
            solver.step_towards(0.012);
            solver.snapshot().0
        };
        for seed in 0..30 {
            let symmetry = Symmetry::draw(&mut crate::random::keyed(&[seed]), grid.n);
            let moved = symmetry.sample(&start, 1);
            let (first, second) = (Symmetry::IDENTITY.sample(&evolve(&moved), 2), symmetry.sample(&evolve(&start), 2));
            assert!(distance(&moved.psi, &start.psi) > 0.1 && distance(&first.psi, &second.psi) < 1e-12);
            assert!(first.potential.iter().zip(&second.potential).all(|(a, b)| (a - b).abs() < 1e-12));
        }
    }
}

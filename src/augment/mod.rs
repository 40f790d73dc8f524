//! Exact symmetries of the equations.

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use rayon::prelude::*;

use crate::field::{Complex, Real, Snapshot, complex};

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

    pub fn only_shift(self) -> Self {
        Self { shift: self.shift, ..Self::IDENTITY }
    }

    /// The shift, as the corner of a sub-cube of side `n`, and the rest, which maps that sub-cube
    /// onto itself without wrapping.
    pub fn split(self, n: usize) -> ([usize; 3], Self) {
        (self.shift, Self { shift: self.mirrored.map(|mirrored| if mirrored { n - 1 } else { 0 }), ..self })
    }

    /// Transforms `fine` and keeps so many nodes on a `side`. Only those are read.
    pub fn sample<T: Real>(&self, fine: &Snapshot<T>, side: usize) -> Snapshot<T> {
        let n = fine.grid.n;
        let grid = fine.grid.with_side(side);
        let [xs, ys, zs]: [Vec<_>; 3] = [0, 1, 2].map(|axis| {
            let step = n.pow(2 - self.axes[axis] as u32);
            let source = move |i| (if self.mirrored[axis] { n - i } else { i } + self.shift[axis]) % n * step;
            (0..n).step_by(n / side).map(source).collect()
        });
        let turn: Complex<T> = complex(Complex::cis(self.phase));
        let mut psi = bytemuck::zeroed_vec(grid.cells());
        let mut potential = bytemuck::zeroed_vec(grid.cells());
        let planes = psi.par_chunks_mut(side * side).zip(potential.par_chunks_mut(side * side));
        planes.zip(xs).with_min_len(16).for_each(|((psi, potential), x)| {
            for (row, y) in ys.iter().enumerate() {
                for (to, z) in (row * side..).zip(&zs) {
                    (psi[to], potential[to]) = (fine.psi[x + y + z] * turn, fine.potential[x + y + z]);
                }
            }
        });
        Snapshot { grid, a: fine.a, psi, potential }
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
        let grid = Grid::new(12, 1.0);
        let cosmology = Cosmology::default();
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
            let moved = symmetry.sample(&start, 12);
            let first = Symmetry::IDENTITY.sample(&evolve(&moved), 6);
            let second = symmetry.sample(&evolve(&start), 6);
            assert!(distance(&moved.psi, &start.psi) > 0.1 && distance(&first.psi, &second.psi) < 1e-12);
            assert!(first.potential.iter().zip(&second.potential).all(|(a, b)| (a - b).abs() < 1e-12));
        }
    }
}

//! Draws exact symmetries of the Schrödinger–Poisson equations, and applies them to snapshots.

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use rayon::prelude::*;

use crate::field::{Array, ArrayKind, Complex, Real, Snapshot, Values, complex};

/// One of the cube's 48 symmetries, a periodic shift and a global phase. Conjugation is not among
/// them, since it reverses time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Symmetry {
    /// For each axis of the result, the axis of the source that it is read from.
    axes: [usize; 3],
    mirrored: [bool; 3],
    shift: [usize; 3],
    phase: f64,
}

impl Symmetry {
    pub(crate) const IDENTITY: Self = Self { axes: [0, 1, 2], mirrored: [false; 3], shift: [0; 3], phase: 0.0 };

    pub(crate) fn draw(random: &mut impl Rng, side: usize) -> Self {
        let mut axes = [0, 1, 2];
        axes.shuffle(random);
        Self {
            axes,
            mirrored: random.random(),
            shift: std::array::from_fn(|_| random.random_range(0..side)),
            phase: random.random_range(0.0..std::f64::consts::TAU),
        }
    }

    pub(crate) fn only_shift(self) -> Self {
        Self { shift: self.shift, ..Self::IDENTITY }
    }

    /// Splits the symmetry for a crop of this `side`. Returns the crop's corner, which is the shift, and the remaining
    /// symmetry, which maps the crop onto itself without wrapping.
    pub(crate) fn split(self, side: usize) -> ([usize; 3], Self) {
        (self.shift, Self { shift: self.mirrored.map(|mirrored| if mirrored { side - 1 } else { 0 }), ..self })
    }

    /// Transforms `fine`, and keeps evenly spaced nodes on a grid of this `side`. Only the kept nodes are read.
    pub(crate) fn apply(&self, fine: &Snapshot, side: usize) -> Snapshot {
        let offsets = self.source_offsets(fine.grid.side, side);
        let transform = |(index, array): (usize, &Array)| {
            let values = with_precision!(fine.precision(), T => self.transform::<T>(&fine.arrays, index, &offsets));
            Array { spec: array.spec, values }
        };
        Snapshot {
            grid: fine.grid.with_side(side),
            time: fine.time,
            arrays: fine.arrays.iter().enumerate().map(transform).collect(),
        }
    }

    /// Returns a table of offsets for each axis. Node `[x, y, z]` of the result is read from the source at the index
    /// `offsets[0][x] + offsets[1][y] + offsets[2][z]`.
    fn source_offsets(&self, fine_side: usize, side: usize) -> [Vec<usize>; 3] {
        [0, 1, 2].map(|axis| {
            let stride = fine_side.pow(2 - self.axes[axis] as u32);
            let offset = move |node| {
                (if self.mirrored[axis] { fine_side - node } else { node } + self.shift[axis]) % fine_side * stride
            };
            (0..fine_side).step_by(fine_side / side).map(offset).collect()
        })
    }

    /// Returns the transformed values of `arrays[index]`.
    fn transform<T: Real>(&self, arrays: &[Array], index: usize, offsets: &[Vec<usize>; 3]) -> Values {
        let Array { spec, values } = &arrays[index];
        match spec.kind {
            ArrayKind::Scalar | ArrayKind::Phase => Values::of(gather(values.as_slice::<T>(), offsets, |value| value)),
            ArrayKind::Wavefunction => {
                let phase: Complex<T> = complex(Complex::cis(self.phase));
                Values::of_complex(gather(values.as_complex::<T>(), offsets, |psi| psi * phase))
            }
            ArrayKind::Vector { axis } => {
                // The components of a vector lie side by side, in the order x, y, z.
                let component = arrays[index - axis + self.axes[axis]].values.as_slice::<T>();
                let sign = T::of(if self.mirrored[axis] { -1.0 } else { 1.0 });
                Values::of(gather(component, offsets, |value| sign * value))
            }
            ArrayKind::Frame { .. } => unreachable!("zooms are not trained on"),
        }
    }
}

/// Builds a cube whose node `[i, j, k]` is `map(source[xs[i] + ys[j] + zs[k]])`.
pub(super) fn gather<V: bytemuck::Pod + Send + Sync>(
    source: &[V],
    [xs, ys, zs]: &[Vec<usize>; 3],
    map: impl Fn(V) -> V + Sync,
) -> Vec<V> {
    let side = xs.len();
    let mut gathered = bytemuck::zeroed_vec(side.pow(3));
    gathered.par_chunks_mut(side * side).zip(xs).with_min_len(16).for_each(|(plane, x)| {
        for (row, y) in plane.chunks_mut(side).zip(ys) {
            row.iter_mut().zip(zs).for_each(|(value, z)| *value = map(source[x + y + z]));
        }
    });
    gathered
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::analysis::{normalise, wave_snapshot};
    use crate::augment::subsample;
    use crate::cosmology::Cosmology;
    use crate::field::testing::noise;
    use crate::field::{Field, Grid, Nyquist, resample};
    use crate::solver::leapfrog_step;

    fn largest_difference(a: &Snapshot, b: &Snapshot) -> f32 {
        let pairs = a
            .arrays
            .iter()
            .zip(&b.arrays)
            .flat_map(|(a, b)| a.values.as_slice::<f32>().iter().zip(b.values.as_slice::<f32>()));
        pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    }

    /// Asserts that `operation` commutes with many symmetries, each of which changes the field.
    fn assert_commutes(operation: impl Fn(&Snapshot) -> Snapshot) {
        let grid = Grid::new(12, 1.0);
        let smooth_noise = resample(&noise::<f32>(512, 0), 8, grid.side, Nyquist::Drop);
        let mut psi: Vec<_> = smooth_noise.iter().map(|z| 1.0 + 0.2 * z).collect();
        normalise(&mut psi, grid);
        let start = wave_snapshot(psi, grid, 0.01, &Cosmology::default());
        for seed in 0..30 {
            let symmetry = Symmetry::draw(&mut crate::random::keyed(&[seed]), grid.side);
            let transformed = symmetry.apply(&start, grid.side);
            assert!(largest_difference(&transformed, &start) > 0.1);
            assert!(
                largest_difference(&subsample(&operation(&transformed), 6), &symmetry.apply(&operation(&start), 6))
                    < 1e-4
            );
        }
    }

    #[test]
    fn every_symmetry_commutes_with_the_solver_and_with_sampling() {
        assert_commutes(|start| leapfrog_step(start, 0.002, Arc::new(Cosmology::default())));
    }

    #[test]
    fn every_field_behaves_under_a_symmetry_as_its_kind_says() {
        let fields: Vec<_> = Field::all().filter(|field| field.follows_from(&Field::WAVE)).collect();
        assert_commutes(|wave| wave.clone().select(&fields, 1.0, 1.0));
    }
}

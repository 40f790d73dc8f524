//! Evaluates a snapshot between its nodes, on any cubic lattice in the box.
//!
//! A field's Fourier series is summed at the lattice's points, one axis at a time and in double precision. The sums are
//! Bluestein's chirp-z transform, so neither the number of points nor their spacing need suit the snapshot's grid.

use std::f64::consts::{PI, TAU};
use std::sync::Arc;

use itertools::izip;
use rayon::prelude::*;
use rustfft::{Fft, FftPlanner};

use super::{Complex, Field, Grid, Real, Snapshot, Values, complex, signed_wavenumber, widen};

/// The points `corner + i·Δx` of `grid`, whose `box_size` may be only a part of the periodic box.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lattice {
    pub corner: [f64; 3],
    pub grid: Grid,
}

impl Lattice {
    /// ψ at the lattice's points, and V if the snapshot has it. The snapshot must [have a
    /// wave](Snapshot::has_wavefunction). The values are exact whether or not the lattice resolves ψ.
    pub(crate) fn sample(self, snapshot: &Snapshot) -> Snapshot {
        let fields = if snapshot.has(Field::POTENTIAL) { &Field::WAVE[..] } else { &[Field::PSI] };
        let values = fields.iter().map(|&field| {
            with_precision!(snapshot.precision(), T => match field {
                Field::PSI => Values::of_complex(self.psi::<T>(snapshot)),
                _ => Values::of(self.real(snapshot.values(field).as_slice::<T>(), snapshot.grid)),
            })
        });
        Snapshot::new(self.grid, snapshot.time, fields, values)
    }

    /// The position of the point with the flat index `cell`.
    pub(crate) fn point(self, cell: usize) -> [f64; 3] {
        let node = self.grid.node(cell);
        std::array::from_fn(|axis| self.corner[axis] + node[axis] as f64 * self.grid.spacing())
    }

    /// The bytes that [`Self::sample`] needs beside the snapshot.
    pub(crate) fn sample_bytes(self, snapshot: &Snapshot) -> f64 {
        let [from, to] = [snapshot.grid.side, self.grid.side].map(|side| side as f64);
        3.0 * snapshot.precision().bytes() as f64 * to.powi(3) + size_of::<Complex<f64>>() as f64 * to * from * from
    }

    pub(crate) fn psi<T: Real>(self, snapshot: &Snapshot) -> Vec<Complex<T>> {
        let has_carrier = !snapshot.has(Field::PSI);
        let nodes = snapshot.envelope();
        let mut psi = bytemuck::zeroed_vec(self.grid.cells());
        with_precision!(nodes.precision(), S => {
            let nodes = nodes.as_complex::<S>();
            self.interpolate(snapshot.grid, |cell| widen(nodes[cell]), &mut psi, |psi, value| *psi = complex(value));
            if has_carrier {
                let nodes = snapshot.values(Field::CARRIER_PHASE).as_slice::<S>();
                self.interpolate(snapshot.grid, |cell| nodes[cell].wide().into(), &mut psi, |psi, phase| {
                    *psi = complex(widen(*psi) * Complex::cis(phase.re));
                });
            }
        });
        psi
    }

    /// A real field at the lattice's points, from its values on the `nodes` of `grid`.
    pub(crate) fn real<T: Real>(self, nodes: &[T], grid: Grid) -> Vec<T> {
        let mut values = bytemuck::zeroed_vec(self.grid.cells());
        self.interpolate(grid, |cell| nodes[cell].wide().into(), &mut values, |real, z| *real = T::of(z.re));
        values
    }

    /// Interpolates the field whose value in each cell of `grid` is `node(cell)`, and calls `put` with each of `points`
    /// and the field's value there.
    fn interpolate<V: Send>(
        self,
        grid: Grid,
        node: impl Fn(usize) -> Complex<f64> + Sync,
        points: &mut [V],
        put: impl Fn(&mut V, Complex<f64>) + Sync,
    ) {
        let from = grid.side;
        let to = self.grid.side;
        let [along_x, along_y, along_z] = self.corner.map(|first| LineSampler::new(grid, first, self.grid));
        // These are indexed by the grid's y, the lattice's x, and the grid's z.
        let slabs: Vec<_> =
            (0..from).into_par_iter().map(|y| along_x.transposed(from, |z, x| node(grid.cell([x, y, z])))).collect();
        points.par_chunks_mut(to * to).enumerate().for_each(|(x, points)| {
            let by_z = along_z.transposed(from, |y, z| slabs[y][x * from + z]);
            let by_y = along_y.transposed(to, |z, y| by_z[z * from + y]);
            izip!(points, by_y).for_each(|(point, value)| put(point, value));
        });
    }
}

/// Sums the Fourier series of a line at evenly spaced points.
///
/// With j·k = (j² + k² − (j − k)²)/2, the sum over modes k at points j is a convolution with a chirp.
struct LineSampler {
    points: usize,
    to_modes: Arc<dyn Fft<f64>>,
    /// The forward and inverse transforms of the convolution.
    convolution: [Arc<dyn Fft<f64>>; 2],
    /// The factor of each mode before the convolution, in the order of a transform.
    before: Vec<Complex<f64>>,
    /// The modes of the chirp.
    chirp: Vec<Complex<f64>>,
    /// The factor of each point after the convolution.
    after: Vec<Complex<f64>>,
}

impl LineSampler {
    fn new(grid: Grid, first: f64, points: Grid) -> Self {
        let n = grid.side;
        let len = Grid::next_valid_side(n + points.side);
        let chirp_at = |index: i64| Complex::cis(PI * points.spacing() / grid.box_size * (index * index) as f64);
        let mut planner = FftPlanner::new();
        let convolution = [planner.plan_fft_forward(len), planner.plan_fft_inverse(len)];
        let mut chirp = vec![Complex::ZERO; len];
        for difference in 1 - n as i64 / 2..(points.side + n / 2) as i64 {
            chirp[difference.rem_euclid(len as i64) as usize] = chirp_at(difference).conj() / (n * len) as f64;
        }
        convolution[0].process(&mut chirp);
        let before = |k: i64| chirp_at(k) * Complex::cis(TAU * k as f64 * first / grid.box_size);
        Self {
            points: points.side,
            to_modes: planner.plan_fft_forward(n),
            convolution,
            before: (0..n).map(|index| before(signed_wavenumber(index, n))).collect(),
            chirp,
            after: (0..points.side as i64).map(chirp_at).collect(),
        }
    }

    /// Samples this number of `lines`, whose values are `value(line, node)`. The result is indexed `[point, line]`.
    fn transposed(&self, lines: usize, value: impl Fn(usize, usize) -> Complex<f64>) -> Vec<Complex<f64>> {
        let n = self.before.len();
        let len = self.chirp.len();
        let plans = self.convolution.iter().chain([&self.to_modes]);
        let mut scratch = vec![Complex::ZERO; plans.map(|fft| fft.get_inplace_scratch_len()).fold(0, usize::max)];
        let mut padded = vec![Complex::ZERO; len];
        let mut samples = vec![Complex::ZERO; self.points * lines];
        for line in 0..lines {
            padded[..n].iter_mut().enumerate().for_each(|(node, z)| *z = value(line, node));
            self.to_modes.process_with_scratch(&mut padded[..n], &mut scratch);
            izip!(&mut padded, &self.before).for_each(|(z, factor)| *z *= factor);
            padded.copy_within(n / 2..n, len - n / 2);
            padded[n / 2..len - n / 2].fill(Complex::ZERO);
            self.convolution[0].process_with_scratch(&mut padded, &mut scratch);
            izip!(&mut padded, &self.chirp).for_each(|(z, factor)| *z *= factor);
            self.convolution[1].process_with_scratch(&mut padded, &mut scratch);
            izip!(samples[line..].iter_mut().step_by(lines), &padded, &self.after)
                .for_each(|(sample, z, factor)| *sample = z * factor);
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::distance;

    #[test]
    fn a_fast_wave_is_exact_on_any_lattice() {
        let envelope = |[x, y, z]: [f64; 3]| 1.0 + 0.3 * Complex::cis(PI * (2.0 * x - y + 3.0 * z));
        let phase = |[x, y, z]: [f64; 3]| 900.0 * (PI * (x + 2.0 * y)).sin() + 40.0 * (3.0 * PI * z).cos();
        let points = |lattice: Lattice| (0..lattice.grid.cells()).map(move |cell| lattice.point(cell));
        let nodes = Lattice { corner: [0.0; 3], grid: Grid::new(8, 2.0) };
        let arrays =
            [Values::of_complex(points(nodes).map(envelope).collect()), Values::of(points(nodes).map(phase).collect())];
        let snapshot = Snapshot::new(nodes.grid, 0.1, &[Field::ENVELOPE, Field::CARRIER_PHASE], arrays);
        for (corner, side, size) in
            [([0.0; 3], 8, 2.0), ([0.0; 3], 3, 2.0), ([0.0; 3], 21, 2.0), ([1.9, -0.3, 0.7], 11, 0.37)]
        {
            let lattice = Lattice { corner, grid: Grid::new(side, size) };
            let expected: Vec<_> = points(lattice).map(|at| envelope(at) * Complex::cis(phase(at))).collect();
            assert!(distance(lattice.sample(&snapshot).values(Field::PSI).as_complex::<f64>(), &expected) < 1e-10);
        }
    }
}

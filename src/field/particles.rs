//! Particles that started on the nodes of a grid, and stay in that order.

use rayon::prelude::*;

use super::flow::phase_gradient;
use super::{CarrierWave, Grid, Real, Values, sum_cells};

/// The number of particles that one thread takes at a time.
const CHUNK: usize = 1 << 14;

pub(crate) struct Particles<T> {
    /// Particle `i` started on node `i` of this grid.
    pub grid: Grid,
    /// The position minus that of the node. It is not wrapped into the box, and keeps its digits while it is small.
    pub displacement: [Vec<T>; 3],
    /// u = dx/dτ, which is a times the peculiar velocity.
    pub velocity: [Vec<T>; 3],
    /// The mass over that of a cell at the mean density.
    pub mass: Vec<T>,
}

impl<T: Real> Particles<T> {
    /// One particle on each node, with the mass and the velocity of the wave there. That is exact for one stream.
    pub(crate) fn of_wave(wave: &CarrierWave, box_size: f64, hbar_over_m: f64) -> Self {
        let grid = Grid::new(wave.phase.side(), box_size);
        let envelope = wave.envelope.as_complex::<T>();
        Self {
            grid,
            velocity: phase_gradient(envelope, Some(&wave.phase), grid, hbar_over_m),
            mass: envelope.par_iter().map(|z| z.norm_sqr()).collect(),
            displacement: [(); 3].map(|()| bytemuck::zeroed_vec(grid.cells())),
        }
    }

    /// Undoes [`Self::into_arrays`]. Returns `None` unless the arrays fit `grid`.
    pub(crate) fn from_arrays(arrays: Vec<Values>, grid: Grid) -> Option<Self> {
        let arrays: Vec<_> =
            arrays.into_iter().map(Values::into_vec::<T>).filter(|a| a.len() == grid.cells()).collect();
        let [x, y, z, ux, uy, uz, mass] = arrays.try_into().ok()?;
        Some(Self { grid, displacement: [x, y, z], velocity: [ux, uy, uz], mass })
    }

    /// The displacements, the velocities and the masses.
    pub(crate) fn into_arrays(self) -> Vec<Values> {
        self.displacement.into_iter().chain(self.velocity).chain([self.mass]).map(Values::of).collect()
    }

    /// Copies the arrays of [`Self::into_arrays`], with the velocities multiplied by `velocity_scale`.
    pub(crate) fn to_arrays(&self, velocity_scale: f64) -> Vec<Values> {
        let copy = |array: &Vec<T>, scale: f64| {
            Values::of(array.par_iter().with_min_len(CHUNK).map(|&value| value * T::of(scale)).collect())
        };
        let displacement = self.displacement.iter().map(|array| copy(array, 1.0));
        let velocity = self.velocity.iter().map(|array| copy(array, velocity_scale));
        displacement.chain(velocity).chain([copy(&self.mass, 1.0)]).collect()
    }

    /// The node that a particle started on.
    pub(crate) fn origin(&self, index: usize) -> [f64; 3] {
        self.grid.node(index).map(|node| node as f64 * self.grid.spacing())
    }

    /// Where a particle is, which may be outside the box.
    pub(crate) fn position(&self, index: usize) -> [f64; 3] {
        let origin = self.origin(index);
        std::array::from_fn(|axis| origin[axis] + self.displacement[axis][index].wide())
    }

    /// Whether a particle lies within `radius` of `centre`, in the periodic box.
    pub(crate) fn is_within(&self, index: usize, centre: [f64; 3], radius: f64) -> bool {
        let position = self.position(index);
        let offset = |axis: usize| self.grid.nearest_image(position[axis] - centre[axis]);
        offset(0).abs() < radius && (0..3).map(|axis| offset(axis).powi(2)).sum::<f64>() < radius * radius
    }

    /// x ← x + u·`dtau`.
    pub(crate) fn drift(&mut self, dtau: f64) {
        let dtau = T::of(dtau);
        for (displacement, velocity) in self.displacement.iter_mut().zip(&self.velocity) {
            displacement.par_chunks_mut(CHUNK).zip(velocity.par_chunks(CHUNK)).for_each(|(displacement, velocity)| {
                displacement.iter_mut().zip(velocity).for_each(|(x, &u)| *x += u * dtau);
            });
        }
    }

    /// K = ⟨m u²⟩/2.
    pub(crate) fn kinetic_energy(&self) -> f64 {
        let [x, y, z] = &self.velocity;
        let energy = |i: usize| [(self.mass[i] * (x[i] * x[i] + y[i] * y[i] + z[i] * z[i])).wide()];
        0.5 * sum_cells(self.grid, energy)[0] / self.grid.cells() as f64
    }
}

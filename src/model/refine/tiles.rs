//! Refines a box of any size, one tile at a time.

use itertools::iproduct;
use rayon::prelude::*;

use super::RefineNetwork;
use crate::augment::Crop;
use crate::cosmology::Cosmology;
use crate::error::Result;
use crate::field::{Grid, Snapshot, sum_cells};
use crate::nn::{Weights, values};

/// The least density that is predicted. The flux from a nearly empty cell can exceed its mass.
const MIN_DENSITY: f32 = 1e-4;

impl RefineNetwork {
    /// The grid of the density that is predicted from a cheap run on `grid`.
    pub(crate) fn refined_grid(&self, grid: Grid) -> Grid {
        grid.with_side(self.factor * grid.side)
    }

    /// Predicts the density of the whole box, from cubes of at most `max_side`. Each tile has a margin as wide as the
    /// network can see, so the result does not depend on the tiles. `on_tile` is told the share that is done before
    /// each, and may stop the work.
    pub(crate) fn predict(
        &self,
        weights: &Weights,
        cheap: &Snapshot,
        cosmology: &Cosmology,
        noise_key: Vec<u64>,
        max_side: usize,
        on_tile: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let side = cheap.grid.side;
        // A box that is taken whole is periodic, and needs no margin.
        let margin = if side <= max_side { 0 } else { self.layers.receptive_radius() + self.output.reach() };
        let tiles_per_axis = side.div_ceil(max_side.saturating_sub(2 * margin).max(margin));
        let core = side.div_ceil(tiles_per_axis);
        let grid = self.refined_grid(cheap.grid);
        let mut density = vec![0.0; grid.cells()];
        let corners = || (0..side).step_by(core);
        for (done, corner) in iproduct!(corners(), corners(), corners()).map(<[usize; 3]>::from).enumerate() {
            on_tile(done as f64 / corners().len().pow(3) as f64)?;
            let cube = Crop::around(corner, margin, core + 2 * margin, side);
            let input = self.input(cheap, cube, cosmology, std::slice::from_ref(&noise_key));
            let tile = values(self.density(weights, &[&input], 1, margin));
            let first = Crop::around(corner.map(|node| self.factor * node), self.overhang(), 0, grid.side).corner;
            // The values of one cell along z lie side by side, both in the tile and in the box.
            for (run, values) in tile.chunks_exact(self.factor).enumerate() {
                let [x, y, z] = self.fine_node(run * self.factor, core);
                let row = &mut density[grid.cell([(first[0] + x) % grid.side, (first[1] + y) % grid.side, 0])..];
                for (z, value) in (first[2] + z..).zip(values) {
                    row[z % grid.side] = value.clamp(MIN_DENSITY, f32::MAX);
                }
            }
        }
        let mean = sum_cells(grid, |cell| [density[cell].into()])[0] / grid.cells() as f64;
        density.par_iter_mut().for_each(|density| *density /= mean as f32);
        Ok(density)
    }
}

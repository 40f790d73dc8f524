//! What a trained model for refine accepts, and the snapshot that it makes.

use itertools::Itertools;
use rayon::prelude::*;

use super::memory::MAX_TILE_SIDE;
use super::trained::{Model, is_close};
use crate::analysis::{Diagnostics, measure_density};
use crate::cosmology::Cosmology;
use crate::error::{Error, Result};
use crate::field::{Field, Grid, Snapshot, Values, sum_cells};
use crate::initial::Method;
use crate::simulation::{Case, Run};
use crate::solver::{smoothed_density, spline_window};

/// The share by which the number of cells to a Jeans length may lie outside the training set. Not every side is a valid
/// grid, so some leeway is needed.
const CELL_TOLERANCE: f64 = 0.03;
/// P(k) is reported up to this share of the cheap run's Nyquist wavenumber.
const NYQUIST_SHARE: f64 = 0.4;
/// Once more than this share of the mass is out of range, halos that the model does not know set the power there.
const MAX_HARMLESS_SHARE: f64 = 1e-3;
/// P(k) is then reported only as far as particles get the power of halos right.
const PARTICLES_NYQUIST_SHARE: f64 = 0.25;

/// The number of cells of `grid` in the Jeans length at a = 1. The wave depends on the particle's mass only through it.
fn cells_per_jeans_length(grid: Grid, cosmology: &Cosmology) -> f64 {
    std::f64::consts::TAU / cosmology.jeans_wavenumber(1.0) / grid.spacing()
}

impl Model {
    /// The grid of the cheap run that is refined for a run of `case`. It is the case's own if that has particles.
    pub(crate) fn cheap_grid(&self, case: &Case) -> Grid {
        let grid = case.grid();
        if case.solver().has_wave_effects() {
            grid.with_side(self.card.settings_for(grid).cheap_side(grid))
        } else {
            grid
        }
    }

    /// The grid of the density that is predicted for a run of `case`.
    pub(crate) fn refined_grid(&self, case: &Case) -> Grid {
        self.network.refine().refined_grid(self.cheap_grid(case))
    }

    /// Refuses a case whose cheap runs start in another way than the model's did, or have cells of another size.
    pub(crate) fn check_refines(&self, case: &Case) -> Result<()> {
        let method = |case: &Case| case.settings.initial.as_ref().map(|initial| initial.method);
        let trained = self.card.trained_cases();
        let mut problems = Vec::new();
        if trained.iter().all(|other| method(other) != method(case)) {
            let name = if method(&trained[0]) == Some(Method::Field) { "field" } else { "particles" };
            problems.push(format!("the model needs runs with `initial.method = \"{name}\"`"));
        }
        let (first, last) =
            trained.iter().map(|case| case.start()).minmax().into_option().expect("a case was trained on");
        if !is_close(case.start(), case.start().clamp(first, last)) {
            problems.push(format!("the model needs runs with `initial.redshift = {:.0}`", 1.0 / first - 1.0));
        }
        let cells_of = |case: &Case| cells_per_jeans_length(self.cheap_grid(case), &case.settings.cosmology);
        let (fewest, most) = trained.iter().map(cells_of).minmax().into_option().expect("a case was trained on");
        let cells = cells_of(case);
        let nearest = cells.clamp(fewest, most);
        if (cells / nearest - 1.0).abs() > CELL_TOLERANCE {
            let side = self.cheap_grid(case).side;
            let [least, greatest] = [fewest, most].map(|wanted| (side as f64 * wanted / cells).round());
            let sides = if least == greatest { format!("{least}") } else { format!("{least} to {greatest}") };
            problems.push(format!(
                "for this box and particle mass, the model needs a `simulation.grid` of {sides}, and not {side}"
            ));
        }
        let fix = "simulate again with those settings, train a model for these, or add --extrapolate";
        if problems.is_empty() { Ok(()) } else { Err(Error::input(problems.join("; "), fix)) }
    }

    /// Predicts the density from the `cheap` snapshot of `run`, and marks where that is out of range. A generative
    /// network's noise follows from `draw`, the run's seed and the time. `on_tile` is told the share that is done, and
    /// may stop the work.
    pub(crate) fn refine(
        &self,
        cheap: &Snapshot,
        run: &Run,
        draw: u64,
        on_tile: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Snapshot> {
        let network = self.network.refine();
        let cosmology = &run.case.settings.cosmology;
        let noise_key = vec![draw, run.realization.seed, cheap.time.to_bits()];
        let density = network.predict(&self.weights, cheap, cosmology, noise_key, MAX_TILE_SIDE, on_tile)?;
        if !density.par_iter().all(|density| density.is_finite()) {
            return Err(Error::failed("the answer is not finite: the input is too far from the training set"));
        }
        let marks = self.card.input_range.expect("the card is complete").marks(cheap, cosmology);
        let grid = network.refined_grid(cheap.grid);
        let cheap_node: Vec<_> =
            (0..grid.side).map(|node| (node + network.overhang()) / network.factor % cheap.grid.side).collect();
        let mut out_of_range = vec![0.0; grid.cells()];
        out_of_range.par_chunks_mut(grid.side).enumerate().for_each(|(row, values)| {
            let marks = &marks[cheap.grid.cell([cheap_node[row / grid.side], cheap_node[row % grid.side], 0])..];
            values.iter_mut().zip(&cheap_node).for_each(|(value, &z)| *value = marks[z].into());
        });
        Ok(Snapshot::new(grid, cheap.time, &Field::REFINED, [density, out_of_range].map(Values::F32)))
    }

    /// Brings a wave's snapshot in the box of `case` to the grid of the prediction. That smooths it as the cheap run is
    /// smoothed, or for a generative network takes its nodes as they are.
    pub(crate) fn refined_truth(&self, wave: Snapshot, case: &Case) -> Snapshot {
        match self.network.refine().factor {
            1 => smoothed_density(wave, self.cheap_grid(case).side),
            _ => wave.into_density(),
        }
    }

    /// The spectrum of a `refined` snapshot, and the share of its mass that is out of range.
    pub(crate) fn measure_refined(&self, refined: &Snapshot, cosmology: &Cosmology) -> Diagnostics {
        let grid = refined.grid;
        let [density, marks] = Field::REFINED.map(|field| refined.real(field));
        let factor = self.network.refine().factor;
        let window = if factor == 1 { spline_window } else { |_| 1.0 };
        let share = sum_cells(grid, |cell| [(density[cell] * marks[cell]).into()])[0] / grid.cells() as f64;
        let nyquist_share = if share < MAX_HARMLESS_SHARE { NYQUIST_SHARE } else { PARTICLES_NYQUIST_SHARE };
        let max_wavenumber = nyquist_share * grid.nyquist() / factor as f64;
        Diagnostics {
            out_of_range_share: Some(share),
            ..measure_density(density, grid, grid.side, window, max_wavenumber, cosmology).1
        }
    }
}

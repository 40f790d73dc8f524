//! The range of the cheap runs that a model for refine was trained on, and the cells of another run that lie outside
//! it.

use itertools::{Itertools, izip};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::cosmology::{Clock, Cosmology};
use crate::field::{Field, Snapshot};

/// A value is in range if this many training runs reached it, so that no single halo sets the range.
const MIN_RUNS: usize = 3;
/// A cell is also marked if it lies within this many cells of one that is out of range. It is the reach of a deposit.
const MARGIN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InputRange {
    pub min_density: f32,
    pub max_density: f32,
    /// The largest velocity dispersion, in [radians to a cell](radians_per_speed).
    pub max_dispersion: f32,
}

/// The phase by which a wave turns in one cell of `snapshot`, for each km/s of its peculiar velocity.
pub(crate) fn radians_per_speed(snapshot: &Snapshot, cosmology: &Cosmology) -> f32 {
    (snapshot.time * snapshot.grid.spacing() / cosmology.hbar_over_m()) as f32
}

impl InputRange {
    /// The range of one snapshot of a cheap run.
    pub(crate) fn of(cheap: &Snapshot, cosmology: &Cosmology) -> Self {
        let max = |field| cheap.real(field).iter().copied().fold(0.0, f32::max);
        Self {
            min_density: cheap.real(Field::DENSITY).iter().copied().fold(1.0, f32::min),
            max_density: max(Field::DENSITY),
            max_dispersion: max(Field::DISPERSION) * radians_per_speed(cheap, cosmology),
        }
    }

    /// The range that several of the `runs` reach, or all of them if they are few. There must be at least one.
    pub(crate) fn shared_by(runs: &[Self]) -> Self {
        let among_largest = |value: fn(&Self) -> f32| {
            runs.iter().map(value).k_largest_by(MIN_RUNS, f32::total_cmp).next_back().expect("there is a run")
        };
        Self {
            min_density: -among_largest(|run| -run.min_density),
            max_density: among_largest(|run| run.max_density),
            max_dispersion: among_largest(|run| run.max_dispersion),
        }
    }

    /// Whether each cell of `cheap` is out of range, or close to one that is.
    pub(crate) fn marks(&self, cheap: &Snapshot, cosmology: &Cosmology) -> Vec<bool> {
        let side = cheap.grid.side;
        let max_speed = self.max_dispersion / radians_per_speed(cheap, cosmology);
        let cells = cheap.real(Field::DENSITY).par_iter().zip(cheap.real(Field::DISPERSION));
        let is_outside =
            |(density, &speed)| !(self.min_density..=self.max_density).contains(density) || speed > max_speed;
        // Spreads the marks along one axis, on which neighbouring nodes lie `stride` values apart.
        let spread = |marks: Vec<bool>, stride: usize| {
            let mut spread = vec![false; marks.len()];
            let line = side * stride;
            spread.par_chunks_mut(line).zip(marks.par_chunks(line)).for_each(|(spread, marks)| {
                for offset in 0..=2 * MARGIN {
                    let (before, after) = marks.split_at((offset + side * MARGIN - MARGIN) % side * stride);
                    let (first, second) = spread.split_at_mut(after.len());
                    for (spread, marks) in [(first, after), (second, before)] {
                        izip!(spread, marks).for_each(|(spread, mark)| *spread |= mark);
                    }
                }
            });
            spread
        };
        [1, side, side * side].into_iter().fold(cells.map(is_outside).collect(), spread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::{Grid, Values};

    #[test]
    fn a_cell_is_marked_if_it_is_close_to_one_that_is_too_dense_empty_or_fast() {
        let grid = Grid::new(12, 1.0);
        let cosmology = &Cosmology::default();
        let [mut density, mut dispersion] = [1.0, 1.0].map(|value| vec![value; grid.cells()]);
        let snapshot = |density: &[f32], dispersion: &[f32]| {
            Snapshot::new(grid, 0.1, &Field::MOMENTS, [density, dispersion].map(|values| Values::F32(values.into())))
        };
        let uniform = snapshot(&density, &dispersion);
        let range = InputRange {
            max_dispersion: 1.5 * radians_per_speed(&uniform, cosmology),
            ..InputRange::of(&uniform, cosmology)
        };
        let outside = [[0, 11, 5], [6, 6, 0], [11, 3, 9]];
        density[grid.cell(outside[0])] = 1.1;
        density[grid.cell(outside[1])] = 0.9;
        dispersion[grid.cell(outside[2])] = 2.0;
        for (cell, mark) in range.marks(&snapshot(&density, &dispersion), cosmology).into_iter().enumerate() {
            let is_close =
                |other: &[usize; 3]| izip!(grid.node(cell), other).all(|(a, &b)| !(3..=9).contains(&a.abs_diff(b)));
            assert_eq!(mark, outside.iter().any(is_close), "{:?}", grid.node(cell));
        }
    }

    #[test]
    fn no_single_run_sets_the_range() {
        let run = |peak: f32| InputRange { min_density: peak.recip(), max_density: peak, max_dispersion: 2.0 * peak };
        assert_eq!(InputRange::shared_by(&[5.0, 900.0, 40.0, 30.0, 8.0].map(run)), run(30.0));
        assert_eq!(InputRange::shared_by(&[5.0, 900.0].map(run)), run(5.0));
    }
}

//! Scores a model for refine beside what can be had in the same time with no training.

use std::time::Instant;

use super::rows::ScoredSnapshot;
use crate::analysis::Scorer;
use crate::dataset::SnapshotReader;
use crate::error::Result;
use crate::field::{Field, Grid, Nyquist, Snapshot, resample, squared_moduli, trilinear};
use crate::model::{EvaluationRows, Model, cheap_run};
use crate::solver::SolverKind;

/// Scores each method against the `stored` snapshot. Their seconds are those of the whole way from the seed.
///
/// | method | estimate |
/// |---|---|
/// | `input` | the cheap run itself |
/// | `filtered` | the cheap run, with the linear filter that fits this very snapshot best |
/// | `solver` | the wave solver, on twice the cheap run's side, whether or not that resolves it |
pub(crate) fn score_refined(
    model: &Model,
    reader: &SnapshotReader,
    scored: &ScoredSnapshot,
    stored: Snapshot,
) -> Result<EvaluationRows> {
    let run = scored.run;
    let a = stored.time;
    let cheap_side = model.cheap_grid(&run.case).side;
    let truth = model.refined_truth(stored, &run.case);
    let grid = truth.grid;
    let scorer = Scorer::new(truth.real(Field::DENSITY), grid);
    let mut rows = scored.truth_rows(truth.real(Field::DENSITY));
    let mut add = |method, density: &[f32], seconds| rows.extend(scored.rows(&scorer, method, density, Some(seconds)));

    let began = Instant::now();
    let cheap = cheap_run(reader, run, cheap_side, a)?.snapshot;
    let cheap_seconds = began.elapsed().as_secs_f64();
    let refined = model.refine(&cheap, run, 0, &|_| Ok(()))?;
    add("model", refined.real(Field::DENSITY), began.elapsed().as_secs_f64());

    let position = |node| (node * cheap_side) as f64 / grid.side as f64;
    let input = trilinear(cheap.real(Field::DENSITY), cheap_side, grid.side, position);
    add("input", &input, cheap_seconds);
    add("filtered", &scorer.best_filtered(&input), cheap_seconds);

    // With a factor of 2, twice the cheap run's side would be the truth itself.
    let side = Grid::next_valid_side((2 * cheap_side).min(3 * run.case.grid().side / 4).max(cheap_side));
    let began = Instant::now();
    let wave = reader.simulate_with(run, SolverKind::Wave, side, a)?.snapshot;
    let seconds = began.elapsed().as_secs_f64();
    let density = match side < grid.side {
        true => squared_moduli(&resample(wave.psi(), side, grid.side, Nyquist::Keep)),
        false => model.refined_truth(wave, &run.case).real(Field::DENSITY).into(),
    };
    add("solver", &density, seconds);
    Ok(rows)
}

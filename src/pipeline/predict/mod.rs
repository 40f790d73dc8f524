//! `psistream predict` into a folder: predicts every snapshot of a dataset, and commits the predictions as runs.

mod cases;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Instant;

use itertools::Itertools;

use super::monitor::{Monitor, StageProgress};
use super::threads::on_pool;
use crate::analysis::{Diagnostics, HaloSettings, LinearPower, Resolution, measure_wave};
use crate::config::check_disk;
use crate::dataset::{Additions, Dataset, RunOutcome, RunWriter, SnapshotReader};
use crate::error::{Error, Result};
use crate::field::{Device, Snapshot};
use crate::model::{Model, PredictOptions, Predictor, Split, Task};
use crate::simulation::{Case, MeasuredSnapshot, Run, SolverProgress};
use cases::{check_same_source, chosen_runs, predicted_cases};

/// What to predict of a dataset.
#[derive(Clone, Debug, Default)]
pub struct PredictDatasetOptions {
    /// The one run to predict, in place of all.
    pub run_id: Option<String>,
    /// The names of the cases to predict. If there are none, all are.
    pub cases: Vec<String>,
    /// Allows inputs that are outside the training set, or unresolved.
    pub extrapolate: bool,
    /// The seed of a generative model's draw. Left out, it is 0.
    pub draw: Option<u64>,
    /// Shows the progress, and stops the call.
    pub monitor: Monitor,
}

/// What a folder holds of a dataset's predictions, including those that earlier calls made.
#[derive(Clone, Debug)]
pub struct DatasetPrediction {
    /// The folder.
    pub folder: PathBuf,
    /// The number of runs.
    pub runs: usize,
    /// The number of snapshots.
    pub snapshots: usize,
    /// The number of halos, which counts a halo once for each snapshot.
    pub halos: usize,
    /// The number of the source's times that it has not resolved, or that lie outside the model's scale factors.
    pub left_out: usize,
    /// The first and the last scale factor that the model takes without extrapolating.
    pub scale_factors: [f64; 2],
    /// For refine, the largest share of a snapshot's mass that is marked as out of range.
    pub max_out_of_range_share: Option<f64>,
}

/// Predicts the runs of `source` into `output`, and resumes from whatever that holds already.
pub(crate) fn predict_dataset(
    predictor: &Predictor,
    source: Dataset,
    output: &Dataset,
    PredictDatasetOptions { run_id, cases, extrapolate, draw, monitor }: &PredictDatasetOptions,
) -> Result<DatasetPrediction> {
    let no_model = || {
        Error::input(
            "only a trained model predicts a whole dataset",
            "give the model's folder first and then the dataset's, or an .npz for --out",
        )
    };
    let model = predictor.model.as_ref().ok_or_else(no_model)?;
    let source_manifest = source.manifest_with_runs()?;
    let runs = chosen_runs(&source, &source_manifest.runs(), run_id.as_deref(), cases)?;
    let outcomes = source.finished_outcomes(&runs)?;
    let reader = SnapshotReader { dataset: source, device: Device::Cpu, stop: monitor.stop.clone() };
    let options = PredictOptions { extrapolate: *extrapolate, draw: *draw, ..PredictOptions::default() };
    let job = PredictionJob { predictor, model, reader, output, options, monitor };

    let manifest = predicted_cases(predictor, model, &job.options, &runs)?;
    // A folder that cannot take these runs is refused before anything is written.
    check_same_source(output, &source_manifest)?;
    let planned = output.manifest_with(&manifest)?.runs_of(&manifest);
    check_disk(&planned.select(output.outcomes(&planned)?.iter().positions(Option::is_none)), output)?;
    let additions = Additions { manifest: &manifest, inputs: &BTreeMap::new(), record: None };
    let predicted = output.create_or_extend(&additions, &|| monitor.is_stopping())?.runs_of(&manifest);

    let sources: HashMap<_, _> = runs.keys().map(|key| &key.id).zip(0..).collect();
    let stage = monitor.add(StageProgress::new(
        "predict",
        "snapshots",
        0,
        predicted.iter().map(|run| run.case.times.len()).sum(),
    ));
    let mut rows = Vec::new();
    output.commit_after(predicted.iter().try_for_each(|run| {
        let source = sources[&run.id];
        on_pool(|| job.finish_run(&run, &runs.get(source), outcomes[source], &stage))?;
        output.snapshots(&run).map(|found| rows.extend(found))
    }))?;
    let split = Split::new(&model.card.train);
    Ok(DatasetPrediction {
        folder: output.root.path().into(),
        runs: predicted.len(),
        snapshots: rows.len(),
        halos: rows.iter().filter_map(|row| row.halos).sum::<i64>() as usize,
        left_out: runs.iter().map(|run| run.case.times.len() - split.first_target(&run.case)).sum::<usize>()
            - rows.len(),
        scale_factors: model.scale_factors(),
        max_out_of_range_share: rows.iter().filter_map(|row| row.out_of_range_share).reduce(f64::max),
    })
}

struct PredictionJob<'a> {
    predictor: &'a Predictor,
    model: &'a Model,
    /// Reads the source.
    reader: SnapshotReader,
    output: &'a Dataset,
    options: PredictOptions,
    monitor: &'a Monitor,
}

impl PredictionJob<'_> {
    /// The last scale factor at which the `source` has an input for the model.
    fn last_input(&self, source: &Run, outcome: RunOutcome) -> f64 {
        let extrapolate = self.options.extrapolate;
        match self.model.card.train.task {
            Task::Refine => f64::INFINITY,
            Task::Evolution if extrapolate || outcome.resolved_until > 0.0 => f64::INFINITY,
            Task::Evolution => 0.0,
            Task::SuperResolution => {
                let count = if extrapolate { outcome.snapshots } else { outcome.resolved_snapshots(&source.case) };
                source.case.times[..count].last().copied().unwrap_or(0.0)
            }
        }
    }

    fn finish_run(&self, run: &Run, source: &Run, outcome: RunOutcome, stage: &StageProgress) -> Result<()> {
        let _span = tracing::info_span!("run", id = run.id).entered();
        let mut writer = RunWriter::claim_or_fail(self.output, run)?;
        let times = &run.case.times;
        let last_input = self.last_input(source, outcome);
        let missing =
            writer.snapshots_to_make().unwrap_or_default().into_iter().filter(|&index| times[index] <= last_input);
        let missing = missing.collect_vec();
        stage.skip(times.len() - missing.len());
        let linear_power = if missing.is_empty() { None } else { self.linear_power(run, source)? };
        let mut progress = writer.progress();
        for index in missing {
            let began = Instant::now();
            let a = times[index];
            let shown = Cell::new(0.0);
            let on_tile = |share| {
                stage.advance_within(shown.replace(share), share);
                self.monitor.check_not_stopping()
            };
            let predicted = on_tile(0.0)
                .and_then(|()| self.predictor.predict_run(&self.reader, source, a, &self.options, &on_tile));
            let (snapshot, diagnostics) = match predicted {
                Ok((snapshot, _)) => self.measure(snapshot, &run.case),
                Err(error) => return writer.commit().and(Err(error)),
            };
            let halos = Some(run.case.halo_finder(HaloSettings::default(), true).find(&snapshot));
            let linear_power = linear_power.as_ref().map_or_else(Vec::new, |linear| linear.at(a));
            progress = SolverProgress {
                seconds: progress.seconds + began.elapsed().as_secs_f64(),
                resolved_until: a,
                ..progress
            };
            writer.write_snapshot(&MeasuredSnapshot { index, snapshot, diagnostics, linear_power, halos, progress })?;
            // A slow snapshot is committed at once, and quick ones a few at a time.
            if writer.queue_due().is_some_and(|due| due <= began) || began.elapsed().as_secs() > 0 {
                writer.commit()?;
            }
            stage.advance_within(shown.get(), 1.0);
        }
        let resolved_until = times.iter().copied().rfind(|&a| a <= last_input).unwrap_or(0.0);
        writer
            .finish(Some(SolverProgress { resolved_until, unresolved: run.case.end() > last_input, ..progress }))
            .map(drop)
    }

    /// Linear theory, as the source has it. Its spectrum is not tabulated for a finer grid.
    fn linear_power(&self, run: &Run, source: &Run) -> Result<Option<LinearPower>> {
        let grid = run.case.grid();
        if !source.case.is_drawn_from_spectrum() || grid.side > source.case.grid().side {
            return Ok(None);
        }
        let on_grid = source.with_solver(source.case.settings.simulation.solver, grid.side, run.case.end());
        Ok(on_grid.case.linear_power(&self.reader.dataset.initial_conditions(&source.case)?))
    }

    fn measure(&self, snapshot: Snapshot, case: &Case) -> (Snapshot, Diagnostics) {
        let cosmology = &case.settings.cosmology;
        if self.model.card.train.task == Task::Refine {
            let diagnostics = self.model.measure_refined(&snapshot, cosmology);
            return (snapshot, diagnostics);
        }
        let resolution = Resolution::measure(snapshot.psi(), snapshot.grid);
        let diagnostics =
            measure_wave(snapshot.psi().into(), snapshot.grid, snapshot.time, cosmology, resolution, None).1;
        (snapshot, diagnostics)
    }
}

//! `psistream predict` into a folder: predicts every snapshot of a dataset, and commits the predictions as runs.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Instant;

use itertools::Itertools;

use super::monitor::{Monitor, StageProgress};
use super::threads::on_pool;
use crate::analysis::{Diagnostics, HaloSettings, LinearPower, Resolution, measure_wave};
use crate::config::check_disk;
use crate::dataset::{Additions, CaseRuns, Dataset, Manifest, RunOutcome, RunWriter, SnapshotReader};
use crate::error::{Error, Result};
use crate::field::{Device, Field, Grid, Snapshot};
use crate::model::{Architecture, Model, PredictOptions, Predictor, Split, Task};
use crate::simulation::{Case, CaseSettings, MeasuredSnapshot, Prediction, Run, RunKey, SolverProgress, find_run};
use crate::solver::SimulationSettings;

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
    let no_model =
        || Error::input("only a trained model predicts a whole dataset", "give a model, or an .npz for --out");
    let model = predictor.model.as_ref().ok_or_else(no_model)?;
    let source_manifest = source.manifest()?;
    let runs = chosen_runs(&source, source_manifest.runs(), run_id.as_deref(), cases)?;
    let outcomes = source.finished_outcomes(&runs)?;
    let reader = SnapshotReader { dataset: source, device: Device::Cpu, stop: monitor.stop.clone() };
    let options = PredictOptions { extrapolate: *extrapolate, draw: *draw, ..PredictOptions::default() };
    let job = PredictionJob { predictor, model, reader, output, options, monitor };

    let manifest = job.predicted_cases(&runs)?;
    // A folder that cannot take these runs is refused before anything is written.
    check_same_source(output, &source_manifest)?;
    let planned = output.manifest_with(&manifest)?.runs_of(&manifest);
    let unfinished = planned.iter().zip(output.outcomes(&planned)?).filter(|(_, outcome)| outcome.is_none());
    check_disk(&unfinished.map(|(run, _)| run.clone()).collect_vec(), output)?;
    let additions = Additions { manifest: &manifest, inputs: &BTreeMap::new(), record: None };
    let predicted = output.create_or_extend(&additions, &|| monitor.is_stopping())?.runs_of(&manifest);

    let sources: HashMap<_, _> = runs.iter().zip(outcomes).map(|(run, outcome)| (&run.id, (run, outcome))).collect();
    let stage = monitor.add(StageProgress::new(
        "predict",
        "snapshots",
        0,
        predicted.iter().map(|run| run.case.times.len()).sum(),
    ));
    let mut rows = Vec::new();
    for run in &predicted {
        let (source, outcome) = sources[&run.id];
        on_pool(|| job.finish_run(run, source, outcome, &stage))?;
        rows.extend(output.snapshots(run)?);
    }
    let split = Split::new(&model.card.train);
    Ok(DatasetPrediction {
        folder: output.root.path().into(),
        runs: predicted.len(),
        snapshots: rows.len(),
        halos: rows.iter().filter_map(|row| row.halos).sum::<i64>() as usize,
        left_out: runs.iter().map(|run| run.case.times.len() - split.first_target(&run.case)).sum::<usize>()
            - rows.len(),
        max_out_of_range_share: rows.iter().filter_map(|row| row.out_of_range_share).reduce(f64::max),
    })
}

fn chosen_runs(source: &Dataset, mut runs: Vec<Run>, run_id: Option<&str>, cases: &[String]) -> Result<Vec<Run>> {
    if runs.is_empty() {
        return Err(Error::input(format!("{} has no runs of its own", source.root), "give the folder of a dataset"));
    }
    if let Some(name) = cases.iter().find(|&name| runs.iter().all(|run| run.case.name != *name)) {
        return Err(Error::input(
            format!("{} has no case {name:?}", source.root),
            "give a `case_name` of its runs table",
        ));
    }
    runs.retain(|run| cases.is_empty() || cases.contains(&run.case.name));
    Ok(match run_id {
        Some(id) => vec![find_run(&runs, id, &source.root)?.clone()],
        None => runs,
    })
}

/// A hash of the settings of a source's case. It leaves out the times, since later ones may be added.
fn source_hash(case: &Case) -> String {
    let mut physics = case.physics();
    physics.remove("simulation.scale_factors");
    crate::hash::sha256(serde_json::json!(physics).to_string().as_bytes())
}

/// Refuses an `output` that holds any runs but predictions of the dataset with this manifest.
fn check_same_source(output: &Dataset, source: &Manifest) -> Result<()> {
    let hashes: HashMap<_, _> = source.cases.iter().map(|entry| (&entry.case.name, source_hash(&entry.case))).collect();
    let existing = if output.has_manifest() { output.manifest()?.cases } else { Vec::new() };
    let mismatch = |CaseRuns { case, .. }: &CaseRuns| match case.settings.prediction {
        None => Some("runs that are no predictions"),
        Some(_) => (hashes.get(&case.name) != case.input_sha256.as_ref()).then_some("predictions of another dataset"),
    };
    existing.iter().find_map(mismatch).map_or(Ok(()), |held| {
        Err(Error::input(
            format!("{} holds {held}", output.root),
            "give another folder with `--out`; nothing was changed",
        ))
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
    /// The manifest of the predictions for `runs`. A case with no time that the model takes is left out, unless all
    /// are.
    fn predicted_cases(&self, runs: &[Run]) -> Result<Manifest> {
        let mut cases = Vec::new();
        let mut refusal = Error::input("the dataset has no time after its start", "give one with later snapshots");
        for (name, members) in
            runs.iter().into_group_map_by(|run| &run.case.name).into_iter().sorted_by_key(|case| case.0)
        {
            let source = &members[0].case;
            let in_case = |error| match error {
                Error::Input { problem, fix } if !name.is_empty() => {
                    Error::input(format!("in the case {name}, {problem}"), fix)
                }
                other => other,
            };
            self.predictor.check_reads(source).map_err(in_case)?;
            let grid = self.predictor.grid_for(source, &self.options).map_err(in_case)?;
            let mut times = source.times[Split::new(&self.model.card.train).first_target(source)..].to_vec();
            if !self.options.extrapolate {
                times.retain(|&a| self.model.check_scale_factor(a).map_err(|error| refusal = in_case(error)).is_ok());
            }
            cases.extend((!times.is_empty()).then(|| self.predicted_case(&members, grid, times)));
        }
        if cases.is_empty() { Err(refusal) } else { Ok(Manifest::new(cases)) }
    }

    /// The case that holds the predictions for the `runs` of one case of the source.
    fn predicted_case(&self, runs: &[&Run], grid: Grid, times: Vec<f64>) -> CaseRuns {
        let source = &runs[0].case;
        let card = &self.model.card;
        let simulation = SimulationSettings::new(grid.box_size, grid.side, times.clone());
        let mut settings = CaseSettings::new(source.settings.cosmology, simulation, None);
        if card.train.task == Task::Refine {
            settings.store.fields = Field::REFINED.into();
        }
        settings.prediction = Some(Prediction {
            weights_sha256: self.model.weights_sha256.clone(),
            task: card.train.task.name().into(),
            draw: (card.train.network == Architecture::Generative).then(|| self.options.draw.unwrap_or(0)),
            extrapolate: self.options.extrapolate,
        });
        let free = ["simulation.scale_factors", "simulation.grid", "input"].map(String::from);
        let case = Case {
            name: source.name.clone(),
            swept: source.swept.iter().cloned().chain(free).collect(),
            sigma8: source.sigma8,
            input_sha256: Some(source_hash(source)),
            ..Case::new(settings, times)
        };
        let key =
            |run: &&Run| RunKey { seed: run.realization.seed, id: run.id.clone(), inverted: run.realization.inverted };
        CaseRuns { case: case.with_id(), runs: runs.iter().map(key).collect() }
    }

    /// The last scale factor at which the `source` has an input for the model.
    fn last_input(&self, source: &Run, outcome: RunOutcome) -> f64 {
        let extrapolate = self.options.extrapolate;
        match self.model.card.train.task {
            Task::Refine => f64::INFINITY,
            Task::Evolution if extrapolate || outcome.resolved_until > 0.0 => f64::INFINITY,
            Task::Evolution => 0.0,
            Task::SuperResolution => {
                let count = if extrapolate { outcome.snapshots } else { outcome.resolved_snapshots(source) };
                source.case.times[..count].last().copied().unwrap_or(0.0)
            }
        }
    }

    fn finish_run(&self, run: &Run, source: &Run, outcome: RunOutcome, stage: &StageProgress) -> Result<()> {
        let _span = tracing::info_span!("run", id = run.id).entered();
        let busy = || Error::Failed(format!("another process is writing {}", run.id));
        let mut writer = RunWriter::claim(self.output, run)?.ok_or_else(busy)?;
        let times = &run.case.times;
        let last_input = self.last_input(source, outcome);
        let missing =
            writer.snapshots_to_make().unwrap_or_default().into_iter().filter(|&index| times[index] <= last_input);
        let missing = missing.collect_vec();
        stage.skip(times.len() - missing.len());
        let linear_power = self.linear_power(run, source)?;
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
            if writer.commit_due().is_some_and(|due| due <= began) || began.elapsed().as_secs() > 0 {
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

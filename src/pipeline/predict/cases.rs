//! Decides what is predicted of a dataset, and whether a folder can take it.

use std::collections::HashMap;

use itertools::Itertools;

use crate::dataset::{CaseRuns, Dataset, Manifest};
use crate::error::{Error, Result};
use crate::field::{Field, Grid};
use crate::model::{Architecture, Model, PredictOptions, Predictor, Split, Task};
use crate::simulation::{Case, CaseSettings, Prediction, RunList};
use crate::solver::SimulationSettings;

pub(super) fn chosen_runs(source: &Dataset, runs: &RunList, run_id: Option<&str>, cases: &[String]) -> Result<RunList> {
    if let Some(name) = cases.iter().find(|&name| runs.cases().all(|case| case.name != *name)) {
        return Err(Error::input(
            format!("{} has no case {name:?}", source.root),
            "give a `case_name` of its runs table",
        ));
    }
    let runs = runs.filter(|case, _| cases.is_empty() || cases.contains(&case.name));
    Ok(match run_id {
        Some(id) => runs.select([runs.position(id, &source.root)?]),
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
pub(super) fn check_same_source(output: &Dataset, source: &Manifest) -> Result<()> {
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

/// The manifest of the predictions for `runs`. A case with no time that the model takes is left out, unless all
/// are.
pub(super) fn predicted_cases(
    predictor: &Predictor,
    model: &Model,
    options: &PredictOptions,
    runs: &RunList,
) -> Result<Manifest> {
    let mut cases = Vec::new();
    let mut refusal = Error::input("the dataset has no time after its start", "give one with later snapshots");
    for (source, positions) in runs.by_case().into_iter().sorted_by_key(|(case, _)| &case.name) {
        let name = &source.name;
        let members = runs.select(positions);
        let in_case = |error| match error {
            Error::Input { problem, fix } if !name.is_empty() => {
                Error::input(format!("in the case {name}, {problem}"), fix)
            }
            other => other,
        };
        let grids = members.distinct_cases().map(|case| predictor.grid_for(&case, options));
        let grids: Vec<_> = grids.try_collect().map_err(in_case)?;
        if !grids.iter().map(|grid| grid.side).all_equal() {
            let problem = "the runs' boxes give their predictions different grids, and a case has one";
            return Err(in_case(Error::input(problem, "predict each with `--run`, into a folder of its own")));
        }
        let grid = grids[0];
        let mut times = source.times[Split::new(&model.card.train).first_target(source)..].to_vec();
        if !options.extrapolate {
            times.retain(|&a| model.check_scale_factor(a).map_err(|error| refusal = in_case(error)).is_ok());
        }
        cases.extend((!times.is_empty()).then(|| predicted_case(model, options, &members, grid, times)));
    }
    if cases.is_empty() { Err(refusal) } else { Ok(Manifest::new(cases)) }
}

/// The case that holds the predictions for the `runs` of one case of the source.
fn predicted_case(model: &Model, options: &PredictOptions, runs: &RunList, grid: Grid, times: Vec<f64>) -> CaseRuns {
    let source = runs.case(0);
    let card = &model.card;
    let is_generative = card.train.network == Architecture::Generative;
    let simulation = SimulationSettings::new(grid.box_size, grid.side, times.clone());
    let mut settings = CaseSettings::new(source.settings.cosmology, simulation, None);
    if card.train.task == Task::Refine {
        settings.store.fields = Field::REFINED.into();
    }
    settings.prediction = Some(Prediction {
        weights_sha256: model.weights_sha256.clone(),
        task: card.train.task.name().into(),
        draw: is_generative.then(|| options.draw.unwrap_or(0)),
        draw_factor: is_generative.then_some(card.train.factor),
        extrapolate: options.extrapolate,
    });
    let free = ["simulation.scale_factors", "simulation.grid", "input"].map(String::from);
    let case = Case {
        name: source.name.clone(),
        swept: source.swept.iter().cloned().chain(free).collect(),
        sigma8: source.sigma8,
        design: source.design.clone(),
        input_sha256: Some(source_hash(source)),
        ..Case::new(settings, times)
    };
    let case = if source.is_drawn_from_spectrum() { case.with_blocks() } else { case };
    CaseRuns { case: case.with_id(), runs: runs.keys().cloned().collect() }
}

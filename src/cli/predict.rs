//! `psistream predict`: applies a model, or interpolation, to one input or to a dataset, and saves the prediction.

use std::path::Path;
use std::time::Instant;

use super::arguments::PredictArguments;
use super::progress::ProgressDisplay;
use super::{Exit, print, signals, text};
use crate::{Device, Error, InterpolationOptions, Model, PredictDatasetOptions, PredictOptions, Result, Snapshot};

pub(crate) fn run(arguments: PredictArguments, display: &ProgressDisplay) -> Result<Exit> {
    let PredictArguments { input, out, a, z, set, case, .. } = &arguments;
    let is_numpy = |path: &Path| path.extension().is_some_and(|extension| extension == "npz" || extension == "npy");
    let is_one_snapshot = is_numpy(out) || is_numpy(input);
    let has_flags_for_one = a.is_some() || z.is_some() || !set.is_empty();
    match is_one_snapshot {
        true if case.is_empty() => into_file(arguments),
        true => Err(Error::input("`--case` is for a whole dataset", "give a dataset, and a folder for `--out`")),
        false if has_flags_for_one => {
            Err(Error::input("`--a`, `--z` and `--set` are for one snapshot", "give `--out` a name that ends in .npz"))
        }
        false => into_dataset(arguments, display),
    }
}

fn warning(model: &Model) -> String {
    model.baseline_warning().map_or(String::new(), |sentence| format!("{sentence}\n"))
}

fn into_dataset(arguments: PredictArguments, display: &ProgressDisplay) -> Result<Exit> {
    let began = Instant::now();
    let model = model(&arguments)?;
    let PredictArguments { input, run, case, extrapolate, draw, out, .. } = arguments;
    let options =
        PredictDatasetOptions { run_id: run, cases: case, extrapolate, draw, monitor: signals::stopping_monitor()? };
    let prediction = display.show(&options.monitor, || model.predict_dataset(&input, &out, &options))?;
    print(text::prediction(&prediction, began.elapsed()) + &warning(&model))
}

fn into_file(arguments: PredictArguments) -> Result<Exit> {
    Snapshot::check_npz_path(&arguments.out)?;
    let model = model(&arguments)?;
    let PredictArguments { input, run, a, z, set, extrapolate, draw, out, .. } = arguments;
    let options =
        PredictOptions { a: a.or(z.map(|z| 1.0 / (1.0 + z))), labels: set.into_iter().collect(), extrapolate, draw };
    let prediction = model.predict_path(input, run.as_deref(), &options)?;
    prediction.save_npz(&out)?;
    let method = if model.is_trained() { "the model" } else { "the untrained prior, since there is no model" };
    let warning = warning(&model);
    print(format!(
        "Wrote {}³ at a = {} to {}, from {method}\n{warning}",
        prediction.side(),
        prediction.time(),
        out.display()
    ))
}

/// The folder's model if it has one, and otherwise interpolation.
fn model(&PredictArguments { ref folder, factor, downsample, device, .. }: &PredictArguments) -> Result<Model> {
    match folder {
        Some(folder) if Model::exists_in(folder)? => {
            if factor.is_some() || downsample.is_some() {
                return Err(Error::input("a model fixes its own factor and downsampling", "leave those flags out"));
            }
            Model::load(folder, device)
        }
        _ if device != Device::Cpu => {
            Err(Error::input("there is no model, and interpolation runs on the CPU", "leave out `--device`"))
        }
        _ => Model::interpolation(&InterpolationOptions {
            dataset: folder.as_deref(),
            factor: factor.map(usize::from),
            downsample: downsample.unwrap_or_default(),
        }),
    }
}

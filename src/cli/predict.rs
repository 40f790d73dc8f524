//! `psistream predict`: applies a model, or interpolation, to one input and saves the prediction.

use super::arguments::PredictArguments;
use super::{Exit, print};
use crate::{Device, Error, InterpolationOptions, Model, PredictOptions, Result, Snapshot};

pub(crate) fn run(arguments: PredictArguments) -> Result<Exit> {
    Snapshot::check_npz_path(&arguments.out)?;
    let model = model(&arguments)?;
    let PredictArguments { input, run, a, z, set, extrapolate, out, .. } = arguments;
    let options =
        PredictOptions { a: a.or(z.map(|z| 1.0 / (1.0 + z))), labels: set.into_iter().collect(), extrapolate };
    let prediction = model.predict_path(input, run.as_deref(), &options)?;
    prediction.save_npz(&out)?;
    let method = if model.is_trained() { "the model" } else { "the untrained prior, since there is no model" };
    let warning = model.baseline_warning().map_or(String::new(), |sentence| format!("{sentence}\n"));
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

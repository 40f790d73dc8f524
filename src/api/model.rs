//! Loading a model, predicting with it, and scoring it.

use std::path::Path;

use super::snapshot::Snapshot;
use crate::augment::DownsampleMethod;
use crate::dataset::SnapshotReader;
use crate::error::{Error, Result, check_range};
use crate::evaluate::MeanScores;
use crate::field::Device;
use crate::model::{self, ModelFolder, PredictOptions, PredictionInput, Predictor};
use crate::pipeline::{self, DatasetPrediction, EvaluateOptions, Evaluation, PredictDatasetOptions, on_pool};
use crate::storage::Location;
use crate::{dataset, paths};

/// A trained network, or the untrained interpolation that stands in for super-resolution.
///
/// It refuses an input outside the range that it was trained on, unless [`PredictOptions::extrapolate`] is set.
///
/// ```
/// use psistream::{Dataset, Device, DownsampleMethod, Model, PipelineBuilder, PredictOptions};
///
/// # let folder = tempfile::tempdir()?;
/// # let out = folder.path();
/// let toml = "
///     simulation = { box_mpc_h = 1.0, grid = 32, seeds = { from = 0, count = 5 }, scale_factors = [0.03] }
///     train = { factor = 2, channels = 4, steps = 10 }
/// ";
/// PipelineBuilder::from_toml(toml).build()?.run(out)?;
///
/// let model = Model::load(out, Device::Cpu)?;
/// let truth = Dataset::open(out)?.snapshot("seed-0004", 0.03)?;
/// let coarse = truth.downsample(2, DownsampleMethod::Sample)?;
/// let prediction = model.predict(&coarse, &PredictOptions::default())?;
/// assert_eq!((coarse.side(), prediction.side()), (16, 32));
///
/// // It was not trained to make 64³.
/// assert!(model.predict(&truth, &PredictOptions::default()).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Model {
    predictor: Predictor,
    baseline_warning: Option<String>,
}

/// How [`Model::interpolation`] interpolates.
#[derive(Clone, Debug, Default)]
pub struct InterpolationOptions<'a> {
    /// A dataset that gives the labels which an input lacks, and the fine grid if `factor` does not.
    pub dataset: Option<&'a Path>,
    /// How many times finer a prediction is than its input, from 2 to 64.
    pub factor: Option<usize>,
    /// How the input was made.
    pub downsample: DownsampleMethod,
}

fn find(folder: &Path) -> Result<ModelFolder> {
    paths::check_local(folder)?;
    let location = Location::new(folder);
    if !location.exists() || location.is_file() {
        return Err(Error::input(
            format!("there is no folder {location}"),
            "give a pipeline's output folder, or a model's own",
        ));
    }
    Ok(ModelFolder::find(folder))
}

impl Model {
    /// Loads the model in a pipeline's output folder, or in a model's own folder, and checks its files.
    pub fn load(folder: impl AsRef<Path>, device: Device) -> Result<Self> {
        let folder = find(folder.as_ref())?;
        let model = model::Model::load(&folder, device)?;
        let scores =
            MeanScores::new(&model.card, &Default::default(), &[], &folder.tables(&model.card).held_out_scores()?);
        Ok(Self { baseline_warning: scores.baseline_warning(), predictor: Predictor::trained(model) })
    }

    /// Whether training has at least begun in a folder. It fails if there is no such folder.
    pub fn exists_in(folder: impl AsRef<Path>) -> Result<bool> {
        Ok(find(folder.as_ref())?.exists())
    }

    /// Super-resolution by the `prior` baseline, which needs no training and runs on the CPU.
    pub fn interpolation(&InterpolationOptions { dataset, factor, downsample }: &InterpolationOptions) -> Result<Self> {
        factor.into_iter().try_for_each(|factor| check_range("factor", factor, 2..=64, "give a factor such as 4"))?;
        dataset.into_iter().try_for_each(paths::check_local)?;
        let manifest = dataset.map(|path| dataset::Dataset::new(Location::new(path)).manifest()).transpose()?;
        let cases = manifest
            .into_iter()
            .flat_map(|manifest| manifest.cases)
            .flat_map(|entry| entry.case.corners().collect::<Vec<_>>())
            .collect();
        Ok(Self { predictor: Predictor::untrained(cases, factor, downsample), baseline_warning: None })
    }

    /// Scores the model in `folder` and the baselines on every snapshot that it has not seen. The scores are
    /// saved in that folder's tables, if it can be written.
    pub fn evaluate(folder: impl AsRef<Path>, options: &EvaluateOptions) -> Result<Evaluation> {
        options.dataset.iter().try_for_each(paths::check_local)?;
        pipeline::evaluate(&find(folder.as_ref())?, options)
    }

    /// False for an [interpolation](Self::interpolation).
    pub fn is_trained(&self) -> bool {
        self.predictor.model.is_some()
    }

    /// A sentence that says so, if the model scored worse than a baseline that needs no training.
    pub fn baseline_warning(&self) -> Option<&str> {
        self.baseline_warning.as_deref()
    }

    /// Maps a coarse snapshot to a fine one or, for evolution, initial conditions to a later snapshot.
    pub fn predict(&self, input: &Snapshot, options: &PredictOptions) -> Result<Snapshot> {
        self.predict_from(options, || self.predictor.reader(options).read_snapshot(&input.fields, &input.labels))
    }

    /// Predicts from an `.npz` or `.npy` file, or from the run `run_id` of the dataset at `path`.
    ///
    /// A dataset's snapshot is downsampled first, if it is on the grid of the prediction. Refine takes only a dataset.
    pub fn predict_path(
        &self,
        path: impl AsRef<Path>,
        run_id: Option<&str>,
        options: &PredictOptions,
    ) -> Result<Snapshot> {
        let path = path.as_ref();
        paths::check_local(path)?;
        let location = Location::new(path);
        if !location.exists() || location.is_file() {
            if run_id.is_some() {
                return Err(Error::input(format!("{location} is not a dataset"), "leave out `--run`"));
            }
            return self.predict_from(options, || self.predictor.reader(options).read_file(path));
        }
        let (Some(run_id), Some(a), true) = (run_id, options.a, options.labels.is_empty()) else {
            let fix = "give `--run` and `--a`, and no `--set`; or give a folder for `--out`, to predict every snapshot";
            return Err(Error::input("the input is a dataset", fix));
        };
        let reader =
            SnapshotReader { dataset: dataset::Dataset::new(location), device: Device::Cpu, stop: Default::default() };
        let run = reader.dataset.run(run_id)?;
        self.predictor.grid_for(&run.case, options)?;
        let (fields, labels) = on_pool(|| self.predictor.predict_run(&reader, &run, a, options, &|_| Ok(())))?;
        Ok(Snapshot { fields, labels })
    }

    /// Predicts every snapshot of the dataset at `path`, into a dataset in `out` that has spectra and halos. A call
    /// that was stopped is resumed by the same call.
    pub fn predict_dataset(
        &self,
        path: impl AsRef<Path>,
        out: impl AsRef<Path>,
        options: &PredictDatasetOptions,
    ) -> Result<DatasetPrediction> {
        let [source, output] = [path.as_ref(), out.as_ref()]
            .map(|path| paths::check_local(path).map(|()| dataset::Dataset::new(Location::new(path))));
        pipeline::predict_dataset(&self.predictor, source?, &output?, options)
    }

    fn predict_from(
        &self,
        options: &PredictOptions,
        read: impl FnOnce() -> Result<PredictionInput> + Send,
    ) -> Result<Snapshot> {
        let (fields, labels) = on_pool(|| self.predictor.predict(read()?, options))?;
        Ok(Snapshot { fields, labels })
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Model").field("is_trained", &self.is_trained()).finish_non_exhaustive()
    }
}

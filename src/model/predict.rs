//! Makes predictions for a user. A network accepts any input, so the input is checked first.

use super::consistency::{Mismatch, apparent_scale_factor, potential_mismatch, rebuilt_psi};
use super::input::{InputReader, PredictOptions, PredictionInput};
use super::interpolation::Interpolation;
use super::network::PredictionRequest;
use super::refine::cheap_run;
use super::settings::{Architecture, Task, TrainSettings};
use super::trained::Model;
use crate::analysis::{MAX_GRID_ERROR, Resolution};
use crate::augment::{DownsampleMethod, Downsampling};
use crate::cosmology::Cosmology;
use crate::dataset::SnapshotReader;
use crate::error::{Error, Result, check_range};
use crate::exchange::Labels;
use crate::field::{Device, Field, Grid, Snapshot};
use crate::simulation::{Case, CaseSettings, Run};

/// The largest ratio between the scale factor that the flow of the initial conditions implies and the model's starting
/// one.
const START_TOLERANCE: f64 = 1.2;
const EXTRAPOLATE_HINT: &str = "--extrapolate goes on regardless";

/// Predicts with a trained model or, without one, with the untrained interpolation that the envelope network starts
/// from.
pub(crate) struct Predictor {
    pub model: Option<Model>,
    train: TrainSettings,
    /// The cases from which an input's missing labels are taken.
    cases: Vec<Case>,
    /// How many times finer a prediction is than its input. Without it, the cases' grid decides.
    factor: Option<usize>,
}

impl Predictor {
    pub(crate) fn trained(model: Model) -> Self {
        let train = model.card.train.clone();
        let factor = Some(if train.task == Task::Evolution { 1 } else { train.factor });
        Self { train, cases: model.card.trained_cases(), factor, model: Some(model) }
    }

    pub(crate) fn untrained(cases: Vec<Case>, factor: Option<usize>, downsample: DownsampleMethod) -> Self {
        let defaults = TrainSettings::default();
        let train = TrainSettings { factor: factor.unwrap_or(defaults.factor), downsample, ..defaults };
        Self { model: None, train, cases, factor }
    }

    pub(crate) fn reader<'a>(&'a self, options: &'a PredictOptions) -> InputReader<'a> {
        InputReader { train: &self.train, cases: &self.cases, options }
    }

    pub(crate) fn predict(&self, mut input: PredictionInput, options: &PredictOptions) -> Result<(Snapshot, Labels)> {
        self.check_draw(options)?;
        if input.labels.is_unresolved && !options.extrapolate {
            let problem = format!("in {}, the run had become unresolved by this snapshot", input.origin);
            return Err(Error::input(
                problem,
                format!("give an earlier snapshot, or one from a finer grid; {EXTRAPOLATE_HINT}"),
            ));
        }
        let Snapshot { grid: input_grid, time: input_a, .. } = input.snapshot;
        let a = options.a.unwrap_or(input_a);
        check_range("--a", a, input_a * (1.0 - 1e-4)..=1.0, "give a scale factor, no earlier than the input's")?;
        let grid = input_grid.with_side(input_grid.side * self.factor_for(input_grid.side)?);
        self.check_grid(grid, &input.cosmology, input_a, options)?;
        if let Some(model) = self.model.as_ref().filter(|_| !options.extrapolate) {
            model.check_scale_factor(a)?;
            self.check_is_start(&input)?;
        }
        let downsampling = Downsampling { method: self.train.downsample, fine: grid.side, coarse: input_grid.side };
        if let (Task::SuperResolution, Some(mass)) = (self.train.task, input.user_mass) {
            input.snapshot = with_coarse_mass(&input, mass, downsampling, options.extrapolate)?;
        }
        let PredictionInput { snapshot: source, cosmology, labels, .. } = &input;
        let prediction = match &self.model {
            Some(model) => model.predict(PredictionRequest { source, a, grid, cosmology }),
            None => Interpolation::Prior.interpolate(source, downsampling, cosmology),
        };
        let is_finite = prediction.psi().iter().all(|psi| psi.is_finite())
            && prediction.potential().iter().all(|value| value.is_finite());
        if !is_finite {
            return Err(Error::failed("the answer is not finite: the input is too far from the training set"));
        }
        Ok((prediction, Labels::of(a, grid.box_size, cosmology).predicted_from(labels)))
    }

    /// The grid of the predictions for the runs of `case`. It refuses a case that cannot be an input.
    pub(crate) fn grid_for(&self, case: &Case, options: &PredictOptions) -> Result<Grid> {
        self.check_draw(options)?;
        self.check_reads(case)?;
        let grid = case.grid();
        let Some(model) = self.model.as_ref().filter(|_| self.train.task == Task::Refine) else {
            let downsamples = self.reader(options).downsamples(grid.side);
            let grid = if downsamples { grid } else { grid.with_side(grid.side * self.factor_for(grid.side)?) };
            return self.check_grid(grid, &case.cosmology(), case.start(), options).map(|()| grid);
        };
        check_can_be_refined(case)?;
        if !options.extrapolate {
            model.check_refines(case)?;
        }
        let grid = model.refined_grid(case);
        model.check_fits_device(grid.side).map(|()| grid)
    }

    fn check_draw(&self, options: &PredictOptions) -> Result<()> {
        if options.draw.is_some() && self.train.network != Architecture::Generative {
            return Err(Error::input("only a generative model makes draws", "leave out `--draw`"));
        }
        Ok(())
    }

    /// Refuses a case whose stored snapshots the model needs, and that lacks them.
    fn check_reads(&self, case: &Case) -> Result<()> {
        let store = &case.settings.store;
        let (problem, fix) = match self.train.task {
            _ if case.settings.prediction.is_some() => ("are a model's predictions", "give simulated runs"),
            Task::Refine if case.solver().has_wave_effects() => return Ok(()),
            Task::Evolution
                if case.settings.initial.is_some() && !case.stores_start() && case.settings.zoom.is_none() =>
            {
                return Ok(());
            }
            _ if !store.keep_snapshots => ("keep no snapshots", "simulate them without `store.keep_snapshots = false`"),
            Task::Refine => return Ok(()),
            _ if case.settings.zoom.is_some() || !store.has_psi_and_potential() => {
                ("lack `psi` or `potential` over the whole box", "give runs of the wave solver that store both")
            }
            _ => return Ok(()),
        };
        Err(Error::input(format!("the dataset's runs {problem}"), fix))
    }

    /// Refuses to predict ψ on this `grid`, from an input at the scale factor `start`.
    fn check_grid(&self, grid: Grid, cosmology: &Cosmology, start: f64, options: &PredictOptions) -> Result<()> {
        self.train.check_prediction_fits(grid.side, Device::Cpu)?;
        let Some(model) = &self.model else { return Ok(()) };
        model.check_fits_device(grid.side)?;
        model.card.encoding.conditions.check(cosmology)?;
        if !options.extrapolate {
            model.check_within_training_range(grid, cosmology, start)?;
        }
        self.train.check_grid(grid.side)
    }

    /// Predicts `run` at the scale factor `a`. Its case must have passed [`Self::grid_for`]. `on_tile` is as for
    /// [`Model::refine`].
    pub(crate) fn predict_run(
        &self,
        reader: &SnapshotReader,
        run: &Run,
        a: f64,
        options: &PredictOptions,
        on_tile: &dyn Fn(f64) -> Result<()>,
    ) -> Result<(Snapshot, Labels)> {
        let dataset = &reader.dataset;
        let Some(model) = self.model.as_ref().filter(|_| self.train.task == Task::Refine) else {
            let options = &PredictOptions { a: Some(a), ..options.clone() };
            return self.predict(self.reader(options).read_run(dataset, run, a)?, options);
        };
        if !options.extrapolate {
            model.check_scale_factor(a)?;
        }
        let cheap = if run.case.solver().has_wave_effects() {
            check_range("--a", a, run.case.start()..=1.0, "give a scale factor after the run's start")?;
            cheap_run(reader, run, model.cheap_grid(&run.case).side, a)?.snapshot
        } else {
            dataset.read(run, &dataset.snapshot_at(run, a)?)?.keep(&Field::MOMENTS).into_f32()
        };
        let refined = model.refine(&cheap, run, options.draw.unwrap_or(0), on_tile)?;
        let labels = Labels::of(refined.time, refined.grid.box_size, &run.case.cosmology());
        Ok((refined, labels.predicted_from(&Labels::default().of_run(run.realization.seed, true))))
    }

    fn factor_for(&self, input_side: usize) -> Result<usize> {
        let fine_side = self.cases.first().map(|case| case.grid().side);
        let factor_of_cases =
            fine_side.filter(|&side| side > input_side && side % input_side == 0).map(|side| side / input_side);
        let unknown = || Error::input("there is no model to say how fine the answer is", "give `--factor`, such as 4");
        self.factor.or(factor_of_cases).ok_or_else(unknown)
    }

    /// For evolution, refuses a user's initial conditions that are unresolved, or that are really a later snapshot.
    fn check_is_start(&self, input: &PredictionInput) -> Result<()> {
        if self.train.task != Task::Evolution || input.user_mass.is_none() {
            return Ok(());
        }
        let start = &input.snapshot;
        let apparent = apparent_scale_factor(start, &input.cosmology);
        let is_mistimed = apparent > START_TOLERANCE * start.time || apparent < start.time / START_TOLERANCE;
        // Only a start that was drawn from a spectrum is sure to be in the growing mode.
        let problem = if is_mistimed
            && (input.labels.get("a").is_none() || self.cases.iter().all(Case::is_drawn_from_spectrum))
        {
            format!("its flow is that of a = {apparent:.4}, and the starting a of the model is {}", start.time)
        } else if Resolution::measure(start.psi(), start.grid).grid_error > MAX_GRID_ERROR {
            "its grid does not resolve it".into()
        } else {
            return Ok(());
        };
        let fix = format!("give the wavefunction at the start, and check its box and mass; {EXTRAPOLATE_HINT}");
        Err(Error::input(format!("{} does not hold initial conditions: {problem}", input.origin), fix))
    }
}

/// Refuses a case that has no particle run to refine, and no seed to make one from.
fn check_can_be_refined(case: &Case) -> Result<()> {
    let CaseSettings { store, zoom, .. } = &case.settings;
    let has_particles = !case.solver().has_wave_effects();
    let (problem, fix) = if !case.is_drawn_from_spectrum() || zoom.is_some() {
        ("these runs are zooms, or come from files", "give whole boxes that are drawn from a spectrum")
    } else if case.is_cold() {
        ("cold matter has no wave to predict", "give fuzzy runs; `--case` takes only some cases of a dataset")
    } else if has_particles && !Field::MOMENTS.iter().all(|field| store.fields.contains(field)) {
        ("these runs lack `density` or `dispersion`", "simulate them with the default `store.fields`")
    } else {
        return Ok(());
    };
    Err(Error::input(format!("the model cannot refine this dataset: {problem}"), fix))
}

/// Rescales a user's coarse ψ, since downsampling changes the mean of |ψ|². ψ gets back the `mass` that it had or, if
/// that is clearly in other units, the mass that its V implies. Unless `extrapolate` is set, a V that does not belong
/// to ψ is refused.
fn with_coarse_mass(
    input: &PredictionInput,
    mass: f64,
    downsampling: Downsampling,
    extrapolate: bool,
) -> Result<Snapshot> {
    let PredictionInput { snapshot: coarse, cosmology, origin, .. } = input;
    let implied = rebuilt_psi(coarse, downsampling, cosmology);
    if !extrapolate && let Some(mismatch) = potential_mismatch(coarse, &implied, downsampling, cosmology) {
        let how = match mismatch {
            Mismatch::Shape => "as it would for that downsampling".into(),
            Mismatch::Factor(factor) => format!("by a factor of about {factor:.3}"),
        };
        let problem = format!("in {origin}, the potential's ∇²V does not match |ψ|² {how}");
        let fix = format!(
            "give V in (km/s)², with ∇²V = 1.5·Ωm·H0²·δ, and check the box, Ωm and the downsampling; {EXTRAPOLATE_HINT}"
        );
        return Err(Error::input(problem, fix));
    }
    let (expected, tolerance) = match downsampling.method {
        DownsampleMethod::Sample => (1.0, 0.01),
        _ => (implied.iter().map(|psi| f64::from(psi.norm_sqr())).sum::<f64>() / implied.len() as f64, 0.1),
    };
    let mass = if (mass / expected - 1.0).abs() > tolerance { expected } else { mass };
    let psi = coarse.psi().iter().map(|psi| psi * mass.sqrt() as f32).collect();
    Ok(Snapshot::wave(coarse.grid, coarse.time, psi, coarse.potential().to_vec()))
}

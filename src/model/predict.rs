//! Makes one prediction for a user. A network accepts any input, so the input is checked first.

use super::consistency::{Mismatch, apparent_scale_factor, potential_mismatch, rebuilt_psi};
use super::input::{InputReader, PredictOptions, PredictionInput};
use super::interpolation::Interpolation;
use super::network::PredictionRequest;
use super::settings::{Task, TrainSettings};
use super::trained::Model;
use crate::analysis::{MAX_GRID_ERROR, Resolution};
use crate::augment::{DownsampleMethod, Downsampling};
use crate::error::{Error, Result, check_range};
use crate::exchange::Labels;
use crate::field::{Device, Snapshot};
use crate::simulation::Case;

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
        Self { train, cases: model.card.trained_cases().cloned().collect(), factor, model: Some(model) }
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
        self.train.check_prediction_fits(grid.side, Device::Cpu)?;
        if let Some(model) = &self.model {
            model.check_fits_device(grid.side)?;
            if !options.extrapolate {
                model.check_within_training_range(grid, &input.cosmology, input_a)?;
                model.check_scale_factor(a)?;
                self.check_is_start(&input)?;
            }
            self.train.check_grid(grid.side)?;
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
        Ok((prediction, Labels::of(a, grid.box_size, cosmology).with_seed_and_resolution_of(labels)))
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

//! Ranks the models of a sweep on the validation snapshots, and makes the best one the folder's current model.

use itertools::Itertools;

use super::PlannedModel;
use super::evaluation::Evaluator;
use crate::error::{Error, Result};
use crate::evaluate::{ComparedModel, ModelRecord, compare};
use crate::field::Device;
use crate::model::TrainSettings;

/// Sorts `models` from the best to the worst, and describes them.
pub(super) fn rank(
    models: &mut Vec<PlannedModel>,
    evaluator: &Evaluator,
    device: Device,
) -> Result<Vec<ComparedModel>> {
    // All that the validation loss depends on, apart from the weights.
    let loss_of = |PlannedModel { card, schedule, .. }: &PlannedModel| {
        let TrainSettings { network, factor, downsample, crop, cells_per_mpc_h, .. } = card.train;
        let samples = (schedule.validation.clone(), card.train.has_physics());
        (network, factor, downsample, crop, cells_per_mpc_h, card.encoding.scaling, samples)
    };
    let has_one_loss = models.iter().map(loss_of).all_equal();
    if !has_one_loss {
        let unscored = |model: &&mut PlannedModel| model.is_trained() && model.card.validation_error.is_none();
        let mut unscored = models.iter_mut().filter(unscored).collect_vec();
        let errors = evaluator.validation_errors(unscored.iter().map(|model| &model.folder), device)?;
        for (model, error) in unscored.iter_mut().zip(errors) {
            model.card = model.folder.update_card(|card| card.validation_error = error)?;
        }
    }
    let record = |model: &PlannedModel| ModelRecord::read(&model.folder)?.ok_or_else(Error::bug);
    let with_error = |model: PlannedModel| {
        let error = if has_one_loss { record(&model)?.validation_loss() } else { model.card.validation_error };
        Ok((error.unwrap_or(f64::INFINITY), model))
    };
    let mut ranked = std::mem::take(models).into_iter().map(with_error).collect::<Result<Vec<_>>>()?;
    ranked.sort_by(|a, b| b.1.is_trained().cmp(&a.1.is_trained()).then(a.0.total_cmp(&b.0)));
    models.extend(ranked.into_iter().map(|(_, model)| model));

    let (best, others) = models.split_first_mut().expect("a sweep has models");
    if !best.is_trained() {
        let fix = "lower `train.learning_rate`, or `train.clip`";
        return Err(Error::Failed(format!("every model of the sweep diverged\n  fix: {fix}")));
    }
    if let Some(current) = others.iter_mut().find(|model| model.folder.is_current()) {
        best.folder.clone().swap_with_current()?;
        std::mem::swap(&mut best.folder, &mut current.folder);
    }
    Ok(compare(&models.iter().map(record).collect::<Result<Vec<_>>>()?))
}

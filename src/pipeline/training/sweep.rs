//! Ranks the models of a sweep on the validation snapshots, and makes the best one the folder's current model.

use itertools::Itertools;

use super::PlannedModel;
use super::evaluation::Evaluator;
use crate::error::{Error, Result};
use crate::evaluate::{ComparedModel, ModelRecord, compare};
use crate::field::Device;
use crate::model::ModelFolder;

/// Sorts `models` from the best to the worst, and describes them.
pub(super) fn rank(
    models: &mut Vec<PlannedModel>,
    evaluator: &Evaluator,
    device: Device,
) -> Result<Vec<ComparedModel>> {
    let loss_of = |PlannedModel { card, .. }: &PlannedModel| {
        (card.train.network, card.train.factor, card.train.crop, card.train.cells_per_mpc_h, card.scaling)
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
    let with_record = |model: PlannedModel| Ok((ModelRecord::read(&model.folder)?.ok_or_else(Error::bug)?, model));
    let mut ranked = std::mem::take(models).into_iter().map(with_record).collect::<Result<Vec<_>>>()?;
    let order = |(record, model): &(ModelRecord, PlannedModel)| {
        let error = if has_one_loss { record.validation_loss() } else { model.card.validation_error };
        (!model.is_trained(), error.unwrap_or(f64::INFINITY))
    };
    ranked.sort_by(|a, b| order(a).partial_cmp(&order(b)).unwrap_or(std::cmp::Ordering::Equal));
    let best = &ranked[0].1;
    if !best.is_trained() {
        return Err(Error::failed(
            "every model of the sweep diverged\n  fix: lower `train.learning_rate`, or `train.clip`",
        ));
    }
    if !best.folder.is_current() {
        let (old_folder, current) = (best.folder.clone(), ModelFolder::current(&best.folder.output));
        old_folder.clone().swap_with_current()?;
        for (index, (record, model)) in ranked.iter_mut().enumerate() {
            if index == 0 || model.folder.is_current() {
                model.folder = if index == 0 { current.clone() } else { old_folder.clone() };
                record.folder = model.folder.clone();
            }
        }
    }
    let (records, sorted): (Vec<_>, _) = ranked.into_iter().unzip();
    *models = sorted;
    Ok(compare(&records))
}

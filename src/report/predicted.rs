//! Builds the report's section that says that a dataset was predicted.

use super::Section;
use super::record::RunRecord;

pub(super) fn section(records: &[RunRecord]) -> Option<Section> {
    let prediction = records.first()?.run.case.settings.prediction.as_ref()?;
    let mut text = format!(
        "These runs were not simulated. A model for {} predicted them, and its weights have the SHA-256 {:.16}….",
        prediction.task, prediction.weights_sha256
    );
    text.extend(prediction.draw.map(|draw| format!(" They are its draw {draw}, and their fine detail is random.")));
    if prediction.extrapolate {
        text += " Inputs outside its training set were allowed.";
    }
    let shares = records.iter().flat_map(|record| &record.snapshots).filter_map(|row| row.out_of_range_share);
    text.extend(shares.reduce(f64::max).map(|share| {
        let percent = 100.0 * share;
        format!(" Up to {percent:.1}% of a snapshot's mass lies where it was not trained, and is marked out_of_range.")
    }));
    Some(Section::new("Predicted", text, Vec::new()))
}

//! Builds the report's section that says where runs with particles hold.

use super::Section;
use super::record::{RunRecord, by_case};

/// The largest number of cases that are named.
const MAX_CASES: usize = 8;

pub(super) fn section(records: &[RunRecord]) -> Option<Section> {
    let describe = |members: &Vec<&RunRecord>| {
        let case = &members[0].run.case;
        let last = members.iter().filter_map(|record| record.snapshots.last()).max_by(|a, b| a.a.total_cmp(&b.a))?;
        let wavenumber = last.max_wavenumber.filter(|_| case.settings.prediction.is_none())?;
        let subject = if case.name.is_empty() { "These runs".into() } else { format!("The runs of {}", case.name) };
        let nature = match case.solver().has_wave_effects() {
            true => "are zooms, whose waves fill only a patch. The rest of the box is particles, with no wave effects",
            false => "are particles, with no wave effects: no interference, quantum pressure or solitons",
        };
        let length = std::f64::consts::TAU / wavenumber;
        Some(format!(
            "{subject} {nature}. At a = {:.4} the box holds down to wavelengths of {length:.3} Mpc/h, or k = \
             {wavenumber:.3} h/Mpc.",
            last.a
        ))
    };
    let sentences: Vec<_> = by_case(records).iter().filter_map(describe).take(MAX_CASES).collect();
    (!sentences.is_empty()).then(|| Section::new("No wave effects", sentences.join(" "), Vec::new()))
}

//! Builds the report's sections on a dataset: its density fields, its conservation and resolution, and its runs.

use itertools::Itertools;
use rayon::prelude::*;

use super::figure::{Axis, Chart, Curve, Figure, log_density};
use super::record::RunRecord;
use super::{Section, evenly_spaced, halos, page, particles, predicted, quantiles, spectra};
use crate::analysis::MAX_GRID_ERROR;
use crate::catalog::{SnapshotRow, Status};
use crate::dataset::Dataset;
use crate::error::Result;
use crate::field::{Field, Grid};
use crate::simulation::RunList;

/// The largest number of runs in the table. Those that need attention come first.
const MAX_ROWS: usize = 5000;

pub(crate) fn sections(dataset: &Dataset, runs: &RunList) -> Result<Vec<Section>> {
    let runs = runs.iter().collect_vec();
    let record =
        |run| Ok(RunRecord { run, outcome: dataset.outcome_if_undamaged(run)?, snapshots: dataset.snapshots(run)? });
    let records = runs.par_iter().map(record).collect::<Result<Vec<_>>>()?;
    let mut sections = Vec::from_iter(predicted::section(&records));
    sections.extend(particles::section(&records));
    // The pictures are of the first of the runs with the most snapshots, and of fuzzy matter if that is one.
    if let Some(record) = records.iter().rev().max_by_key(|record| (record.snapshots.len(), !record.run.case.is_cold()))
    {
        sections.extend(density_sections(dataset, record)?);
    }
    sections.extend(spectra::section(dataset, &records)?);
    sections.extend(spectra::twin_section(dataset, &records)?);
    sections.extend(halos::section(dataset, &records)?);
    sections.extend(accuracy_section(&records));
    sections.push(runs_section(&records));
    Ok(sections)
}

/// Projections and slices of a run's density. A zoom's slices are of its patch, and it has projections of both.
fn density_sections(dataset: &Dataset, RunRecord { run, snapshots, .. }: &RunRecord) -> Result<Vec<Section>> {
    if !run.case.settings.store.keep_snapshots || !run.case.stores_density() {
        return Ok(Vec::new());
    }
    let mut last_peak_z = None;
    let [mut projections, mut patches, mut slices] = [(); 3].map(|()| Vec::new());
    for (index, row) in evenly_spaced(snapshots, 4).iter().enumerate().rev() {
        let snapshot = dataset.read(run, row)?;
        let density = snapshot.finest_density().expect("the fields were checked for");
        let grid = snapshot.patch().map_or(snapshot.grid, |(_, patch)| patch);
        let map = |kind: &str, grid, label, value: &dyn Fn(usize, usize) -> f32| {
            Figure::map(format!("{kind}-{index}"), format!("{kind}, a = {:.4}", row.a), grid, label, value)
        };
        let project = |kind, density: &[f32], grid: Grid| {
            let mean = |x, y| density[grid.cell([x, y, 0])..][..grid.side].iter().sum::<f32>() / grid.side as f32;
            map(kind, grid, "log₁₀ of the mean ρ/ρ₀", &|x, y| log_density(mean(x, y)))
        };
        let peak_z = || density.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap_or(0) % grid.side;
        let z = if snapshot.patch().is_some() { peak_z() } else { *last_peak_z.get_or_insert_with(peak_z) };
        slices.insert(0, map("slice", grid, "log₁₀ ρ/ρ₀", &|x, y| log_density(density[grid.cell([x, y, z])])));
        if snapshot.patch().is_some() {
            patches.insert(0, project("patch", &density, grid));
            let of_box = snapshot.has(Field::DENSITY).then(|| snapshot.values(Field::DENSITY).clone().into_vec());
            projections.splice(..0, of_box.map(|density| project("projection", &density, snapshot.grid)));
        } else {
            projections.insert(0, project("projection", &density, grid));
        }
    }
    let through = match last_peak_z {
        Some(z) => {
            format!("The same run at z = {:.3} Mpc/h, through its last peak.", z as f64 * run.case.grid().spacing())
        }
        None => "The patch, through its peak at each time.".into(),
    };
    let in_patch =
        "The wave alone, averaged along z. Positions are from the corner of the patch, which moves and shrinks.";
    let sections = [
        Section::new("Projections", format!("{}, averaged along z. ρ₀ is the mean density.", run.id), projections),
        Section::new("The patch", in_patch, patches),
        Section::new("Slices", through, slices),
    ];
    Ok(sections.into_iter().filter(|section| !section.figures.is_empty()).collect())
}

fn accuracy_section(records: &[RunRecord]) -> Option<Section> {
    let by_time = records.iter().flat_map(|record| &record.snapshots).into_group_map_by(|row| row.a.to_bits());
    let by_time = evenly_spaced(&by_time.iter().sorted_by_key(|(a, _)| **a).collect_vec(), 400);
    let curve = |label: &str, colour, column: fn(&SnapshotRow) -> Option<f64>| {
        let point = |(a, rows): &(&u64, &Vec<&SnapshotRow>)| {
            let values = rows.iter().filter_map(|row| column(row)).filter(|&value| value > 1e-18).collect_vec();
            let [median, min, max] = (!values.is_empty()).then(|| quantiles(values, [0.5, 0.0, 1.0]))?;
            Some([f64::from_bits(**a), median, min, max])
        };
        Curve { label: label.into(), colour, points: by_time.iter().filter_map(point).collect(), ..Curve::default() }
    };
    let x = Axis::linear("scale factor a");
    let curves = vec![curve("mass", 0, |row| Some(row.mass_error)), curve("energy", 1, |row| row.energy_error)];
    let conservation = Chart { x, y: Axis::log("relative error"), curves, ..Chart::default() };
    let resolution = Chart {
        x,
        y: Axis::log("relative error, or share of the mass"),
        curves: vec![curve("grid error", 0, |row| row.grid_error), curve("edge mass", 1, |row| row.edge_mass)],
        horizontals: vec![(MAX_GRID_ERROR, "the grid error's limit".into())],
        ..Chart::default()
    };
    let mut figures = vec![Figure::chart("conservation", "Conservation", conservation)];
    if records.iter().flat_map(|record| &record.snapshots).any(|row| row.grid_error.or(row.edge_mass).is_some()) {
        figures.push(Figure::chart("resolution", "Resolution", resolution));
    }
    let text = "The median over the runs, in a band from the least to the most. A run that becomes unresolved has no later points.";
    (!by_time.is_empty()).then(|| Section::new("Conservation and resolution", text, figures))
}

fn runs_section(records: &[RunRecord]) -> Section {
    let counts = records.iter().map(RunRecord::status).counts().into_iter().sorted();
    let mut text = format!("{}.", counts.map(|(status, count)| format!("{count} {status}")).join(", "));
    if records.len() > MAX_ROWS {
        text += &format!(" The first {MAX_ROWS} are listed; `psistream query` has them all.");
    }
    let row = |record: &RunRecord| {
        let max_of =
            |column: fn(&SnapshotRow) -> Option<f64>| record.snapshots.iter().filter_map(column).reduce(f64::max);
        let [peak, errors @ ..] =
            [max_of(|row| Some(row.max_density)), max_of(|row| Some(row.mass_error)), max_of(|row| row.edge_mass)];
        let is_predicted = record.run.case.settings.prediction.is_some();
        let mut cells = vec![
            record.run.id.clone(),
            record.status().into(),
            record.run.case.solver_name().unwrap_or(if is_predicted { "predicted" } else { "imported" }).into(),
            record.run.case.settings.simulation.grid.to_string(),
            format!("{} of {}", record.snapshots.len(), record.run.case.times.len()),
            record.outcome.map(|outcome| format!("{:.4}", outcome.resolved_until)).unwrap_or_default(),
            peak.map(|peak| format!("{peak:.2}")).unwrap_or_default(),
        ];
        cells.extend(errors.map(|error| error.map(|error| format!("{error:.1e}")).unwrap_or_default()));
        (record.status(), cells)
    };
    let urgency = |record: &&RunRecord| {
        record.outcome.map_or(1, |outcome| if outcome.status == Status::Unresolved { 0 } else { 2 })
    };
    let header =
        ["run", "status", "solver", "grid", "snapshots", "resolved until a", "peak density", "mass error", "edge mass"];
    let table = page::table(&header, records.iter().sorted_by_key(urgency).take(MAX_ROWS).map(row));
    Section { table: Some(table), ..Section::new("Runs", text, Vec::new()) }
}

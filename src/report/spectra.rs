//! Builds the report's sections that compare a dataset's mean power spectra with linear theory, and with cold matter.

use std::collections::HashSet;

use itertools::Itertools;
use rayon::prelude::*;

use super::figure::{Axis, Chart, Curve, Figure, MAX_CURVES};
use super::record::{RunRecord, by_case};
use super::{Section, evenly_spaced};
use crate::catalog::SpectrumRow;
use crate::dataset::Dataset;
use crate::error::Result;

/// Power below this fraction of the peak is not drawn, since it is rounding error or far past the cut-off.
const FLOOR: f64 = 1e-12;

/// The mean power spectrum of one case at one scale factor, as (k, P) points.
struct MeanSpectrum {
    a: f64,
    measured: Vec<(f64, f64)>,
    linear: Vec<(f64, f64)>,
}

impl MeanSpectrum {
    fn curves(&self, label: String, colour: usize) -> [Curve; 2] {
        let floor = FLOOR * self.measured.iter().map(|point| point.1).fold(0.0, f64::max);
        let above = |points: &[(f64, f64)]| points.iter().copied().take_while(|point| point.1 > floor).collect_vec();
        [Curve::new(label, colour, above(&self.measured)), Curve::new("", colour, above(&self.linear)).dashed()]
    }
}

pub(crate) fn section(dataset: &Dataset, records: &[RunRecord]) -> Result<Option<Section>> {
    let mut by_case = by_case(records);
    // The runs of a sampled case are different universes, and a mean over them would describe none.
    let is_sampled = records.iter().any(|record| record.run.case.design.is_some());
    if is_sampled {
        let mass = |record: &&RunRecord| record.run.case.settings.cosmology.axion_mass_ev;
        let runs = by_case.concat().into_iter().sorted_by(|a, b| mass(a).total_cmp(&mass(b)));
        by_case = runs.map(|record| vec![record]).collect();
    }
    let mut figures = Vec::new();
    let mut final_curves = Vec::new();
    let chart = |curves, verticals| Chart {
        x: Axis::WAVENUMBER,
        y: Axis::log("P(k) [(Mpc/h)³]"),
        curves,
        verticals,
        ..Chart::default()
    };
    for (index, members) in evenly_spaced(&by_case, MAX_CURVES).into_iter().enumerate() {
        let case = &members[0].run.case;
        let name = if is_sampled { &members[0].run.id } else { &case.name };
        let means = mean_spectra(dataset, &members, &shown_snapshots(&members))?;
        let Some(last) = means.last().filter(|mean| !mean.measured.is_empty()) else { continue };
        let curves =
            means.iter().enumerate().flat_map(|(colour, mean)| mean.curves(format!("a = {:.4}", mean.a), colour));
        // Particles have no Jeans scale.
        let jeans = case
            .solver()
            .has_wave_effects()
            .then(|| (case.settings.cosmology.jeans_wavenumber(last.a), "Jeans".into()));
        let title = format!("{name}{}mean of {}", if name.is_empty() { "" } else { ", " }, members.len());
        figures.push(Figure::chart(format!("power-{index}"), title, chart(curves.collect(), Vec::from_iter(jeans))));
        final_curves.extend(last.curves(format!("{name}, a = {:.4}", last.a), index));
    }
    if figures.len() > 1 {
        figures.insert(0, Figure::chart("power-cases", "The cases compared", chart(final_curves, Vec::new())));
    }
    let mut text = "Means over a case's finished runs, only where all of them are resolved and above their noise. Dashed lines are linear \
                    theory with quantum pressure, where the initial spectrum is at hand. The Jeans scale is that of the last time."
        .to_string();
    if by_case.len() > MAX_CURVES {
        let kind = if is_sampled { "runs, which each sample their own settings," } else { "cases" };
        text += &format!(" {MAX_CURVES} of the {} {kind} are shown.", by_case.len());
    }
    Ok((!figures.is_empty()).then(|| Section::new("Power spectrum", text, figures)))
}

/// The ratio of each fuzzy case's spectrum to that of its cold twin, over the seeds that both have.
pub(crate) fn twin_section(dataset: &Dataset, records: &[RunRecord]) -> Result<Option<Section>> {
    let (cold, fuzzy): (Vec<_>, Vec<_>) = by_case(records)
        .into_iter()
        .filter(|members| members[0].run.case.design.is_none())
        .partition(|members| members[0].run.case.is_cold());
    let mut figures = Vec::new();
    for fuzzy in &fuzzy {
        let case = &fuzzy[0].run.case;
        // A cold run is the same for any particle mass.
        let is_twin = |cold: &&Vec<&RunRecord>| {
            let other = &cold[0].run.case;
            other.times == case.times
                && case.differences_in_universe(other).iter().all(|key| key == "cosmology.axion_mass_ev")
        };
        let twin =
            cold.iter().filter(is_twin).min_by_key(|cold| cold[0].run.case.grid().side.abs_diff(case.grid().side));
        let Some(twin) = twin.filter(|_| figures.len() < MAX_CURVES) else { continue };
        let [fuzzy, twin] = [(fuzzy, twin), (twin, fuzzy)].map(|(own, other)| {
            let seeds: HashSet<_> = other.iter().map(|record| record.run.realization).collect();
            own.iter().copied().filter(|record| seeds.contains(&record.run.realization)).collect_vec()
        });
        if fuzzy.is_empty() {
            continue;
        }
        let indices = shown_snapshots(&[&fuzzy[..], &twin].concat());
        let ratio = |(colour, (fuzzy, cold)): (usize, (MeanSpectrum, MeanSpectrum))| {
            let points = fuzzy.measured.iter().zip(&cold.measured).map(|(fuzzy, cold)| (fuzzy.0, fuzzy.1 / cold.1));
            Curve::new(format!("a = {:.4}", fuzzy.a), colour, points)
        };
        let pairs = mean_spectra(dataset, &fuzzy, &indices)?.into_iter().zip(mean_spectra(dataset, &twin, &indices)?);
        let chart = Chart {
            x: Axis::WAVENUMBER,
            y: Axis::linear("P(k) over that of cold matter"),
            curves: pairs.enumerate().map(ratio).collect(),
            horizontals: vec![(1.0, String::new())],
            ..Chart::default()
        };
        let title = format!("{} over {}", case.name, twin[0].run.case.name);
        figures.push(Figure::chart(format!("fuzzy-over-cold-{}", figures.len()), title, chart));
    }
    let text = "The ratio of the mean spectra of the same seeds. Collapse moves power to small scales, and so fills \
                in the cutoff with time.";
    Ok((!figures.is_empty()).then(|| Section::new("Fuzzy over cold", text, figures)))
}

/// The indices of a few of the snapshots at which all of `members` are resolved.
fn shown_snapshots(members: &[&RunRecord]) -> Vec<usize> {
    let resolved_until =
        members.iter().flat_map(|record| record.outcome).map(|outcome| outcome.resolved_until).fold(1.0, f64::min);
    let resolved_snapshots = members[0].run.case.times.partition_point(|&a| a <= resolved_until);
    evenly_spaced(&(0..resolved_snapshots).collect_vec(), 4)
}

fn mean_spectra(dataset: &Dataset, members: &[&RunRecord], indices: &[usize]) -> Result<Vec<MeanSpectrum>> {
    let case = &members[0].run.case;
    let shells = |record: &&RunRecord| {
        let rows = dataset.rows::<SpectrumRow>(record.run)?.into_iter();
        Ok(rows
            .filter(|row| indices.contains(&(row.snapshot as usize)))
            .map(|row| (row.snapshot as usize, row.k, row.power))
            .collect_vec())
    };
    let shells = members.par_iter().map(shells).collect::<Result<Vec<_>>>()?.concat();
    let initial = case.is_drawn_from_spectrum().then(|| dataset.initial_conditions(case)).transpose()?;
    let linear_power = initial.and_then(|initial| case.linear_power(&initial));
    let mean = |&index: &usize| {
        let by_shell = shells.iter().filter(|row| row.0 == index).map(|row| (row.1.to_bits(), row.2)).into_group_map();
        let by_shell = by_shell
            .into_iter()
            .sorted_by_key(|shell| shell.0)
            .map(|(k, powers)| (f64::from_bits(k), powers))
            .collect_vec();
        // A mean over only the runs that have a value would be biased high.
        let mean = |(k, powers): &(f64, Vec<Option<f64>>)| {
            Some((*k, powers.iter().copied().sum::<Option<f64>>()? / powers.len() as f64))
        };
        let a = case.times[index];
        let linear = linear_power.as_ref().map_or_else(Vec::new, |linear| linear.at(a));
        let measured = by_shell.iter().map_while(mean).collect_vec();
        MeanSpectrum { a, linear: measured.iter().map(|point| point.0).zip(linear).collect(), measured }
    };
    Ok(indices.par_iter().map(mean).collect())
}

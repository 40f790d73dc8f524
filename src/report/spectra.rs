//! Builds the report's section that compares a dataset's mean power spectra with linear theory.

use itertools::Itertools;
use rayon::prelude::*;

use super::figure::{Axis, Chart, Curve, Figure, MAX_CURVES};
use super::record::RunRecord;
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
    let finished = records.iter().filter(|record| record.outcome.is_some());
    let by_case = finished.into_group_map_by(|record| &record.run.case.name);
    let axion_mass = |members: &[&RunRecord]| members[0].run.case.settings.cosmology.axion_mass_ev;
    let by_case =
        by_case.iter().sorted_by(|a, b| axion_mass(a.1).total_cmp(&axion_mass(b.1)).then(a.0.cmp(b.0))).collect_vec();
    let mut figures = Vec::new();
    let mut final_curves = Vec::new();
    let chart = |curves, verticals| Chart {
        x: Axis::WAVENUMBER,
        y: Axis::log("P(k) [(Mpc/h)³]"),
        curves,
        verticals,
        ..Chart::default()
    };
    for (index, (name, members)) in evenly_spaced(&by_case, MAX_CURVES).into_iter().enumerate() {
        let case = &members[0].run.case;
        let means = mean_spectra(dataset, members)?;
        let Some(last) = means.last().filter(|mean| !mean.measured.is_empty()) else { continue };
        let curves =
            means.iter().enumerate().flat_map(|(colour, mean)| mean.curves(format!("a = {:.4}", mean.a), colour));
        let jeans = (case.settings.cosmology.jeans_wavenumber(last.a), "Jeans".into());
        let title = format!("{name}{}mean of {}", if name.is_empty() { "" } else { ", " }, members.len());
        figures.push(Figure::chart(format!("power-{index}"), title, chart(curves.collect(), vec![jeans])));
        final_curves.extend(last.curves(format!("{name}, a = {:.4}", last.a), index));
    }
    if figures.len() > 1 {
        figures.insert(0, Figure::chart("power-cases", "The cases compared", chart(final_curves, Vec::new())));
    }
    let mut text = "Means over a case's finished runs, only where all of them are resolved and above their noise. Dashed lines are linear \
                    theory with quantum pressure, where the initial spectrum is at hand. The Jeans scale is that of the last time."
        .to_string();
    if by_case.len() > MAX_CURVES {
        text += &format!(" {MAX_CURVES} of the {} cases are shown.", by_case.len());
    }
    Ok((!figures.is_empty()).then(|| Section::new("Power spectrum", text, figures)))
}

fn mean_spectra(dataset: &Dataset, members: &[&RunRecord]) -> Result<Vec<MeanSpectrum>> {
    let case = &members[0].run.case;
    let resolved_until =
        members.iter().flat_map(|record| record.outcome).map(|outcome| outcome.resolved_until).fold(1.0, f64::min);
    let resolved_snapshots = case.times.partition_point(|&a| a <= resolved_until);
    let indices = evenly_spaced(&(0..resolved_snapshots).collect_vec(), 4);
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

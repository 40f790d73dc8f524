//! Builds the report's section on halos: their mass functions, their profiles, and their cores.

use itertools::Itertools;
use rayon::prelude::*;

use super::figure::{Axis, Chart, Curve, Figure, MAX_CURVES, Style};
use super::record::{RunRecord, by_case};
use super::{Section, evenly_spaced};
use crate::analysis::Core;
use crate::catalog::{HaloRow, ProfileRow};
use crate::dataset::{Dataset, HaloTables};
use crate::error::Result;

/// The largest number of points in a curve, and of dots in a chart.
const MAX_POINTS: usize = 500;
const HALO_MASS: Axis = Axis::log("halo mass M [Msun/h]");
const TEXT: &str = "A halo is a sphere of a fixed mean density. The mass function counts those above each mass, over \
    all of a case's runs, at the last time that they share. It ends at a radius of two cells, and a zoom has none. The \
    profiles are those of the heaviest halos. Only a wave has a soliton, and only where its grid resolves it. \
    M_min(a) is the mass of a halo that is all soliton. Later work finds a scatter of two or more about the \
    published relation.";
const NO_HALOS: &str = "No resolved snapshot has a halo yet. A halo needs a radius of two cells, so a later time or a \
    finer grid may show some.";

/// The halos of a run's resolved snapshots.
struct RunHalos<'a> {
    record: &'a RunRecord<'a>,
    /// The number of leading snapshots that are resolved, and have been searched.
    searched: usize,
    halos: Vec<HaloRow>,
    /// The heaviest halo of the last snapshot that has any, and its profile.
    heaviest: Option<(HaloRow, Vec<ProfileRow>)>,
}

impl<'a> RunHalos<'a> {
    fn read(dataset: &Dataset, record: &'a RunRecord) -> Result<Self> {
        let resolved = record.outcome.map_or(0, |outcome| outcome.resolved_snapshots(&record.run.case));
        let rows = record.snapshots.iter().take(resolved).take_while(|row| row.halos.is_some()).collect_vec();
        let tables = match rows.is_empty() {
            true => HaloTables::default(),
            false => HaloTables::read(dataset, record.run, rows.iter().copied())?,
        };
        let heaviest = rows.iter().rev().find_map(|row| {
            let (halos, profiles) = tables.of_snapshot(row.snapshot)?;
            Some((halos.first()?.clone(), profiles.iter().filter(|shell| shell.halo == 0).cloned().collect()))
        });
        Ok(Self { record, searched: rows.len(), halos: tables.halos().cloned().collect(), heaviest })
    }

    fn time(&self, halo: &HaloRow) -> f64 {
        self.record.run.case.times[halo.snapshot as usize]
    }
}

pub(super) fn section(dataset: &Dataset, records: &[RunRecord]) -> Result<Option<Section>> {
    let read = |members: Vec<_>| members.into_par_iter().map(|record| RunHalos::read(dataset, record)).collect();
    let cases: Vec<Vec<_>> = by_case(records).into_iter().map(read).collect::<Result<_>>()?;
    if cases.iter().flatten().all(|run| run.searched == 0) {
        return Ok(None);
    }
    let figures = [mass_functions(&cases), profiles(&cases), cores(&cases)].into_iter().flatten().collect_vec();
    let text = if figures.is_empty() { NO_HALOS } else { TEXT };
    Ok(Some(Section::new("Halos", text, figures)))
}

fn mass_functions(cases: &[Vec<RunHalos>]) -> Option<Figure> {
    let curve = |(colour, runs): (usize, &&Vec<RunHalos>)| {
        let case = &runs[0].record.run.case;
        let last = runs.iter().map(|run| run.searched).min()?.checked_sub(1)?;
        let halos = runs.iter().flat_map(|run| &run.halos).filter(|halo| halo.snapshot == last as i64);
        let volume = runs.iter().map(|run| run.record.run.case.grid().box_size.powi(3)).sum::<f64>();
        let masses = halos.map(|halo| halo.mass).sorted_by(|a, b| b.total_cmp(a));
        let points = masses.zip(1u32..).map(|(mass, count)| (mass, f64::from(count) / volume));
        // The rare, heavy end keeps every point.
        let points = points.dedup_by(|a, b| b.1 < 1.02 * a.1).collect_vec();
        let label = format!("{} a = {:.4}", case.name, case.times[last]);
        (!points.is_empty()).then(|| Curve::new(label.trim(), colour, points))
    };
    let whole_boxes = cases.iter().filter(|runs| runs[0].record.run.case.settings.zoom.is_none()).collect_vec();
    let curves = evenly_spaced(&whole_boxes, MAX_CURVES).iter().enumerate().filter_map(curve).collect_vec();
    let chart = Chart { x: HALO_MASS, y: Axis::log("n(> M) [(h/Mpc)³]"), curves, ..Chart::default() };
    (!chart.curves.is_empty()).then(|| Figure::chart("mass-function", "Mass function", chart))
}

fn profiles(cases: &[Vec<RunHalos>]) -> Option<Figure> {
    let by_rank = cases.iter().flat_map(|runs| {
        let heaviest = runs.iter().filter_map(|run| Some((run, run.heaviest.as_ref()?)));
        heaviest.sorted_by(|a, b| b.1.0.mass.total_cmp(&a.1.0.mass)).enumerate()
    });
    let mut curves = Vec::new();
    for (colour, (_, (run, (halo, shells)))) in by_rank.sorted_by_key(|&(rank, _)| rank).take(MAX_CURVES).enumerate() {
        let label = format!("{}, a = {:.4}", halo.run_id, run.time(halo));
        // The innermost shell may be one node at the very centre.
        let shells = shells.iter().filter(|shell| shell.r > 0.2 * shells[shells.len().min(2) - 1].r).collect_vec();
        curves.push(Curve::new(label, colour, shells.iter().map(|shell| (shell.r, shell.density))));
        if let Some(((radius, density), mass)) = halo.core_radius.zip(halo.core_density).zip(halo.core_mass) {
            let core = Core { radius, density, mass };
            let radii = (0..=40).map(|step| shells[0].r * (4.0 * radius / shells[0].r).powf(f64::from(step) / 40.0));
            let label = if curves.iter().any(|curve| curve.style == Style::Dashed) { "" } else { "fitted soliton" };
            curves.push(Curve::new(label, colour, radii.map(|r| (r, core.density_at(r)))).dashed());
        }
    }
    let chart = Chart { x: Axis::log("r [Mpc/h]"), y: Axis::log("density over the mean"), curves, ..Chart::default() };
    (!chart.curves.is_empty()).then(|| Figure::chart("profiles", "Profiles", chart))
}

/// The relation depends on the time and the particle's mass only through the least halo mass, which is so the unit.
fn cores(cases: &[Vec<RunHalos>]) -> Option<Figure> {
    let point = |run: &RunHalos, halo: &HaloRow| {
        let cosmology = &run.record.run.case.settings.cosmology;
        let unit = cosmology.min_halo_mass(run.time(halo));
        Some(
            [halo.mass, halo.core_mass?, cosmology.expected_core_mass(halo.mass, run.time(halo))]
                .map(|mass| mass / unit),
        )
    };
    let points = cases.iter().flatten().flat_map(|run| run.halos.iter().filter_map(|halo| point(run, halo)));
    let points = evenly_spaced(&points.sorted_by(|a, b| a[0].total_cmp(&b[0])).collect_vec(), MAX_POINTS);
    let ends = [(points.first()?, 0.5f64), (points.last()?, 2.0)];
    let relation = ends.map(|([mass, _, core], factor)| (mass * factor, core * factor.cbrt()));
    let with_band = relation.iter().map(|&(mass, core)| [mass, core, core / 2.0, core * 2.0]).collect();
    let curves = vec![
        Curve {
            label: "Schive et al. (2014), and a factor of 2".into(),
            colour: 1,
            points: with_band,
            ..Curve::default()
        },
        Curve::new("these halos", 0, points.iter().map(|point| (point[0], point[1]))).dotted(),
    ];
    let x = Axis::log("halo mass M / M_min(a)");
    Some(Figure::chart(
        "cores",
        "Core and halo mass",
        Chart { x, y: Axis::log("core mass / M_min(a)"), curves, ..Chart::default() },
    ))
}

//! Looks up the halo that a `[zoom]` table names. The output folder records that halo's place, and not its name.

use std::path::Path;

use itertools::Itertools;

use crate::catalog::HaloRow;
use crate::dataset::{Dataset, HaloTables, Manifest, SnapshotChoice};
use crate::error::{Error, Result};
use crate::simulation::{Case, Run, RunKey, RunList};
use crate::solver::ZoomSettings;
use crate::storage::Location;

/// By default, the matter within this many radii of a halo is followed as a wave.
const HALO_RADII: f64 = 1.5;

/// The validated zoom of `case`, if it has one, with a sphere in place of any halo.
pub(super) fn resolve(case: &Case, runs: &[RunKey]) -> Result<Option<ZoomSettings>> {
    let Some(mut zoom) = case.settings.zoom.clone() else { return Ok(None) };
    match (zoom.dataset.take(), zoom.halo.take(), zoom.run.take(), zoom.snapshot.take()) {
        (None, None, None, None) => {}
        (Some(folder), Some(rank), id, snapshot) => {
            if zoom.centre_mpc_h.is_some() || zoom.scale_factor.is_some() {
                return Err(Error::setting(
                    "zoom.halo",
                    "it gives the centre and the scale factor too",
                    "remove it, or those",
                ));
            }
            let [key] = runs else {
                return Err(Error::setting(
                    "simulation.seeds",
                    "a halo belongs to one run",
                    "give only its seed, without `paired`",
                ));
            };
            let (halo, a) = find_halo(&folder, case, key, id.as_deref(), snapshot, rank)
                .map_err(|error| error.in_setting("zoom"))?;
            zoom.centre_mpc_h = Some([halo.x, halo.y, halo.z]);
            zoom.radius_mpc_h.get_or_insert(HALO_RADII * halo.radius);
            zoom.scale_factor = Some(a);
        }
        _ => {
            return Err(Error::setting(
                "zoom",
                "a halo is named by both `dataset` and `halo`",
                "give both, or neither",
            ));
        }
    }
    zoom.validate(&case.settings.simulation, &case.settings.cosmology, case.start(), case.end())?;
    Ok(Some(zoom))
}

/// The table to save in the output folder in place of the `given` one. It has a sphere in place of a halo, unless the
/// cases follow several.
pub(super) fn to_record(given: ZoomSettings, manifest: &Manifest) -> ZoomSettings {
    let names_halo = |key: &String| ["zoom.dataset", "zoom.halo", "zoom.run", "zoom.snapshot"].contains(&key.as_str());
    let cases = || manifest.cases.iter().map(|entry| &entry.case);
    let sphere = |case: &Case| case.settings.zoom.as_ref().map(|zoom| (zoom.centre_mpc_h, zoom.scale_factor));
    let has_one_halo = cases().map(sphere).all_equal() && !cases().any(|case| case.swept.iter().any(names_halo));
    match cases().next().and_then(|case| case.settings.zoom.clone()) {
        Some(resolved) if has_one_halo => ZoomSettings { mesh: given.mesh, ..resolved },
        _ => given,
    }
}

/// The halo of this `rank`, and its scale factor.
fn find_halo(
    folder: &Path,
    case: &Case,
    key: &RunKey,
    id: Option<&str>,
    snapshot: Option<usize>,
    rank: usize,
) -> Result<(HaloRow, f64)> {
    let dataset = Dataset::new(Location::new(folder));
    let mut runs = dataset.manifest()?.into_runs();
    if let Some(id) = id {
        runs = runs.select([runs.position(id, &dataset.root)?]);
    }
    let run = &twin_of(case, key, &runs, &dataset)?;
    let last = dataset.snapshots(run)?.len().saturating_sub(1);
    let row = dataset.find_snapshot(run, SnapshotChoice::Index(snapshot.unwrap_or(last)))?;
    let search = format!("`psistream halos {}` finds them", dataset.root);
    let tables = HaloTables::read(&dataset, run, [&row])?;
    let Some((halos, _)) = tables.of_snapshot(row.snapshot) else {
        return Err(Error::input(format!("{} has not been searched for halos", run.id), search));
    };
    let halo = halos.get(rank).ok_or_else(|| {
        let problem =
            format!("snapshot {} of {} has no halo {rank}, since it has {} in all", row.snapshot, run.id, halos.len());
        Error::input(problem, "give a `halo` and a `snapshot` of its `halos` table; both count from 0")
    })?;
    Ok((halo.clone(), row.a))
}

/// The one of `candidates` that is the same universe as the run `key` of `case`.
fn twin_of(case: &Case, key: &RunKey, candidates: &RunList, dataset: &Dataset) -> Result<Run> {
    let folder = &dataset.root;
    let has_seed =
        |case: &Case, other: &RunKey| (other.seed, other.inverted) == (key.seed, key.inverted) && !case.is_cold();
    let with_seed = candidates.filter(has_seed).iter().collect_vec();
    let Some(first) = with_seed.first() else {
        return Err(Error::input(
            format!("{folder} has no such run of fuzzy matter with seed {}", key.seed),
            "give the halo's own seed",
        ));
    };
    match with_seed.iter().filter(|run| case.differences_in_universe(&run.case).is_empty()).collect_vec()[..] {
        [run] => Ok(run.clone()),
        [] => {
            let keys = case.differences_in_universe(&first.case).join(", ");
            Err(Error::input(
                format!("{} in {folder} is another universe: it differs in {keys}", first.id),
                "give that run's settings",
            ))
        }
        [one, other, ..] => Err(Error::input(
            format!("{} and {} in {folder} could both be meant", one.id, other.id),
            "name one with `run`",
        )),
    }
}

//! Finds halos in a density on a grid, by spherical overdensity.
//!
//! Each peak, from the highest down, grows a [`Sphere`] until its mean density falls to the threshold. Fuzzy
//! filaments are dense, and interference makes many peaks, so not every such sphere is a halo. A halo is resolved, is
//! not much elongated, is heavy enough to hold against quantum pressure, and has its centre outside every heavier one.

mod soliton;
mod sphere;

use itertools::{Itertools, iproduct};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cosmology::Cosmology;
use crate::error::{Result, check_range};
use crate::field::{Grid, Snapshot};
pub(crate) use soliton::Core;
use sphere::Sphere;

/// The least radius of a halo, in cells.
const MIN_RADIUS_CELLS: f64 = 2.0;
/// The largest [elongation](Sphere::elongation) of a halo. An isothermal sphere has 0.11, a uniform one 0.2, a wall
/// 0.25 and a filament 0.33.
const MAX_ELONGATION: f64 = 0.22;
/// A halo's peak is at least this many times its mean density. A flatter sphere looks round in any filament.
const MIN_PEAK_RATIO: f64 = 2.0;

/// A `[halos]` table finds the halos of each snapshot as it is made.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HaloSettings {
    /// A halo's mean density over that of all matter, as in `overdensity = 200`. Left out, it is Bryan and Norman's.
    pub overdensity: Option<f64>,
}

impl HaloSettings {
    pub(crate) fn validate(&self) -> Result<()> {
        let fix = "give a multiple of the mean density, such as 200";
        self.overdensity.map_or(Ok(()), |value| check_range("halos.overdensity", value, 20.0..=1e5, fix))
    }

    pub(crate) fn overdensity_at(&self, a: f64, cosmology: &Cosmology) -> f64 {
        self.overdensity.unwrap_or_else(|| cosmology.virial_overdensity(a))
    }
}

/// Lengths are comoving Mpc/h, masses are M☉/h, and densities are over the mean.
#[derive(Clone, Debug)]
pub(crate) struct Halo {
    pub centre: [f64; 3],
    pub radius: f64,
    pub mass: f64,
    pub core: Option<Core>,
    /// The mean distance and the mean density of the nodes in each shell.
    pub profile: Vec<(f64, f64)>,
}

/// The halos of one snapshot, from the heaviest down.
pub(crate) struct Halos {
    pub overdensity: f64,
    pub list: Vec<Halo>,
}

#[derive(Clone, Copy)]
pub(crate) struct HaloFinder {
    pub settings: HaloSettings,
    pub cosmology: Cosmology,
    /// Whether the density is that of a resolved wave, so that it may have solitons.
    pub fits_cores: bool,
    /// The number of cells over which the density's detail is random, and so makes no halo. It is 1 if none is.
    pub random_cells: usize,
}

impl HaloFinder {
    /// Searches a snapshot, which must have a density. In a zoom, only the halo at the highest peak is kept, since only
    /// that one is known to be made of the wave.
    pub(crate) fn find(&self, snapshot: &Snapshot) -> Halos {
        let _span = tracing::debug_span!("halos").entered();
        let density = snapshot.finest_density().expect("the fields were checked for");
        let (corner, grid) = snapshot.patch().unwrap_or(([0.0; 3], snapshot.grid));
        let a = snapshot.time;
        let overdensity = self.settings.overdensity_at(a, &self.cosmology);
        let cell_mass = self.cosmology.mean_density() * grid.spacing().powi(3);
        let mut peaks = peaks(&density, grid, MIN_PEAK_RATIO * overdensity);
        if snapshot.patch().is_some() {
            peaks.truncate(1);
        }
        let describe = |sphere: &Sphere| {
            let core = self.fits_cores.then(|| Core::fit(&density, grid, sphere.centre, a, &self.cosmology)).flatten();
            let offset = core.map_or_else(|| sphere.peak_offset(&density), |(_, offset)| offset);
            let node = grid.node(sphere.centre);
            let position = |axis: usize| corner[axis] + (node[axis] as f64 + offset[axis]) * grid.spacing();
            Halo {
                centre: std::array::from_fn(|axis| position(axis).rem_euclid(snapshot.grid.box_size)),
                radius: sphere.radius * grid.spacing(),
                mass: overdensity * sphere.volume() * cell_mass,
                core: core.map(|(core, _)| core),
                profile: sphere.profile(&density, offset),
            }
        };
        let min_radius = MIN_RADIUS_CELLS * self.random_cells as f64;
        let min_volume = self.cosmology.min_halo_mass(a) / (overdensity * cell_mass);
        Halos {
            overdensity,
            list: halo_spheres(&density, grid, peaks, overdensity, [min_radius, min_volume])
                .par_iter()
                .map(describe)
                .collect(),
        }
    }
}

/// The centre and the radius of the sphere about the highest peak whose mean density is `threshold`, whatever its
/// shape.
pub(crate) fn enclosing_sphere(density: &[f32], grid: Grid, threshold: f64) -> Option<([f64; 3], f64)> {
    let peak = *peaks(density, grid, threshold).first()?;
    let radius = Sphere::with_mean_density(density, grid, peak, threshold)?.radius;
    Some((grid.node(peak).map(|node| node as f64 * grid.spacing()), radius * grid.spacing()))
}

/// The cells that are above `threshold` and no lower than their 26 neighbours, from the highest down.
fn peaks(density: &[f32], grid: Grid, threshold: f64) -> Vec<usize> {
    let side = grid.side;
    let threshold = threshold as f32;
    let is_peak = |&cell: &usize| {
        let [xs, ys, zs] = grid.node(cell).map(|node| [(node + side - 1) % side, node, (node + 1) % side]);
        iproduct!(xs, ys, zs).all(|node| density[grid.cell(node.into())] <= density[cell])
    };
    let dense_rows = density
        .par_chunks(side)
        .enumerate()
        .filter(|(_, row)| row.iter().fold(false, |any, &value| any | (value > threshold)));
    let of_row = |(row, _)| (row * side..(row + 1) * side).filter(|&cell| density[cell] > threshold).filter(is_peak);
    let mut peaks: Vec<_> = dense_rows.flat_map_iter(of_row).collect();
    peaks.sort_by(|&a, &b| density[b].total_cmp(&density[a]));
    peaks
}

/// The spheres about `peaks` that are halos, from the largest down. The least radius and volume are in cells.
fn halo_spheres(
    density: &[f32],
    grid: Grid,
    peaks: Vec<usize>,
    threshold: f64,
    [min_radius, min_volume]: [f64; 2],
) -> Vec<Sphere> {
    let mut is_taken = vec![false; if peaks.is_empty() { 0 } else { grid.cells() }];
    let mut spheres = Vec::new();
    for peak in peaks {
        if is_taken[peak] {
            continue;
        }
        let sphere = Sphere::with_mean_density(density, grid, peak, threshold);
        let is_halo = |sphere: &Sphere| {
            sphere.radius >= min_radius && sphere.volume() >= min_volume && sphere.elongation(density) <= MAX_ELONGATION
        };
        let halo = sphere.filter(is_halo);
        // A lower peak near the centre of a sphere that is no halo would give much the same sphere.
        let radius = sphere.map_or(0.25 * grid.side as f64, |sphere| sphere.radius / 3.0);
        halo.unwrap_or(Sphere { grid, centre: peak, radius }).for_each_node(|cell, _| is_taken[cell] = true);
        spheres.extend(halo);
    }
    // A small halo with a high peak may lie inside one that was found later.
    let mut is_in_halo = vec![false; is_taken.len()];
    let is_distinct = |sphere: &Sphere| {
        let is_distinct = !is_in_halo[sphere.centre];
        if is_distinct {
            sphere.for_each_node(|cell, _| is_in_halo[cell] = true);
        }
        is_distinct
    };
    spheres.into_iter().sorted_by(|a, b| b.radius.total_cmp(&a.radius)).filter(is_distinct).collect()
}

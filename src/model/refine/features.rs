//! What the network sees of a cheap run. Nothing here has units or depends on the frame, so a model holds for any box
//! and any particle mass with the same number of cells to the Jeans length.

use itertools::{Itertools, iproduct};
use rand::RngExt;
use rayon::prelude::*;

use crate::augment::Crop;
use crate::cosmology::Cosmology;
use crate::field::{Field, Snapshot};
use crate::model::input_range::radians_per_speed;
use crate::model::network::interleave;
use crate::random;

/// The number of channels, apart from noise.
pub(super) const CHANNELS: usize = 7;
/// The number of nodes, to each side, that a channel depends on.
pub(super) const RADIUS: usize = 2;
/// Particles leave some cells of a void all but empty, so this is added to the density before its logarithm is taken.
const DENSITY_FLOOR: f32 = 0.02;
/// The first key of the random stream for noise, which sets it apart from those for weights and samples.
const NOISE_STREAM: u64 = 2;

/// The seven-point Laplacian of a cube of this `side`, on all but its outermost nodes.
fn laplacian(cube: &[f32], side: usize) -> Vec<f32> {
    let inner = side - 2;
    let mut result = vec![0.0; inner.pow(3)];
    result.par_chunks_mut(inner).enumerate().with_min_len(1024).for_each(|(row, result)| {
        let first = ((row / inner + 1) * side + row % inner + 1) * side + 1;
        result.iter_mut().zip(&cube[first..]).for_each(|(sum, centre)| *sum = -6.0 * centre);
        for start in [1, side, side * side].into_iter().flat_map(|stride| [first - stride, first + stride]) {
            result.iter_mut().zip(&cube[start..]).for_each(|(sum, neighbour)| *sum += neighbour);
        }
    });
    result
}

/// White noise of unit variance on a `cube` of a box. A node has the same value in every cube that holds it.
fn noise(cube: Crop, box_side: usize, key: &[u64], channel: usize) -> Vec<f32> {
    let nodes = |axis: usize| (cube.corner[axis]..).take(cube.side).map(move |node| node % box_side);
    let row = |(x, y): (usize, usize)| {
        let mut random = random::keyed(&[&[NOISE_STREAM, channel as u64, x as u64, y as u64], key].concat());
        let row: Vec<f32> = (0..box_side).map(|_| 3f32.sqrt() * random.random_range(-1.0..1.0)).collect();
        nodes(2).map(move |z| row[z])
    };
    iproduct!(nodes(0), nodes(1)).flat_map(row).collect()
}

/// Returns `[draw, x, y, z, channel]` on a `cube` of `cheap`. Each of the `noise_keys` gives one draw.
pub(super) fn channels(
    cheap: &Snapshot,
    cube: Crop,
    cosmology: &Cosmology,
    noise_channels: usize,
    noise_keys: &[Vec<u64>],
) -> Vec<f32> {
    let box_side = cheap.grid.side;
    let padded = Crop::around(cube.corner, RADIUS, cube.side + 2 * RADIUS, box_side);
    let map = |mut values: Vec<f32>, map: &(dyn Fn(f32) -> f32 + Sync)| {
        values.par_iter_mut().with_min_len(1 << 15).for_each(|value| *value = map(*value));
        values
    };
    let inner = |values: &[f32], margin: usize| {
        Crop { corner: [margin; 3], side: cube.side }.of_values(values, cube.side + 2 * margin)
    };
    // Quantum pressure changes a smooth density by its fourth derivative, which a network is slow to learn by itself.
    let logarithm =
        map(padded.of_values(cheap.real(Field::DENSITY), box_side), &|density| (density + DENSITY_FLOOR).ln());
    let second = laplacian(&logarithm, padded.side);
    let fourth = laplacian(&second, padded.side - 2);
    let radians = radians_per_speed(cheap, cosmology);
    // Each channel is of order 1 in a halo's outskirts. The second is the wave's amplitude.
    let fields = [
        map(inner(&logarithm, 2), &|value| 0.7 * value),
        map(inner(&logarithm, 2), &|value| 0.3 * (0.5 * value).exp()),
        map(inner(&second, 1), &|value| (2.0 * value).asinh()),
        map(fourth, &f32::asinh),
        map(cube.of_values(cheap.real(Field::DISPERSION), box_side), &|speed| (speed * radians).powi(2).ln_1p()),
    ];
    let jeans = cosmology.jeans_wavenumber(cheap.time) * cheap.grid.spacing();
    let constants = [3.0 * (jeans / 1.2).ln() as f32, (cheap.time / 0.15).ln() as f32];
    let draw = |key: &Vec<u64>| {
        let noise: Vec<_> =
            (0..noise_channels).into_par_iter().map(|channel| noise(cube, box_side, key, channel)).collect();
        interleave(&fields.iter().chain(&noise).collect::<Vec<_>>(), &constants)
    };
    noise_keys.iter().map(draw).concat()
}

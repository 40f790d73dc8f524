//! The mesh's fast kernels against sums over every particle and node.

use super::*;
use crate::field::Lattice;
use crate::field::testing::noise;

/// The cubic B-spline, and its derivative, at a distance in cells.
fn spline_at(offset: f64) -> [f64; 2] {
    let [far, near] = [2.0, 1.0].map(|reach: f64| (reach - offset.abs()).max(0.0));
    [(far.powi(3) - 4.0 * near.powi(3)) / 6.0, offset.signum() * (2.0 * near * near - 0.5 * far * far)]
}

/// For each axis, the weight of a node at a point, and its derivative.
fn splines(grid: Grid, cell: usize, point: [f64; 3]) -> [[f64; 2]; 3] {
    let node = Lattice { corner: [0.0; 3], grid }.point(cell);
    std::array::from_fn(|axis| spline_at(grid.nearest_image(point[axis] - node[axis]) / grid.spacing()))
}

fn weight(grid: Grid, cell: usize, point: [f64; 3]) -> f64 {
    splines(grid, cell, point).iter().map(|spline| spline[0]).product()
}

/// Particles that have moved by up to `reach` box lengths.
fn scattered(grid: Grid, reach: f64) -> Particles<f64> {
    let random = |seed, scale: f64| noise::<f64>(grid.cells(), seed).iter().map(|z| scale * z.re).collect::<Vec<_>>();
    Particles {
        grid,
        displacement: [0, 1, 2].map(|seed| random(seed, reach * grid.box_size)),
        velocity: [3, 4, 5].map(|seed| random(seed, 1.0)),
        mass: random(6, 0.5).iter().map(|mass| 1.0 + mass).collect(),
    }
}

#[test]
fn deposits_and_kicks_match_sums_over_every_node() {
    for (side, reach) in [(4, 0.3), (6, 2.5), (14, 0.1)] {
        let grid = Grid::new(side, 3.0);
        let mut particles = scattered(grid, reach);
        let mut mesh = Mesh::new(grid);
        mesh.deposit(&particles);
        for (cell, found) in mesh.to_nodes().into_iter().enumerate().step_by(5) {
            let expected: f64 =
                (0..grid.cells()).map(|i| particles.mass[i] * weight(grid, cell, particles.position(i))).sum();
            assert!((found - expected).abs() < 1e-12, "{side}: {found} and {expected}");
        }
        MeshPoisson::new(grid, 1.0).solve(&mut mesh, None);
        let potential = mesh.to_nodes();
        let before = particles.velocity.clone();
        mesh.kick(&mut particles, 0.5, 2.0);
        for (index, axis) in itertools::iproduct!((0..grid.cells()).step_by(7), 0..3) {
            let term = |cell: usize| {
                let splines = splines(grid, cell, particles.position(index));
                potential[cell] * (0..3).map(|other| splines[other][usize::from(other == axis)]).product::<f64>()
            };
            let gradient = (0..grid.cells()).map(term).sum::<f64>() / grid.spacing();
            assert!((particles.velocity[axis][index] - 0.5 * before[axis][index] + 2.0 * gradient).abs() < 1e-12);
        }
    }
}

#[test]
fn a_deposit_has_the_same_bits_on_any_number_of_threads() {
    for reach in [0.02, 0.2, 1.5] {
        let particles = scattered(Grid::new(40, 1.0), reach);
        let deposits = [1, 2, 3, 7].map(|threads| {
            let mut mesh = Mesh::new(particles.grid);
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| mesh.deposit(&particles));
            mesh.to_nodes()
        });
        assert!(deposits.iter().all(|deposit| *deposit == deposits[0]));
        assert!((deposits[0].iter().sum::<f64>() / particles.mass.iter().sum::<f64>() - 1.0).abs() < 1e-12);
    }
}

#[test]
fn a_footprint_treats_a_lattice_as_particles_across_the_edges_of_the_box() {
    let grid = Grid::new(8, 2.0);
    for size in [0.7, 2.6] {
        let lattice = Lattice { corner: [1.7, -0.2, 0.4], grid: Grid::new(6, size) };
        let points = 0..lattice.grid.cells();
        let density: Vec<_> = noise::<f32>(points.len(), 1).iter().map(|z| 1.0 + z.re).collect();
        let footprint = Footprint::new(lattice, grid);
        let mut mesh = Mesh::<f64>::new(grid);
        footprint.add_to(&mut mesh, &footprint.deposit(&density, 3.0));
        let nodes = mesh.to_nodes();
        let unit = 3.0 * (lattice.grid.spacing() / grid.spacing()).powi(3);
        for (cell, found) in nodes.iter().enumerate() {
            let expected: f64 =
                points.clone().map(|i| f64::from(density[i]) * weight(grid, cell, lattice.point(i))).sum();
            assert!((found - unit * expected).abs() < 1e-5 * unit);
        }
        let mut plane = vec![0.0; 36];
        footprint.sample_plane::<f64>(&footprint.read(&mesh), 4, &mut plane);
        for (index, found) in plane.into_iter().enumerate() {
            let expected: f64 =
                (0..grid.cells()).map(|cell| nodes[cell] * weight(grid, cell, lattice.point(4 * 36 + index))).sum();
            assert!((found - expected).abs() < 1e-12);
        }
    }
}

#[test]
fn the_dispersion_is_that_of_the_particles_on_each_node_in_any_frame() {
    let grid = Grid::new(6, 3.0);
    let mut particles = scattered(grid, 0.4);
    let mut mesh = Mesh::new(grid);
    mesh.deposit(&particles);
    let at_rest = dispersion::dispersion(&particles, &mesh, 0.5);
    for (cell, found) in at_rest.iter().enumerate().step_by(5) {
        let mass = |i: usize| particles.mass[i] * weight(grid, cell, particles.position(i));
        let mean = |value: &dyn Fn(usize) -> f64| {
            (0..grid.cells()).map(|i| mass(i) * value(i)).sum::<f64>() / (0..grid.cells()).map(mass).sum::<f64>()
        };
        let variance = |u: &Vec<f64>| {
            let bulk = mean(&|i| u[i]);
            mean(&|i| (u[i] - bulk).powi(2))
        };
        let expected = (particles.velocity.iter().map(variance).sum::<f64>() / 3.0).sqrt() / 0.5;
        assert!((found - expected).abs() < 1e-12, "{found} and {expected}");
    }
    particles.velocity[1].iter_mut().for_each(|u| *u += 30.0);
    let moving = dispersion::dispersion(&particles, &mesh, 0.5);
    assert!(moving.iter().zip(at_rest).all(|(moving, at_rest)| (moving - at_rest).abs() < 1e-9));
}

#[test]
fn smoothing_is_a_deposit_of_the_fine_nodes() {
    for (from, to) in [(12, 4), (14, 6), (6, 6)] {
        let [fine, mesh] = [from, to].map(|side| Grid::new(side, 1.0));
        let density: Vec<_> = noise::<f32>(fine.cells(), 0).iter().map(|z| 1.0 + z.re).collect();
        for (cell, found) in smoothing::smooth_to_mesh(&density, from, to).into_iter().enumerate() {
            let point = |node| Lattice { corner: [0.0; 3], grid: fine }.point(node);
            let sum: f64 =
                (0..fine.cells()).map(|node| f64::from(density[node]) * weight(mesh, cell, point(node))).sum();
            assert!((f64::from(found) - sum * mesh.cells() as f64 / fine.cells() as f64).abs() < 1e-5);
        }
    }
}

//! Particles that are moved by second-order Lagrangian perturbation theory (2LPT), and the wave that they stand for.

use std::f64::consts::PI;

use rayon::prelude::*;

use crate::cosmology::{Clock, Cosmology};
use crate::field::{Complex, Fft3, Grid, Modes, Particles, Real, complex};

/// Moves a particle from each node, given the modes of the linear δ at the scale factor `a`.
pub(crate) fn displace<T: Real>(contrast: Modes<T>, grid: Grid, cosmology: &Cosmology, a: f64) -> Particles<T> {
    let mut fft = Fft3::new(grid.side);
    let phi1 = contrast.inverse_laplacian(grid, 1.0);
    let phi2 = second_order(&phi1, grid, &mut fft);
    let omega = cosmology.omega_m_at(a);
    let f1 = cosmology.growth_rate(a);
    let f2 = 2.0 * omega.powf(6.0 / 11.0);
    let d2 = -3.0 / 7.0 * omega.powf(-1.0 / 143.0);
    let expansion = cosmology.dlna_dtau(a);
    let mut displacement: [Vec<T>; 3] = Default::default();
    let mut velocity: [Vec<T>; 3] = Default::default();
    for axis in 0..3 {
        // `s` and `u` start as the gradients of the two potentials, and become the displacement and the velocity.
        let [mut s, mut u] = [&phi1, &phi2].map(|potential| fft.inverse_real(potential.clone().derivative(grid, axis)));
        s.par_iter_mut().zip(&mut u).for_each(|(s, u)| {
            let s1 = -s.wide();
            let s2 = d2 * u.wide();
            *s = T::of(s1 + s2);
            *u = T::of(expansion * (f1 * s1 + f2 * s2));
        });
        displacement[axis] = s;
        velocity[axis] = u;
    }
    drop((phi1, phi2));
    Particles { grid, displacement, velocity, mass: vec![T::one(); grid.cells()] }
}

/// Moves particles from the cell centres, and deposits them on the nodes with cloud-in-cell weights. Returns δ, and the
/// modes of the phase θ, where λ∇²θ = ∇·u and λ = ħ/m.
pub(crate) fn deposit<T: Real>(
    mut contrast: Modes<T>,
    grid: Grid,
    cosmology: &Cosmology,
    a: f64,
) -> (Vec<T>, Modes<T>) {
    let mut fft = Fft3::new(grid.side);
    // Shift by half a cell along each axis, so that node i holds the value at the centre of cell i.
    contrast.update(|mode, z| z * complex(Complex::cis(PI * mode.iter().sum::<i64>() as f64 / grid.side as f64)));
    let Particles { displacement, velocity, mass, .. } = displace(contrast, grid, cosmology, a);
    drop(mass);
    let nodes = cloud_in_cell(displacement, velocity, grid);

    let mut divergence = vec![T::zero(); grid.cells()];
    for axis in 0..3 {
        let mean_velocity: Vec<T> = nodes.par_iter().map(|node| node[axis + 1] / node[0]).collect();
        let gradient = fft.forward_real(&mean_velocity).derivative(grid, axis);
        divergence.par_iter_mut().zip(fft.inverse_real(gradient)).for_each(|(sum, gradient)| *sum += gradient);
    }
    let phase = fft.forward_real(&divergence).inverse_laplacian(grid, cosmology.hbar_over_m().recip());
    (nodes.par_iter().map(|node| node[0] - T::one()).collect(), phase)
}

/// The second-order potential ∇⁻² Σ_{i<j} (φ,ii φ,jj − φ,ij²), from the first-order potential φ.
fn second_order<T: Real>(phi1: &Modes<T>, grid: Grid, fft: &mut Fft3<T>) -> Modes<T> {
    let mut hessian = |i, j| fft.inverse_real(phi1.clone().derivative(grid, i).derivative(grid, j));
    let [xx, yy, zz] = [0, 1, 2].map(|axis| hessian(axis, axis));
    let mut source: Vec<T> = (xx, yy, zz).into_par_iter().map(|(xx, yy, zz)| xx * yy + xx * zz + yy * zz).collect();
    for (i, j) in [(0, 1), (0, 2), (1, 2)] {
        source.par_iter_mut().zip(hessian(i, j)).for_each(|(sum, shear)| *sum -= shear * shear);
    }
    fft.forward_real(&source).inverse_laplacian(grid, 1.0)
}

/// Returns the mass and the momentum on each node. One thread adds the particles, in order.
fn cloud_in_cell<T: Real>(displacement: [Vec<T>; 3], velocity: [Vec<T>; 3], grid: Grid) -> Vec<[T; 4]> {
    let mut nodes = vec![[T::zero(); 4]; grid.cells()];
    let nodes_and_weights = |index: usize, displacement: T| {
        let offset = 0.5 + displacement.wide() / grid.spacing();
        let below = offset.floor();
        let node = (index as i64).wrapping_add(below as i64).rem_euclid(grid.side as i64) as usize;
        let next = if node + 1 == grid.side { 0 } else { node + 1 };
        [(node, T::of(1.0 - (offset - below))), (next, T::of(offset - below))]
    };
    for (cell, (i, j, k)) in itertools::iproduct!(0..grid.side, 0..grid.side, 0..grid.side).enumerate() {
        let mass_and_momentum = [T::one(), velocity[0][cell], velocity[1][cell], velocity[2][cell]];
        let xs = nodes_and_weights(i, displacement[0][cell]);
        let ys = nodes_and_weights(j, displacement[1][cell]);
        let zs = nodes_and_weights(k, displacement[2][cell]);
        for corner in 0..8 {
            let x = xs[corner / 4];
            let y = ys[corner / 2 % 2];
            let z = zs[corner % 2];
            let node = &mut nodes[grid.cell([x.0, y.0, z.0])];
            let weight = x.1 * y.1 * z.1;
            *node = std::array::from_fn(|i| node[i] + weight * mass_and_momentum[i]);
        }
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For δ = A cos px + B cos qy the source is AB cos px cos qy, with the wavenumber √(p² + q²).
    #[test]
    fn the_second_order_displacement_of_crossed_waves_has_its_closed_form() {
        let grid = Grid::new(16, 2.0);
        let mut fft = Fft3::<f64>::new(16);
        let a = 0.3;
        let b = 0.2;
        let p = grid.fundamental();
        let q = 2.0 * grid.fundamental();
        let field = |f: &dyn Fn(f64, f64) -> f64| -> Vec<f64> {
            let position = |cell| grid.node(cell).map(|i| i as f64 * grid.spacing());
            (0..grid.cells()).map(position).map(|[x, y, _]| f(x, y)).collect()
        };
        let phi1 = fft.forward_real(&field(&|x, y| a * (p * x).cos() + b * (q * y).cos())).inverse_laplacian(grid, 1.0);
        let phi2 = second_order(&phi1, grid, &mut fft);
        let scale = a * b / (p * p + q * q);
        let expected = [
            field(&|x, y| scale * p * (p * x).sin() * (q * y).cos()),
            field(&|x, y| scale * q * (p * x).cos() * (q * y).sin()),
            field(&|_, _| 0.0),
        ];
        for (axis, expected) in expected.iter().enumerate() {
            let found = fft.inverse_real(phi2.clone().derivative(grid, axis));
            assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-15));
        }
    }
}

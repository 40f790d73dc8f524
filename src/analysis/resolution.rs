//! Estimates, from a wavefunction alone, the error in its density that a finer grid would remove.
//!
//! What a grid misses is about as large as what it holds just below its Nyquist wavenumber. Call that part ψ₊. The
//! density then errs by about 2·Re(ψ*ψ₊), whose mean square is 2|ψ|²|ψ₊|².

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use crate::field::{Complex, Fft3, Grid, Modes, Real, signed_wavenumber, simd, widen};

/// A run is unresolved once [`grid_error`] passes this.
pub(crate) const MAX_GRID_ERROR: f64 = 0.01;

/// ψ₊ is ψ weighted by (k/k_Nyquist) to this power, on each axis.
const STEEPNESS: i32 = 16;
/// The densest region reaches this many cells to each side of the peak.
const PEAK_RADIUS: usize = 2;
/// The largest factor by which the true error exceeded the estimate in smooth flows, in runs that were compared with a
/// grid twice as fine.
const FLOW_MARGIN: f64 = 1.3;
/// The same factor at a collapsed peak. A peak between nodes cancels much of its own ψ₊ by aliasing.
const PEAK_MARGIN: f64 = 3.0;
/// The margin rises from [`FLOW_MARGIN`] to [`PEAK_MARGIN`] between these peak densities.
const PEAK_DENSITIES: [f64; 2] = [1.5, 5.5];
/// A contrast below this evolves linearly, which any grid gets right, and its ψ₊ is mostly rounding.
const MIN_CONTRAST: f64 = 1e-3;

/// An upper estimate of ‖Δρ‖/‖δ‖, over the box or over its densest region, whichever is greater. `modes` must be the
/// modes of `psi`.
pub(crate) fn grid_error<T: Real>(psi: &[Complex<T>], mut modes: Modes<T>, grid: Grid) -> f64 {
    let side = grid.side;
    let low_pass: Vec<_> =
        (0..side).map(|i| 1.0 - (2.0 * signed_wavenumber(i, side) as f64 / side as f64).powi(STEEPNESS)).collect();
    modes.planes_mut().zip(&low_pass).for_each(|(plane, x)| {
        for (row, z) in plane.chunks_exact_mut(side).zip(&low_pass) {
            row.iter_mut().zip(&low_pass).for_each(|(mode, y)| *mode *= T::of(1.0 - x * z * y));
        }
    });
    Fft3::new(side).inverse_in_place(&mut modes);
    let psi_plus: Vec<_> = modes.planes().collect();
    let plane_sums: Vec<_> = psi
        .par_chunks_exact(side * side)
        .zip(&psi_plus)
        .map(|(psi, psi_plus)| simd::density_sums(psi, psi_plus))
        .collect();
    let relative_error = |cells: usize, sums: &[[f64; 3]]| {
        let [squares, products] = [0, 1].map(|which| sums.iter().map(|part| part[which]).sum::<f64>());
        (2.0 * products / (squares + cells as f64 * MIN_CONTRAST.powi(2))).sqrt()
    };

    let x = plane_sums.iter().position_max_by(|a, b| a[2].total_cmp(&b[2])).unwrap_or(0);
    let peak_density = plane_sums[x][2];
    let densities = psi[x * side * side..][..side * side].iter().map(|&z| widen(z).norm_sqr());
    let peak = x * side * side + densities.position_max_by(f64::total_cmp).unwrap_or(0);
    let [xs, ys, zs] =
        grid.node(peak).map(|centre| (0..=2 * PEAK_RADIUS).map(move |i| (centre + side + i - PEAK_RADIUS) % side));
    let cell = |(x, y, z): (usize, usize, usize)| {
        simd::density_sums(&[psi[grid.cell([x, y, z])]], &[psi_plus[x][y * side + z]])
    };
    let region = iproduct!(xs, ys, zs).map(cell).collect_vec();

    let collapse = ((peak_density - PEAK_DENSITIES[0]) / (PEAK_DENSITIES[1] - PEAK_DENSITIES[0])).clamp(0.0, 1.0);
    let margin = FLOW_MARGIN + collapse * (PEAK_MARGIN - FLOW_MARGIN);
    (FLOW_MARGIN * relative_error(grid.cells(), &plane_sums)).max(margin * relative_error(region.len(), &region))
}

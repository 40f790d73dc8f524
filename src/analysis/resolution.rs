//! How wrong a wavefunction's density is for want of a finer grid, judged from the field alone.
//!
//! What a grid misses is about as large as what it holds just below its Nyquist wavenumber. So with
//! ψ₊ that part of ψ, the density errs by about 2·Re(ψ*ψ₊), whose mean square is 2|ψ|²|ψ₊|².

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use crate::field::{Complex, Fft3, Grid, Modes, Real, signed, simd, widen};

/// A run is unresolved once [`grid_error`] passes this.
pub(crate) const MAX_GRID_ERROR: f64 = 0.01;

/// ψ₊ is ψ weighted by (k/k_Nyquist) to this power, on each axis.
const STEEPNESS: i32 = 16;
/// The densest region reaches so many cells to each side of the peak.
const RADIUS: usize = 2;
/// The most that the true error exceeded the estimate by, in runs beside a grid twice as fine: in smooth
/// flows, and at a collapsed peak. A peak between nodes cancels much of its own ψ₊ by aliasing.
const FLOW_MARGIN: f64 = 1.3;
const PEAK_MARGIN: f64 = 3.0;
/// The margin rises from one to the other between these peak densities.
const PEAKS: [f64; 2] = [1.5, 5.5];
/// A fainter contrast evolves linearly, which any grid gets right, and its ψ₊ is mostly rounding.
const MIN_CONTRAST: f64 = 1e-3;

/// An upper estimate of ‖Δρ‖/‖δ‖, over the box or over its densest region, whichever is greater.
/// `modes` are those of `psi`.
pub(crate) fn grid_error<T: Real>(psi: &[Complex<T>], mut modes: Modes<T>, grid: Grid) -> f64 {
    let side = grid.side;
    let kept: Vec<_> = (0..side).map(|i| 1.0 - (2.0 * signed(i, side) as f64 / side as f64).powi(STEEPNESS)).collect();
    modes.planes_mut().zip(&kept).for_each(|(plane, x)| {
        for (row, z) in plane.chunks_exact_mut(side).zip(&kept) {
            row.iter_mut().zip(&kept).for_each(|(mode, y)| *mode *= T::of(1.0 - x * z * y));
        }
    });
    Fft3::new(side).inverse_in_place(&mut modes);
    let high: Vec<_> = modes.planes().collect();
    let planes: Vec<_> =
        psi.par_chunks_exact(side * side).zip(&high).map(|(psi, high)| simd::density_sums(psi, high)).collect();
    let relative = |cells: usize, sums: &[[f64; 3]]| {
        let [squares, products] = [0, 1].map(|which| sums.iter().map(|part| part[which]).sum::<f64>());
        (2.0 * products / (squares + cells as f64 * MIN_CONTRAST.powi(2))).sqrt()
    };

    let x = planes.iter().position_max_by(|a, b| a[2].total_cmp(&b[2])).unwrap_or(0);
    let height = planes[x][2];
    let densities = psi[x * side * side..][..side * side].iter().map(|&z| widen(z).norm_sqr());
    let peak = x * side * side + densities.position_max_by(f64::total_cmp).unwrap_or(0);
    let [xs, ys, zs] = grid.node(peak).map(|centre| (0..=2 * RADIUS).map(move |i| (centre + side + i - RADIUS) % side));
    let cell =
        |(x, y, z): (usize, usize, usize)| simd::density_sums(&[psi[grid.cell([x, y, z])]], &[high[x][y * side + z]]);
    let region = iproduct!(xs, ys, zs).map(cell).collect_vec();

    let collapse = ((height - PEAKS[0]) / (PEAKS[1] - PEAKS[0])).clamp(0.0, 1.0);
    let margin = FLOW_MARGIN + collapse * (PEAK_MARGIN - FLOW_MARGIN);
    (FLOW_MARGIN * relative(grid.cells(), &planes)).max(margin * relative(region.len(), &region))
}

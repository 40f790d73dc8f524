//! How wrong a wavefunction's density is for want of a finer grid, judged from the field alone.
//!
//! What a grid misses is about as large as what it holds just below its Nyquist wavenumber. So with
//! ψ₊ that part of ψ, the density errs by about 2·Re(ψ*ψ₊), whose mean square is 2|ψ|²|ψ₊|².

use itertools::iproduct;
use rayon::prelude::*;

use crate::field::{Complex, Fft3, Grid, Modes, Real, signed, sum_cells, widen};

/// A run is unresolved once [`grid_error`] passes this.
pub const MAX_GRID_ERROR: f64 = 0.01;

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
const LEAST_CONTRAST: f64 = 1e-3;

/// An upper estimate of ‖Δρ‖/‖δ‖, over the box or over its densest region, whichever is greater.
/// `modes` are those of `psi`.
pub fn grid_error<T: Real>(psi: &[Complex<T>], mut modes: Modes<T>, grid: Grid) -> f64 {
    let n = grid.n;
    let kept: Vec<_> = (0..n).map(|i| 1.0 - (2.0 * signed(i, n) as f64 / n as f64).powi(STEEPNESS)).collect();
    modes.planes_mut().zip(&kept).for_each(|(plane, x)| {
        for (row, z) in plane.chunks_exact_mut(n).zip(&kept) {
            row.iter_mut().zip(&kept).for_each(|(mode, y)| *mode *= T::of(1.0 - x * z * y));
        }
    });
    let high = Fft3::new(n).inverse(modes);
    let density = |cell: usize| widen(psi[cell]).norm_sqr();
    let squares = |cell: usize| {
        [2.0 * density(cell) * widen(high[cell]).norm_sqr(), (density(cell) - 1.0).powi(2) + LEAST_CONTRAST.powi(2)]
    };
    let relative = |[error, contrast]: [f64; 2]| (error / contrast).sqrt();

    let densest = |best: (usize, f64), next: (usize, f64)| if next.1 > best.1 { next } else { best };
    let of_plane = |x: usize| (x * n * n..(x + 1) * n * n).map(|cell| (cell, density(cell))).fold((0, 0.0), densest);
    let (peak, height) = (0..n).into_par_iter().map(of_plane).reduce(|| (0, 0.0), densest);
    let [xs, ys, zs] = grid.node(peak).map(|centre| (0..=2 * RADIUS).map(move |i| (centre + n + i - RADIUS) % n));
    let region = iproduct!(xs, ys, zs).map(|(x, y, z)| squares(grid.cell([x, y, z])));
    let local = region.fold([0.0; 2], |sums, terms| [sums[0] + terms[0], sums[1] + terms[1]]);

    let collapse = ((height - PEAKS[0]) / (PEAKS[1] - PEAKS[0])).clamp(0.0, 1.0);
    let margin = FLOW_MARGIN + collapse * (PEAK_MARGIN - FLOW_MARGIN);
    (FLOW_MARGIN * relative(sum_cells(grid, squares))).max(margin * relative(local))
}

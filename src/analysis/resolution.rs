//! Estimates, from a wavefunction alone, the error in its density that a finer grid would remove.
//!
//! What a grid misses is about as large as what it holds just below its Nyquist wavenumber. Call that part ψ₊. The
//! density then errs by about 2·Re(ψ*ψ₊), whose mean square is 2|ψ|²|ψ₊|².

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use crate::field::{Complex, Fft3, Grid, Modes, Real, signed_wavenumber, simd, widen};

/// A run is unresolved once [`grid_error`] passes this.
pub(crate) const MAX_GRID_ERROR: f64 = 0.01;
/// A finer grid goes on only from a state with less error than this. It cannot see the error that it inherits, which
/// grows up to fivefold as a peak collapses.
pub(crate) const MAX_INHERITED_ERROR: f64 = 1e-3;

/// ψ₊ is ψ weighted by (k/k_Nyquist) to this power, on each axis.
const STEEPNESS: i32 = 16;
/// A region reaches this many cells to each side of its centre.
const REGION_RADIUS: usize = 2;
/// A region's margin rises from that of a smooth flow to that of a peak between these peak densities.
const PEAK_DENSITIES: [f64; 2] = [1.5, 5.5];
/// A contrast below this evolves linearly, which any grid gets right, and its ψ₊ is mostly rounding.
const MIN_CONTRAST: f64 = 1e-3;

/// The factors by which a solver's true error may exceed the estimate. They come from runs that were compared with a
/// finer grid.
#[derive(Clone, Copy)]
pub(crate) struct Margins {
    pub flow: f64,
    /// A collapsed peak between nodes cancels much of its own ψ₊ by aliasing.
    pub peak: f64,
}

impl Margins {
    /// The margins for ψ itself.
    pub(crate) const WAVE: Self = Self { flow: 1.3, peak: 3.0 };
}

/// A field and its ψ₊, as planes along `x`.
pub(crate) struct ErrorField<'a, T> {
    grid: Grid,
    margins: Margins,
    psi: Vec<&'a [Complex<T>]>,
    psi_plus: Vec<&'a [Complex<T>]>,
    /// For each plane, Σδ², Σ|ψ|²|ψ₊|² and the largest |ψ|².
    plane_sums: Vec<[f64; 3]>,
}

impl<'a, T: Real> ErrorField<'a, T> {
    /// `modes` must be the modes of `psi`. They are turned into ψ₊.
    pub(crate) fn new(
        psi: Vec<&'a [Complex<T>]>,
        modes: &'a mut Modes<T>,
        fft: &mut Fft3<T>,
        grid: Grid,
        margins: Margins,
    ) -> Self {
        let side = grid.side;
        let low_pass: Vec<_> =
            (0..side).map(|i| 1.0 - (2.0 * signed_wavenumber(i, side) as f64 / side as f64).powi(STEEPNESS)).collect();
        modes.planes_mut().zip(&low_pass).for_each(|(plane, x)| {
            for (row, z) in plane.chunks_exact_mut(side).zip(&low_pass) {
                row.iter_mut().zip(&low_pass).for_each(|(mode, y)| *mode *= T::of(1.0 - x * z * y));
            }
        });
        fft.inverse_in_place(modes);
        let psi_plus: Vec<_> = modes.planes().collect();
        let plane_sums =
            psi.par_iter().zip(&psi_plus).map(|(psi, psi_plus)| simd::density_sums(psi, psi_plus)).collect();
        Self { grid, margins, psi, psi_plus, plane_sums }
    }

    /// An upper estimate of ‖Δρ‖/‖δ‖ over the whole box.
    pub(crate) fn in_box(&self) -> f64 {
        self.margins.flow * relative_error(&self.plane_sums, self.grid.cells() as f64 * MIN_CONTRAST.powi(2))
    }

    /// The same estimate for the region around the highest peak.
    pub(crate) fn at_peak(&self) -> f64 {
        let x = self.plane_sums.iter().position_max_by(|a, b| a[2].total_cmp(&b[2])).unwrap_or(0);
        let peak = self.psi[x].iter().map(|&z| widen(z).norm_sqr()).position_max_by(f64::total_cmp).unwrap_or(0);
        self.in_region(x * self.grid.side.pow(2) + peak, MIN_CONTRAST.powi(2))
    }

    /// The same estimate for the region around the largest error, which in a large box is seldom at the highest peak.
    /// That region may have little contrast of its own, so the box's is added.
    pub(crate) fn at_largest_error(&self) -> f64 {
        let row_error = |x: usize, y: usize| {
            let row = y * self.grid.side..(y + 1) * self.grid.side;
            simd::density_sums(&self.psi[x][row.clone()], &self.psi_plus[x][row])[1]
        };
        let cell_error = |x: usize, cell: usize| (self.psi[x][cell] * self.psi_plus[x][cell]).norm_sqr().wide();
        let largest_in_plane = |x| {
            let mut largest = (0.0, 0);
            for y in 0..self.grid.side {
                // No cell of a row can beat the largest unless the row's sum does.
                if row_error(x, y) > largest.0 {
                    let cells = (y * self.grid.side..(y + 1) * self.grid.side).map(|cell| (cell_error(x, cell), cell));
                    largest = cells.fold(largest, |a, b| if b.0 > a.0 { b } else { a });
                }
            }
            largest
        };
        let largest: Vec<_> = (0..self.grid.side).into_par_iter().map(largest_in_plane).collect();
        let x = largest.iter().position_max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or(0);
        let variance = self.plane_sums.iter().map(|sums| sums[0]).sum::<f64>() / self.grid.cells() as f64;
        self.in_region(x * self.grid.side.pow(2) + largest[x].1, variance + MIN_CONTRAST.powi(2))
    }

    fn in_region(&self, centre: usize, added_variance: f64) -> f64 {
        let side = self.grid.side;
        let [xs, ys, zs] = self
            .grid
            .node(centre)
            .map(|centre| (0..=2 * REGION_RADIUS).map(move |i| (centre + side + i - REGION_RADIUS) % side));
        let cell = |(x, y, z): (usize, usize, usize)| {
            simd::density_sums(&[self.psi[x][y * side + z]], &[self.psi_plus[x][y * side + z]])
        };
        let region = iproduct!(xs, ys, zs).map(cell).collect_vec();
        let peak_density = region.iter().map(|sums| sums[2]).fold(0.0, f64::max);
        let collapse = ((peak_density - PEAK_DENSITIES[0]) / (PEAK_DENSITIES[1] - PEAK_DENSITIES[0])).clamp(0.0, 1.0);
        let Margins { flow, peak } = self.margins;
        (flow + collapse * (peak - flow)) * relative_error(&region, region.len() as f64 * added_variance)
    }
}

fn relative_error(sums: &[[f64; 3]], added_squares: f64) -> f64 {
    let [squares, products] = [0, 1].map(|which| sums.iter().map(|part| part[which]).sum::<f64>());
    (2.0 * products / (squares + added_squares)).sqrt()
}

/// An upper estimate of ‖Δρ‖/‖δ‖ for ψ, over the box or over its densest region, whichever is greater. `modes` must be
/// the modes of `psi`.
pub(crate) fn grid_error<T: Real>(psi: &[Complex<T>], mut modes: Modes<T>, grid: Grid) -> f64 {
    let planes = psi.chunks_exact(grid.side * grid.side).collect();
    let errors = ErrorField::new(planes, &mut modes, &mut Fft3::new(grid.side), grid, Margins::WAVE);
    errors.in_box().max(errors.at_peak())
}

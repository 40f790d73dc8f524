//! Measures the density on a mesh, and says up to which wavenumber particles get it right.

use super::mesh::Mesh;
use super::spline;
use crate::analysis::{Diagnostics, measure_density};
use crate::cosmology::{Cosmology, interpolate};
use crate::field::{Modes, Real, sum_cells};

/// Pairs of the variance of δ on the mesh, and the share of the Nyquist wavenumber up to which P(k) is then right to
/// about 10%. Halos, whose centres the mesh softens, set the power at the higher variances.
const NYQUIST_SHARES: [(f64, f64); 4] = [(0.0, 0.5), (3.0, 0.5), (6.0, 0.26), (f64::MAX, 0.26)];
/// Quantum pressure changes P(k) by less than 10% up to this share of the Jeans wavenumber.
const MAX_JEANS_SHARE: f64 = 0.45;

/// What a snapshot needs of a mesh that holds a density.
pub(crate) struct MeasuredMesh<T> {
    /// The density, as the spline has smoothed it.
    pub density: Vec<T>,
    /// The modes of δ, with that smoothing divided out.
    pub contrast: Modes<T>,
    pub diagnostics: Diagnostics,
}

impl<T: Real> MeasuredMesh<T> {
    /// The modes and the spectrum are those of a grid of this `side`, which is no coarser than the mesh.
    pub(crate) fn new(mesh: &Mesh<T>, side: usize, a: f64, cosmology: &Cosmology) -> Self {
        let grid = mesh.grid;
        let density = mesh.to_nodes();
        let jeans = cosmology.jeans_wavenumber(a);
        let variance = sum_cells(grid, |cell| [(density[cell].wide() - 1.0).powi(2)])[0] / grid.cells() as f64;
        let nyquist_share = interpolate(&NYQUIST_SHARES, variance).unwrap_or_default();
        let max_wavenumber = (nyquist_share * grid.nyquist()).min(MAX_JEANS_SHARE * jeans);
        let (contrast, diagnostics) = measure_density(&density, grid, side, spline::window, max_wavenumber, cosmology);
        Self { density, contrast, diagnostics }
    }
}

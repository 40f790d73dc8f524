//! Poisson's equation in Fourier space, on a few lines at a time.

use bytemuck::cast_slice_mut;

use crate::field::simd::*;
use crate::field::{Complex, Grid, PassTotals, Real, signed_wavenumber};

/// The Green's function of Poisson's equation.
pub(crate) struct PoissonKernel<T> {
    /// k² in fundamentals, for both parts of each mode of a line.
    squares: Vec<T>,
    /// The factor in V̂ = scale·δ̂/k², which includes the transform's normalisation.
    scale: f64,
    /// Two tables that are laid out as `squares` is. Each mode is multiplied by the product of the first along its
    /// three axes, minus that of the second.
    filter: Option<[Vec<T>; 2]>,
}

impl<T: Real> PoissonKernel<T> {
    /// `strength` is (3/2) Ωm H₀² over the squared fundamental.
    pub(crate) fn new(side: usize, strength: f64) -> Self {
        Self {
            squares: (0..2 * side).map(|i| T::of(signed_wavenumber(i / 2, side).pow(2) as f64)).collect(),
            scale: -strength / side.pow(3) as f64,
            filter: None,
        }
    }

    /// Multiplies each mode by `gain(k)` for each axis, with k in fundamentals. With a `range` s, it also keeps only
    /// the share 1 − exp(−k²s²), which is the gravity within a few s.
    pub(crate) fn filtered(self, grid: Grid, gain: impl Fn(f64) -> f64, range: Option<f64>) -> Self {
        let long_range = |k: f64| range.map_or(0.0, |range| (-(k * grid.fundamental() * range).powi(2)).exp());
        let table = |factor: &dyn Fn(f64) -> f64| {
            // Products of smaller factors would be subnormal, which is slow.
            let value = |square: &T| Some(factor(square.wide().sqrt())).filter(|&value| value > 1e-10).unwrap_or(0.0);
            self.squares.iter().map(|square| T::of(value(square))).collect()
        };
        Self { filter: Some([table(&gain), table(&|k| gain(k) * long_range(k))]), ..self }
    }

    /// Turns δ̂ into V̂, and returns these lines' part of W = ⟨Vδ⟩/2. `first` is the index of the first line.
    pub(crate) fn apply(&self, first: usize, lines: &mut [Complex<T>]) -> PassTotals {
        if first == 0 {
            lines[0] = Complex::default();
        }
        dispatch!(Level::new(), simd => self.apply_with(simd, first, lines))
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, simd: S, first: usize, lines: &mut [Complex<T>]) -> PassTotals {
        let side = self.squares.len() / 2;
        let splat = |value: f64| Vector::<T, S>::splat(simd, T::of(value));
        let scale = splat(self.scale);
        let one = splat(1.0);
        let squares = &self.squares[..2 * side];
        let mut total = splat(0.0);
        for (column, line) in (first..).zip(lines.chunks_exact_mut(side)) {
            let z = column / side;
            let y = column % side;
            let transverse_square = squares[2 * z] + squares[2 * y];
            let line = &mut cast_slice_mut::<_, T>(line)[..2 * side];
            let mut product = splat(0.0);
            for_lanes::<T, S>(
                simd,
                2 * side,
                #[inline(always)]
                |lanes| {
                    let delta = lanes.load(line);
                    let mut potential = delta * (scale / (lanes.load(squares) + transverse_square).max(one));
                    if let Some([all, long]) = &self.filter {
                        potential *= lanes.load(all) * (all[2 * z] * all[2 * y])
                            - lanes.load(long) * (long[2 * z] * long[2 * y]);
                    }
                    product = potential.mul_add(delta, product);
                    lanes.store(potential, line);
                },
            );
            // Modes with kz < 0 are not stored, and mirror those with kz > 0.
            total += if z == 0 || 2 * z == side { product } else { product + product };
        }
        PassTotals::of_sums([0.5 * total.reduce_sum().wide() / side.pow(3) as f64, 0.0, 0.0])
    }
}

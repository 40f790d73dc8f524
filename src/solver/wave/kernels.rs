//! The multiplications that the solver makes in Fourier space, on a few lines at a time.

use bytemuck::cast_slice_mut;

use crate::field::simd::*;
use crate::field::{Complex, PassTotals, Real, is_edge, signed_wavenumber};

/// The [drift](super::drift) along one axis, as the change that it makes.
pub(crate) struct DriftKernel<T> {
    /// The factors divided by the side, laid out for [`complex_mul`].
    re: Vec<T>,
    im: Vec<T>,
    /// A mask that is 1 for both parts of every mode but the constant one.
    varying: Vec<T>,
    /// A mask that is 1 for both parts of every mode beyond 3/4 of Nyquist.
    edge: Vec<T>,
}

impl<T: Real> DriftKernel<T> {
    pub(crate) fn new(side: usize) -> Self {
        Self {
            re: vec![T::zero(); 2 * side],
            im: vec![T::zero(); 2 * side],
            varying: (0..2 * side).map(|i| (i >= 2).into()).collect(),
            edge: (0..2 * side).map(|i| is_edge(signed_wavenumber(i / 2, side), side).into()).collect(),
        }
    }

    /// Sets the factors from the `change` in the mode of each wavenumber.
    pub(crate) fn set(&mut self, change: impl Fn(i64) -> Complex<f64>) {
        let side = self.re.len() / 2;
        for i in 0..side {
            let change = change(signed_wavenumber(i, side)) / side as f64;
            self.re[2 * i..][..2].fill(T::of(change.re));
            self.im[2 * i..][..2].copy_from_slice(&[T::of(-change.im), T::of(change.im)]);
        }
    }

    /// Turns the modes of some lines into the modes of their change. Returns three shares of the box's mass in these
    /// lines: the mass that varies along this axis, the mass at its edge, and the total.
    pub(crate) fn apply(&self, lines: &mut [Complex<T>]) -> PassTotals {
        dispatch!(Level::new(), simd => self.apply_with(simd, cast_slice_mut(lines)))
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, simd: S, lines: &mut [T]) -> PassTotals {
        let len = self.re.len();
        let zero = Vector::<T, S>::splat(simd, T::zero());
        let mut varying = zero;
        let mut edge = zero;
        let mut total = zero;
        let count = lines.len() / len;
        for_lanes::<T, S>(
            simd,
            len,
            #[inline(always)]
            |lanes| {
                let re = lanes.load(&self.re);
                let im = lanes.load(&self.im);
                let mut mass = zero;
                for line in 0..count {
                    let line = &mut lines[line * len..];
                    let z = lanes.load(line);
                    mass = z.mul_add(z, mass);
                    lanes.store(complex_mul::<T, S>(simd, z, re, im), line);
                }
                varying = mass.mul_add(lanes.load(&self.varying), varying);
                edge = mass.mul_add(lanes.load(&self.edge), edge);
                total += mass;
            },
        );
        let scale = 1.0 / (len / 2).pow(4) as f64;
        let sums = [varying.reduce_sum(), edge.reduce_sum(), total.reduce_sum()];
        PassTotals::of_sums(sums.map(|sum| sum.wide() * scale))
    }
}

/// The Green's function of Poisson's equation.
pub(crate) struct PoissonKernel<T> {
    /// k² in fundamentals, for both parts of each mode of a line.
    squares: Vec<T>,
    /// The factor in V̂ = scale·δ̂/k², which includes the transform's normalisation.
    scale: f64,
}

impl<T: Real> PoissonKernel<T> {
    /// `strength` is (3/2) Ωm H₀² over the squared fundamental.
    pub(crate) fn new(side: usize, strength: f64) -> Self {
        Self {
            squares: (0..2 * side).map(|i| T::of(signed_wavenumber(i / 2, side).pow(2) as f64)).collect(),
            scale: -strength / side.pow(3) as f64,
        }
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
                    let potential = delta * (scale / (lanes.load(squares) + transverse_square).max(one));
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

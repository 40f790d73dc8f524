//! The multiplications that the solver makes in Fourier space, on lines along `kx`.

use bytemuck::cast_slice_mut;

use crate::field::simd::*;
use crate::field::{Complex, Real, Tally, complex, is_edge, signed, widen};

/// The drift factor exp(−i·phase·k²), which is a product of one table for each axis.
pub struct Drift<T> {
    factors: Vec<Complex<f64>>,
    /// The factors again, laid out for [`times`].
    re: Vec<T>,
    im: Vec<T>,
    /// 1 for both parts of a mode beyond 3/4 of Nyquist, and 0 for the others.
    edge: Vec<T>,
    scale: f64,
}

impl<T: Real> Drift<T> {
    pub fn new(n: usize) -> Self {
        Self {
            factors: vec![Complex::ONE; n],
            re: vec![T::one(); 2 * n],
            im: vec![T::zero(); 2 * n],
            edge: (0..2 * n).map(|i| is_edge(signed(i / 2, n), n).into()).collect(),
            scale: 1.0,
        }
    }

    /// `phase` is Δτ·λ/2 times the squared fundamental. ψ is also multiplied by `scale`.
    pub fn set(&mut self, phase: f64, scale: f64) {
        let n = self.factors.len();
        self.scale = scale / n.pow(3) as f64;
        for (i, factor) in self.factors.iter_mut().enumerate() {
            *factor = Complex::cis(-phase * signed(i, n).pow(2) as f64);
            self.re[2 * i..][..2].fill(T::of(factor.re));
            self.im[2 * i..][..2].copy_from_slice(&[T::of(-factor.im), T::of(factor.im)]);
        }
    }

    /// Drifts and normalises. Tallies the mass in non-constant modes, at the edge and in the mean.
    pub fn apply(&self, first: usize, lines: &mut [Complex<T>]) -> Tally {
        let mean = (first == 0).then(|| std::mem::take(&mut lines[0]));
        let mut tally = dispatch!(Level::new(), simd => self.apply_with(simd, first, lines));
        if let Some(mean) = mean {
            lines[0] = complex(widen(mean) * self.scale);
            tally.sums[2] = widen(lines[0]).norm_sqr();
        }
        tally
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, simd: S, first: usize, lines: &mut [Complex<T>]) -> Tally {
        let n = self.factors.len();
        let zero = Vector::<T, S>::splat(simd, T::zero());
        let (mut mass, mut edge) = (zero, zero);
        let (table_re, table_im, is_outer) = (&self.re[..2 * n], &self.im[..2 * n], &self.edge[..2 * n]);
        for (column, line) in (first..).zip(lines.chunks_exact_mut(n)) {
            let (z, y) = (column / n, column % n);
            let across = complex::<T>(self.factors[z] * self.factors[y] * self.scale);
            let (re, im) = (pairs(simd, across.re, across.re), pairs(simd, -across.im, across.im));
            let line = &mut cast_slice_mut::<_, T>(line)[..2 * n];
            let (mut line_mass, mut line_edge) = (zero, zero);
            for_lanes::<T, S>(
                simd,
                2 * n,
                #[inline(always)]
                |lanes| {
                    let z = times::<T, S>(simd, lanes.load(line), re, im);
                    let square = z * z;
                    line_mass += square;
                    line_edge = square.mul_add(lanes.load(is_outer), line_edge);
                    lanes.store(times::<T, S>(simd, z, lanes.load(table_re), lanes.load(table_im)), line);
                },
            );
            mass += line_mass;
            edge += if is_outer[2 * z] + is_outer[2 * y] > T::zero() { line_mass } else { line_edge };
        }
        Tally::of_sums([mass.reduce_sum().wide(), edge.reduce_sum().wide(), 0.0])
    }
}

/// The Green's function of Poisson's equation.
pub struct Green<T> {
    /// k² in fundamentals, for both parts of each mode of a line.
    squares: Vec<T>,
    /// V̂ = scale·δ̂/k², with the transform's normalisation.
    scale: f64,
}

impl<T: Real> Green<T> {
    /// `strength` is (3/2) Ωm H₀² over the squared fundamental.
    pub fn new(n: usize, strength: f64) -> Self {
        Self {
            squares: (0..2 * n).map(|i| T::of(signed(i / 2, n).pow(2) as f64)).collect(),
            scale: -strength / n.pow(3) as f64,
        }
    }

    /// Turns δ̂ into V̂, and tallies W = ⟨Vδ⟩/2.
    pub fn apply(&self, first: usize, lines: &mut [Complex<T>]) -> Tally {
        if first == 0 {
            lines[0] = Complex::default();
        }
        dispatch!(Level::new(), simd => self.apply_with(simd, first, lines))
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, simd: S, first: usize, lines: &mut [Complex<T>]) -> Tally {
        let n = self.squares.len() / 2;
        let splat = |value: f64| Vector::<T, S>::splat(simd, T::of(value));
        let (scale, one, squares) = (splat(self.scale), splat(1.0), &self.squares[..2 * n]);
        let mut total = splat(0.0);
        for (column, line) in (first..).zip(lines.chunks_exact_mut(n)) {
            let (z, y) = (column / n, column % n);
            let across = squares[2 * z] + squares[2 * y];
            let line = &mut cast_slice_mut::<_, T>(line)[..2 * n];
            let mut product = splat(0.0);
            for_lanes::<T, S>(
                simd,
                2 * n,
                #[inline(always)]
                |lanes| {
                    let delta = lanes.load(line);
                    let potential = delta * (scale / (lanes.load(squares) + across).max(one));
                    product = potential.mul_add(delta, product);
                    lanes.store(potential, line);
                },
            );
            // Modes with kz < 0 are not stored, and mirror those with kz > 0.
            total += if z == 0 || 2 * z == n { product } else { product + product };
        }
        Tally::of_sums([0.5 * total.reduce_sum().wide() / n.pow(3) as f64, 0.0, 0.0])
    }
}

//! The arithmetic of one stage, on a plane or a few lines at a time. Wavenumbers are in fundamentals, and so is the
//! flow g = ∇S.

use bytemuck::{cast_slice, cast_slice_mut};
use itertools::izip;

use super::runge_kutta::Stage;
use crate::field::simd::*;
use crate::field::{Complex, PassTotals, PlaneFft, Real, add, signed_wavenumber};

/// What multiplies each term of the equations in one stage. Each includes the length of the step.
#[derive(Clone, Copy)]
pub(crate) struct Coefficients {
    /// The factor of the envelope's terms, (λ/2)·k₁²·dτ/da, where k₁ is the fundamental.
    pub kinetic: f64,
    /// The factor of δ̂/k² in the change of S.
    pub gravity: f64,
    /// S divided by the scaled phase that is integrated in its place.
    pub scale: f64,
    /// The growth of ln `scale`.
    pub scale_growth: f64,
}

pub(crate) struct Kernels<T> {
    side: usize,
    /// (−k, k) for each mode of a line, which with [`swap_parts`] makes ik. It is zero at Nyquist.
    ik: Vec<T>,
    /// k², for both parts of each mode of a line.
    squares: Vec<T>,
}

impl<T: Real> Kernels<T> {
    pub(crate) fn new(side: usize) -> Self {
        let k = |index: usize| signed_wavenumber(index, side) as f64;
        let odd_k = |index: usize| if 2 * index == side { 0.0 } else { k(index) };
        Self {
            side,
            ik: (0..side).flat_map(|index| [-odd_k(index), odd_k(index)]).map(T::of).collect(),
            squares: (0..2 * side).map(|i| T::of(k(i / 2).powi(2))).collect(),
        }
    }

    /// Multiplies the modes of some lines by `scale·ik`.
    pub(crate) fn differentiate(&self, lines: &mut [Complex<T>], scale: f64) {
        let len = self.ik.len();
        let lines = cast_slice_mut::<_, T>(lines);
        dispatch!(Level::new(), simd => for line in lines.chunks_exact_mut(len) {
            for_lanes::<T, _>(simd, len, #[inline(always)] |lanes| {
                let ik = lanes.load(&self.ik) * T::of(scale);
                lanes.store(swap_parts::<T, _>(simd, lanes.load(line)) * ik, line);
            });
        });
    }

    /// Multiplies the modes `[kz, ky]` of a real plane by i·kz.
    pub(crate) fn differentiate_rows(&self, plane: &mut [Complex<T>]) {
        let rows = cast_slice_mut::<_, T>(plane).chunks_exact_mut(2 * self.side);
        dispatch!(Level::new(), simd => for (row, ik) in rows.zip(self.ik.as_chunks::<2>().0) {
            let ik = pairs(simd, ik[0], ik[1]);
            for_lanes::<T, _>(simd, row.len(), #[inline(always)] |lanes| {
                lanes.store(swap_parts::<T, _>(simd, lanes.load(row)) * ik, row);
            });
        });
    }

    /// Finds the change that one axis makes to a few lines of the envelope, `kinetic` times
    ///
    /// ```text
    /// ∂(i∂E − (1 + i)gE) − (1 − i)g∂E
    /// ```
    ///
    /// The real parts of `flow` are g, and are replaced by that change. Returns Σ|∂E + igE|² and the largest |E|².
    pub(crate) fn envelope_change(
        &self,
        fft: &mut PlaneFft<T>,
        envelope: &[Complex<T>],
        flow: &mut [Complex<T>],
        kinetic: f64,
    ) -> PassTotals {
        let mut totals = PassTotals::default();
        let flux_derivative = fft.filter_twice(
            envelope,
            |modes| self.differentiate(modes, 1.0 / self.side as f64),
            |derivative| {
                totals = dispatch!(Level::new(), simd => flux(simd, envelope, derivative, flow, T::of(kinetic)))
            },
        );
        add(flow, None, flux_derivative);
        totals
    }

    /// Takes one stage for a few lines of the scaled phase and its register. `sources` are those lines of the
    /// unnormalised modes of |g|² and δ, and `first` is the index of the first line. Returns their part of Σ|δ̂|²/k².
    pub(crate) fn advance_phase(
        &self,
        first: usize,
        state: [&mut [Complex<T>]; 2],
        sources: [&[Complex<T>]; 2],
        stage: Stage,
        coefficients: Coefficients,
    ) -> PassTotals {
        let state = state.map(cast_slice_mut::<_, T>);
        let sources = sources.map(cast_slice::<_, T>);
        dispatch!(Level::new(), simd => self.advance_phase_with(simd, first, state, sources, stage, coefficients))
    }

    #[inline(always)]
    fn advance_phase_with<S: Simd>(
        &self,
        simd: S,
        first: usize,
        state: [&mut [T]; 2],
        sources: [&[T]; 2],
        stage: Stage,
        Coefficients { kinetic, gravity, scale, scale_growth }: Coefficients,
    ) -> PassTotals {
        let side = self.side;
        let cells = side.pow(3) as f64;
        let splat = |value: f64| Vector::<T, S>::splat(simd, T::of(value));
        let [one, viscosity, scale_growth] = [splat(1.0), splat(kinetic), splat(scale_growth)];
        let [per_square, per_contrast] = [splat(-kinetic / scale / cells), splat(gravity / scale / cells)];
        let [keep, advance] = [splat(stage.keep), splat(stage.advance)];
        let [phase, register] = state.map(|lines| lines.chunks_exact_mut(2 * side));
        let [flow_squared, contrast] = sources.map(|lines| lines.chunks_exact(2 * side));
        let mut total = 0.0;
        for (column, phase, register, flow_squared, contrast) in izip!(first.., phase, register, flow_squared, contrast)
        {
            let z = column / side;
            let y = column % side;
            let transverse = self.squares[2 * z] + self.squares[2 * y];
            let odd_transverse = self.ik[2 * z] * self.ik[2 * z] + self.ik[2 * y] * self.ik[2 * y];
            let mut products = splat(0.0);
            for_lanes::<T, S>(
                simd,
                2 * side,
                #[inline(always)]
                |lanes| {
                    let k = lanes.load(&self.ik);
                    let k2 = lanes.load(&self.squares) + transverse;
                    let contrast = lanes.load(contrast);
                    // The mean has no potential.
                    let over_k2 = contrast * k2.min(one) / k2.max(one);
                    products = over_k2.mul_add(contrast, products);
                    let old = lanes.load(phase);
                    let decay = (k * k + odd_transverse).mul_add(viscosity, scale_growth);
                    let change =
                        lanes.load(flow_squared).mul_add(per_square, over_k2.mul_sub(per_contrast, decay * old));
                    let sum = lanes.load(register).mul_add(keep, change);
                    lanes.store(sum, register);
                    lanes.store(sum.mul_add(advance, old), phase);
                },
            );
            // Modes with kz < 0 are not stored, and mirror those with kz > 0.
            total += products.reduce_sum().wide() * if z == 0 || 2 * z == side { 1.0 } else { 2.0 };
        }
        PassTotals::of_sums([total / (cells * cells), 0.0, 0.0])
    }
}

/// Replaces `derivative`, ∂E, by the flux i∂E − (1 + i)gE, and `flow` by −(1 − i)g∂E. Both are multiplied by `scale`.
#[inline(always)]
fn flux<T: Real, S: Simd>(
    simd: S,
    envelope: &[Complex<T>],
    derivative: &mut [Complex<T>],
    flow: &mut [Complex<T>],
    scale: T,
) -> PassTotals {
    let mut squares = Vector::<T, S>::splat(simd, T::zero());
    let mut max_density = squares;
    for_lanes::<T, S>(
        simd,
        envelope.len(),
        #[inline(always)]
        |lanes| {
            let (re, im) = lanes.load_parts(envelope);
            let (d_re, d_im) = lanes.load_parts(derivative);
            let g = lanes.load_parts(flow).0;
            // p = ∂E + igE is ∂ψ without its carrier, and the flux is ip − igE.
            let p_re = d_re - g * im;
            let p_im = g.mul_add(re, d_im);
            squares = p_re.mul_add(p_re, p_im.mul_add(p_im, squares));
            max_density = max_density.max(re.mul_add(re, im * im));
            lanes.store_parts(g.mul_sub(im, p_im) * scale, (p_re - g * re) * scale, derivative);
            let g = g * scale;
            lanes.store_parts(-(g * (d_re + d_im)), g * (d_re - d_im), flow);
        },
    );
    PassTotals { sums: [squares.reduce_sum().wide(), 0.0, 0.0], max: max_density.reduce_max().wide() }
}

/// Ends a stage for a plane of the envelope. `last_change` is the part of the change that `register` still lacks. The
/// register is left multiplied by the next stage's `keep`.
pub(crate) fn advance_envelope<T: Real>(
    envelope: &mut [Complex<T>],
    register: &mut [Complex<T>],
    last_change: &[Complex<T>],
    advance: f64,
    keep: f64,
) {
    let [advance, keep] = [advance, keep].map(T::of);
    let values =
        izip!(cast_slice_mut::<_, T>(envelope), cast_slice_mut::<_, T>(register), cast_slice::<_, T>(last_change));
    dispatch!(Level::new(), _simd => for (envelope, register, &change) in values {
        let sum = *register + change;
        *envelope += advance * sum;
        *register = keep * sum;
    });
}

/// Copies one component g of the flow into the real parts of `flow`, and adds g² to `squares` and |g| to `speeds`.
pub(crate) fn spread_flow<T: Real>(component: &[T], flow: &mut [Complex<T>], squares: &mut [T], speeds: &mut [T]) {
    dispatch!(Level::new(), simd => for_lanes::<T, _>(simd, component.len(), #[inline(always)] |lanes| {
        let g = lanes.load(component);
        lanes.store_parts(g, g, flow);
        lanes.store(g.mul_add(g, lanes.load(squares)), squares);
        lanes.store(g.abs() + lanes.load(speeds), speeds);
    }));
}

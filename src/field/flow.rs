//! The flow of a wavefunction.

use rayon::prelude::*;

use super::{Complex, Fft3, Grid, Modes, Real};

/// `unit`·∇ arg ψ for ψ = E·exp(iS), which is `unit`·(Im(E*∇E)/|E|² + ∇S). The first term is zero where E vanishes.
pub(super) fn phase_gradient<T: Real>(
    envelope: &[Complex<T>],
    carrier_phase: Option<&Modes<f64>>,
    grid: Grid,
    unit: f64,
) -> [Vec<T>; 3] {
    let mut fft = Fft3::new(grid.side);
    let at_node = |(envelope, gradient): (&Complex<T>, Complex<T>)| match envelope.norm_sqr() {
        density if density > T::zero() => T::of(unit) * (envelope.conj() * gradient).im / density,
        zero => zero,
    };
    [0, 1, 2].map(|axis| {
        let gradient = fft.forward(envelope).derivative(grid, axis);
        let mut total: Vec<_> = envelope.par_iter().zip(fft.inverse(gradient)).map(at_node).collect();
        if let Some(phase) = carrier_phase {
            let flow = fft.inverse_real(phase.converted::<T>(unit).derivative(grid, axis));
            total.par_iter_mut().zip(flow).for_each(|(total, flow)| *total += flow);
        }
        total
    })
}

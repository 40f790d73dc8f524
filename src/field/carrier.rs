//! A wavefunction in the form ψ = E·exp(iS): a complex envelope E and a real carrier phase S.
//!
//! Both are smooth on a grid that is far too coarse for ψ. S reaches thousands of radians, so its rounding in single
//! precision is a noise of 10⁻⁴ in the phase. It is therefore held as modes, and goes to and from the nodes in double
//! precision.

use std::f64::consts::TAU;

use rayon::prelude::*;

use super::{Complex, Fft3, Field, Modes, Nyquist, Real, Snapshot, Values, resample, simd};

pub(crate) struct CarrierWave {
    /// E on the nodes.
    pub envelope: Values,
    /// The modes of S, on the same grid.
    pub phase: Modes<f64>,
}

impl CarrierWave {
    /// Takes E and S from a snapshot that has both.
    pub(crate) fn of_snapshot(snapshot: &Snapshot) -> Self {
        let phase = snapshot.values(Field::CARRIER_PHASE).clone().into_vec::<f64>();
        Self {
            envelope: snapshot.values(Field::ENVELOPE).clone(),
            phase: Fft3::new(snapshot.grid.side).forward_real(&phase),
        }
    }

    /// Factors ψ, given a smooth `phase` that is close to its own.
    pub(crate) fn of_psi<T: Real>(mut psi: Vec<Complex<T>>, phase: Vec<T>, side: usize) -> Self {
        simd::rotate_field(&mut psi, &phase, -1.0);
        let phase = Fft3::new(side).forward_real(&Values::of(phase).into_vec::<f64>());
        Self { envelope: Values::of_complex(psi), phase }
    }

    /// The same wave on a grid of this `side`.
    pub(crate) fn resized(self, side: usize) -> Self {
        let from = self.phase.side();
        if from == side {
            return self;
        }
        let envelope = with_precision!(self.envelope.precision(), T => {
            Values::of_complex(resample::<T>(self.envelope.as_complex(), from, side, Nyquist::Drop))
        });
        Self { envelope, phase: self.phase.resized(side, Nyquist::Drop) }
    }

    /// E and S on the nodes, in the precision `T`. The envelope takes up what rounding takes from S, so ψ loses
    /// nothing.
    pub(crate) fn into_nodes<T: Real>(mut self) -> (Vec<Complex<T>>, Vec<T>) {
        let side = self.phase.side();
        // Whole turns of the mean change nothing, and would cost digits.
        self.phase.update(|mode, z| if mode == [0; 3] { z - TAU * (z.re / TAU).round() } else { z });
        let exact = Fft3::new(side).inverse_real(self.phase);
        let rounded: Vec<T> = exact.par_iter().with_min_len(1 << 14).map(|&phase| T::of(phase)).collect();
        let mut envelope = self.envelope.into_complex::<T>();
        (&mut envelope, &exact, &rounded).into_par_iter().with_min_len(1 << 14).for_each(
            |(envelope, exact, rounded)| {
                // The remainder is so small that exp(i·remainder) = 1 + i·remainder.
                *envelope += Complex::new(-envelope.im, envelope.re) * T::of(exact - rounded.wide());
            },
        );
        (envelope, rounded)
    }
}

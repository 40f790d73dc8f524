//! Runge–Kutta steps of the envelope and the carrier phase on one grid, in three passes over memory for each stage.
//!
//! 1. planes: end the last stage of E; find g = ∇S; change E along y and z; transform |g|² and δ
//! 2. columns: change E along x
//! 3. columns: transform |g|² and δ, advance the modes of S, and transform S and ∂S/∂x back
//!
//! The envelope's equation is a sum over the axes, so E stays on the nodes, and is only ever transformed along lines.

use std::sync::Arc;

use itertools::izip;
use rayon::prelude::*;

use super::grid_errors::{GridErrors, MARGINS};
use super::kernels::{Coefficients, Kernels, advance_envelope, spread_flow};
use super::runge_kutta::{Integral, STAGES, Stage};
use crate::analysis::ErrorField;
use crate::cosmology::Clock;
use crate::field::Columns::{Read, Update};
use crate::field::{
    BAND_ROWS, Complex, Direction, Fft3, Grid, Modes, Nyquist, PassTotals, PlaneFft, Real, add, simd, split,
};

/// The phase is integrated as S/a^(3/2), with a as the time. While matter dominates, each order of perturbation theory
/// is then a power of a, and the first orders are integrated exactly.
const PHASE_EXPONENT: f64 = 1.5;

/// S divided by the scaled phase.
pub(crate) fn phase_scale(a: f64) -> f64 {
    a.powf(PHASE_EXPONENT)
}

pub(crate) struct Stepper<T> {
    pub grid: Grid,
    /// E on the nodes.
    pub envelope: Modes<T>,
    /// The modes of S, divided by [`phase_scale`].
    pub phase: Modes<T>,
    clock: Arc<dyn Clock>,
    fft: Fft3<T>,
    kernels: Kernels<T>,
    /// It is made for the first step that needs it, and holds nothing that a restart would lose.
    workspace: Option<Workspace<T>>,
}

struct Workspace<T> {
    envelope_register: Modes<T>,
    phase_register: Modes<T>,
    /// The flow along x after the first pass, and the change of E along x after the second.
    along_x: Modes<T>,
    /// Two real fields, transformed along y and z: S and ∂S/∂x before the first pass, and |g|² and δ after it.
    real: [Modes<T>; 2],
}

/// What a stage measured of the state that it began with.
#[derive(Clone, Copy)]
pub(crate) struct Measurement {
    /// The largest |∂S/∂x| + |∂S/∂y| + |∂S/∂z|, in fundamentals and divided by [`phase_scale`].
    pub scaled_speed: f64,
    pub max_density: f64,
    /// K = (λ²/2)⟨|∇ψ|²⟩.
    pub kinetic: f64,
    /// W = ⟨V|ψ|²⟩/2.
    pub binding: f64,
    /// How far the state is from the linear growing mode, in which K = −(2/3)aW. It is at most 1.
    pub departure: f64,
}

impl<T: Real> Stepper<T> {
    pub(crate) fn new(envelope: Modes<T>, phase: Modes<T>, box_size: f64, clock: Arc<dyn Clock>) -> Self {
        let side = envelope.side();
        let grid = Grid::new(side, box_size);
        Self { grid, envelope, phase, clock, fft: Fft3::new(side), kernels: Kernels::new(side), workspace: None }
    }

    /// Moves the fields to another grid, by Fourier interpolation.
    pub(crate) fn resize(&mut self, side: usize) {
        self.free_workspace();
        self.fft.forward_in_place(&mut self.envelope);
        let envelope = self.envelope.resized(side, Nyquist::Keep);
        *self = Self::new(envelope, self.phase.resized(side, Nyquist::Drop), self.grid.box_size, self.clock.clone());
        self.fft.inverse_in_place(&mut self.envelope);
    }

    /// Frees two thirds of the memory, until the next step.
    pub(crate) fn free_workspace(&mut self) {
        self.workspace = None;
    }

    /// Steps from one scale factor to another. Returns what the last stage measured, and ∫W da.
    pub(crate) fn step(&mut self, from: f64, to: f64) -> (Measurement, f64) {
        let length = to - from;
        let mut work = self.take_workspace(from);
        let mut a = Integral::new(from);
        let mut energy_change = Integral::new(0.0);
        let mut last = None;
        for (index, stage) in STAGES.into_iter().enumerate() {
            let now = a.value;
            a.add(stage, length);
            let next = if index + 1 == STAGES.len() { to } else { a.value };
            let measurement = self.stage(&mut work, last.map(|(stage, _)| stage), stage, length, [now, next]);
            energy_change.add(stage, length * measurement.binding);
            last = Some((stage, measurement));
        }
        let (stage, measurement) = last.expect("a step has stages");
        let planes = (self.envelope.planes_mut().zip(work.envelope_register.planes_mut())).zip(work.along_x.planes());
        self.fft.planes(planes, |_, _, ((envelope, register), along_x)| {
            advance_envelope(envelope, register, along_x, stage.advance, 0.0);
        });
        self.workspace = Some(work);
        (measurement, energy_change.value)
    }

    /// Measures the present state, at the scale factor `a`, by a stage of no length.
    pub(crate) fn measure(&mut self, a: f64) -> Measurement {
        let mut work = self.take_workspace(a);
        let measurement = self.stage(&mut work, None, STAGES[0], 0.0, [a, a]);
        self.workspace = Some(work);
        measurement
    }

    pub(crate) fn estimate_errors(&mut self) -> GridErrors {
        let mut spare = None;
        let modes = match &mut self.workspace {
            Some(work) => &mut work.along_x,
            None => spare.insert(Modes::complex(self.grid.side)),
        };
        self.fft.forward_planes(self.envelope.planes(), modes);
        GridErrors::of(&ErrorField::new(self.envelope.planes().collect(), modes, &mut self.fft, self.grid, MARGINS))
    }

    fn take_workspace(&mut self, a: f64) -> Workspace<T> {
        self.workspace.take().unwrap_or_else(|| {
            let side = self.grid.side;
            let [mut phase, mut derivative] = [(); 2].map(|()| Modes::real(side));
            self.fft.column_groups(
                [Read(&self.phase), Update(&mut phase), Update(&mut derivative)],
                |fft, _, [modes, phase, derivative]| {
                    phase_along_x(fft, &self.kernels, modes, phase_scale(a), [phase, derivative]);
                    PassTotals::default()
                },
            );
            Workspace {
                envelope_register: Modes::complex(side),
                phase_register: Modes::real(side),
                along_x: Modes::complex(side),
                real: [phase, derivative],
            }
        })
    }

    /// Takes `stage` of a step of this `length` in a, from the scale factor `a` to `next_a`. The envelope's part of it
    /// is left for the next call to end, as this one does for the `previous` stage.
    fn stage(
        &mut self,
        work: &mut Workspace<T>,
        previous: Option<Stage>,
        stage: Stage,
        length: f64,
        [a, next_a]: [f64; 2],
    ) -> Measurement {
        let Self { grid, envelope, phase, clock, fft, kernels, .. } = self;
        let Workspace { envelope_register, phase_register, along_x, real: [first, second] } = work;
        let dtau = length / (a * clock.dlna_dtau(a));
        let poisson = clock.poisson_coefficient() / grid.fundamental().powi(2);
        let coefficients = Coefficients {
            kinetic: 0.5 * dtau * clock.hbar_over_m() * grid.fundamental().powi(2),
            gravity: dtau * a * poisson / clock.hbar_over_m(),
            scale: phase_scale(a),
            scale_growth: PHASE_EXPONENT * length / a,
        };

        let planes = (envelope.planes_mut(), envelope_register.planes_mut(), along_x.planes_mut());
        let planes = planes.into_par_iter().zip(first.planes_mut().zip(second.planes_mut()));
        let scratch_len = 5 * grid.side * grid.side / 2;
        let along_yz =
            fft.pass(planes, scratch_len, |fft, scratch, ((envelope, register, along_x), (first, second))| {
                if let Some(previous) = previous {
                    advance_envelope(envelope, register, along_x, previous.advance, stage.keep);
                }
                let plane = Plane { envelope, register, along_x, real: [first, second] };
                plane.begin_stage(fft, kernels, scratch, grid.side, coefficients.kinetic)
            });
        let along_x = fft.column_groups([Read(envelope), Update(along_x)], |fft, _, [envelope, flow]| {
            kernels.envelope_change(fft, envelope, flow, coefficients.kinetic)
        });
        let fields = [Update(phase), Update(phase_register), Update(first), Update(second)];
        let over_k2 = fft.column_groups(fields, |fft, line, [phase, register, first, second]| {
            fft.lines(first, Direction::Forward);
            fft.lines(second, Direction::Forward);
            let totals = kernels.advance_phase(line, [phase, register], [first, second], stage, coefficients);
            phase_along_x(fft, kernels, phase, phase_scale(next_a), [first, second]);
            totals
        });
        let mean_square = (along_yz.sums[0] + along_x.sums[0]) / grid.cells() as f64;
        let kinetic = 0.5 * (clock.hbar_over_m() * grid.fundamental()).powi(2) * mean_square;
        let binding = -0.5 * poisson * over_k2.sums[0];
        Measurement {
            scaled_speed: along_yz.max / coefficients.scale,
            max_density: along_x.max,
            kinetic,
            binding,
            departure: (1.0 + 1.5 * kinetic / (a * binding)).abs().min(1.0),
        }
    }
}

/// Makes a few lines of S and of ∂S/∂x from the `modes` of the scaled phase.
fn phase_along_x<T: Real>(
    fft: &mut PlaneFft<T>,
    kernels: &Kernels<T>,
    modes: &[Complex<T>],
    scale: f64,
    [phase, derivative]: [&mut [Complex<T>]; 2],
) {
    izip!(&mut *phase, modes).for_each(|(phase, mode)| *phase = mode * T::of(scale));
    derivative.copy_from_slice(modes);
    kernels.differentiate(derivative, scale);
    fft.lines(phase, Direction::Inverse);
    fft.lines(derivative, Direction::Inverse);
}

/// One `x` plane of the envelope and of the [`Workspace`].
struct Plane<'a, T> {
    envelope: &'a [Complex<T>],
    register: &'a mut [Complex<T>],
    along_x: &'a mut [Complex<T>],
    real: [&'a mut [Complex<T>]; 2],
}

impl<T: Real> Plane<'_, T> {
    /// Does this plane's part of the first pass. Returns the sum of |∂ψ|² along y and z, and the largest speed.
    fn begin_stage(
        self,
        fft: &mut PlaneFft<T>,
        kernels: &Kernels<T>,
        scratch: &mut [Complex<T>],
        side: usize,
        kinetic: f64,
    ) -> PassTotals {
        let Self { envelope, register, along_x, real: [phase, derivative] } = self;
        let area = side * side;
        let [flow, reals] = split(scratch, [area, 3 * area / 2]);
        let [component, squares, speeds] = split(bytemuck::cast_slice_mut::<_, T>(reals), [area; 3]);
        let mut totals = PassTotals::default();
        squares.fill(T::zero());
        speeds.fill(T::zero());

        fft.inverse_real(derivative, component);
        spread_flow(component, along_x, squares, speeds);

        derivative.copy_from_slice(phase);
        kernels.differentiate(derivative, 1.0);
        fft.inverse_real(derivative, component);
        spread_flow(component, flow, squares, speeds);
        fft.for_columns(envelope, flow, |fft, envelope, flow| {
            totals = totals.merge(&kernels.envelope_change(fft, envelope, flow, kinetic));
        });
        add(register, None, flow);

        kernels.differentiate_rows(phase);
        fft.inverse_real(phase, component);
        for start in (0..area).step_by(BAND_ROWS * side) {
            let band = start..area.min(start + BAND_ROWS * side);
            let flow = &mut flow[..band.len()];
            spread_flow(&component[band.clone()], flow, &mut squares[band.clone()], &mut speeds[band.clone()]);
            totals = totals.merge(&kernels.envelope_change(fft, &envelope[band.clone()], flow, kinetic));
            add(&mut register[band], None, flow);
        }

        fft.forward_real(squares, phase);
        simd::contrast(envelope, component);
        fft.forward_real(component, derivative);
        PassTotals { max: simd::range(speeds)[1], ..totals }
    }
}

//! The physics losses, which measure how far two snapshots, a moment apart, are from obeying the equations.
//!
//! With λ = ħ/m, Ĥψ = −(λ/2)∇²ψ + (a/λ)Vψ and spectral derivatives:
//!
//! ```text
//! sp     i(ψ₁ − ψ₀)/Δτ − (Ĥψ₀ + Ĥψ₁)/2    and    ∇²V − (3/2) Ωm H₀² δ
//! kdk    ψ₁ − step(ψ₀)
//! ```
//!
//! Each residual's mean square is divided by the mean square of its own terms, so a field that stands still scores one.

use burn::prelude::*;

use super::network::WaveTensors;
use super::settings::PhysicsLoss;
use crate::cosmology::{Clock, Cosmology};
use crate::field::{FreeDrift, Grid};
use crate::nn::{Filter, mean};

/// One form of the physics loss, in one cosmology.
#[derive(Clone, Copy)]
pub(crate) struct PhysicsResidual<'a> {
    pub form: PhysicsLoss,
    pub cosmology: &'a Cosmology,
    /// Whether the loss ignores a drift of the global phase, which is not observable.
    pub ignores_global_phase: bool,
}

impl PhysicsResidual<'_> {
    pub(crate) fn between(self, first: &WaveTensors, second: &WaveTensors) -> Tensor<1> {
        match self.form {
            PhysicsLoss::None => Tensor::zeros([1], &first.psi.device()),
            PhysicsLoss::Sp => self.schrodinger(first, second, &[first, second]) + self.poisson(first),
            PhysicsLoss::SpFirstOrder => self.schrodinger(first, second, &[first]) + self.poisson(first),
            PhysicsLoss::Kdk | PhysicsLoss::KdkFirstOrder => {
                let stepped = self.step(first, second.a);
                self.relative_loss(
                    second.psi.clone() - stepped.clone(),
                    stepped - first.psi.clone(),
                    Some(times_i(&first.psi)),
                )
            }
        }
    }

    /// The loss of Schrödinger's equation, with Ĥψ averaged over the snapshots in `ends`.
    fn schrodinger(self, first: &WaveTensors, second: &WaveTensors, ends: &[&WaveTensors]) -> Tensor<1> {
        let hbar_over_m = self.cosmology.hbar_over_m();
        let weight = 1.0 / ends.len() as f64;
        let sum =
            |term: &dyn Fn(&WaveTensors) -> Tensor<4>| ends[1..].iter().fold(term(ends[0]), |sum, end| sum + term(end));
        let psi = sum(&|end| end.psi.clone());
        let h_psi = laplacian(first.grid, -weight * hbar_over_m / 2.0).apply(psi.clone())
            + sum(&|end| end.psi.clone() * (end.potential.clone() * (weight * end.a / hbar_over_m)));
        let i_dpsi_dtau = times_i(&(second.psi.clone() - first.psi.clone())) / self.cosmology.tau(first.a, second.a);
        self.relative_loss(i_dpsi_dtau - h_psi.clone(), h_psi, Some(psi))
    }

    fn poisson(self, fields: &WaveTensors) -> Tensor<1> {
        let implied =
            laplacian(fields.grid, self.cosmology.poisson_coefficient().recip()).apply(fields.potential.clone());
        let contrast = contrast(&fields.psi);
        self.relative_loss(implied - contrast.clone(), contrast, None)
    }

    /// Takes one kick–drift–kick step to `end_a`, with V from |ψ|² as in the solver. The first-order form cuts each
    /// exponential after its linear term.
    fn step(self, start: &WaveTensors, end_a: f64) -> Tensor<4> {
        let grid = start.grid;
        let hbar_over_m = self.cosmology.hbar_over_m();
        let dtau = self.cosmology.tau(start.a, end_a);
        let is_exact = self.form == PhysicsLoss::Kdk;
        let kick = |psi: Tensor<4>, a: f64| {
            let angle = potential(contrast(&psi), grid, self.cosmology) * (-dtau / 2.0 * a / hbar_over_m);
            match is_exact {
                true => times_i(&psi) * angle.clone().sin() + psi * angle.cos(),
                false => times_i(&psi) * angle + psi,
            }
        };
        let psi = kick(start.psi.clone(), start.a);

        let drifted = if is_exact {
            let drift = FreeDrift::new(dtau, hbar_over_m, grid);
            Filter::to(grid.side).gain(|k| drift.factor(k)).complex().apply(psi)
        } else {
            times_i(&laplacian(grid, dtau * hbar_over_m / 2.0).apply(psi.clone())) + psi
        };
        kick(drifted, end_a)
    }

    /// ⟨residual²⟩/⟨scale²⟩, with no gradient through the divisor. A change of the global phase
    /// would move the residual along `phase_direction`.
    fn relative_loss(self, residual: Tensor<4>, scale: Tensor<4>, phase_direction: Option<Tensor<4>>) -> Tensor<1> {
        let dot = |a: &Tensor<4>, b: &Tensor<4>| mean(a.clone() * b.clone()).sum();
        let residual = match phase_direction.filter(|_| self.ignores_global_phase) {
            Some(direction) => {
                // The residual's component along that direction is removed. The loss is stationary at the best
                // coefficient, so the coefficient needs no gradient either.
                let fixed = residual.clone().detach();
                let fixed_direction = direction.clone().detach();
                residual
                    - direction * (dot(&fixed, &fixed_direction) / dot(&fixed_direction, &fixed_direction)).unsqueeze()
            }
            None => residual,
        };
        let scale = scale.detach();
        mean(residual.square()).sum() / (dot(&scale, &scale) + 1e-30)
    }
}

/// Solves Poisson's equation for V, given δ.
pub(crate) fn potential(contrast: Tensor<4>, grid: Grid, cosmology: &Cosmology) -> Tensor<4> {
    Filter::to(grid.side).laplacian(-1, cosmology.poisson_coefficient() / grid.fundamental().powi(2)).apply(contrast)
}

fn laplacian(grid: Grid, scale: f64) -> Filter {
    Filter::to(grid.side).laplacian(1, scale * grid.fundamental().powi(2))
}

fn contrast(psi: &Tensor<4>) -> Tensor<4> {
    psi.clone().square().sum_dim(0) - 1.0
}

fn times_i(psi: &Tensor<4>) -> Tensor<4> {
    Tensor::cat(vec![-psi.clone().narrow(0, 1, 1), psi.clone().narrow(0, 0, 1)], 0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::analysis::wave_snapshot;
    use crate::cosmology::Spectrum;
    use crate::field::{Complex, Snapshot};
    use crate::initial::{InitialSettings, InitialSpectrum, Realization};
    use crate::nn::tests::noise;
    use crate::solver::{SimulationSettings, leapfrog_step};

    const FORMS: [PhysicsLoss; 4] =
        [PhysicsLoss::Sp, PhysicsLoss::Kdk, PhysicsLoss::SpFirstOrder, PhysicsLoss::KdkFirstOrder];

    fn evolved_snapshot() -> (Snapshot, Cosmology) {
        let cosmology = Cosmology::default();
        let initial = InitialSettings::default();
        let settings = SimulationSettings::new(2.0, 24, Vec::new());
        let realization = Realization { seed: 1, inverted: false };
        let builtin = Spectrum::builtin(cosmology).unwrap();
        let spectrum = InitialSpectrum::tabulate(builtin.at_start(initial.scale_factor()), settings.full_grid());
        let psi = initial.wavefunction(&spectrum, realization, settings.full_grid(), &cosmology).unwrap();
        let start = wave_snapshot::<f32>(psi, settings.full_grid(), initial.scale_factor(), &cosmology);
        let gap = (0.02 - start.time) / 100.0;
        ((0..100).fold(start, |snapshot, _| leapfrog_step(&snapshot, gap, Arc::new(cosmology))), cosmology)
    }

    fn loss(form: PhysicsLoss, cosmology: &Cosmology, ignores_global_phase: bool, pair: [&Snapshot; 2]) -> f64 {
        let [first, second] = pair.map(|snapshot| WaveTensors::of(snapshot, &Device::flex()));
        PhysicsResidual { form, cosmology, ignores_global_phase }.between(&first, &second).into_scalar()
    }

    #[test]
    fn true_data_scores_almost_nothing_and_a_wrong_sign_or_factor_does_not() {
        let (first, cosmology) = evolved_snapshot();
        for (form, gap) in itertools::iproduct!(FORMS, [2e-6, 1e-5]) {
            let second = leapfrog_step(&first, gap, Arc::new(cosmology));
            let score = |cosmology: Cosmology, pair: [&Snapshot; 2]| loss(form, &cosmology, false, pair);
            let bound = if FORMS[..2].contains(&form) { 1e-6 } else { 1e-4 };
            let on_truth = score(cosmology, [&first, &second]);
            assert!(on_truth < bound, "{form:?} {gap}: {on_truth}");
            let backwards =
                [Snapshot { time: first.time, ..second.clone() }, Snapshot { time: second.time, ..first.clone() }];
            assert!(score(cosmology, [&backwards[0], &backwards[1]]) > 1.0);
            assert!(score(Cosmology { axion_mass_ev: 1.25e-22, ..cosmology }, [&first, &second]) > 1e-2);
            assert!(score(Cosmology { omega_m: 0.54, ..cosmology }, [&first, &second]) > 1e-2);
        }
    }

    #[test]
    fn a_free_global_phase_costs_nothing() {
        let (first, cosmology) = evolved_snapshot();
        let second = leapfrog_step(&first, 1e-5, Arc::new(cosmology));
        let rotated = second.psi().iter().map(|psi| psi * Complex::cis(1e-3)).collect();
        let second = Snapshot::wave(second.grid, second.time, rotated, second.potential().to_vec());
        for form in [PhysicsLoss::Sp, PhysicsLoss::Kdk] {
            let [fixed, free] = [false, true]
                .map(|ignores_global_phase| loss(form, &cosmology, ignores_global_phase, [&first, &second]));
            assert!(fixed > 0.01 && free < 1e-5, "{form:?}: {fixed} {free}");
        }
    }

    /// At true data the loss is |J·error|², and the divisor's change is of higher order.
    #[test]
    fn gradients_match_finite_differences() {
        let (first, cosmology) = evolved_snapshot();
        let truth = [leapfrog_step(&first, 1e-4, Arc::new(cosmology)), first]
            .map(|snapshot| WaveTensors::of(&snapshot, &Device::flex()));
        let smooth = |parts, seed| Filter::to(24).apply(noise([parts, 6, 6, 6], seed));
        for (form, ignores_global_phase, perturbed) in itertools::iproduct!(FORMS, [false, true], 0..4) {
            let direction = if perturbed % 2 == 0 { smooth(2, 1) * 1e-4 } else { smooth(1, 1) * 0.1 };
            let loss = |amount: Tensor<1>| {
                let mut pair = truth.clone();
                let WaveTensors { psi, potential, .. } = &mut pair[perturbed / 2];
                let field = if perturbed % 2 == 0 { psi } else { potential };
                *field = field.clone() + direction.clone() * amount.unsqueeze();
                PhysicsResidual { form, cosmology: &cosmology, ignores_global_phase }.between(&pair[1], &pair[0])
            };
            let at = |amount: f32| Tensor::<1>::from_floats([amount], &Device::flex());
            let amount = at(1.0).autodiff().require_grad();
            let total = loss(amount.clone()) + amount.clone() * 0.0;
            let gradient: f64 = amount.grad(&total.backward()).unwrap().into_scalar();
            let difference: f64 = (loss(at(1.5)) - loss(at(0.5))).into_scalar();
            assert!(
                (gradient - difference).abs() <= 0.01 * difference.abs(),
                "{form:?} {perturbed}: {gradient} {difference}"
            );
            assert!(perturbed % 2 == 1 || gradient > 0.0);
        }
    }
}

//! Scores a trained model beside its prior and the baselines.

use burn::prelude::*;

use super::example::Input;
use super::folder::ModelFolder;
use super::network::Network;
use super::settings::Train;
use crate::analysis::envelope::Baseline;
use crate::analysis::{Scores, Truth};
use crate::augment::Symmetry;
use crate::catalog::EvaluationRow;
use crate::dataset::Run;
use crate::error::{At, Error, Result};
use crate::field::Snapshot;

pub struct Evaluator {
    network: Network,
    factor: usize,
}

impl Evaluator {
    /// Reads the weights back, so that the scores are those of the file.
    pub fn load(train: &Train, folder: &ModelFolder) -> Result<Self> {
        let (mut network, path) = (Network::new(train.channels, train.seed), folder.weights());
        network.load_safetensors(std::fs::read(&path).at(&path)?).at(&path)?;
        Ok(Self { network: network.valid(), factor: train.factor })
    }

    pub fn score(&self, run: &Run, snapshot: usize, fine: &Snapshot<f32>) -> Result<Vec<EvaluationRow>> {
        let (cosmology, n) = (&run.case.settings.cosmology, fine.grid.n);
        let (truth, coarse) = (Truth::new(fine, cosmology), Symmetry::IDENTITY.sample(fine, self.factor));
        let input = Input::new(&coarse, cosmology);
        let output: Vec<f32> =
            self.network.forward([&input]).try_into_vec_as().map_err(|error| Error::Failed(error.to_string()))?;
        let row = |method: &str, psi: Vec<_>| {
            let Scores { density_error, psi_error, power_error } = truth.score(&psi);
            EvaluationRow {
                method: method.into(),
                run_id: run.id.clone(),
                snapshot: snapshot as i64,
                a: fine.a,
                density_error,
                psi_error,
                power_error,
            }
        };
        let mut rows = vec![
            row("model", input.lift(&coarse, &output, n, cosmology)),
            row("prior", input.lift(&coarse, &vec![0.0; output.len()], n, cosmology)),
        ];
        rows.extend(Baseline::ALL.map(|baseline| row(baseline.name(), baseline.interpolate(&coarse, n, cosmology))));
        Ok(rows)
    }
}

//! The properties that let a network that was trained on small cubes take any box.

use super::*;
use crate::augment::Augmentation;
use crate::field::testing::noise;
use crate::field::{Grid, Values, resample_real, trilinear};
use crate::model::Task;
use crate::nn::tests::relative_error;
use crate::nn::{tensor, values};

const NETWORKS: [Architecture; 2] = [Architecture::Deterministic, Architecture::Generative];

fn network(network: Architecture) -> RefineNetwork {
    let train = TrainSettings { task: Task::Refine, network, factor: 2, channels: 4, blocks: 1, ..Default::default() };
    RefineNetwork::new(&train)
}

/// Weights with none at zero, as a trained network has them.
fn weights(network: &RefineNetwork) -> Weights {
    let drawn = network.parameters().draw(0, &Device::flex());
    let jitter = |(seed, drawn): (usize, Tensor<3>)| {
        let values = noise::<f32>(drawn.shape().num_elements(), seed as u64).iter().map(|z| 0.05 * z.re).collect();
        drawn.clone() + tensor(values, drawn.dims(), &Device::flex())
    };
    drawn.tensors.into_iter().enumerate().map(jitter).collect()
}

/// A smooth random box with unit mean density.
fn cheap(side: usize) -> Snapshot {
    let field = |seed| {
        let coarse: Vec<_> = noise::<f32>(512, seed).iter().map(|z| z.re).collect();
        let values: Vec<_> = resample_real(&coarse, 8, side).into_iter().map(f32::exp).collect();
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
        Values::F32(values.into_iter().map(|value| value / mean as f32).collect())
    };
    Snapshot::new(Grid::new(side, side as f64 / 64.0), 0.2, &Field::MOMENTS, [field(0), field(1)])
}

fn predict(network: &RefineNetwork, cheap: &Snapshot, draw: u64, max_side: usize) -> Vec<f32> {
    network.predict(&weights(network), cheap, &Cosmology::default(), vec![draw], max_side, &|_| Ok(())).unwrap()
}

#[test]
fn tiles_leave_no_seams_and_only_a_generative_network_depends_on_the_draw() {
    let cheap = cheap(30);
    for kind in NETWORKS {
        let network = network(kind);
        let whole = predict(&network, &cheap, 0, 30);
        // The second size does not divide the box.
        for max_side in [26, 18] {
            let tiled = predict(&network, &cheap, 0, max_side);
            assert!(tiled != whole && relative_error(&tiled, &whole) < 1e-5);
        }
        let other_draw = relative_error(&predict(&network, &cheap, 1, 30), &whole);
        assert!(if kind == Architecture::Generative { other_draw > 1e-3 } else { other_draw == 0.0 });
    }
}

#[test]
fn the_deterministic_network_only_moves_mass() {
    let network = network(Architecture::Deterministic);
    let cheap = cheap(16);
    let input = network.input(&cheap, Crop { corner: [0; 3], side: 16 }, 0, &Cosmology::default(), &[Vec::new()]);
    let density = values(network.density(&weights(&network), &[&input], 1, 0));
    assert!(relative_error(&density, cheap.real(Field::DENSITY)) > 1e-2);
    assert!((density.iter().map(|&value| f64::from(value)).sum::<f64>() / density.len() as f64 - 1.0).abs() < 1e-6);
}

/// An untrained network gives its cheap run back, so it has no loss if that is the truth and the two cubes are aligned.
#[test]
fn a_sample_and_a_prediction_lie_on_the_nodes_of_the_truth_under_every_symmetry() {
    let cheap = cheap(20);
    for (kind, seed) in itertools::iproduct!(NETWORKS, 0..8) {
        let network = network(kind);
        let untrained = network.parameters().draw(0, &Device::flex());
        let grid = network.refined_grid(cheap.grid);
        let predicted =
            network.predict(&untrained, &cheap, &Cosmology::default(), Vec::new(), 16, &|_| Ok(())).unwrap();
        let smooth = |&density: &f32| {
            if kind == Architecture::Generative { features::log_density(density) } else { density.ln() }
        };
        let logarithm: Vec<_> = cheap.real(Field::DENSITY).iter().map(smooth).collect();
        let interpolated = trilinear(&logarithm, 20, grid.side, |node| node as f64 / network.factor as f64);
        let expected: Vec<_> =
            interpolated.iter().map(|value| predicted[0] * (value - interpolated[0]).exp()).collect();
        assert!(relative_error(&predicted, &expected) < 1e-5);

        let truth = Snapshot::of_density(grid, cheap.time, predicted);
        let augmentation = Augmentation::draw(&mut crate::random::keyed(&[seed]), 20, true, None);
        let [in_cheap, in_truth] = network.crops(&cheap, seed as f64 / 8.0);
        let [input, target] = [in_cheap.of(&cheap), in_truth.of(&truth)].map(|cube| augmentation.turn(&cube));
        let example = network.example(&input, &target, &Cosmology::default(), 0);
        let density = values(network.density(&untrained, &[&example.input], network.output.draws(), SAMPLE_MARGIN));
        // A prediction is rescaled to unit mass, and a sample is not.
        let scale = example.target[0] / density[0];
        let scaled: Vec<_> = density[..example.target.len()].iter().map(|value| scale * value).collect();
        assert!(relative_error(&scaled, &example.target) < 1e-5);
    }
}

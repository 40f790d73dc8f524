//! The properties that let a network that was trained on small cubes take any box.

use super::*;
use crate::analysis::Scorer;
use crate::augment::Augmentation;
use crate::config::{PipelineSource, Plan};
use crate::field::testing::noise;
use crate::field::{self, Grid, Values, resample_real, trilinear};
use crate::model::{Model, ModelFolder, Task};
use crate::nn::tests::relative_error;
use crate::nn::{tensor, values};
use crate::simulation::{Origin, Simulation};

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
        for max_side in [28, 20] {
            let tiled = predict(&network, &cheap, 0, max_side);
            assert!(tiled != whole && relative_error(&tiled, &whole) < 1e-5);
        }
        let other_draw = relative_error(&predict(&network, &cheap, 1, 30), &whole);
        assert!(if kind == Architecture::Generative { other_draw > 1e-3 } else { other_draw == 0.0 });
    }
}

#[test]
fn both_networks_only_move_mass() {
    let cheap = cheap(16);
    for kind in NETWORKS {
        let network = network(kind);
        let input = network.input(&cheap, Crop { corner: [0; 3], side: 16 }, &Cosmology::default(), &[Vec::new()]);
        let density = values(network.density(&weights(&network), &[&input], 1, 0));
        let cells: Vec<_> =
            density.chunks(network.factor.pow(3)).map(|nodes| nodes.iter().sum::<f32>() / nodes.len() as f32).collect();
        assert!(relative_error(&cells, cheap.real(Field::DENSITY)) > 1e-2);
        let mass = cells.iter().map(|&value| f64::from(value)).sum::<f64>() / cells.len() as f64;
        // The generative network's floor adds a little, nearly evenly.
        assert!((mass - 1.0).abs() < if kind == Architecture::Generative { 1e-3 } else { 1e-6 }, "{mass}");
    }
}

#[test]
fn an_untrained_generative_network_interpolates_a_smooth_density() {
    let network = network(Architecture::Generative);
    let density = |grid: Grid, shift: f32| {
        let wave = |node: usize| (std::f32::consts::TAU * (node as f32 + shift) / grid.side as f32).sin();
        let at = |[x, y, z]: [usize; 3]| 1.0 + 0.1 * wave(x) + 0.2 * wave(y) - 0.3 * wave(z);
        (0..grid.cells()).map(|cell| at(grid.node(cell))).collect::<Vec<_>>()
    };
    let grid = Grid::new(32, 0.5);
    // A cell's two fine nodes are its own and the one before it, so their centre is a quarter of a cell back.
    let cheap = Snapshot::new(grid, 0.2, &Field::MOMENTS, [0, 1].map(|_| Values::F32(density(grid, -0.25))));
    let untrained = network.parameters().draw(0, &Device::flex());
    let predicted = network.predict(&untrained, &cheap, &Cosmology::default(), Vec::new(), 20, &|_| Ok(())).unwrap();
    assert!(relative_error(&predicted, &density(grid.with_side(64), 0.0)) < 1e-3);
}

#[test]
fn the_input_and_the_target_of_a_sample_stay_aligned_under_every_symmetry() {
    let cheap = cheap(20);
    for (kind, seed) in itertools::iproduct!(NETWORKS, 0..8) {
        let network = network(kind);
        let grid = network.refined_grid(cheap.grid);
        let position = |node| node as f64 / network.factor as f64;
        let truth =
            Snapshot::of_density(grid, cheap.time, trilinear(cheap.real(Field::DENSITY), 20, grid.side, position));
        let augmentation = Augmentation::draw(&mut crate::random::keyed(&[seed]), 20, true, None);
        let [in_cheap, in_truth] = network.crops(&cheap, seed as f64 / 8.0);
        let [input, target] = [in_cheap.of(&cheap), in_truth.of(&truth)].map(|cube| augmentation.turn(&cube));
        let example = network.example(&input, &target, &Cosmology::default(), 0);
        let core = Crop { corner: [SAMPLE_MARGIN; 3], side: SAMPLE_CORE }.of_values(&example.input.base, SAMPLE_SIDE);
        let own_node = Grid::new(network.factor, 1.0).cell([network.overhang(); 3]);
        let on_cheap_nodes: Vec<_> =
            example.target.chunks(network.factor.pow(3)).map(|nodes| nodes[own_node]).collect();
        assert_eq!(on_cheap_nodes, core);
    }
}

#[test]
fn the_shipped_model_gives_a_collapsed_box_of_128_cells_the_same_in_tiles() {
    let toml = "cosmology.sigma8 = 1.2
        simulation = { solver = 'particle-mesh', box_mpc_h = 2.0, grid = 128, seeds = [0], scale_factors = [0.2] }";
    let plan = Plan::load(PipelineSource::Text(toml.into()), &[], &[]).unwrap();
    let run = &plan.runs.get(0);
    let simulation = Simulation::new(
        run.clone(),
        &plan.initial_conditions(&run.case).unwrap(),
        Origin::default(),
        field::Device::Cpu,
    );
    let cheap = simulation.unwrap().next_snapshot(|| false).unwrap().unwrap();
    assert!(cheap.diagnostics.max_density > 50.0);
    let folder = ModelFolder::find(concat!(env!("CARGO_MANIFEST_DIR"), "/models/refine").as_ref());
    let model = Model::load(&folder, field::Device::Cpu).unwrap();
    let [whole, tiled] = [128, 60].map(|max_side| {
        let cosmology = &run.case.settings.cosmology;
        model
            .network
            .refine()
            .predict(&model.weights, &cheap.snapshot, cosmology, Vec::new(), max_side, &|_| Ok(()))
            .unwrap()
    });
    let worst = itertools::izip!(&tiled, &whole).map(|(tiled, whole)| (tiled / whole - 1.0).abs()).fold(0.0, f32::max);
    let overall = Scorer::new(&whole, cheap.snapshot.grid).score(&tiled).density_error;
    assert!(overall > 0.0 && overall < 1e-5 && worst < 1e-3, "{overall:e} over the box, and {worst:e} in one cell");
}

//! Builds the report's sections on a model: its training, its scores, and two of its predictions.

use itertools::Itertools;

use super::figure::{Axis, Chart, Curve, Figure, log_density};
use super::{Section, page, quantiles};
use crate::catalog::{EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, TrainingRow};
use crate::dataset::{Dataset, SnapshotReader};
use crate::error::{Error, Result};
use crate::evaluate::{MeanScores, scored_runs};
use crate::field::{Device, Field, Snapshot};
use crate::model::{EvaluationRows, Model, ModelFolder, PredictionRequest, Task, cheap_run};
use crate::simulation::Run;

pub(crate) fn sections(folder: &ModelFolder) -> Result<Vec<Section>> {
    let tables = folder.current_tables()?;
    let mut sections = Vec::from_iter(training_section(&tables.history()?));
    let evaluations = tables.evaluations()?;
    let Some(EvaluationRows { scores, spectra, pdf }) = evaluations.first() else { return Ok(sections) };
    let model = Model::load(folder, Device::Cpu)?;
    let output = &folder.output.root;
    let means = |rows: &EvaluationRows| MeanScores::of_saved(&model.card, output, &rows.scores);
    let all_means: Vec<_> = evaluations.iter().map(means).try_collect()?;
    sections.splice(..0, all_means.iter().map(scores_section));
    let mean_scores = &all_means[0];
    let (dataset, runs) = scored_runs(&model.card, output, &scores[0].dataset)?;
    let ranked =
        scores.iter().filter(|row| row.method == "model").sorted_by(|a, b| a.density_error.total_cmp(&b.density_error));
    let ranked = ranked.collect_vec();
    for (rank, row) in [("median", ranked[ranked.len() / 2]), ("worst", ranked[ranked.len() - 1])] {
        let run = runs.find(row.bare_run_id(), &dataset.root).ok();
        let drawn = run.map(|run| prediction_figures(&model, &dataset, &run, rank, row));
        let (figures, remark) = match drawn {
            Some(Ok(figures)) => (figures, ""),
            Some(Err(Error::Input { .. })) => {
                (Vec::new(), " It cannot be drawn, since its dataset keeps no such snapshot.")
            }
            Some(Err(damage)) => return Err(damage),
            None => (Vec::new(), " It cannot be drawn, since its dataset has been moved or remade."),
        };
        let EvaluationRow { run_id, a, density_error, .. } = row;
        let text = format!(
            "{run_id} at a = {a}, with a density error of {density_error:.2e}. Slices pass through the largest residual.{remark}"
        );
        sections.push(Section::new(format!("The {rank} held-out snapshot"), text, figures));
    }
    let methods =
        mean_scores.methods.iter().map(|means| &*means.method).sorted_by_key(|&method| method != "model").collect_vec();
    sections.extend((!methods.is_empty()).then(|| baselines_section(&methods, spectra, pdf)));
    Ok(sections)
}

fn scores_section(mean_scores: &MeanScores) -> Section {
    let rows = mean_scores.methods.iter().map(|means| {
        let cells = [means.method.clone()].into_iter().chain(means.cells());
        (if means.method == "model" { "model" } else { "" }, cells.collect())
    });
    let header = ["method"].into_iter().chain(mean_scores.columns.iter().map(|column| column.title)).collect_vec();
    let mut text = format!("Means over {} snapshots that the model has not seen.", mean_scores.snapshots);
    if mean_scores.left_out > 0 {
        text += &format!(" {} more lie at scale factors that some held-out run did not reach.", mean_scores.left_out);
    }
    text.extend(mean_scores.baseline_warning().map(|sentence| format!(" {sentence}")));
    let title =
        if mean_scores.dataset.is_empty() { "Scores".into() } else { format!("Scores on {}", mean_scores.dataset) };
    Section { table: Some(page::table(&header, rows)), ..Section::new(title, text, Vec::new()) }
}

fn training_section(rows: &[TrainingRow]) -> Option<Section> {
    type Column = fn(&TrainingRow) -> Option<f64>;
    let steps_per_point = rows.len().div_ceil(60).max(1);
    let figure = |name: &str, columns: [Column; 2]| {
        let points = |rows: &[TrainingRow], column: Column| {
            rows.iter().filter_map(|row| Some((row.step as f64, column(row)?))).collect_vec()
        };
        let mean = |points: &[(f64, f64)]| {
            let [step, loss] =
                points.iter().fold([0.0; 2], |[steps, losses], (step, loss)| [steps + step, losses + loss]);
            (step / points.len() as f64, loss / points.len() as f64)
        };
        let training = points(rows, columns[0]);
        let curves = vec![
            Curve::new("training", 0, training.chunks(steps_per_point).map(mean)),
            Curve::new("validation", 1, points(rows, columns[1])),
        ];
        let chart =
            Chart { x: Axis::linear("optimiser step"), y: Axis::suiting("loss", &curves), curves, ..Chart::default() };
        (!training.is_empty()).then(|| Figure::chart(format!("{name}-loss"), format!("The {name} loss"), chart))
    };
    let data = figure("data", [|row| Some(row.data_loss), |row| row.validation_loss])?;
    let physics = figure("physics", [|row| row.physics_loss, |row| row.validation_physics_loss]);
    let mut text = format!("{} steps.", rows.len());
    if steps_per_point > 1 {
        text += &format!(" Each point of a training curve is the mean of {steps_per_point} of them.");
    }
    Some(Section::new("Training", text, [data].into_iter().chain(physics).collect()))
}

/// The input, the prediction and the truth of one scored snapshot.
fn compared_snapshots(model: &Model, dataset: &Dataset, run: &Run, a: f64) -> Result<[Snapshot; 3]> {
    let train = &model.card.train;
    let stored = dataset.snapshot_at(run, a)?;
    if train.task == Task::Refine {
        let truth = model.refined_truth(dataset.read(run, &stored)?, &run.case);
        let reader = SnapshotReader { dataset: dataset.clone(), device: Device::Cpu, stop: Default::default() };
        let cheap = cheap_run(&reader, run, model.cheap_grid(&run.case).side, a)?.snapshot;
        let refined = model.refine(&cheap, run, 0, &|_| Ok(()))?;
        return Ok([cheap, refined, truth]);
    }
    let truth = dataset.read_wave(run, &stored)?;
    let source = match train.task {
        Task::Evolution => dataset.initial_wave(run)?,
        _ => train.downsampling(truth.grid.side).apply(&truth),
    };
    let cosmology = &run.case.cosmology();
    let prediction = model.predict(PredictionRequest { source: &source, a, grid: truth.grid, cosmology });
    Ok([source, prediction, truth])
}

fn prediction_figures(
    model: &Model,
    dataset: &Dataset,
    run: &Run,
    rank: &str,
    row: &EvaluationRow,
) -> Result<Vec<Figure>> {
    let [source, prediction, truth] = compared_snapshots(model, dataset, run, row.a)?.map(Snapshot::into_density);
    let grid = truth.grid;
    let [predicted_density, true_density] = [&prediction, &truth].map(|snapshot| snapshot.real(Field::DENSITY));
    let residual = |cell: usize| (predicted_density[cell] - true_density[cell]).abs();
    let z = (0..grid.cells()).max_by(|&a, &b| residual(a).total_cmp(&residual(b))).unwrap_or(0) % grid.side;
    let slice = |name: &str, fields: &Snapshot| {
        let slice_grid = fields.grid;
        let z = (z * fields.grid.side + grid.side / 2) / grid.side % fields.grid.side;
        let density = fields.real(Field::DENSITY);
        let value = |x, y| log_density(density[slice_grid.cell([x, y, z])]);
        Figure::map(format!("{rank}-{name}"), format!("{name}, {}³", slice_grid.side), slice_grid, "log₁₀ ρ/ρ₀", value)
    };
    let residual_map =
        Figure::map(format!("{rank}-residual"), "residual".into(), grid, "|ρ − true ρ|/ρ₀", |x, y| {
            residual(grid.cell([x, y, z]))
        });
    Ok(vec![slice("input", &source), slice("prediction", &prediction), slice("truth", &truth), residual_map.of_error()])
}

/// A curve through the median of the ys at each x. If `has_band`, it has a band around their middle 68%.
fn median_curve(label: &str, colour: usize, has_band: bool, points: impl Iterator<Item = (f64, f64)>) -> Curve {
    let groups = points.map(|(x, y)| (x.to_bits(), y)).into_group_map().into_iter().sorted_by_key(|group| group.0);
    let point = |(x, ys)| {
        let [median, low, high] = quantiles(ys, if has_band { [0.5, 0.16, 0.84] } else { [0.5; 3] });
        [f64::from_bits(x), median, low, high]
    };
    Curve { label: label.into(), colour, points: groups.map(point).collect(), ..Curve::default() }
}

fn baselines_section(methods: &[&str], shells: &[EvaluationSpectrumRow], bins: &[EvaluationPdfRow]) -> Section {
    let by_shell = |count: usize, value: fn(&EvaluationSpectrumRow) -> f64| {
        let curve = |(colour, &method): (usize, &&str)| {
            let points = shells.iter().filter(|row| row.method == method).map(|row| (row.k, value(row)));
            median_curve(method, colour, colour == 0, points)
        };
        methods.iter().take(count).enumerate().map(curve).collect_vec()
    };
    let over_k = |name, title, y, curves| {
        Figure::chart(name, title, Chart { x: Axis::WAVENUMBER, y, curves, ..Chart::default() })
    };
    let distribution = |(colour, method): (usize, &str)| {
        let method_bins = bins.iter().filter(|row| row.method == method);
        let shares = method_bins.map(|row| (row.density.to_bits(), row.share)).into_grouping_map().sum();
        let total: f64 = shares.values().sum();
        Curve::new(
            method,
            colour,
            shares.into_iter().sorted_by_key(|bin| bin.0).map(|(x, share)| (f64::from_bits(x), 10.0 * share / total)),
        )
    };
    let curves =
        methods.iter().copied().enumerate().map(distribution).chain([distribution((6, "truth")).dashed()]).collect();
    let pdf =
        Chart { x: Axis::log("ρ/ρ₀"), y: Axis::log("share of the cells in a decade"), curves, ..Chart::default() };
    let figures = vec![
        over_k(
            "power-ratio",
            "P(k) ratio, with the best baseline",
            Axis::linear("P / true P"),
            by_shell(2, |row| row.power_ratio),
        ),
        over_k(
            "power-error",
            "P(k) error",
            Axis::log("|P / true P − 1|"),
            by_shell(6, |row| (row.power_ratio - 1.0).abs().max(1e-9)),
        ),
        over_k(
            "correlation",
            "Cross-correlation",
            Axis::log("1 − r(k)"),
            by_shell(6, |row| (1.0 - row.correlation).max(1e-14)),
        ),
        Figure::chart("density-pdf", "Density distribution", pdf),
    ];
    let text = "Medians over the held-out snapshots. The model's band holds the middle 68% of them. A shell counts \
                where the true power is above 10⁻⁶ of its peak.";
    Section::new("Against the baselines", text, figures)
}

//! Formats the text that each verb prints.

use std::path::Path;
use std::time::Duration;

use indicatif::DecimalBytes;
use itertools::Itertools;

use crate::{
    CaseScales, ComparedModel, Cost, HaloCounts, Limit, MAX_GRID, MeanScores, MethodMeans, RerunAdvice, ResolvedCount,
    RunCost, SolverAdvice, StageTimes, Summary, UnresolvedRun, Verification,
};
#[cfg(feature = "train")]
use crate::{DatasetPrediction, Evaluation, Timing};

/// Lists longer than this are cut short.
const MAX_LIST_LINES: usize = 20;
/// A run is known to be resolved only at the ends of its steps, so advice to end sooner leaves a margin.
const END_MARGIN: f64 = 0.95;

pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{:.2} s", time.as_secs_f64()),
        1..10 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Keeps the first lines of a long list, and adds a line that counts the others and ends in `suffix`.
fn abridged(lines: impl ExactSizeIterator<Item = String>, suffix: &str) -> Vec<String> {
    let more = (lines.len() > MAX_LIST_LINES).then(|| format!("  and {} more{suffix}", lines.len() - MAX_LIST_LINES));
    lines.take(MAX_LIST_LINES).chain(more).collect()
}

/// Says that a grid with this `side` should be enough, or that no grid is if `side` is over the limit.
fn grid_needed(side: usize) -> String {
    if side <= MAX_GRID {
        format!("a grid of {side} should do")
    } else {
        format!("no grid up to the limit of {MAX_GRID} will do")
    }
}

/// Quotes `text`, unless a shell would leave it as it is.
fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-=/".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub(crate) fn summary(summary: &Summary, elapsed: Duration) -> String {
    let Summary { folder, runs, snapshots, bytes, unresolved, .. } = summary;
    let resolved =
        if unresolved.is_empty() { "all resolved".into() } else { format!("{} unresolved", unresolved.len()) };
    let size = if *bytes > 0 || *snapshots == 0 { DecimalBytes(*bytes as u64).to_string() } else { "not kept".into() };
    let mut lines = vec![
        format!("Finished in {}", duration(elapsed)),
        format!(
            "Dataset  {}: {}, {resolved}; {}, {size}",
            folder.display(),
            count(*runs, "run"),
            count(*snapshots, "snapshot")
        ),
    ];
    lines.extend(summary.halos.as_ref().map(halos));
    if let Some((weights, scores)) = &summary.model {
        lines.push(format!("Model    {}", weights.display()));
        lines.extend(
            Some(mean_scores(scores)).filter(|text| !text.is_empty()).map(|text| format!("\n{}", text.trim_end())),
        );
    }
    lines.extend(sweep(&summary.sweep));
    lines.extend(stage_times(&summary.stages));
    if !summary.advice.is_empty() {
        lines.push(
            "\nRuns resolved. Those that fail have the most power, so average only where all are present.".into(),
        );
        let line = |ResolvedCount { case, from, to, resolved, total }: &_| {
            let span = if from == to { format!("{from}") } else { format!("{from} to {to}") };
            format!("  a = {span}: {resolved} of {total} ({}%) {case}", 100 * resolved / total).trim_end().to_string()
        };
        lines.extend(abridged(summary.resolved_counts.iter().map(line), ""));
        let needs_only_grids = unresolved.iter().all(|run| run.limit != Limit::Particles);
        lines.push(if needs_only_grids { "To rerun on a finer grid:" } else { "To rerun:" }.into());
        let line = |UnresolvedRun { run_id, resolved_until, limit, grid, is_guess }: &_| {
            let need = match limit {
                Limit::Particles => "it needs a larger region".into(),
                _ if *is_guess => format!("try a grid of {grid}"),
                _ => grid_needed(*grid),
            };
            format!("  {run_id}: resolved until a = {resolved_until:.4}; {need}")
        };
        lines.extend(abridged(unresolved.iter().map(line), ", whose status in the runs table is 'unresolved'"));
    }
    lines.join("\n") + "\n"
}

fn sweep(models: &[ComparedModel]) -> Vec<String> {
    if models.is_empty() {
        return Vec::new();
    }
    let row =
        |name: &str, [loss, error]: [&str; 2], settings: &str| format!("  {name:11}{loss:>10}{error:>10}  {settings}");
    let of_model = |model: &ComparedModel| {
        let status = if model.status == "trained" { String::new() } else { format!(" ({})", model.status) };
        row(&model.name, model.cells().each_ref().map(String::as_str), &format!("{}{status}", model.settings))
    };
    let title = "\nThe sweep's models, best first, with validation loss and held-out density error".into();
    let header = [title, row("folder", ["loss", "density"], "settings")];
    header.into_iter().chain(abridged(models.iter().map(of_model), ", which the models table lists")).collect()
}

fn stage_times(stages: &[StageTimes]) -> Vec<String> {
    let Some(advice) = bottleneck(stages) else { return Vec::new() };
    let row =
        |name: &str, [busy, starved, blocked]: [String; 3]| format!("  {name:11}{busy:>10}{starved:>10}{blocked:>10}");
    let of_stage = |stage: &StageTimes| {
        row(stage.name, [stage.busy, stage.starved, stage.blocked].map(|seconds| format!("{seconds:.1}")))
    };
    let title = "\nSeconds of each stage: starved by the stage before it, or blocked by the next".into();
    let header = [title, row("stage", ["busy", "starved", "blocked"].map(String::from))];
    header.into_iter().chain(stages.iter().map(of_stage)).chain([advice]).collect()
}

/// Names the slowest of `stages`, and what would help.
pub(crate) fn bottleneck(stages: &[StageTimes]) -> Option<String> {
    StageTimes::bottleneck(stages)
        .map(|stage| format!("The slowest stage is {}; to speed it up, {}.", stage.name, stage.advice))
}

pub(crate) fn halos(&HaloCounts { snapshots, halos, cores, skipped_runs }: &HaloCounts) -> String {
    let found = format!("Halos    {halos} in {}, {cores} with a resolved soliton", count(snapshots, "snapshot"));
    match skipped_runs {
        0 => found,
        _ => format!("{found}; {} left out as unfinished, damaged or being written", count(skipped_runs, "run")),
    }
}

/// What happened to a run that passed this `limit`.
fn cause(limit: Limit) -> &'static str {
    match limit {
        Limit::Grid => "flows or peaks too fine for the grid",
        Limit::Rim => "a wave at the rim of its largest patch",
        Limit::Particles => "particles over 1% of the halo's mass",
    }
}

fn mean_scores(mean_scores: &MeanScores) -> String {
    let MeanScores { dataset, runs, snapshots, columns, methods, left_out, .. } = mean_scores;
    let mut lines = Vec::new();
    if !methods.is_empty() {
        let place = if dataset.is_empty() {
            String::new()
        } else {
            format!(" in {dataset}, which is not the model's own dataset")
        };
        lines.push(format!(
            "Mean errors on {} of {}{place}",
            count(*snapshots, "held-out snapshot"),
            count(*runs, "run")
        ));
        lines.push(format!("  {:11}{:>10}", "method", columns.iter().map(|column| column.short_name).format("")));
        let line = |means: &MethodMeans| format!("  {:11}{:>10}", means.method, means.cells().format(""));
        lines.extend(methods.iter().map(line));
    }
    if *left_out > 0 {
        let left_out = count(*left_out, "snapshot");
        lines.push(format!("No mean includes the {left_out} at scale factors that some held-out run did not reach."));
    }
    lines.extend(mean_scores.baseline_warning());
    lines.iter().map(|line| format!("{line}\n")).collect()
}

#[cfg(feature = "train")]
pub(crate) fn evaluation(Evaluation { mean_scores: scores, timing, is_saved }: &Evaluation) -> String {
    let mut lines = vec![mean_scores(scores).trim_end().to_string()];
    if let Some(Timing { run_id, a, model, solver }) = timing {
        let solver =
            solver.map_or("cannot repeat this run".into(), |seconds| format!("takes {seconds:.3} s from the seed"));
        lines.push(format!("For {run_id} at a = {a}, the model takes {model:.3} s and the solver {solver}."));
    }
    if !is_saved {
        lines.push("These scores are not saved, since the folder is read-only or holds only the model.".into());
    }
    lines.join("\n") + "\n"
}

#[cfg(feature = "train")]
pub(crate) fn prediction(prediction: &DatasetPrediction, elapsed: Duration) -> String {
    let DatasetPrediction {
        folder,
        runs,
        snapshots,
        halos,
        left_out,
        scale_factors: [first, last],
        max_out_of_range_share,
    } = prediction;
    let mut lines = vec![
        format!("Finished in {}", duration(elapsed)),
        format!(
            "Dataset  {}: {} in {}, all predicted",
            folder.display(),
            count(*snapshots, "snapshot"),
            count(*runs, "run")
        ),
        format!("Halos    {halos}"),
    ];
    lines.extend(max_out_of_range_share.map(|share| {
        format!("Up to {:.1}% of a snapshot's mass is in cells that are marked `out_of_range`.", 100.0 * share)
    }));
    if *left_out > 0 {
        let left_out = count(*left_out, "snapshot");
        lines
            .push(format!("Left out: {left_out} with no resolved input, or outside the model's a = {first} to {last}"));
    }
    lines.join("\n") + "\n"
}

pub(crate) fn unresolved(Summary { folder, unresolved, advice, .. }: &Summary) -> String {
    format!(
        "{} stopped unresolved, with {}; earlier snapshots are kept\n{}",
        count(unresolved.len(), "run"),
        unresolved.iter().map(|run| run.limit).sorted().dedup().map(cause).join(", or "),
        abridged(advice.iter().map(|advice| rerun(advice, folder)), " cases").join("\n")
    )
}

/// Says how to make a group of unresolved runs again, and how to go on from the states that `folder` keeps of them.
fn rerun(advice: &RerunAdvice, folder: &Path) -> String {
    let RerunAdvice {
        case,
        limit,
        seeds,
        grid,
        resolved_until,
        start,
        has_noisy_start,
        is_from_file,
        fits,
        alternative,
        kept_grid,
    } = advice;
    let name = case.as_ref().filter(|name| !name.is_empty());
    let end = (END_MARGIN * resolved_until * 1e4).floor() / 1e4;
    let or_earlier = if end > *start { format!(", or end by a = {end}") } else { String::new() };
    let of_case = name.map_or(String::new(), |name| format!("for {name}, "));
    if *limit == Limit::Particles {
        return format!(
            "  fix: {of_case}run into a new --out with a larger `zoom.radius_mpc_h`, or a region that is centred on \
             the halo{or_earlier}"
        );
    }
    if *has_noisy_start {
        let problem = "the particles leave noise at the scale of the grid";
        return format!("  fix: {of_case}{problem}; use `initial.method = \"field\"`, or a higher `initial.redshift`");
    }
    let flags = |solver: Option<&str>, grid: usize| {
        let flags = [
            name.map(|name| format!("--case {name}")),
            solver.map(|solver| format!("--set simulation.solver={solver}")),
            Some(format!("--set simulation.grid={grid}")),
            (case.is_some() && !is_from_file && seeds.len() <= 200)
                .then(|| format!("--set simulation.seeds=[{}]", seeds.iter().join(","))),
        ];
        flags.iter().flatten().join(" ")
    };
    let alternative = alternative.as_ref().map(|advice| (Some(advice.solver), advice.grid));
    let (solver, grid) = alternative.filter(|_| !fits).unwrap_or((None, *grid));
    if grid > MAX_GRID {
        return format!(
            "  fix: {of_case}{}; use a smaller box or a lighter particle{or_earlier}\n    or, without wave effects: {}",
            grid_needed(grid),
            "--set simulation.solver=particle-mesh"
        );
    }
    let mut lines = vec![match is_from_file {
        true => format!("  fix: {of_case}give `initial.file` on a grid of {grid}{or_earlier}"),
        false => format!("  fix: run into a new --out with {}{or_earlier}", flags(solver, grid)),
    }];
    if let Some((solver, grid)) = alternative.filter(|_| *fits) {
        lines.push(format!("    or, in far less memory: {}", flags(solver, grid)));
    }
    if kept_grid.is_some_and(|kept| kept <= grid) {
        let parent = shell_word(&format!("initial.dataset={}", folder.display()));
        lines.push(format!("    or, from the last resolved states: {} --set {parent}", flags(solver, grid)));
    }
    lines.join("\n")
}

pub(crate) fn verification(Verification { runs, valid_snapshots, unfinished, findings }: &Verification) -> String {
    let mut lines = findings.clone();
    lines.push(format!("{} in {} passed their checksums", count(*valid_snapshots, "snapshot"), count(*runs, "run")));
    if !unfinished.is_empty() {
        lines.push(format!("{} not finished:", count(unfinished.len(), "run")));
        lines.extend(abridged(unfinished.iter().map(|id| format!("  {id}")), ""));
    }
    if !findings.is_empty() {
        lines.push(format!(
            "{} damaged or missing; unless a fix is given, the command that made the folder remakes just that",
            count(findings.len(), "item")
        ));
    }
    lines.join("\n") + "\n"
}

pub(crate) fn cost(cost: &Cost) -> String {
    let time = |seconds: f64| duration(Duration::from_secs_f64(seconds.min(1e15)));
    let size = |bytes: u64| DecimalBytes(bytes).to_string();
    let scales = |case: &CaseScales| {
        let sigma8 = case.sigma8.map_or("not known".into(), |sigma8| format!("{sigma8:.4}"));
        format!(
            "{}Wavenumbers in h/Mpc: the box has {:.3} to {:.1}; half-mode {:.1}; Jeans {:.1} at the start and {:.1} at the end. σ8 is {sigma8}.",
            if case.name.is_empty() { String::new() } else { format!("{}\n  ", case.name) },
            case.k_fundamental,
            case.k_nyquist,
            case.k_half_mode,
            case.k_jeans_start,
            case.k_jeans_end,
        )
    };
    let mut lines = abridged(cost.cases.iter().map(scales), "");
    let width = cost.runs.iter().take(MAX_LIST_LINES).map(|run| run.run_id.len()).fold(3, usize::max);
    let row = |cells: [&str; 6]| {
        format!("  {:width$}{:>8}{:>13}{:>12}{:>12}  {}", cells[0], cells[1], cells[2], cells[3], cells[4], cells[5])
    };
    let run = |run: &RunCost| {
        let remark = if run.stops_unresolved { ", before the last snapshot" } else { "" };
        let resolved_until = run.resolved_until.map_or("not foreseen".into(), |a| format!("{a:.3}{remark}"));
        row([
            &run.run_id,
            &run.steps.to_string(),
            &time(run.seconds),
            &size(run.memory_bytes),
            &size(run.disk_bytes),
            &resolved_until,
        ])
    };
    if !cost.runs.is_empty() {
        lines.extend([String::new(), row(["run", "steps", "time", "memory", "disk", "grid holds to a ≈"])]);
        lines.extend(abridged(cost.runs.iter().map(run), "; --json lists them all"));
        lines.push(String::new());
    }
    let total = &cost.total;
    lines.push(format!(
        "Total: {} in about {} on {}; {} of memory; {} on disk in {}",
        count(cost.runs.len(), "run"),
        time(total.seconds),
        count(total.threads, "thread"),
        size(total.memory_bytes),
        size(total.disk_bytes),
        count(total.files as usize, "file"),
    ));
    if let Some(seconds) = total.training_seconds {
        lines.push(format!("Of that time, training takes about {}", time(seconds)));
    }
    let unresolved = cost.runs.iter().filter(|run| run.stops_unresolved).count();
    if unresolved > 0 && total.must_finish {
        lines.push(format!(
            "{} should become unresolved; to hold them all, {}",
            count(unresolved, "run"),
            grid_needed(total.grid_needed)
        ));
    }
    let empty = cost.runs.iter().filter(|run| run.snapshots == 0).count();
    if empty > 0 && !total.must_finish {
        let empty = count(empty, "run");
        lines.push(format!(
            "{empty} should become unresolved before any snapshot; add earlier ones, or use a finer grid"
        ));
    }
    if total.memory_bytes > total.memory_limit_bytes {
        lines.push(format!("This does not fit in the {} of memory here", size(total.memory_limit_bytes)));
    }
    if let Some(SolverAdvice { solver, grid }) = &total.alternative {
        lines.push(format!("With solver = \"{solver}\", a grid of {grid} should do"));
    }
    lines.join("\n") + "\n"
}

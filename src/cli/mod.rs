//! The command line, on top of the public API. Results go to stdout; progress, logs and errors go to stderr.

mod arguments;
mod logging;
#[cfg(feature = "train")]
mod predict;
mod progress;
#[cfg(feature = "sql")]
mod query;
mod signals;
mod text;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser};
use itertools::Itertools;

use crate::{
    Array, BUNDLED_PIPELINES, Dataset, Devices, Error, JobShard, Monitor, Region, Result, RunOptions, Snapshot,
    write_bundled_pipeline,
};
use arguments::{Arguments, ExportArguments, PipelineArguments, Verb};
use progress::ProgressDisplay;

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Unresolved = 3,
}

/// Runs the `psistream` command, and returns its exit code. It sets up the process's logs, signals and thread pool.
pub fn command_line() -> ExitCode {
    let arguments = Arguments::parse();
    let display = logging::start(arguments.verbose, arguments.log_format);
    let exit = dispatch(arguments, &display).unwrap_or_else(|error| {
        logging::error(&error);
        match error {
            Error::Setting { .. } | Error::Input { .. } => Exit::BadInput,
            Error::File { .. } | Error::Failed(_) | Error::Stopped => Exit::Failed,
        }
    });
    ExitCode::from(exit as u8)
}

/// Writes to stdout. A reader that closes the pipe early, such as `head`, is not a failure.
fn print(text: impl AsRef<[u8]>) -> Result<Exit> {
    match std::io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(Error::failed(error)),
        _ => Ok(Exit::Done),
    }
}

fn dispatch(Arguments { verb, threads, .. }: Arguments, display: &ProgressDisplay) -> Result<Exit> {
    rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0).into()).build_global().map_err(Error::failed)?;
    match verb {
        Verb::Run { pipeline, out, shard, devices } => run(&pipeline, out, shard, devices.into(), display),
        Verb::Plan { pipeline, json } => {
            let cost = pipeline.builder().build()?.cost()?;
            print(if json {
                serde_json::to_string_pretty(&cost).map_err(Error::failed)? + "\n"
            } else {
                text::cost(&cost)
            })
        }
        Verb::Init { name: None } => print(
            BUNDLED_PIPELINES.iter().map(|bundled| format!("{:30}{}\n", bundled.name, bundled.summary())).join(""),
        ),
        Verb::Init { name: Some(name) } => {
            let files = write_bundled_pipeline(&name)?.iter().map(|file| file.display()).join(", ");
            print(format!("Wrote {files}\nNext: psistream run {name}.toml\n"))
        }
        #[cfg(feature = "sql")]
        Verb::Query { folder, sql, format, memory_mib } => query::run(&Dataset::open(folder)?, sql, format, memory_mib),
        #[cfg(feature = "sql")]
        Verb::Copy { folder, runs, out } => {
            let began = Instant::now();
            let monitor = signals::stopping_monitor()?;
            let summary = display.show(&monitor, || Dataset::open(folder)?.copy(runs.as_deref(), out, &monitor))?;
            print(text::summary(&summary, began.elapsed()))
        }
        Verb::Halos { folder, overdensity } => {
            let monitor = signals::stopping_monitor()?;
            print(
                text::halos(&display.show(&monitor, || Dataset::open(folder)?.find_halos(overdensity, &monitor))?)
                    + "\n",
            )
        }
        Verb::Verify { folder } => {
            let verification = Dataset::open(folder)?.verify()?;
            print(text::verification(&verification))?;
            Ok(if verification.findings.is_empty() { Exit::Done } else { Exit::Failed })
        }
        #[cfg(feature = "train")]
        Verb::Evaluate { folder, dataset, extrapolate, devices } => {
            let monitor = signals::stopping_monitor()?;
            let options = crate::EvaluateOptions { dataset, extrapolate, devices: devices.into(), monitor };
            print(text::evaluation(&display.show(&options.monitor, || crate::Model::evaluate(folder, &options))?))
        }
        #[cfg(feature = "train")]
        Verb::Predict(arguments) => predict::run(arguments, display),
        Verb::Report { folder, out } => report(&folder, out.as_deref(), &signals::stopping_monitor()?),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "psistream", &mut script);
            print(script)
        }
        Verb::Export(arguments) => export(arguments),
        Verb::Import { manifest, out } => {
            let began = Instant::now();
            print(text::summary(&Dataset::import(manifest, out)?, began.elapsed()))
        }
    }
}

fn run(
    arguments: &PipelineArguments,
    out: Option<PathBuf>,
    shard: Option<JobShard>,
    devices: Devices,
    display: &ProgressDisplay,
) -> Result<Exit> {
    let began = Instant::now();
    let pipeline = arguments.builder().devices(devices).build()?;
    let out = out.unwrap_or_else(|| Path::new("out").join(arguments.file.file_stem().unwrap_or_default()));
    // The summary is printed before the report is drawn.
    let options = RunOptions { shard, skip_report: true, monitor: signals::stopping_monitor()? };
    let summary = display.show(&options.monitor, || pipeline.run_with(&out, &options))?;
    print(text::summary(&summary, began.elapsed()))?;
    if pipeline.has_report() && shard.is_none() {
        report(&out, None, &options.monitor)?;
    }
    // A pipeline that only trains on an existing dataset does not fail for that dataset's unresolved runs.
    if summary.stopped_unresolved && !pipeline.run_ids().is_empty() {
        logging::error(text::unresolved(&summary));
        return Ok(Exit::Unresolved);
    }
    Ok(Exit::Done)
}

fn export(ExportArguments { folder, run, snapshot, grid, corner, size, out }: ExportArguments) -> Result<Exit> {
    Snapshot::check_npz_path(&out)?;
    let mut snapshot = Dataset::open(folder)?.snapshot(&run, snapshot)?;
    if let Some(side) = grid {
        snapshot = snapshot.wave_on_grid(side, corner.zip(size).map(|(corner, size)| Region { corner, size }))?;
    }
    snapshot.save_npz(&out)?;
    let names = snapshot.arrays().iter().map(Array::name).join(", ");
    print(format!("Wrote {run} at a = {} to {}: {names} on {}³\n", snapshot.time(), out.display(), snapshot.side()))
}

fn report(folder: &Path, out: Option<&Path>, monitor: &Monitor) -> Result<Exit> {
    print(format!("Report   {}\n", Dataset::open(folder)?.report(out, monitor)?.display()))
}

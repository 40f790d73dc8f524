//! The command line. Results go to stdout; progress, logs and errors go to stderr.

mod arguments;
mod display;
#[cfg(feature = "sql")]
mod query;
mod text;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser};
use itertools::Itertools;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::config::{self, Cost, Plan};
use crate::dataset::{self, Dataset};
use crate::error::{Error, Result};
use crate::field::Devices;
use crate::learn::{ModelFolder, Request};
use crate::pipeline::{self, Progress, Shard, Summary};
use arguments::{Arguments, PipelineFile, Verb};
use display::Display;

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Unresolved = 3,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let display = Display::start_logging();
    let exit = dispatch(arguments, &display).unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error}");
        match error {
            Error::Setting { .. } | Error::Input { .. } => Exit::BadInput,
            Error::File { .. } | Error::Failed(_) | Error::Stopped => Exit::Failed,
        }
    });
    ExitCode::from(exit as u8)
}

fn failed(error: impl ToString) -> Error {
    Error::Failed(error.to_string())
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(text: impl AsRef<[u8]>) -> Result<Exit> {
    match std::io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(failed(error)),
        _ => Ok(Exit::Done),
    }
}

fn dispatch(Arguments { verb, threads }: Arguments, display: &Display) -> Result<Exit> {
    rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0).into()).build_global().map_err(failed)?;
    match verb {
        Verb::Run { pipeline, out, shard, devices } => run(&pipeline, out, shard, devices.into(), display),
        Verb::Plan { pipeline, json } => {
            let plan = Plan::load(&pipeline.file, &pipeline.set)?;
            let cost = rayon::scope(|_| Cost::of(&plan)).map_err(|error| plan.locate(error))?;
            print(if json { serde_json::to_string_pretty(&cost).map_err(failed)? + "\n" } else { text::cost(&cost) })
        }
        Verb::Init { name: None } => {
            print(config::BUNDLED.iter().map(|bundled| format!("{:30}{}\n", bundled.name, bundled.summary())).join(""))
        }
        Verb::Init { name: Some(name) } => {
            let files = config::init(&name)?;
            print(format!(
                "Wrote {}\nNext: psistream run {name}.toml\n",
                files.iter().map(|file| file.display()).join(" and ")
            ))
        }
        #[cfg(feature = "sql")]
        Verb::Query { folder, sql, format } => query::answer(&Dataset::at(&folder), sql.as_deref(), format),
        Verb::Verify { folder } => {
            let mut verdict = dataset::verify(&Dataset::at(&folder))?;
            verdict.findings.extend(ModelFolder::at(&folder).verify().err().map(|error| error.to_string()));
            print(text::verdict(&verdict))?;
            Ok(if verdict.findings.is_empty() { Exit::Done } else { Exit::Failed })
        }
        Verb::Evaluate { folder, dataset, extrapolate, devices } => {
            let work = async |progress, stop| {
                pipeline::evaluate(&folder, dataset.as_deref(), extrapolate, devices.into(), &progress, stop).await
            };
            let (marks, race) = supervise(display, work)?;
            print(text::marks(&marks, race.as_ref()))
        }
        Verb::Predict(flags) => {
            let request = Request {
                folder: flags.folder.as_deref(),
                input: &flags.input,
                run: flags.run.as_deref(),
                a: flags.a,
                labels: flags.set.into_iter().collect(),
                factor: flags.factor.map(usize::from),
                downsample: flags.downsample,
                extrapolates: flags.extrapolate,
                device: flags.device,
                memory: config::memory_limit().unwrap_or(u64::MAX),
                out: &flags.out,
            };
            print(text::prediction(&rayon::scope(|_| request.answer())?, &flags.out))
        }
        Verb::Report { folder } => report(&folder),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "psistream", &mut script);
            print(script)
        }
        Verb::Export { folder, run, a, out } => {
            let a = dataset::export(&Dataset::at(&folder), &run, a, &out)?;
            print(format!("Wrote {run} at a = {a} to {}\n", out.display()))
        }
        Verb::Import { manifest, out } => {
            let (began, (import, manifest)) = (Instant::now(), config::load_import(&manifest)?);
            let (runs, outcomes): (Vec<_>, Vec<_>) = import.write(&manifest, &Dataset::at(&out))?.into_iter().unzip();
            print(text::summary(&Summary::new(&runs, &outcomes, &out), began.elapsed()))
        }
    }
}

fn run(
    file: &PipelineFile,
    out: Option<PathBuf>,
    shard: Option<Shard>,
    devices: Devices,
    display: &Display,
) -> Result<Exit> {
    let (began, mut plan) = (Instant::now(), Plan::load(&file.file, &file.set)?);
    plan.devices = devices;
    // Other shards may still be at work.
    let (simulates, reports) = (!plan.runs.is_empty(), plan.reports && shard.is_none());
    let out = out.unwrap_or_else(|| Path::new("out").join(file.file.file_stem().unwrap_or_default()));
    let summary = supervise(display, async |progress, stop| pipeline::run(plan, &out, shard, progress, stop).await)?;
    print(text::summary(&summary, began.elapsed()))?;
    if reports {
        report(&out)?;
    }
    if simulates && summary.stopped_unresolved {
        tracing::warn!("{}", text::unresolved(&summary));
        return Ok(Exit::Unresolved);
    }
    Ok(Exit::Done)
}

fn report(folder: &Path) -> Result<Exit> {
    print(format!("Report   {}\n", rayon::scope(|_| crate::report::write(folder))?.display()))
}

/// Runs stages to their end, draws their progress, and turns a signal into a request to stop.
fn supervise<T>(display: &Display, work: impl AsyncFnOnce(Progress, CancellationToken) -> Result<T>) -> Result<T> {
    let (progress, stop) = (Progress::default(), CancellationToken::new());
    runtime().build().map_err(failed)?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt()).map_err(failed)?, signal(SignalKind::terminate()).map_err(failed)?);
        let stopper = stop.clone();
        tokio::spawn(async move {
            tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
            tracing::info!("stopping; a second Ctrl-C ends at once, and loses nothing that is committed");
            stopper.cancel();
            interrupt.recv().await;
            std::process::exit(Exit::Failed as i32);
        });
        display.showing(&progress, work(progress.clone(), stop)).await
    })
}

fn runtime() -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(rayon::current_num_threads()).enable_all();
    builder
}

//! The command line. Results go to stdout; progress, logs and errors go to stderr.

mod arguments;
mod display;
#[cfg(feature = "sql")]
mod query;
mod signals;
mod text;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::CommandFactory;
use itertools::Itertools;

use crate::config::{self, Cost, Plan};
use crate::dataset::{self, Dataset};
use crate::error::{Error, Result};
use crate::field::Devices;
use crate::learn::Request;
use crate::pipeline::{self, Shard, Summary};
use arguments::{Arguments, PipelineFile, Verb};
use display::Display;
use signals::Supervisor;

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Unresolved = 3,
}

pub fn main() -> ExitCode {
    let display = Display::start_logging();
    let exit = Arguments::parse_checked().and_then(|arguments| dispatch(arguments, &display)).unwrap_or_else(|error| {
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
            let plan = Plan::load(&pipeline.file, &pipeline.set, &pipeline.case)?;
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
        Verb::Query { folder, sql, format, memory_mib } => {
            query::answer(&Dataset::at(&folder), sql, format, memory_mib)
        }
        Verb::Verify { folder } => {
            let verdict = pipeline::verify(&Dataset::at(&folder))?;
            print(text::verdict(&verdict))?;
            Ok(if verdict.findings.is_empty() { Exit::Done } else { Exit::Failed })
        }
        Verb::Evaluate { folder, dataset, extrapolate, devices } => {
            let work = async |progress, stop| {
                pipeline::evaluate(&folder, dataset.as_deref(), extrapolate, devices.into(), &progress, stop).await
            };
            print(text::evaluation(&Supervisor::start(display)?.run(work)?))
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
                out: &flags.out,
            };
            print(text::prediction(&rayon::scope(|_| request.answer())?, &flags.out))
        }
        Verb::Report { folder, out } => report(&Supervisor::start(display)?, &folder, out.as_deref()),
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
            let began = Instant::now();
            let (import, manifest) = config::load_import(&manifest)?;
            let dataset = Dataset::at(&out);
            let (runs, outcomes): (Vec<_>, Vec<_>) = import.write(&manifest, &dataset)?.into_iter().unzip();
            print(text::summary(&Summary::new(&runs, &outcomes, &dataset, None), began.elapsed()))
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
    let began = Instant::now();
    let mut plan = Plan::load(&file.file, &file.set, &file.case)?;
    plan.devices = devices;
    // Other shards may still be at work.
    let simulates = !plan.runs.is_empty();
    let reports = plan.reports && shard.is_none();
    let out = out.unwrap_or_else(|| Path::new("out").join(file.file.file_stem().unwrap_or_default()));
    let supervisor = Supervisor::start(display)?;
    let summary = supervisor.run(async |progress, stop| pipeline::run(plan, &out, shard, progress, stop).await)?;
    print(text::summary(&summary, began.elapsed()))?;
    if reports {
        report(&supervisor, &out, None)?;
    }
    if simulates && summary.stopped_unresolved {
        tracing::warn!("{}", text::unresolved(&summary));
        return Ok(Exit::Unresolved);
    }
    Ok(Exit::Done)
}

fn report(supervisor: &Supervisor, folder: &Path, out: Option<&Path>) -> Result<Exit> {
    let page = supervisor.run(async |_, stop| pipeline::report(folder, out, stop).await)?;
    print(format!("Report   {}\n", page.display()))
}

fn runtime() -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(rayon::current_num_threads()).enable_all();
    builder
}

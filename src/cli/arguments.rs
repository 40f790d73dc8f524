//! The command line's verbs and their flags.

// The comments here are the text of `--help`, and not Markdown.
#![allow(rustdoc::broken_intra_doc_links, rustdoc::invalid_html_tags)]

use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use itertools::Itertools;

use super::logging::LogFormat;
use crate::{Device, Devices, DownsampleMethod, JobShard, PipelineBuilder, SnapshotChoice};

/// Fuzzy dark matter simulations, streamed into Zarr datasets and neural networks.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Example:
  psistream init quickstart
  psistream run quickstart.toml

Exit codes: 0 done, 1 failed, 2 bad input, 3 some run stopped unresolved."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub verb: Verb,
    /// Threads to compute on [default: every core that this process may use]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub threads: Option<u16>,
    /// Log each snapshot, commit and stage, or with -vv each step; RUST_LOG can choose more finely
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
    /// How logs, progress and errors are written to stderr
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Simulate, store and train as a pipeline file says; running it again resumes
    #[command(after_help = examples(&["run quickstart.toml", "run ensemble.toml --set simulation.grid=256 --shard 0/4 --out out/large"]))]
    Run {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// The output folder [default: out/<the file's stem>]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Make only share I of N of the runs, counted from 0; all shares use one folder
        #[arg(long, value_name = "I/N", value_parser = shard)]
        shard: Option<JobShard>,
        #[command(flatten)]
        devices: DeviceFlags,
    },
    /// Say what a pipeline will cost and how far its grid will hold, without running it
    #[command(after_help = examples(&["plan ensemble.toml --set simulation.grid=256"]))]
    Plan {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Print every run's figures as JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a bundled pipeline into this folder, or list them
    #[command(after_help = examples(&["init mass-sweep"]))]
    Init { name: Option<String> },
    /// Answer SQL over a folder's tables, or list the tables and their columns
    #[cfg(feature = "sql")]
    #[command(after_help = examples(&["query out/quickstart \"SELECT status, count(*) FROM runs GROUP BY 1\""]))]
    Query {
        folder: PathBuf,
        sql: Option<String>,
        #[arg(long, default_value = "table")]
        format: Format,
        /// The memory that joins, sorts and groups may use, and at most half of what there is
        #[arg(long, value_name = "MIB", default_value_t = 2048)]
        memory_mib: u32,
    },
    /// Make a dataset of the runs that a query chooses
    #[cfg(feature = "sql")]
    #[command(after_help = examples(&["copy out/ensemble --runs \"SELECT run_id FROM runs WHERE status = 'complete'\" --out out/resolved"]))]
    Copy {
        folder: PathBuf,
        /// A query that returns a run_id column [default: every run]
        #[arg(long, value_name = "SQL")]
        runs: Option<String>,
        /// The new dataset's folder; running it again resumes
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Find the halos of a stored dataset, and fill its halos and profiles tables
    #[command(after_help = examples(&["halos out/cold-twin", "halos out/cold-twin --overdensity 200"]))]
    Halos {
        folder: PathBuf,
        /// A halo's mean density over that of all matter [default: Bryan and Norman's]
        #[arg(long, value_name = "RATIO")]
        overdensity: Option<f64>,
    },
    /// Check every snapshot, table and model; `run` then remakes what is damaged
    #[command(after_help = examples(&["verify out/ensemble"]))]
    Verify { folder: PathBuf },
    /// Score a model and the baselines on every snapshot that it has not seen
    #[cfg(feature = "train")]
    #[command(after_help = examples(&["evaluate out/quickstart", "evaluate out/quickstart --dataset out/other-seeds"]))]
    Evaluate {
        /// The output folder of a pipeline with [train], or a model's own folder
        folder: PathBuf,
        /// Score on this dataset in place of the model's own
        #[arg(long, value_name = "DIR")]
        dataset: Option<PathBuf>,
        /// Allow a scale factor, box, grid or cosmology outside the training set
        #[arg(long)]
        extrapolate: bool,
        #[command(flatten)]
        devices: DeviceFlags,
    },
    /// Apply a model to a dataset or to one field; without a model, interpolate the field
    #[cfg(feature = "train")]
    #[command(allow_missing_positional = true)]
    #[command(after_help = examples(&["predict models/refine out/refine-large-box --out out/refined", "predict out/quickstart coarse.npz --a 0.055 --out fine.npz", "predict out/quickstart out/quickstart --run seed-0001 --a 0.055 --out fine.npz", "predict coarse.npz --factor 4 --out fine.npz"]))]
    Predict(PredictArguments),
    /// Write report.html, with pictures of the dataset and the model
    #[command(after_help = examples(&["report out/quickstart"]))]
    Report {
        folder: PathBuf,
        /// Where to write it [default: the folder or, if that is read-only, <its name>-report here]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Write one snapshot to an .npz file
    #[command(after_help = examples(&["export out/quickstart --run seed-0000 --a 0.06 --out snapshot.npz", "export out/large-box --run seed-0000 --snapshot 2 --grid 256 --corner 4,4,4 --size 0.5 --out part.npz"]))]
    Export(ExportArguments),
    /// Make a dataset from another code's .npy or .npz wavefunctions
    #[command(after_help = examples(&["import manifest.toml --out out/imported"]))]
    Import {
        /// A TOML file with the cosmology, the box, and each file's run and scale factor
        manifest: PathBuf,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Print a script that completes these commands in your shell
    #[command(after_help = examples(&["completions bash > ~/.local/share/bash-completion/completions/psistream"]))]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct PipelineArguments {
    #[arg(value_name = "PIPELINE.toml")]
    pub file: PathBuf,
    /// Override a setting, as in --set simulation.grid=64; may be repeated
    #[arg(long, value_name = "TABLE.KEY=VALUE")]
    pub set: Vec<String>,
    /// Take only this case of a sweep or list, whose settings --set then overrides too; may be repeated
    #[arg(long, value_name = "NAME")]
    pub case: Vec<String>,
}

impl PipelineArguments {
    pub(crate) fn builder(&self) -> PipelineBuilder {
        let builder = self.set.iter().fold(PipelineBuilder::from_file(&self.file), PipelineBuilder::set);
        self.case.iter().fold(builder, PipelineBuilder::case)
    }
}

#[derive(Args)]
pub(crate) struct ExportArguments {
    pub folder: PathBuf,
    /// A run_id of the runs table
    #[arg(long, value_name = "RUN_ID")]
    pub run: String,
    #[command(flatten)]
    pub snapshot: SnapshotFlags,
    /// Write psi and the potential on N³ nodes, in place of the stored fields
    #[arg(long, value_name = "N")]
    pub grid: Option<usize>,
    /// With --grid and --size: the first node of a part of the box, in Mpc/h
    #[arg(long, value_name = "X,Y,Z", value_parser = point, allow_hyphen_values = true, requires_all = ["grid", "size"])]
    pub corner: Option<[f64; 3]>,
    /// The side of that part, in Mpc/h
    #[arg(long, value_name = "LENGTH", requires = "corner")]
    pub size: Option<f64>,
    #[arg(long, value_name = "FILE.npz")]
    pub out: PathBuf,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct SnapshotFlags {
    /// The snapshot's scale factor, to four decimals or more
    #[arg(long)]
    a: Option<f64>,
    /// Or its redshift, to two decimals or more
    #[arg(long)]
    z: Option<f64>,
    /// Or its index, counted from 0
    #[arg(long, value_name = "N")]
    snapshot: Option<usize>,
}

impl From<SnapshotFlags> for SnapshotChoice {
    fn from(SnapshotFlags { a, z, snapshot }: SnapshotFlags) -> Self {
        a.map(Self::Time).or(z.map(Self::Redshift)).or(snapshot.map(Self::Index)).expect("one flag is required")
    }
}

#[cfg(feature = "train")]
#[derive(Args)]
pub(crate) struct PredictArguments {
    /// The output folder of a pipeline, or a model's own folder [default: untrained interpolation]
    pub folder: Option<PathBuf>,
    /// An .npz with psi and potential, or a dataset's folder
    pub input: PathBuf,
    /// The scale factor of the answer [default: the input's, for super-resolution]
    #[arg(long)]
    pub a: Option<f64>,
    /// Or its redshift
    #[arg(long, conflicts_with = "a")]
    pub z: Option<f64>,
    /// An .npz for one snapshot, or a folder for every snapshot of a dataset; running it again resumes
    #[arg(long, value_name = "FILE.npz|DIR")]
    pub out: PathBuf,
    /// The run, if the input is a dataset [default: every run, into a folder]
    #[arg(long, value_name = "RUN_ID")]
    pub run: Option<String>,
    /// Into a folder: take only this case of the dataset; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with_all = ["a", "z", "set"])]
    pub case: Vec<String>,
    /// A label that the file lacks, as in --set box_mpc_h=1; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    pub set: Vec<(String, f64)>,
    /// Without a model: how many times finer the answer is
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=64))]
    pub factor: Option<u8>,
    /// Without a model: how the input was made: sample, mean or spectral [default: sample]
    #[arg(long, value_parser = downsample)]
    pub downsample: Option<DownsampleMethod>,
    /// Allow an input that is outside the training set, unresolved or inconsistent
    #[arg(long)]
    pub extrapolate: bool,
    /// The seed of a generative model's draw [default: 0]
    #[arg(long, value_name = "SEED")]
    pub draw: Option<u64>,
    /// Where the model runs
    #[arg(long, default_value = "cpu")]
    pub device: Device,
}

#[derive(Args)]
pub struct DeviceFlags {
    /// Where to compute
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Where to simulate, if not there
    #[arg(long, value_name = "DEVICE")]
    solver_device: Option<Device>,
}

impl From<DeviceFlags> for Devices {
    fn from(DeviceFlags { device, solver_device }: DeviceFlags) -> Self {
        Self { solver: solver_device.unwrap_or(device), trainer: device }
    }
}

impl ValueEnum for Device {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Cpu, Self::Cuda, Self::Wgpu]
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name().into())
    }
}

#[cfg(feature = "sql")]
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    Table,
    Csv,
    Json,
}

fn examples(commands: &[&str]) -> String {
    commands.iter().fold("Examples:".into(), |text, command| format!("{text}\n  psistream {command}"))
}

fn shard(text: &str) -> Result<JobShard, String> {
    let parse = |(index, count): (&str, &str)| JobShard::new(index.parse().ok()?, count.parse().ok()?).ok();
    text.split_once('/').and_then(parse).ok_or_else(|| "expected I/N with I from 0 to N − 1, such as 0/4".into())
}

fn point(text: &str) -> Result<[f64; 3], String> {
    let positions: Option<Vec<_>> = text.split(',').map(|position| position.trim().parse().ok()).collect();
    positions
        .and_then(|positions| positions.into_iter().collect_array())
        .ok_or_else(|| "expected three numbers, such as 4,4,0.5".into())
}

fn label(text: &str) -> Result<(String, f64), String> {
    let parsed = text.split_once('=').and_then(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)));
    parsed.ok_or_else(|| "expected a name and a number, such as box_mpc_h=1".into())
}

fn downsample(text: &str) -> serde_json::Result<DownsampleMethod> {
    serde_json::from_value(text.into())
}

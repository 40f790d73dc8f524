//! Fuzzy dark matter simulations, streamed into Zarr datasets and neural networks.
//!
//! ```text
//! solver ──snapshots──▶ store (Zarr + Parquet) ──▶ augment + downsample ──batches──▶ trainer (Burn)
//!                          ▲ a stored dataset replays into the same channel
//! ```
//!
//! # The library
//!
//! A [`Pipeline`] is a validated pipeline file. It gives the [`Snapshot`]s of one run in memory, or it runs as
//! a whole into an output folder. A [`Dataset`] is such a folder's runs, and a [`Model`] is the network that was
//! trained there. The command line is built on these four.
//!
//! ```
//! use psistream::{Dataset, PipelineBuilder};
//!
//! # let folder = tempfile::tempdir()?;
//! # let out = folder.path();
//! let toml = "simulation = { box_mpc_h = 1.0, grid = 32, seeds = [7], scale_factors = [0.02, 0.03] }";
//! let pipeline = PipelineBuilder::from_toml(toml).build()?;
//!
//! // In memory, a snapshot at a time.
//! let last = pipeline.simulate("seed-0007")?.last().expect("the run has snapshots")?;
//!
//! // Into a folder, and back.
//! pipeline.run(out)?;
//! let stored = Dataset::open(out)?.snapshot("seed-0007", 0.03)?;
//! assert_eq!(stored, last);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every call blocks, and computes on rayon's global pool. Running a pipeline or writing a report from one of rayon's
//! own threads is refused. Logs go to [`tracing`], with a span for each stage and each run.
//!
//! # The modules
//!
//! A module imports only from rows below its own, and no files import each other in a circle, except that a file
//! may use the items of its own `mod.rs`. The tests check both.
//!
//! | modules | job |
//! |---|---|
//! | `cli` | the command line: arguments in, text out |
//! | `api` | the public types above |
//! | `pipeline` | the stages, and the bounded channels between them |
//! | `config`, `report` | TOML to a validated plan and its cost; the figures and the HTML page |
//! | `train`, `evaluate` | the sample schedule, replay, losses and optimiser; scores against the baselines |
//! | `model` | networks, their settings and files, and prediction |
//! | `nn` | Burn operators and their CPU kernels, with no physics |
//! | `dataset` | runs on a store: the manifest, claims, and writing, reading, verifying and migrating |
//! | `simulation`, `exchange` | the loop that makes one run's snapshots, with no disk; other codes' files |
//! | `store`, `catalog`, `augment` | Zarr; Parquet and SQL; symmetries, crops and downsampling |
//! | `initial`, `solver` | the first state; the solvers, behind one trait |
//! | `analysis` | spectra, diagnostics, halos and errors |
//! | `field`, `cosmology` | grids, named fields and transforms; the clock and linear spectra |
//! | `storage` | where output folders are kept: atomic replacement and claims |
//! | `hash`, `memory`, `paths`, `random` | SHA-256; the limit on memory; users' paths; keyed random numbers |
//! | `error` | the one error type |
//!
//! Four interfaces keep a new feature in one place:
//!
//! | to add | see |
//! |---|---|
//! | a stored field | the list in `field::named`, which the store, `export` and augmentation loop over |
//! | a kind of box | `cosmology::Clock`, which gives the time axis, the units, Δτ and the weight of a kick |
//! | a solver | `solver::Solver`, which `simulation::Simulation` drives, and the list `solver::SolverKind` |
//! | a place for output folders | `storage::Storage` |

// Without training or SQL, some of what the lower modules offer has no caller.
#![cfg_attr(not(all(feature = "sql", feature = "train")), allow(dead_code, unreachable_pub, unused_imports))]

#[macro_use]
mod field;

mod analysis;
mod api;
mod augment;
mod catalog;
mod cli;
mod config;
mod cosmology;
mod dataset;
mod error;
mod evaluate;
mod exchange;
mod hash;
mod initial;
mod memory;
mod model;
#[cfg(feature = "train")]
mod nn;
mod paths;
mod pipeline;
mod random;
mod report;
mod simulation;
mod solver;
mod storage;
mod store;
#[cfg(feature = "train")]
mod train;

pub use api::{Dataset, Pipeline, PipelineBuilder, Region, RunOptions, Snapshot, Snapshots};
#[cfg(feature = "train")]
pub use api::{InterpolationOptions, Model};
pub use augment::DownsampleMethod;
pub use catalog::{ColumnDescription, TableDescription};
pub use cli::command_line;
pub use config::{
    BUNDLED_PIPELINES, BundledPipeline, CaseScales, Cost, RunCost, SolverAdvice, TotalCost, write_bundled_pipeline,
};
pub use dataset::{SnapshotChoice, Verification};
pub use error::{Error, Result};
pub use evaluate::{ComparedModel, MeanScores, MethodMeans, ScoreColumn, tables};
pub use field::{Array, Complex, Device, Devices, Values};
pub use memory::BoundedAllocator;
#[cfg(feature = "train")]
pub use model::PredictOptions;
#[cfg(feature = "train")]
pub use pipeline::{DatasetPrediction, EvaluateOptions, Evaluation, PredictDatasetOptions, Timing};
pub use pipeline::{
    HaloCounts, JobShard, Monitor, RerunAdvice, ResolvedCount, StageProgress, StageTimes, Summary, UnresolvedRun,
};
pub use solver::{Limit, MAX_GRID};
#[cfg(feature = "bench")]
#[doc(hidden)]
pub use store::time_store;

/// The version of this library.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs the manual's program as a doctest.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

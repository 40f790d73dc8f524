//! Fuzzy dark matter simulations, streamed into Zarr datasets and neural networks.
//!
//! ```text
//! solver ──snapshots──▶ store (Zarr + Parquet) ──▶ augment + downsample ──batches──▶ trainer (Burn)
//! ```
//!
//! A module imports only from rows below its own:
//!
//! | modules | job |
//! |---|---|
//! | [`cli`] | verbs, progress, exit codes |
//! | [`pipeline`] | stages and the bounded channels between them |
//! | [`config`], [`report`] | TOML to a validated plan, and its cost; pictures and the HTML page |
//! | [`learn`] | operators, networks, losses, replay, trainer, evaluation |
//! | [`dataset`] | runs as a whole: commit, resume, claim, verify, import |
//! | [`store`], [`catalog`], [`augment`] | Zarr and NumPy files; Parquet and SQL; symmetries |
//! | [`initial`], [`solver`] | the first wavefunction; time stepping |
//! | [`analysis`] | spectra, diagnostics, errors, the envelope and the baselines |
//! | [`field`], [`cosmology`] | grids, transforms, downsampling and devices; background and linear spectra |
//!
//! Below them all lie errors, keyed random numbers, hashes and seals, paths, durable files and the
//! limit on memory.

pub mod analysis;
pub mod augment;
mod bundle;
pub mod catalog;
pub mod cli;
pub mod config;
pub mod cosmology;
pub mod dataset;
mod durable;
pub mod error;
pub mod field;
mod hash;
pub mod initial;
pub mod learn;
pub mod memory;
mod paths;
pub mod pipeline;
mod random;
pub mod report;
mod seal;
pub mod solver;
pub mod store;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

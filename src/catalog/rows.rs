//! The columns of each table.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Row;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Partial,
    Complete,
    Unresolved,
}

impl Status {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Partial => "partial",
            Self::Complete => "complete",
            Self::Unresolved => "unresolved",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Partial, Self::Complete, Self::Unresolved].into_iter().find(|status| status.name() == name)
    }
}

/// One run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RunRow {
    pub run_id: String,
    /// The sweep values or case that the run belongs to; empty without a sweep.
    pub case_name: String,
    pub seed: u64,
    /// Whether this is the run of a pair that starts from −δ.
    pub inverted: bool,
    /// In [0, 1), from the seed alone. The lowest values are held out.
    pub split_key: f64,
    /// complete, unresolved or partial.
    pub status: String,
    /// Snapshots in the catalog; they are the first ones of the run.
    pub snapshots: i64,
    /// Up to this scale factor the grid's error in the density is under 1%. Zero if it never was.
    pub resolved_until: f64,
    pub grid: i64,
    pub box_mpc_h: f64,
    /// On whichever grid. The wave solver counts kick–drift pairs, and a fourth-order step has six.
    pub steps: i64,
    /// Wall time of the initial conditions, the steps and the diagnostics, in which other runs may share the threads.
    pub solver_seconds: f64,
    pub omega_m: f64,
    pub omega_b: f64,
    pub h: f64,
    pub axion_mass_ev: f64,
    /// That of the spectrum used; null where it is not known.
    pub sigma8: Option<f64>,
    pub n_s: f64,
    /// Every resolved setting, as JSON.
    pub settings: String,
    /// SHA-256 of the spectrum table or wavefunction file.
    pub input_sha256: Option<String>,
    pub psistream_version: String,
    pub format_version: i64,
    /// wave, carrier, particle-mesh or zoom. Null for imported runs, and in format 1, which has only the wave solver.
    pub solver: Option<String>,
    /// The folder of `initial.dataset`, relative to this one.
    pub parent: Option<String>,
    /// The scale factor of the stored state that the solver last started from; null for the initial conditions.
    pub continued_from: Option<f64>,
    /// The scale factor of the state that an unresolved run keeps in `last_resolved/`; null if it keeps none.
    pub last_resolved: Option<f64>,
    /// False for the particle-mesh solver, which has no interference, quantum pressure or solitons. Null in format 1.
    pub wave_effects: Option<bool>,
    /// What an unresolved run exceeded: grid, or for a zoom also rim or particles. Null otherwise, and in format 1.
    pub exceeded: Option<String>,
    /// SHA-256 of the weights of the model that predicted this run. Null for a run that was simulated or imported.
    pub predicted_by: Option<String>,
}

/// One committed snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SnapshotRow {
    pub run_id: String,
    /// The index along the Zarr group's time axis.
    pub snapshot: i64,
    pub a: f64,
    /// The whole drift of ⟨|ψ|²⟩ since the start, with any that was renormalised away.
    pub mass_error: f64,
    /// The Layzer–Irvine error over |aW|; null for zooms, and for imported or uniform fields.
    pub energy_error: Option<f64>,
    /// The share of the mass beyond 3/4 of Nyquist: of ψ, or of the carrier solver's envelope. Null for particles.
    pub edge_mass: Option<f64>,
    /// An upper estimate of the grid's error in the density; the limit is 0.01. Null for particles, and in format 1.
    pub grid_error: Option<f64>,
    /// The peak of the density, over the mean.
    pub max_density: f64,
    /// The least V, in (km/s)². Null for a zoom, and in format 1.
    pub min_potential: Option<f64>,
    /// The greatest V, likewise.
    pub max_potential: Option<f64>,
    /// Ties the row to its shards; null where snapshots are not kept.
    pub checksum: Option<String>,
    /// The wavenumber in h/Mpc up to which a density made of particles has P(k) right to 10%. Null for a box of waves.
    pub max_wavenumber: Option<f64>,
    /// The particles' share of the mass in a zoom's halo. The limit is 0.01. Null before there is a halo.
    pub particle_share: Option<f64>,
    /// The number of its rows in `halos`. Null if it has not been searched.
    pub halos: Option<i64>,
    /// The mean density of those halos, over that of all matter.
    pub halo_overdensity: Option<f64>,
    /// The share of the mass in cells that are marked `out_of_range`. Null unless a model has refined the snapshot.
    pub out_of_range_share: Option<f64>,
}

/// One spherical-overdensity halo of a snapshot. Lengths are comoving Mpc/h, and masses are M☉/h.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct HaloRow {
    pub run_id: String,
    pub snapshot: i64,
    /// Its rank by mass in this snapshot, from 0.
    pub halo: i64,
    /// The position of its peak in the box.
    pub x: f64,
    pub y: f64,
    pub z: f64,
    /// The radius within which the mean density is `overdensity`.
    pub radius: f64,
    /// The mass within `radius`.
    pub mass: f64,
    /// Over the mean density of all matter.
    pub overdensity: f64,
    /// Where the fitted soliton's density has halved. Null unless the core is a soliton that the grid resolves.
    pub core_radius: Option<f64>,
    /// The soliton's central density, over the mean.
    pub core_density: Option<f64>,
    /// The soliton's mass within `core_radius`.
    pub core_mass: Option<f64>,
}

/// One shell of a halo's radial profile.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ProfileRow {
    pub run_id: String,
    pub snapshot: i64,
    pub halo: i64,
    /// The mean distance of the shell's nodes from the halo's centre, in comoving Mpc/h.
    pub r: f64,
    /// Their mean density, over that of all matter.
    pub density: f64,
    /// As in `halos`.
    pub overdensity: f64,
}

/// One shell of a snapshot's density power spectrum.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SpectrumRow {
    pub run_id: String,
    pub snapshot: i64,
    /// The mean wavenumber of the shell, in h/Mpc.
    pub k: f64,
    /// In (Mpc/h)³. Null where the run does not get it right to 10%.
    pub power: Option<f64>,
    /// Modes in the shell, with k and −k both counted.
    pub modes: i64,
    /// What linear theory expects of `power`, as a mean over all seeds. Null for runs from files, and in format 1.
    pub linear_power: Option<f64>,
}

/// One optimiser step.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct TrainingRow {
    /// From 1.
    pub step: i64,
    /// The network's own loss on the batch. Losses of different networks cannot be compared.
    pub data_loss: f64,
    /// Null where no physics loss is used.
    pub physics_loss: Option<f64>,
    /// The data loss on the validation snapshots, at the steps where it was taken.
    pub validation_loss: Option<f64>,
    /// The physics loss, likewise.
    pub validation_physics_loss: Option<f64>,
    pub learning_rate: f64,
    /// Before clipping.
    pub gradient_norm: f64,
    /// This step's own wall time, in which other stages may share the threads.
    pub seconds: f64,
}

/// One method on one held-out snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct EvaluationRow {
    /// model; prior, which is the model before training; or a baseline.
    pub method: String,
    /// Empty for the runs that the model was made with; otherwise the scored folder, relative to the model's.
    pub dataset: String,
    /// With its dataset and a slash before it, if the model has another run of that name.
    pub run_id: String,
    pub snapshot: i64,
    pub a: f64,
    /// ‖ρ − ρ_true‖ / ‖δ_true‖.
    pub density_error: f64,
    /// ‖ψ − ψ_true‖ / ‖ψ_true‖, at the best global phase. Null for refine, which predicts no ψ.
    pub psi_error: Option<f64>,
    /// The mean of |P/P_true − 1| over shells above 10⁻⁶ of the peak.
    pub power_error: f64,
    /// |⟨ρ⟩ − 1|.
    pub mass_error: f64,
    /// The `sp` loss between this estimate and the method's estimate a moment later. Null for refine.
    pub sp_residual: Option<f64>,
    /// The `kdk` loss, likewise.
    pub kdk_residual: Option<f64>,
    /// The model's wall time for this answer. For refine, every method has one, which includes the run from the seed.
    pub seconds: Option<f64>,
    /// ‖ρ − ρ_true‖ / ‖ρ_true‖ over the cells with ρ_true up to 1. Null if there are none, and in format 1.
    pub void_error: Option<f64>,
    /// The same for ρ_true from 1 to 30.
    pub filament_error: Option<f64>,
    /// The same for ρ_true above 30.
    pub halo_error: Option<f64>,
}

impl EvaluationRow {
    /// The id that the run has in its own dataset.
    pub(crate) fn bare_run_id(&self) -> &str {
        self.run_id.rsplit('/').next().unwrap_or_default()
    }
}

/// One method in one shell of a held-out snapshot, where P_true is above 10⁻⁶ of its peak.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct EvaluationSpectrumRow {
    pub method: String,
    /// As in `evaluation`. Null in format 1.
    pub dataset: Option<String>,
    pub run_id: String,
    pub snapshot: i64,
    /// The mean wavenumber of the shell, in h/Mpc.
    pub k: f64,
    /// P/P_true.
    pub power_ratio: f64,
    /// r(k), the cross-correlation with the true δ.
    pub correlation: f64,
}

/// One bin of one method's density distribution on a held-out snapshot. Empty bins have no row.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct EvaluationPdfRow {
    /// As in `evaluation`, or truth.
    pub method: String,
    /// As in `evaluation`. Null in format 1.
    pub dataset: Option<String>,
    pub run_id: String,
    pub snapshot: i64,
    /// The middle of a bin of the density that is a tenth of a decade wide.
    pub density: f64,
    /// Of the cells.
    pub share: f64,
}

impl Row for RunRow {
    const TABLE: &str = "runs";
}

impl Row for SnapshotRow {
    const TABLE: &str = "snapshots";
}

impl Row for SpectrumRow {
    const TABLE: &str = "spectra";
}

impl Row for HaloRow {
    const TABLE: &str = "halos";
}

impl Row for ProfileRow {
    const TABLE: &str = "profiles";
}

impl Row for TrainingRow {
    const TABLE: &str = "training";
}

impl Row for EvaluationRow {
    const TABLE: &str = "evaluation";
}

impl Row for EvaluationSpectrumRow {
    const TABLE: &str = "evaluation_spectra";
}

impl Row for EvaluationPdfRow {
    const TABLE: &str = "evaluation_pdf";
}

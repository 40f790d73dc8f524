//! The constants with which a network turns fields into its inputs, and its outputs into fields.

use serde::{Deserialize, Serialize};

use super::conditions::Conditions;
use super::scaling::Scaling;

/// Weights mean something only together with these, so a warm start keeps those of its parent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Encoding {
    /// For the paper's networks, the scaling of the fields, which is fitted to the first training run.
    pub scaling: Option<Scaling>,
    /// For the paper's networks, the scale factors at which the condition s is −1 and 1.
    pub condition_range: [f64; 2],
    /// What the paper's networks multiply their output by.
    pub output_gain: f32,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Whether the envelope network for evolution works in units of each input's amplitude. It does not in format 1.
    #[serde(default)]
    pub normalises_amplitude: bool,
}

#[cfg(feature = "train")]
impl Encoding {
    /// Any valid constants, for a network that is only timed or tested.
    pub(crate) fn arbitrary() -> Self {
        Self {
            scaling: Some(Scaling::fit([])),
            condition_range: [0.1, 0.2],
            output_gain: 1.0,
            conditions: Conditions::default(),
            normalises_amplitude: true,
        }
    }
}

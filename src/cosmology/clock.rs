//! What a solver needs to know of the background, whether the box expands or not.
//!
//! ```text
//! i ∂ψ/∂τ = −(ħ/m)∇²ψ/2 + a·Vψ/(ħ/m)        ∇²V = poisson·(|ψ|² − 1)
//! ```
//!
//! A *time* is a value on the axis that users name snapshots by. The equations advance in τ.

/// The names and units of a snapshot's coordinates.
#[derive(Clone, Copy)]
pub(crate) struct Axes {
    pub time: AxisLabel,
    pub length_units: &'static str,
    /// The long name of x, y and z.
    pub position_name: &'static str,
}

/// The name and units of one coordinate.
#[derive(Clone, Copy)]
pub(crate) struct AxisLabel {
    pub name: &'static str,
    pub units: &'static str,
    pub long_name: &'static str,
}

/// The background of a box: its time axis, and the coefficients of the equations above.
pub(crate) trait Clock: Send + Sync {
    fn axes(&self) -> Axes;

    /// ħ/m in the box's units. Equations in comments write it as λ.
    fn hbar_over_m(&self) -> f64;

    /// The coefficient of Poisson's equation, ∇²V / δ.
    fn poisson_coefficient(&self) -> f64;

    /// The length s, if only the share 1 − exp(−k²s²) of each mode's gravity is solved for on this grid.
    fn gravity_range(&self) -> Option<f64> {
        None
    }

    /// Δτ from one time to another.
    fn tau(&self, from: f64, to: f64) -> f64;

    /// The time that lies `dtau` after `time`.
    fn advance(&self, time: f64, dtau: f64) -> f64;

    /// The factor a, which is the weight of a kick. It is 1 in a box that does not expand.
    fn scale_factor(&self, time: f64) -> f64;

    /// d ln a / dτ.
    fn dlna_dtau(&self, time: f64) -> f64;

    /// The Δτ in which ln a grows by `dlna`. It is infinite in a box that does not expand.
    fn tau_to_expand(&self, time: f64, dlna: f64) -> f64;
}

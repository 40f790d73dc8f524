//! How a step is split into kicks and drifts.

/// The shares of a step that its kicks and drifts take, in the order kick, drift, kick, …, drift, kick. Time passes
/// with the drifts.
#[derive(Debug, PartialEq)]
pub(crate) struct Splitting {
    pub kicks: &'static [f64],
    pub drifts: &'static [f64],
}

/// Kick–drift–kick, of second order.
pub(crate) const LEAPFROG: Splitting = Splitting { kicks: &[0.5, 0.5], drifts: &[1.0] };

/// SRKN₆ᵇ of Blanes & Moan (2002), of fourth order. At the same error, its six stages cover much more time than six
/// leapfrog steps.
pub(crate) const FOURTH_ORDER: Splitting = {
    const B: [f64; 3] = [0.082_984_406_417_405_2, 0.396_309_801_498_368, -0.039_056_304_922_348_6];
    const A: [f64; 2] = [0.245_298_957_184_271, 0.604_872_665_711_08];
    const A_MIDDLE: f64 = 0.5 - A[0] - A[1];
    Splitting {
        kicks: &[B[0], B[1], B[2], 1.0 - 2.0 * (B[0] + B[1] + B[2]), B[2], B[1], B[0]],
        drifts: &[A[0], A[1], A_MIDDLE, A_MIDDLE, A[1], A[0]],
    }
};

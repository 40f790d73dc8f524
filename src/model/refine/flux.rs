//! Moves mass across the faces of cells. What one cell loses its neighbour gains, so mass is conserved on every scale,
//! and the longest modes stay the particles' own.

use burn::prelude::*;

/// The number of output channels that hold displacements, one for each axis.
pub(super) const CHANNELS: usize = 3;

/// Moves the `density` of a periodic cube by the first channels of `output`, each of which stands for `unit` cells. It
/// displaces the geometric mean of the densities on the two sides of one face.
pub(super) fn moved(density: &Tensor<4>, output: &Tensor<5>, unit: f32) -> Tensor<4> {
    let move_along = |moved, axis: usize| {
        let on_face = (density.clone() * density.clone().roll_dim(-1, axis)).sqrt();
        let flux = output.clone().narrow(4, axis - 1, 1).squeeze_dim::<4>(4) * (on_face * unit);
        moved + flux.clone().roll_dim(1, axis) - flux
    };
    (1..=CHANNELS).fold(density.clone(), move_along)
}

//! Fields on a GPU, and their transforms.
//!
//! The transform is a CubeCL kernel of this crate. So CUDA and Vulkan run the same code, every side that works on the
//! CPU works here, and pointwise work is fused into the passes along the axes.

mod butterfly;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod kernel;
mod plan;
mod totals;

use std::collections::HashMap;
use std::f64::consts::TAU;
use std::sync::Once;

use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use itertools::Itertools;

use super::{ColumnTransform, Complex, Nyquist, Precision, Real, complex};
use crate::error::{Error, Result};
use kernel::TablesLaunch;
use plan::{LineFft, Pass, Step};
pub(crate) use plan::{X, Y, Z};
pub(crate) use totals::PendingTotals;

/// The number of threads in a block.
const THREADS: usize = 256;
/// A block takes no more shared memory than this, so that several share a multiprocessor.
const MAX_SHARED_BYTES: usize = 56 << 10;
/// Lines along x or y lie side by side, so a block takes up to this many, and reads whole sectors of memory.
const MAX_COLUMNS: usize = 16;

/// Refuses a `device` that cannot transform a field of this `side` and `precision`.
pub(super) fn check(device: &cubecl::Device, name: &str, side: usize, precision: Precision) -> Result<()> {
    let client = device.client();
    let properties = client.properties();
    // The name is logged because wgpu may have found a software driver, which the user must not mistake for a GPU.
    static LOG_NAME: Once = Once::new();
    LOG_NAME.call_once(|| tracing::info!("the {name} device is {}", properties.identity.name));
    if precision == Precision::F64 && !properties.supports_type(f64::elem_type_native()) {
        let problem = format!("the {name} device, {}, has no f64", properties.identity.name);
        return Err(Error::input(problem, "use `precision = \"f32\"`, or `--solver-device cpu`"));
    }
    // The kernel indexes reals with 32 bits.
    let max_reals = (properties.memory.max_page_size / precision.bytes() as u64).min(u32::MAX.into());
    if 2 * side.pow(3) as u64 > max_reals || max_lines(&client, LineFft { side }, precision) == 0 {
        let problem = format!("the {name} device, {}, cannot hold a field of {side}³", properties.identity.name);
        return Err(Error::input(problem, "use a smaller grid, or the CPU"));
    }
    Ok(())
}

/// The number of lines that fit in a block's shared memory, beside the totals.
fn max_lines(client: &Client, fft: LineFft, precision: Precision) -> usize {
    let reals = client.properties().hardware.max_shared_memory_size.min(MAX_SHARED_BYTES) / precision.bytes();
    reals.saturating_sub(4 * THREADS) / (2 * fft.shared_len())
}

/// A whole buffer, as a kernel's argument with items of type `V`.
pub(crate) fn buffer_arg<V>(buffer: &Handle) -> BufferArg {
    // SAFETY: the length is the buffer's own.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), buffer.size_in_used() as usize / size_of::<V>()) }
}

/// Waits for the device, and returns the given number of values from the start of each buffer.
fn read<'a, V: bytemuck::Pod>(client: &Client, buffers: impl Iterator<Item = (&'a Handle, usize)>) -> Vec<Vec<V>> {
    let (buffers, lens): (Vec<_>, Vec<_>) = buffers.map(|(buffer, len)| (buffer.clone(), len)).unzip();
    let contents = client.read(buffers).unwrap_or_else(|error| panic!("the GPU failed: {error}"));
    contents.iter().zip(lens).map(|(bytes, len)| bytemuck::pod_collect_to_vec(&bytes[..len * size_of::<V>()])).collect()
}

fn upload_table(client: &Client, table: Vec<Complex<f64>>, precision: Precision) -> Handle {
    with_precision!(precision, T => {
        client.create_from_slice(bytemuck::cast_slice(&table.into_iter().map(complex::<T>).collect_vec()))
    })
}

/// Complex numbers on the device, indexed `[x, y, z]`: a field of `side³`, or the modes of a real one.
pub(crate) struct GpuField {
    client: Client,
    values: Handle,
    fft: LineFft,
    row_len: usize,
    precision: Precision,
    constants: Handle,
}

/// Where a pass takes its values from.
#[derive(Clone, Copy)]
pub(crate) enum Load<'a> {
    InPlace,
    Copied(&'a GpuField),
    /// The modes of a field of any side, for a pass along x.
    Resized(&'a GpuField, Nyquist),
    /// The contrast |ψ|² − 1 of this ψ, for a pass along z. The pass's maximum is the largest contrast.
    Contrast(&'a GpuField),
    /// The field's own values times exp(i·(strength·V + offset)), for a pass along z. `potential` holds the real field
    /// V, transformed along z. The pass's maximum is the largest |V|.
    Kicked {
        potential: &'a GpuField,
        strength: f64,
        offset: f64,
    },
}

/// What a pass multiplies the modes by. Wavenumbers are in fundamentals, and transforms are not normalised.
#[derive(Clone, Copy)]
pub(crate) enum Gain<'a> {
    One,
    /// A function of the wavenumber along the pass's axis. The sums are those of |mode|² before the gain: without the
    /// constant mode, beyond 3/4 of Nyquist, and in all.
    Along(&'a dyn Fn(i64) -> Complex<f64>),
    /// `scale·(−k²)^power` with a power from −1 to 1, for a pass along x with y and z in Fourier space. For a real
    /// field, the first sum is that of gain·|mode|².
    Radial {
        scale: f64,
        power: i32,
    },
}

impl GpuField {
    /// Wraps a buffer that begins with a field of this `side` and `precision`. A device may have padded it.
    pub(crate) fn wrap(client: &Client, values: Handle, side: usize, precision: Precision) -> Self {
        assert!(values.size_in_used() as usize >= 2 * side.pow(3) * precision.bytes());
        let fft = LineFft { side };
        let constants = upload_table(client, fft.constants(), precision);
        Self { client: client.clone(), values, fft, row_len: side, precision, constants }
    }

    pub(crate) fn upload<T: Real>(client: &Client, values: Vec<Complex<T>>, side: usize) -> Self {
        Self::wrap(client, client.create(Bytes::from_elems(values)), side, T::PRECISION)
    }

    pub(crate) fn download<T: Real>(self) -> Vec<Complex<T>> {
        read(&self.client, [(&self.values, self.fft.side.pow(3))].into_iter()).remove(0)
    }

    /// Allocates an uninitialised field of this `side` on the same device, for a pass to fill.
    pub(crate) fn empty_with_side(&self, side: usize) -> Self {
        Self::wrap(&self.client, self.client.empty(2 * side.pow(3) * self.precision.bytes()), side, self.precision)
    }

    /// Allocates the modes of a real field on the same grid, for a forward pass along z to fill.
    pub(crate) fn empty_real_modes(&self) -> Self {
        let row_len = self.fft.real_row_len();
        let values = self.client.empty(2 * self.fft.side.pow(2) * row_len * self.precision.bytes());
        Self { client: self.client.clone(), values, row_len, constants: self.constants.clone(), ..*self }
    }

    /// Fills this field with `source`, of any side, filtered by the gain `along` each axis and by the `radial` one.
    pub(crate) fn fill_filtered(
        &self,
        source: &Self,
        nyquist: Nyquist,
        along: &dyn Fn(i64) -> Complex<f64>,
        radial: Gain,
    ) {
        use ColumnTransform::{Forward, Inverse};
        let modes = source.empty_with_side(source.fft.side);
        let normalised = Gain::Along(&|k| along(k) / source.fft.side as f64);
        modes.pass(Z, Load::Copied(source), Some(Forward), normalised);
        modes.pass(Y, Load::InPlace, Some(Forward), normalised);
        modes.pass(X, Load::InPlace, Some(Forward), normalised);
        self.pass(X, Load::Resized(&modes, nyquist), Some(Inverse), radial);
        self.pass(Y, Load::InPlace, Some(Inverse), Gain::One);
        self.pass(Z, Load::InPlace, Some(Inverse), Gain::One);
    }

    /// Queues one pass along `axis`. The `gain` acts while the lines are in Fourier space.
    pub(crate) fn pass(
        &self,
        axis: usize,
        load: Load,
        transform: Option<ColumnTransform>,
        gain: Gain,
    ) -> PendingTotals {
        let Self { client, fft, row_len, precision, .. } = self;
        let side = fft.side;
        let (load_step, other) = match load {
            Load::InPlace => (Step::Load, None),
            Load::Copied(other) => (Step::LoadOther, Some(other)),
            Load::Resized(other, _) => (Step::LoadResized(other.fft.side), Some(other)),
            Load::Contrast(other) => (Step::LoadContrast, Some(other)),
            Load::Kicked { potential, .. } => (Step::Kick, Some(potential)),
        };
        self.assert_in_bounds(axis, load, gain);
        // Along z, a block takes enough lines to give each thread a butterfly of radix 8.
        let (lines_per_plane, wanted) = if axis == Z { (side, 8 * THREADS / side) } else { (*row_len, MAX_COLUMNS) };
        let most = wanted.clamp(1, max_lines(client, *fft, *precision));
        let lines =
            (0..=most.ilog2()).map(|bits| 1 << bits).rfind(|&lines| (2 * lines_per_plane).is_multiple_of(lines));
        let pass = Pass {
            fft: *fft,
            row_len: *row_len,
            axis,
            lines: lines.expect("one line divides any number"),
            load: load_step,
            transform,
            multiply: match gain {
                Gain::One => None,
                Gain::Along(_) => Some(Step::MultiplyAlong),
                Gain::Radial { power, .. } => Some(Step::MultiplyRadially(power)),
            },
            taylor_terms: if *precision == Precision::F32 { 7 } else { 12 },
        };
        let blocks = [side / 2, 2 * lines_per_plane / pass.lines];
        let totals = PendingTotals::new(client, if pass.has_totals() { blocks[0] * blocks[1] } else { 1 }, *precision);
        let parameters = self.parameters(load, gain).map(|table| upload_table(client, table, *precision));
        // SAFETY: the blocks cover the field's lines exactly, and `assert_in_bounds` has checked the other field's
        // shape.
        with_precision!(*precision, T => unsafe {
            let arg = buffer_arg::<Complex<T>>;
            kernel::line_pass::launch_unchecked::<T>(
                client,
                CubeCount::new_2d(blocks[0] as u32, blocks[1] as u32),
                CubeDim::new_1d(THREADS as u32),
                arg(&self.values),
                arg(other.map_or(&self.constants, |other| &other.values)),
                TablesLaunch::new(arg(&self.constants), arg(parameters.as_ref().unwrap_or(&self.constants))),
                buffer_arg::<T>(&totals.values),
                pass,
            );
        });
        totals
    }

    /// Panics if a pass would read past the end of a buffer, which the kernel does not check.
    fn assert_in_bounds(&self, axis: usize, load: Load, gain: Gain) {
        let side = self.fft.side;
        let is_complex = |field: &Self| field.row_len == field.fft.side && field.precision == self.precision;
        let has_shape =
            |other: &Self, row_len| (other.fft, other.row_len, other.precision) == (self.fft, row_len, self.precision);
        assert!(axis == X || !matches!(gain, Gain::Radial { .. }));
        assert!(match load {
            Load::InPlace => axis != Z || is_complex(self),
            Load::Copied(other) => is_complex(self) && has_shape(other, side),
            Load::Resized(other, _) =>
                axis == X && is_complex(self) && is_complex(other) && !matches!(gain, Gain::Along(_)),
            Load::Contrast(other) => axis == Z && has_shape(other, side),
            Load::Kicked { potential, .. } =>
                axis == Z && is_complex(self) && has_shape(potential, self.fft.real_row_len()),
        });
    }

    /// The table that [`kernel::Tables::parameters`] describes, if the pass reads it.
    fn parameters(&self, load: Load, gain: Gain) -> Option<Vec<Complex<f64>>> {
        let wavenumbers = || self.fft.wavenumbers().into_iter();
        let mut table = match (load, gain) {
            (Load::Resized(other, nyquist), _) => {
                let indices: HashMap<_, _> = other.fft.wavenumbers().into_iter().zip(0..).collect();
                let half = self.fft.side.min(other.fft.side) as i64 / 2;
                let kept = if nyquist == Nyquist::Keep { -half..half } else { 1 - half..half };
                wavenumbers().map(|k| f64::from(if kept.contains(&k) { indices[&k] } else { -1 }).into()).collect()
            }
            (_, Gain::Along(gain)) => wavenumbers().map(gain).collect(),
            (Load::Kicked { .. }, _) | (_, Gain::Radial { .. }) => vec![Complex::ZERO; self.fft.side],
            (_, Gain::One) => return None,
        };
        table.push(if let Gain::Radial { scale, .. } = gain { scale.into() } else { Complex::ONE });
        if let Load::Kicked { strength, offset, .. } = load {
            table.push(Complex::new(strength, offset) / TAU);
        }
        Some(table)
    }
}

//! Complex fields on a GPU, and their transforms.
//!
//! The transform is a CubeCL kernel of this crate. So CUDA and Vulkan run the same code, every side that works on the
//! CPU works here, and nothing is rounded to a tensor core's precision.

mod kernel;

use std::f64::consts::{PI, TAU};
use std::sync::Once;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Complex;
use super::grid::signed_wavenumber;
use super::real::{Precision, Real};
use super::totals::PassTotals;
use crate::error::{Error, Result};
pub(crate) use kernel::Load;
use kernel::{Pass, THREADS};

pub(crate) const X: usize = 0;
pub(crate) const Y: usize = 1;
pub(crate) const Z: usize = 2;

/// Refuses a device that is missing, or that cannot hold or transform a field of this `side` and `precision`.
pub(crate) fn check(device: Option<cubecl::Device>, name: &str, side: usize, precision: Precision) -> Result<()> {
    let Some(client) = device.map(|device| device.client()) else {
        return Err(Error::input(format!("no {name} device was found"), "check its driver, or use `--device cpu`"));
    };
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
    if 2 * side.pow(3) as u64 > max_reals || 4 * side * precision.bytes() > properties.hardware.max_shared_memory_size {
        let problem = format!("the {name} device, {}, cannot hold a field of {side}³", properties.identity.name);
        return Err(Error::input(problem, "use a smaller grid, or the CPU"));
    }
    Ok(())
}

/// A field of `side³` complex numbers on the device, indexed `[x, y, z]`.
pub(crate) struct GpuField {
    client: Client,
    pub values: Handle,
    pub side: usize,
    precision: Precision,
}

/// What a pass does to each line, in the order of these fields.
#[derive(Clone, Copy)]
pub(crate) struct LinePass<'a> {
    pub load: Option<(Load, &'a GpuField)>,
    /// For [`Load::Kicked`], the phase that is added for each unit of the other field.
    pub kick: f64,
    pub forward: bool,
    pub gain: Option<Gain<'a>>,
    pub inverse: bool,
}

/// The factor `scale·(−k²)^power·along(kx)·along(ky)·along(kz)` on each mode, with k in fundamentals and a power from
/// −1 to 1.
#[derive(Clone, Copy)]
pub(crate) struct Gain<'a> {
    pub scale: f64,
    pub power: i32,
    pub along: &'a dyn Fn(i64) -> Complex<f64>,
}

impl<'a> LinePass<'a> {
    pub(crate) const NONE: Self = Self { load: None, kick: 0.0, forward: false, gain: None, inverse: false };
    pub(crate) const FORWARD: Self = Self { forward: true, ..Self::NONE };
    pub(crate) const INVERSE: Self = Self { inverse: true, ..Self::NONE };

    pub(crate) fn loading(self, load: Load, other: &'a GpuField) -> Self {
        Self { load: Some((load, other)), ..self }
    }

    /// A pass that transforms forward, multiplies by `gain`, and transforms back.
    pub(crate) fn filter(gain: Gain<'a>) -> Self {
        Self { forward: true, gain: Some(gain), inverse: true, ..Self::NONE }
    }
}

/// The totals of a pass, while they are still on the device.
pub(crate) struct PendingTotals {
    client: Client,
    values: Handle,
    precision: Precision,
}

impl PendingTotals {
    /// Waits for the pass, and combines its blocks' totals. Each block wrote two sums and then a maximum.
    pub(crate) fn read(self) -> PassTotals {
        let values = match self.precision {
            Precision::F32 => read::<f32>(&self.client, self.values).into_iter().map(f64::from).collect(),
            Precision::F64 => read::<f64>(&self.client, self.values),
        };
        let sum = |part: usize| values[part..].iter().step_by(3).sum();
        PassTotals { sums: [sum(0), sum(1), 0.0], max: values[2..].iter().step_by(3).copied().fold(0.0, f64::max) }
    }
}

fn read<V: bytemuck::Pod>(client: &Client, values: Handle) -> Vec<V> {
    let bytes = client.read_one(values).unwrap_or_else(|error| panic!("the GPU failed: {error}"));
    bytemuck::pod_collect_to_vec(&bytes)
}

impl GpuField {
    /// Wraps a buffer that already holds a field of this `side` and `precision`.
    pub(crate) fn wrap(client: &Client, values: Handle, side: usize, precision: Precision) -> Self {
        assert_eq!(values.size_in_used() as usize, 2 * side.pow(3) * precision.bytes());
        Self { client: client.clone(), values, side, precision }
    }

    pub(crate) fn upload<T: Real>(client: &Client, values: &[Complex<T>], side: usize) -> Self {
        Self::wrap(client, client.create_from_slice(bytemuck::cast_slice(values)), side, T::PRECISION)
    }

    /// Allocates an uninitialised field of this `side` on the same device, for a pass to fill.
    pub(crate) fn empty_with_side(&self, side: usize) -> Self {
        Self::wrap(&self.client, self.client.empty(2 * side.pow(3) * self.precision.bytes()), side, self.precision)
    }

    pub(crate) fn download<T: Real>(self) -> Vec<Complex<T>> {
        read(&self.client, self.values)
    }

    /// Queues one pass along `axis`. A gain needs the x axis, with the other two in Fourier space.
    pub(crate) fn pass(&self, axis: usize, work: LinePass) -> PendingTotals {
        match self.precision {
            Precision::F32 => self.launch::<f32>(axis, work),
            Precision::F64 => self.launch::<f64>(axis, work),
        }
    }

    fn launch<T: Real + Float>(
        &self,
        axis: usize,
        LinePass { load, kick, forward, gain, inverse }: LinePass,
    ) -> PendingTotals {
        let client = &self.client;
        let side = self.side;
        // A block uses at most 32 KiB of shared memory, so that several blocks share a multiprocessor.
        let max_shared_reals = client.properties().hardware.max_shared_memory_size.min(32 << 10) / size_of::<T>();
        let lines = [16, 8, 4, 2]
            .into_iter()
            .find(|&lines| (2 * side).is_multiple_of(lines) && 4 * side * lines <= max_shared_reals);
        let pass = Pass {
            side,
            axis,
            lines: lines.unwrap_or(1),
            load: load.map_or(Load::InPlace, |(load, _)| load),
            forward,
            power: gain.map(|gain| gain.power),
            inverse,
            taylor_terms: if self.precision == Precision::F32 { 7 } else { 12 },
        };
        let twiddles = (0..side).map(|k| Complex::cis(-TAU * k as f64 / side as f64));
        let gains =
            (0..side).map(|index| gain.map_or(Complex::ONE, |gain| (gain.along)(signed_wavenumber(index, side))));
        let scalars = [gain.map_or(1.0, |gain| gain.scale), kick / TAU, PI];
        let table: Vec<T> = twiddles.chain(gains).flat_map(|z| [z.re, z.im]).chain(scalars).map(T::of).collect();
        let table = client.create_from_slice(bytemuck::cast_slice(&table));
        let block_totals =
            client.empty(3 * size_of::<T>() * if pass.has_totals() { side * side / pass.lines } else { 1 });
        let other = load.map_or(&table, |(_, other)| &other.values);
        let buffer_arg = |values: &Handle| {
            // SAFETY: the length is the buffer's own.
            unsafe { BufferArg::from_raw_parts(values.clone(), values.size_in_used() as usize / size_of::<T>()) }
        };
        let blocks = CubeCount::Static(side as u32 / 2, (2 * side / pass.lines) as u32, 1);
        let threads = CubeDim::new_1d(THREADS as u32);
        kernel::line_pass::launch::<T>(
            client,
            blocks,
            threads,
            buffer_arg(&self.values),
            buffer_arg(other),
            buffer_arg(&table),
            buffer_arg(&block_totals),
            pass,
        );
        PendingTotals { client: client.clone(), values: block_totals, precision: self.precision }
    }
}

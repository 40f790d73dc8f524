//! Complex fields on a GPU, and their transforms.
//!
//! The kernel is our own, on CubeCL, so that CUDA and Vulkan run the same code, every side that the
//! CPU takes works, and nothing is rounded to a tensor core's precision.

mod kernel;

use std::f64::consts::{PI, TAU};
use std::sync::Once;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Complex, Device, Precision, Real, Tally, signed};
use crate::error::{Error, Result};
pub use kernel::Load;
use kernel::{Pass, THREADS};

pub const X: usize = 0;
pub const Y: usize = 1;
pub const Z: usize = 2;

/// Refuses a device that is missing, or that cannot hold or transform such a field.
pub fn check(device: Device, n: usize, precision: Precision) -> Result<()> {
    let name = device.name();
    let Some(client) = device.gpu().map(|device| device.client()) else {
        return Err(Error::input(format!("no {name} device was found"), "check its driver, or use `--device cpu`"));
    };
    let properties = client.properties();
    // wgpu may have found a software driver, which must not pass for a GPU.
    static NAMED: Once = Once::new();
    NAMED.call_once(|| tracing::info!("the {name} device is {}", properties.identity.name));
    if precision == Precision::F64 && !properties.supports_type(f64::elem_type_native()) {
        let problem = format!("the {name} device, {}, has no f64", properties.identity.name);
        return Err(Error::input(problem, "use `precision = \"f32\"`, or `--solver-device cpu`"));
    }
    // The kernel counts reals in 32 bits.
    let most = (properties.memory.max_page_size / precision.bytes() as u64).min(u32::MAX.into());
    if 2 * n.pow(3) as u64 > most || 4 * n * precision.bytes() > properties.hardware.max_shared_memory_size {
        let problem = format!("the {name} device, {}, cannot hold a field of {n}³", properties.identity.name);
        return Err(Error::input(problem, "use a smaller grid, or the CPU"));
    }
    Ok(())
}

/// `n³` complex numbers, `[x, y, z]`, on the device.
pub struct Field {
    client: Client,
    pub values: Handle,
    pub n: usize,
    precision: Precision,
}

/// What a pass does to each line, in this order.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub load: Option<(Load, &'a Field)>,
    /// The phase that a unit of the other field gives, for [`Load::Kicked`].
    pub kick: f64,
    pub forward: bool,
    pub gain: Option<Gain<'a>>,
    pub inverse: bool,
}

/// `scale·(−k²)^power·along(kx)·along(ky)·along(kz)`, with k in fundamentals and a power from −1 to 1.
#[derive(Clone, Copy)]
pub struct Gain<'a> {
    pub scale: f64,
    pub power: i32,
    pub along: &'a dyn Fn(i64) -> Complex<f64>,
}

impl<'a> Work<'a> {
    pub const NONE: Self = Self { load: None, kick: 0.0, forward: false, gain: None, inverse: false };
    pub const FORWARD: Self = Self { forward: true, ..Self::NONE };
    pub const INVERSE: Self = Self { inverse: true, ..Self::NONE };

    pub fn loading(self, load: Load, other: &'a Field) -> Self {
        Self { load: Some((load, other)), ..self }
    }

    /// There, times `gain`, and back.
    pub fn filter(gain: Gain<'a>) -> Self {
        Self { forward: true, gain: Some(gain), inverse: true, ..Self::NONE }
    }
}

/// A pass's tallies, which are still on the device.
pub struct Pending {
    client: Client,
    values: Handle,
    precision: Precision,
}

impl Pending {
    /// Waits for the pass. The two sums come first, and the third value is a maximum.
    pub fn read(self) -> Tally {
        let values = match self.precision {
            Precision::F32 => read::<f32>(&self.client, self.values).into_iter().map(f64::from).collect(),
            Precision::F64 => read::<f64>(&self.client, self.values),
        };
        let sum = |part: usize| values[part..].iter().step_by(3).sum();
        Tally { sums: [sum(0), sum(1), 0.0], max: values[2..].iter().step_by(3).copied().fold(0.0, f64::max) }
    }
}

fn read<V: bytemuck::Pod>(client: &Client, values: Handle) -> Vec<V> {
    let bytes = client.read_one(values).unwrap_or_else(|error| panic!("the GPU failed: {error}"));
    bytemuck::pod_collect_to_vec(&bytes)
}

impl Field {
    /// `values` holds such a field.
    pub fn wrap(client: &Client, values: Handle, n: usize, precision: Precision) -> Self {
        assert_eq!(values.size_in_used() as usize, 2 * n.pow(3) * precision.bytes());
        Self { client: client.clone(), values, n, precision }
    }

    pub fn upload<T: Real>(client: &Client, values: &[Complex<T>], n: usize) -> Self {
        Self::wrap(client, client.create_from_slice(bytemuck::cast_slice(values)), n, T::PRECISION)
    }

    /// A field of side `n` on the same device, for a pass to fill.
    pub fn beside(&self, n: usize) -> Self {
        Self::wrap(&self.client, self.client.empty(2 * n.pow(3) * self.precision.bytes()), n, self.precision)
    }

    pub fn download<T: Real>(self) -> Vec<Complex<T>> {
        read(&self.client, self.values)
    }

    /// Queues one pass along `axis`. A gain needs the x axis, with the other two in Fourier space.
    pub fn sweep(&self, axis: usize, work: Work) -> Pending {
        match self.precision {
            Precision::F32 => self.launch::<f32>(axis, work),
            Precision::F64 => self.launch::<f64>(axis, work),
        }
    }

    fn launch<T: Real + Float>(&self, axis: usize, Work { load, kick, forward, gain, inverse }: Work) -> Pending {
        let client = &self.client;
        let n = self.n;
        // Up to 32 KiB, so that several blocks share a multiprocessor.
        let room = client.properties().hardware.max_shared_memory_size.min(32 << 10) / size_of::<T>();
        let lines = [16, 8, 4, 2].into_iter().find(|&lines| (2 * n).is_multiple_of(lines) && 4 * n * lines <= room);
        let pass = Pass {
            n,
            axis,
            lines: lines.unwrap_or(1),
            load: load.map_or(Load::Own, |(load, _)| load),
            forward,
            power: gain.map(|gain| gain.power),
            inverse,
            terms: if self.precision == Precision::F32 { 7 } else { 12 },
        };
        let twiddles = (0..n).map(|k| Complex::cis(-TAU * k as f64 / n as f64));
        let gains = (0..n).map(|index| gain.map_or(Complex::ONE, |gain| (gain.along)(signed(index, n))));
        let scalars = [gain.map_or(1.0, |gain| gain.scale), kick / TAU, PI];
        let table: Vec<T> = twiddles.chain(gains).flat_map(|z| [z.re, z.im]).chain(scalars).map(T::of).collect();
        let table = client.create_from_slice(bytemuck::cast_slice(&table));
        let tallies = client.empty(3 * size_of::<T>() * if pass.tallies() { n * n / pass.lines } else { 1 });
        let other = load.map_or(&table, |(_, other)| &other.values);
        let whole = |values: &Handle| {
            // SAFETY: the length is the buffer's own.
            unsafe { BufferArg::from_raw_parts(values.clone(), values.size_in_used() as usize / size_of::<T>()) }
        };
        let blocks = CubeCount::Static(n as u32 / 2, (2 * n / pass.lines) as u32, 1);
        let threads = CubeDim::new_1d(THREADS as u32);
        kernel::sweep::launch::<T>(
            client,
            blocks,
            threads,
            whole(&self.values),
            whole(other),
            whole(&table),
            whole(&tallies),
            pass,
        );
        Pending { client: client.clone(), values: tallies, precision: self.precision }
    }
}

//! Where computation runs.

use indicatif::DecimalBytes;

use super::real::Precision;
use crate::error::{Error, Result};

/// Where a solver or a network computes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// This machine's cores.
    #[default]
    Cpu,
    /// An NVIDIA GPU. It needs the cargo feature `cuda`.
    Cuda,
    /// Any GPU with a Vulkan driver. It needs the cargo feature `wgpu`.
    Wgpu,
}

/// The devices of a pipeline. They may differ, so that the cores simulate while a GPU trains.
#[derive(Clone, Copy, Debug, Default)]
pub struct Devices {
    /// Where runs are simulated.
    pub solver: Device,
    /// Where the network trains and predicts.
    pub trainer: Device,
}

impl Device {
    /// The device's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }

    /// Refuses a device that is missing, or that cannot transform a grid of this `side` in `precision`.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub(crate) fn check(self, side: usize, precision: Precision) -> Result<()> {
        let is_built = match self {
            Self::Cpu => return Ok(()),
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Wgpu => cfg!(feature = "wgpu"),
        };
        let name = self.name();
        match is_built {
            #[cfg(feature = "gpu")]
            true => {
                let missing = || {
                    Error::input(format!("no {name} device was found"), "check its driver, or give `cpu` as the device")
                };
                let gpu = self.gpu().ok_or_else(missing)?;
                #[cfg(feature = "cuda")]
                if self == Self::Cuda {
                    super::gpu::cuda::check_toolkit()?;
                }
                super::gpu::check(&gpu, name, side, precision)
            }
            _ => {
                let fix = format!("build with `--features {name}`, or give `cpu` as the device");
                Err(Error::input(format!("this psistream was built without {name}"), fix))
            }
        }
    }

    /// Refuses the job called `what` if it needs more bytes than the device has for it. The device must have passed
    /// [`Self::check`]. Only CUDA tells how much of a GPU's memory is free.
    pub(crate) fn check_memory(self, what: &str, needed: f64, fix: &str) -> Result<()> {
        let free = match self {
            Self::Cpu => return crate::memory::check(what, needed, fix),
            #[cfg(feature = "cuda")]
            Self::Cuda => super::gpu::cuda::free_bytes(),
            _ => None::<u64>,
        };
        let Some(free) = free.filter(|&free| needed > free as f64) else { return Ok(()) };
        let [needed, free] = [needed as u64, free].map(DecimalBytes);
        Err(Error::input(
            format!("{what} needs about {needed} of the GPU's memory, and {free} is free"),
            format!("{fix}; or give `cpu` as the device"),
        ))
    }

    /// The CubeCL device. It is `None` for the CPU, and for a device that is missing.
    #[cfg(feature = "gpu")]
    pub(crate) fn gpu(self) -> Option<cubecl::Device> {
        use std::sync::LazyLock;
        static CUDA: LazyLock<Option<cubecl::Device>> = LazyLock::new(|| cubecl::Device::cuda(0).ok());
        static WGPU: LazyLock<Option<cubecl::Device>> = LazyLock::new(|| cubecl::Device::wgpu(Default::default()).ok());
        // By default each thread gets a queue and a pool of memory of its own, and work here moves between threads.
        cubecl_environment::stream::set_policy(cubecl_environment::stream::StreamPolicy::Single);
        match self {
            Self::Cpu => None,
            Self::Cuda => CUDA.clone(),
            Self::Wgpu => WGPU.clone(),
        }
    }
}

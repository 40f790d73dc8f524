//! Where computation runs.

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
        match is_built {
            #[cfg(feature = "gpu")]
            true => super::gpu::check(self.gpu(), self.name(), side, precision),
            _ => {
                let name = self.name();
                let fix = format!("build with `--features {name}`, or use `--device cpu`");
                Err(Error::input(format!("this psistream was built without {name}"), fix))
            }
        }
    }

    /// The CubeCL device. It is `None` for the CPU, and for a device that is missing.
    #[cfg(feature = "gpu")]
    pub(crate) fn gpu(self) -> Option<cubecl::Device> {
        use std::sync::LazyLock;
        static CUDA: LazyLock<Option<cubecl::Device>> = LazyLock::new(|| cubecl::Device::cuda(0).ok());
        static WGPU: LazyLock<Option<cubecl::Device>> = LazyLock::new(|| cubecl::Device::wgpu(Default::default()).ok());
        match self {
            Self::Cpu => None,
            Self::Cuda => CUDA.clone(),
            Self::Wgpu => WGPU.clone(),
        }
    }
}

//! Where computation runs.

use super::Precision;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    #[default]
    Cpu,
    Cuda,
    Wgpu,
}

/// The solver and the trainer may differ, so that the cores simulate while a GPU trains.
#[derive(Clone, Copy, Debug, Default)]
pub struct Devices {
    pub solver: Device,
    pub trainer: Device,
}

impl Device {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }

    /// Refuses a device that is missing, or that cannot transform a grid of side `n` in `precision`.
    pub fn check(self, n: usize, precision: Precision) -> Result<()> {
        let is_built = match self {
            Self::Cpu => return Ok(()),
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Wgpu => cfg!(feature = "wgpu"),
        };
        #[cfg(feature = "gpu")]
        if is_built {
            return super::gpu::check(self, n, precision);
        }
        let name = self.name();
        let _ = (n, precision, is_built);
        let fix = format!("build with `--features {name}`, or use `--device cpu`");
        Err(Error::input(format!("this psistream was built without {name}"), fix))
    }

    /// `None` for the CPU, and for a device that is missing.
    #[cfg(feature = "gpu")]
    pub fn gpu(self) -> Option<cubecl::Device> {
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

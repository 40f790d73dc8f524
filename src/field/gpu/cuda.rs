//! What CUDA needs of a host beyond a GPU, and how much of the GPU's memory is free.

use std::sync::{LazyLock, OnceLock};

use cudarc::{driver, nvrtc};

use crate::error::{Error, Result};

/// Refuses a host on which kernels could not be compiled or loaded. CubeCL would find that out only at the first
/// launch. The host must have a CUDA device.
pub(in crate::field) fn check_toolkit() -> Result<()> {
    static PASSED: OnceLock<()> = OnceLock::new();
    if PASSED.get().is_none() {
        check_compiler_version()?;
        check_compiles()?;
        PASSED.get_or_init(|| ());
    }
    Ok(())
}

fn check_compiler_version() -> Result<()> {
    // SAFETY: this loads NVIDIA's library, as the first launch would.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        let fix = "install the CUDA toolkit, and add its `lib64` folder to LD_LIBRARY_PATH";
        return Err(Error::input("cuda needs the toolkit's compiler, libnvrtc, which was not found", fix));
    }
    let (mut major, mut minor, mut driver) = (0, 0, 0);
    // SAFETY: both libraries are present, and the calls only fill in the numbers.
    unsafe {
        nvrtc::sys::nvrtcVersion(&raw mut major, &raw mut minor);
        driver::sys::cuDriverGetVersion(&raw mut driver);
    }
    let supported = (driver / 1000, driver % 1000 / 10);
    if supported < (major, minor) {
        let supported = format!("{}.{}", supported.0, supported.1);
        let problem =
            format!("NVIDIA's driver supports CUDA {supported}, and cannot load what NVRTC {major}.{minor} compiles");
        let fix =
            format!("update the driver, or point CUDA_PATH and LD_LIBRARY_PATH at a toolkit of {supported} or older");
        return Err(Error::input(problem, fix));
    }
    Ok(())
}

/// Compiles the headers that the kernels include, for this GPU. A toolkit comes in many packages, and may lack some.
fn check_compiles() -> Result<()> {
    let capability = driver::CudaContext::new(0).and_then(|context| context.compute_capability());
    let (major, minor) = capability.map_err(|error| Error::Failed(format!("the cuda device failed: {error}")))?;
    let toolkit = cubecl::cuda::install::cuda_path().unwrap_or_else(|| "/usr/local/cuda".into());
    let options = nvrtc::CompileOptions {
        options: vec![format!("--gpu-architecture=sm_{major}{minor}")],
        include_paths: ["include", "include/cccl"].map(|folder| toolkit.join(folder).display().to_string()).into(),
        ..Default::default()
    };
    let log = match nvrtc::compile_ptx_with_opts("#include <cuda_runtime.h>\n#include <mma.h>", options) {
        Ok(_) => return Ok(()),
        Err(nvrtc::CompileError::CompileError { log, .. }) => log.to_string_lossy().into_owned(),
        Err(error) => error.to_string(),
    };
    let cause = log.lines().next().unwrap_or_default();
    let problem = format!("the CUDA toolkit in {} cannot compile for this GPU: {cause}", toolkit.display());
    Err(Error::input(problem, "install a whole toolkit that knows this GPU, or set CUDA_PATH to the folder of one"))
}

/// The bytes that were free when this was first asked. What this process has taken since stays in its pools.
pub(in crate::field) fn free_bytes() -> Option<u64> {
    static FREE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let (free, _total) = driver::CudaContext::new(0).and_then(|context| context.mem_get_info()).ok()?;
        Some(free as u64)
    });
    *FREE
}

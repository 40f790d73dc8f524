//! Stand-in for cubecl-llvm: the names cubecl-cuda imports. Use with `cubecl/cuda-cpp` (NVRTC).
use cubecl_core::{ir::nvidia::SmArch, prelude::KernelDefinition};
use cubecl_runtime::{compiler::CompilationError, kernel::BufferIOAttr};
pub mod nvptx {
    pub mod ptx_version {
        #[derive(Clone, Copy, Debug)]
        pub struct PtxVersion;
        impl PtxVersion {
            pub fn for_driver(_: i32) -> Option<Self> {
                None
            }
        }
        impl core::fmt::Display for PtxVersion {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str("none")
            }
        }
    }
}
pub mod shared {
    pub mod lowered_features {
        pub enum GpuTarget {
            Nvptx,
        }
        pub fn restrict_features<P>(_: &mut P, _: GpuTarget) {}
    }
}
#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
}
#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}
#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<nvptx::ptx_version::PtxVersion>,
    pub grid_constants: bool,
}
#[derive(Clone, Debug)]
pub struct NvptxModule {
    pub ptx: Vec<core::ffi::c_char>,
    pub ir: String,
    pub shared_memory_size: usize,
    pub io: Vec<BufferIOAttr>,
}
#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}
impl PlironCompiler {
    pub fn compile(&mut self, _: KernelDefinition, _: &PlironOptions) -> Result<PlironArtifact, CompilationError> {
        panic!("built without LLVM: enable cubecl/cuda-cpp")
    }
    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }
}

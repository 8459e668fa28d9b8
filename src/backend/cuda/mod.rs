//! The CUDA back end.

mod address;
mod buffer;
mod caster;
mod context;
mod driver;
pub(crate) mod nvrtc;
mod queue;
mod route;
mod staging;

pub(crate) use address::{Address, borrow, borrow_mut};
pub(crate) use buffer::{DeviceBuffer, PinnedBuffer};
pub use caster::CASTER_HEADER;
pub(crate) use context::{Code, Context, Function};
pub(crate) use driver::During;
pub use driver::{Version, device_count, driver_version};
pub(crate) use queue::{Cuda, launch, open};
pub use route::{Route, route};

pub(crate) mod loops {
    use crate::{Error, Result, backend::Job, plan::Plan, program::Kernel};
    fn missing() -> Error {
        Error::Unsupported { device: "cuda".into(), what: "kernels yet".into() }
    }
    pub fn prepare(_: &super::Context, _: &Kernel, _: &Plan) -> Result<()> {
        Err(missing())
    }
    pub unsafe fn launch(_: &super::Context, _: &cudarc::driver::CudaStream, _: &Job<'_>) -> Result<()> {
        Err(missing())
    }
    pub fn program_source(_: &Kernel, _: u32) -> Result<String> {
        Err(missing())
    }
    pub fn device_function(_: &Kernel, _: &str) -> String {
        String::new()
    }
}

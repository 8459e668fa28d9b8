//! Finding the driver without letting cudarc panic, and naming its errors.

use crate::error::{Error, Result};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use std::{ffi::c_void, fmt, sync::OnceLock};

/// The oldest driver with every function that the crate calls.
const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };

pub(super) const OLDEST_ARCH: u32 = 75;

/// A version of the CUDA driver or of NVRTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Version {
    /// The 13 of 13.0.
    pub major: u32,
    /// The 0 of 13.0.
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

pub(super) struct Handle<T>(pub *mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Handle<T> {}
// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks what a handle names, so threads may share one.
unsafe impl<T> Sync for Handle<T> {}

/// Its functions are those that cudarc declares only when the nvcc on the build machine has certain versions.
struct Driver {
    version: Version,
    context_id: unsafe extern "C" fn(sys::CUcontext, *mut u64) -> sys::CUresult,
    capture_info: unsafe extern "C" fn(
        sys::CUstream,
        *mut sys::CUstreamCaptureStatus,
        *mut u64,
        *mut sys::CUgraph,
        *mut *const sys::CUgraphNode,
        *mut usize,
    ) -> sys::CUresult,
    launch: unsafe extern "C" fn(&LaunchConfig<'_>, sys::CUfunction, *mut *mut c_void, *mut c_void) -> sys::CUresult,
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig<'a> {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: sys::CUstream,
    attributes: &'a LaunchAttribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[inline]
fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    DRIVER.get().map_or_else(|| probe().map(|driver| DRIVER.get_or_init(|| driver)), Ok)
}

/// The newest CUDA version that the installed driver supports, or why there is no usable driver.
pub fn driver_version() -> Result<Version> {
    driver().map(|driver| driver.version)
}

fn unavailable(reason: String, remedy: &str) -> Error {
    Error::Unavailable { what: "the CUDA driver".into(), reason, remedy: remedy.into() }
}

fn does_not_start(error: DriverError) -> Error {
    if error.0 == sys::CUresult::CUDA_ERROR_STUB_LIBRARY {
        let reason = "the loader found a CUDA toolkit's stub of it".into();
        return unavailable(reason, "take the `stubs` folder out of LD_LIBRARY_PATH");
    }
    unavailable(format!("it does not start: {}", describe(error)), "check that `nvidia-smi` works")
}

fn probe() -> Result<Driver> {
    let missing = |reason| {
        unavailable(
            reason,
            "install NVIDIA driver 525 or later (Ubuntu: `sudo ubuntu-drivers install`; Docker: `--gpus all`)",
        )
    };
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver's initialisers have no preconditions.
    let library = unsafe { libloading::Library::new(name) }.map_err(|error| missing(with_cause(&error)))?;
    #[cfg(target_os = "linux")]
    let library = super::stub::bypass(library).map_err(does_not_start)?;
    // The driver does not survive being unloaded.
    let library = std::mem::ManuallyDrop::new(library);
    let mut number = 0;
    // SAFETY: cudarc finds the library that just loaded, and every driver has this function.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result().map_err(does_not_start)?;
    let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
    if version < OLDEST_DRIVER {
        return Err(missing(format!("it supports CUDA {version}, and castiron needs {OLDEST_DRIVER}")));
    }
    // SAFETY: the fields have the signatures in cuda.h, and the library is never unloaded.
    let bind = || unsafe {
        Ok(Driver {
            version,
            context_id: *library.get("cuCtxGetId")?,
            capture_info: *library.get("cuStreamGetCaptureInfo_v2")?,
            launch: *library.get("cuLaunchKernelEx")?,
        })
    };
    bind().map_err(|error| missing(with_cause(&error)))
}

/// A number that no other context of this process ever has.
pub(super) fn context_id(context: &CudaContext) -> Result<u64> {
    let (get, mut id) = (driver()?.context_id, 0);
    // SAFETY: the context is alive, and the call writes one integer.
    unsafe { get(context.cu_ctx(), &mut id) }.result().during("cuCtxGetId", context.ordinal()).map(|()| id)
}

/// Launches a kernel that may start before the kernel ahead of it on the stream has ended.
///
/// # Safety
/// As for `cuLaunchKernel`, and the kernel must run `griddepcontrol.wait` before it touches global memory.
#[inline]
pub(super) unsafe fn launch_dependent(
    function: sys::CUfunction,
    [blocks, threads, shared_bytes]: [u32; 3],
    stream: sys::CUstream,
    arguments: *mut *mut c_void,
) -> Result<sys::CUresult> {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, allowed.
    static EARLY_START: LaunchAttribute =
        LaunchAttribute { id: 6, padding: 0, value: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] };
    let (grid, block) = ([blocks, 1, 1], [threads, 1, 1]);
    let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: &EARLY_START, attribute_count: 1 };
    // SAFETY: the structs have the layouts in cuda.h, and the caller vouches for the rest.
    Ok(unsafe { (driver()?.launch)(&config, function, arguments, std::ptr::null_mut()) })
}

pub(super) struct Capture {
    /// No other capture of this process has it.
    pub id: u64,
    pub graph: sys::CUgraph,
}

/// `None` unless the stream is in a capture that can still give a graph.
pub(super) fn active_capture(stream: &CudaStream) -> Option<Capture> {
    use std::ptr::null_mut;
    use sys::CUstreamCaptureStatus::{
        CU_STREAM_CAPTURE_STATUS_ACTIVE as ACTIVE, CU_STREAM_CAPTURE_STATUS_NONE as NONE,
    };
    let (get, mut status, mut id, mut graph) = (driver().ok()?.capture_info, NONE, 0, null_mut());
    // SAFETY: the stream is alive, each pointer is to one value, and the last two may be null.
    unsafe { get(stream.cu_stream(), &mut status, &mut id, &mut graph, null_mut(), null_mut()) }.result().ok()?;
    (status == ACTIVE).then_some(Capture { id, graph })
}

/// The compute capability of each GPU that answers, such as 90. It creates no context.
pub(super) fn architectures() -> Vec<u32> {
    use sys::CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    };
    let architecture = |ordinal| {
        let device = result::device::get(ordinal as i32).ok()?;
        // SAFETY: the device exists.
        let [major, minor] = [MAJOR, MINOR].map(|which| unsafe { result::device::get_attribute(device, which) }.ok());
        Some((10 * major? + minor?) as u32)
    };
    (0..device_count().unwrap_or(0)).filter_map(architecture).collect()
}

/// The number of GPUs that the driver offers, or why there is no usable driver.
pub fn device_count() -> Result<usize> {
    driver_version()?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(error) => Err(does_not_start(error)),
    }
}

/// libloading keeps the loader's own message in the source of its error.
pub(super) fn with_cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    format!("{text} ({:?})", error.0)
}

#[cold]
fn failure(error: DriverError, call: &'static str, ordinal: usize) -> Error {
    Error::Driver { device: format!("cuda:{ordinal}"), call, message: describe(error) }
}

/// Turns a driver's result into the crate's.
pub(crate) trait During<T> {
    fn during(self, call: &'static str, ordinal: usize) -> Result<T>;

    /// As `during`, for a call that allocates.
    fn allocating(self, call: &'static str, ordinal: usize, bytes: usize) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    #[inline]
    fn during(self, call: &'static str, ordinal: usize) -> Result<T> {
        self.map_err(|error| failure(error, call, ordinal))
    }

    fn allocating(self, call: &'static str, ordinal: usize, bytes: usize) -> Result<T> {
        match self {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory { device: format!("cuda:{ordinal} ({call})"), bytes: bytes as u128 })
            }
            other => other.during(call, ordinal),
        }
    }
}

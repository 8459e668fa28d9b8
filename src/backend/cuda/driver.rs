//! Finding the driver without letting cudarc panic, and naming its errors.

use crate::error::{Error, Result};
use cudarc::driver::{CudaContext, DriverError, sys};
use std::{fmt, sync::OnceLock};

/// The oldest driver with every function that the crate calls.
const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };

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

/// The newest CUDA version that the installed driver supports, or why there is no usable driver.
pub fn driver_version() -> Result<Version> {
    static VERSION: OnceLock<Version> = OnceLock::new();
    VERSION.get().copied().map_or_else(|| probe().map(|version| *VERSION.get_or_init(|| version)), Ok)
}

fn probe() -> Result<Version> {
    let unavailable = |reason: String| Error::Unavailable {
        what: "the CUDA driver".into(),
        reason,
        remedy: "install NVIDIA driver 525 or later (Ubuntu: `sudo ubuntu-drivers install`; Docker: `--gpus all`)"
            .into(),
    };
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver's initialisers have no preconditions.
    let library = unsafe { libloading::Library::new(name) }.map_err(|error| unavailable(with_cause(&error)))?;
    // The driver does not survive being unloaded.
    std::mem::forget(library);
    let mut number = 0;
    // SAFETY: cudarc finds the library that just loaded, and every driver has this function.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result().map_err(|error| unavailable(describe(error)))?;
    let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
    if version < OLDEST_DRIVER {
        return Err(unavailable(format!("it supports CUDA {version}, and castiron needs {OLDEST_DRIVER}")));
    }
    Ok(version)
}

/// The number of GPUs that the driver offers, or why there is no usable driver.
pub fn device_count() -> Result<usize> {
    driver_version()?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(error) => Err(Error::Unavailable {
            what: "the CUDA driver".into(),
            reason: format!("it does not start: {}", describe(error)),
            remedy: "check that `nvidia-smi` works".into(),
        }),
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

/// Turns a driver's result into the crate's.
pub(crate) trait During<T> {
    fn during(self, call: &'static str, ordinal: usize) -> Result<T>;

    /// As `during`, for a call that allocates.
    fn allocating(self, call: &'static str, ordinal: usize, bytes: usize) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    #[inline]
    fn during(self, call: &'static str, ordinal: usize) -> Result<T> {
        self.map_err(|error| Error::Driver { device: format!("cuda:{ordinal}"), call, message: describe(error) })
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

//! Opens an OpenCL device by index.

use super::{OpenCl, failure};
use crate::backend::portable::{Opened, Portable};
use crate::error::{Error, Result};
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{ClError, DLOPEN_FUNCTION_NOT_AVAILABLE, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::{command_queue::CommandQueue, context::Context, platform::get_platforms};

/// Devices count across all platforms, GPUs first.
pub(crate) fn open(index: usize) -> Result<Portable<OpenCl>> {
    static OPENED: Opened<OpenCl> = Opened::new();
    OPENED.get(index, || {
        let name = format!("opencl:{index}");
        let device = find(index).map_err(|(reason, remedy)| Error::Unavailable {
            what: name.clone(),
            reason,
            remedy: remedy.into(),
        })?;
        let context = Context::from_device(&device).map_err(|error| failure(&name, "clCreateContext", error))?;
        #[allow(deprecated, reason = "its replacement needs OpenCL 2.0")]
        let queue =
            CommandQueue::create_default(&context, 0).map_err(|error| failure(&name, "clCreateCommandQueue", error))?;
        OpenCl::new(context, queue, name)
    })
}

/// The error is a reason and a remedy.
fn find(index: usize) -> Result<Device, (String, &'static str)> {
    const INSTALL: &str = "install the OpenCL driver for your hardware";
    let platforms = get_platforms().map_err(|error| match error {
        ClError(DLOPEN_RUNTIME_LOAD_FAILED | DLOPEN_FUNCTION_NOT_AVAILABLE) => {
            ("no OpenCL loader was found".into(), "install one, or set OPENCL_DYLIB_PATH to its file")
        }
        other => (format!("the OpenCL loader found no platform ({other})"), INSTALL),
    })?;
    // A platform whose hardware is missing must not hide the others.
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<_> = ids.map(Device::new).collect();
    devices.sort_by_key(|device| device.dev_type().unwrap_or(0) & CL_DEVICE_TYPE_GPU == 0);
    devices.get(index).copied().ok_or_else(|| match devices.len() {
        0 => ("no OpenCL platform has a device".into(), INSTALL),
        count => (format!("the last device is opencl:{}", count - 1), "choose a lower index"),
    })
}

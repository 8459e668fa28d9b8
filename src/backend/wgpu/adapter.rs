//! Opens a wgpu device by index.

use super::Wgpu;
use crate::backend::portable::{Opened, Portable};
use crate::error::{Error, Result};
use wgpu::DeviceType;

/// Adapters count from the most capable: discrete GPUs first, and software drivers last.
pub(crate) fn open(index: usize) -> Result<Portable<Wgpu>> {
    static OPENED: Opened<Wgpu> = Opened::new();
    OPENED.get(index, || {
        let name = format!("wgpu:{index}");
        let unavailable =
            |reason, remedy: &str| Error::Unavailable { what: name.clone(), reason, remedy: remedy.into() };
        let adapters = adapters();
        let adapter = adapters.get(index).ok_or_else(|| match adapters.len() {
            0 => unavailable("wgpu found no adapter".into(), "install a Vulkan driver, and check WGPU_BACKEND"),
            count => unavailable(format!("the last adapter is wgpu:{}", count - 1), "choose a lower index"),
        })?;
        let descriptor =
            wgpu::DeviceDescriptor { label: Some("castiron"), required_limits: adapter.limits(), ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| unavailable(error.to_string(), "update the driver, or choose another adapter"))?;
        Wgpu::new(device, queue, name)
    })
}

fn adapters() -> Vec<wgpu::Adapter> {
    // Making an instance would panic.
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_cached_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
}

//! A wgpu or OpenCL device, timed by the host's clock around a wait, against its own API's buffer copy.

use super::Rig;
use crate::Result;
use crate::record::Kind;
use castiron::{Device, Order, Tensor, TensorViewMut};
use std::{ops::Range, time::Instant};

type BufferCopy = fn(&Tensor<u8>, &Tensor<u8>, Range<usize>) -> Result<()>;

pub struct Portable {
    device: Device,
    copy: BufferCopy,
    buffers: Option<[Tensor<u8>; 2]>,
    started: Instant,
}

impl Portable {
    pub fn new(device: Device, copy: BufferCopy) -> Self {
        Self { device, copy, buffers: None, started: Instant::now() }
    }
}

#[cfg(feature = "wgpu")]
pub fn wgpu_copy(source: &Tensor<u8>, target: &Tensor<u8>, bytes: Range<usize>) -> Result<()> {
    use castiron::wgpu::{buffer, handles};
    let (gpu, queue) = handles(source.device())?;
    let mut encoder = gpu.create_command_encoder(&Default::default());
    // It copies whole words.
    let (start, len) = (bytes.start as u64, bytes.len() as u64 / 4 * 4);
    encoder.copy_buffer_to_buffer(buffer(source)?, start, buffer(target)?, start, len);
    queue.submit([encoder.finish()]);
    Ok(())
}

#[cfg(feature = "opencl")]
pub fn opencl_copy(source: &Tensor<u8>, target: &Tensor<u8>, bytes: Range<usize>) -> Result<()> {
    use castiron::opencl::opencl3::{
        command_queue::enqueue_copy_buffer, error_codes::ClError, event::Event, memory::ClMem,
    };
    use castiron::opencl::{buffer, handles};
    let (queue, from, to) = (handles(source.device())?.1.get(), buffer(source)?.get(), buffer(target)?.get());
    // SAFETY: the buffers are distinct, of the queue's context, and hold the range.
    let event =
        unsafe { enqueue_copy_buffer(queue, from, to, bytes.start, bytes.start, bytes.len(), 0, std::ptr::null()) };
    drop(Event::new(event.map_err(ClError)?));
    Ok(())
}

impl Rig for Portable {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> Kind {
        Kind::Portable
    }

    fn is_software(&self) -> bool {
        self.hardware().ends_with("a software driver")
    }

    /// Neither API tells the size of the last cache; few are larger than this.
    fn cache_bytes(&self) -> usize {
        if self.is_software() { 0 } else { 32 << 20 }
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        self.buffers = None;
        let zero = Tensor::from_vec(vec![0u8], [1])?.to_device(&self.device)?;
        let buffer = || zero.broadcast([bytes])?.contiguous(Order::RowMajor);
        self.buffers = Some([buffer()?, buffer()?]);
        Ok(())
    }

    fn buffers(&mut self) -> Result<[TensorViewMut<'_, u8>; 2]> {
        let [source, target] = self.buffers.as_mut().ok_or("nothing is allocated")?;
        Ok([source.view_mut()?, target.view_mut()?])
    }

    fn copy(&mut self, bytes: Range<usize>, repeats: usize) -> Result<()> {
        let [source, target] = self.buffers.as_ref().ok_or("nothing is allocated")?;
        (0..repeats).try_for_each(|_| (self.copy)(source, target, bytes.clone()))
    }

    fn start_clock(&mut self) -> Result<()> {
        self.device.synchronize()?;
        self.started = Instant::now();
        Ok(())
    }

    fn stop_clock(&mut self) -> Result<f64> {
        self.device.synchronize()?;
        Ok(self.started.elapsed().as_secs_f64())
    }
}

//! The scratch buffers that a launch owns.

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Cuda, Current};
use crate::backend::{Buffer, Memory};
use crate::error::Result;
use crate::tensor::Device;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Workspace {
    buffers: Vec<Arc<dyn Buffer>>,
    /// The last graph capture that was given a share of the buffers.
    #[cfg(feature = "cuda")]
    capture: Option<u64>,
}

impl Workspace {
    pub fn bytes(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.memory().bytes).sum()
    }

    /// Makes each buffer hold at least so many bytes.
    pub fn reserve(&mut self, device: &Device, sizes: &[usize]) -> Result<()> {
        for (index, &bytes) in sizes.iter().enumerate() {
            if self.buffers.get(index).is_some_and(|buffer| buffer.memory().bytes >= bytes) {
                continue;
            }
            let buffer = device.backend.allocate_workspace(bytes)?.into();
            match self.buffers.get_mut(index) {
                Some(smaller) => *smaller = buffer,
                None => self.buffers.push(buffer),
            }
            #[cfg(feature = "cuda")]
            self.capture.take();
        }
        Ok(())
    }

    pub fn memory(&self) -> impl Iterator<Item = Memory<'_>> {
        self.buffers.iter().map(|buffer| buffer.memory())
    }

    /// Makes a graph that is capturing the device's stream keep the buffers alive.
    #[cfg(feature = "cuda")]
    #[inline]
    pub fn share_with_capture(&mut self, cuda: &Cuda, current: &Current) {
        cuda.share_with_capture(current, &mut self.capture, || self.buffers.clone());
    }
}

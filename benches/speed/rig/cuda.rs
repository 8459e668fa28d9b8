//! A CUDA GPU, timed by events, against `cuMemcpyDtoDAsync`.

use super::{Flat, Replay, Rig, Typed};
use crate::Result;
use crate::record::Kind;
use crate::work::Work;
use bytemuck::Pod;
use castiron::cuda::StreamExt;
use castiron::{Device, Element, Error, TensorViewMut};
use cudarc::driver::sys::{
    CUdevice_attribute, CUevent, CUevent_flags, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode,
};
use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut};
use std::{ops::Range, sync::Arc};

type ElapsedTime = unsafe extern "system" fn(*mut f32, CUevent, CUevent) -> CUresult;

pub struct Cuda {
    device: Device,
    stream: Arc<CudaStream>,
    source: CudaSlice<u8>,
    target: CudaSlice<u8>,
    events: [CudaEvent; 2],
    cache_bytes: usize,
    driver: libloading::Library,
}

impl Cuda {
    pub fn new(device: Device) -> Result<Self> {
        let context = CudaContext::new(device.cuda_stream().ok_or("not a CUDA device")?.context().ordinal())?;
        // Tracking would add events to each use of a buffer, the baseline's too.
        // SAFETY: this wrapper is new, and its buffers are used on one stream alone.
        unsafe { context.disable_event_tracking() };
        // The default stream cannot be captured.
        let stream = context.new_stream()?;
        // cudarc's default flags turn timing off.
        let event = || context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Self {
            source: stream.alloc_zeros(1)?,
            target: stream.alloc_zeros(1)?,
            events: [event()?, event()?],
            cache_bytes: context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            // SAFETY: cudarc has loaded this library already.
            driver: unsafe { libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }) }?,
            device: stream.device(),
            stream,
        })
    }

    fn typed<S: Pod, D: Pod>(
        &mut self,
        flat: Flat,
        call: impl Fn(&Arc<CudaStream>, &CudaView<'_, S>, &mut CudaViewMut<'_, D>) -> castiron::Result<()>,
    ) -> Result<()> {
        let (source, mut target) = (self.source.slice(flat.bytes::<S>()), self.target.slice_mut(flat.bytes::<D>()));
        // SAFETY: the bytes are aligned for these types, which have no invalid patterns.
        let views = unsafe { source.transmute(flat.len).zip(target.transmute_mut(flat.len)) };
        let (source, mut target) = views.ok_or("the buffers are too short")?;
        Ok((0..flat.repeats).try_for_each(|_| call(&self.stream, &source, &mut target))?)
    }
}

impl Rig for Cuda {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> Kind {
        Kind::Cuda
    }

    fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        (self.source, self.target) = (self.stream.alloc_zeros(1)?, self.stream.alloc_zeros(1)?);
        self.stream.synchronize()?;
        if 2 * bytes > self.stream.context().mem_get_info()?.0 / 10 * 9 {
            return Err(Error::OutOfMemory { device: self.name(), bytes: 2 * bytes as u128 }.into());
        }
        (self.source, self.target) = (self.stream.alloc_zeros(bytes)?, self.stream.alloc_zeros(bytes)?);
        Ok(())
    }

    fn buffers(&mut self) -> Result<[TensorViewMut<'_, u8>; 2]> {
        let shape = [self.source.len()];
        Ok([self.stream.view_mut(&mut self.source, shape)?, self.stream.view_mut(&mut self.target, shape)?])
    }

    fn copy(&mut self, bytes: Range<usize>, repeats: usize) -> Result<()> {
        let (source, mut target) = (self.source.slice(bytes.clone()), self.target.slice_mut(bytes));
        Ok((0..repeats).try_for_each(|_| self.stream.memcpy_dtod(&source, &mut target))?)
    }

    fn call_typed(&mut self, work: &Work, start: usize, repeats: usize) -> Result<bool> {
        self.dispatch(work, start, repeats)
    }

    fn capture(&mut self, work: &mut dyn FnMut(&mut dyn Rig) -> Result<()>) -> Result<Option<Replay>> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outcome = work(self);
        let graph = self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        outcome?;
        let graph = graph?.ok_or("nothing was captured")?;
        Ok(Some(Box::new(move || Ok(graph.launch()?))))
    }

    fn start_clock(&mut self) -> Result<()> {
        Ok(self.events[0].record(&self.stream)?)
    }

    fn stop_clock(&mut self) -> Result<f64> {
        let [start, stop] = &self.events;
        stop.record(&self.stream)?;
        stop.synchronize()?;
        let mut milliseconds = 0.0;
        // cudarc's `elapsed_ms` may want `cuEventElapsedTime_v2`, which drivers before 12.8 lack. All have this one.
        // SAFETY: the type is the function's, and both events are complete.
        unsafe {
            self.driver.get::<ElapsedTime>("cuEventElapsedTime")?(&mut milliseconds, start.cu_event(), stop.cu_event())
        }
        .result()?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Typed for Cuda {
    fn cast<S: Element + Pod, D: Element + Pod>(&mut self, flat: Flat) -> Result<()> {
        self.typed::<S, D>(flat, |stream, source, target| stream.cast_into(source, target))
    }

    fn clip<T: Element + Pod>(&mut self, flat: Flat, [min, max]: [T; 2]) -> Result<()> {
        self.typed::<T, T>(flat, |stream, source, target| stream.clip_into(source, target, min, max))
    }
}

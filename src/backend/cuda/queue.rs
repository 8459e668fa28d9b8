//! A stream as a back end.

use super::address::{Address, Turn};
use super::context::Bound;
use super::current::{Current, check_earlier_calls};
use super::driver::{During, active_capture, device_count};
use super::launcher::Launcher;
use super::stream::SharedStream;
use super::{Context, DeviceBuffer, PinnedBuffer, capture, deferred, groups, loops, nvrtc, peer};
use crate::backend::{Backend, Buffer, Job, Memory, Place};
use crate::dtype::{DType, with_element};
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::program::Kernel;
use cudarc::driver::{CudaStream, result};
use std::{any::Any, fmt, ops::Range, sync::Arc};

pub(crate) struct Cuda {
    pub stream: SharedStream,
    /// Whether the caller chose programmatic dependent launch.
    pub is_dependent: bool,
}

pub(super) fn check_exists(index: usize) -> Result<()> {
    let count = device_count()?;
    if index >= count {
        let remedy = "check the list in `nvidia-smi -L`, and CUDA_VISIBLE_DEVICES".into();
        return Err(Error::Unavailable {
            what: format!("cuda:{index}"),
            reason: format!("the driver finds {count} GPUs"),
            remedy,
        });
    }
    Ok(())
}

pub(crate) fn open(index: usize) -> Result<Cuda> {
    check_exists(index)?;
    if !cfg!(feature = "nvcc") {
        nvrtc::compiler()?;
    }
    let stream = SharedStream::open(index)?;
    Context::bind(stream.context())?;
    Ok(Cuda { stream, is_dependent: false })
}

/// # Safety
/// As for `Backend::launch`.
pub(crate) unsafe fn launch(turn: &Turn<'_>, job: &Job<'_>, is_dependent: bool) -> Result<()> {
    let context = Context::bind(turn.stream.context())?;
    let launcher = Launcher::on(&context, turn.stream, is_dependent);
    // SAFETY: passed on to the caller.
    turn.in_order(job.memory, || unsafe { launcher.run(job) })
}

impl Launcher<'_> {
    /// # Safety
    /// Unless the calls go into a list: as for `Backend::launch`, and the memory must be ready on the stream.
    pub(super) unsafe fn run(&self, job: &Job<'_>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match &job.plan.groups {
                Some(groups) => groups::launch(self, job, groups, 0),
                None => loops::launch(self, job),
            }
        }
    }
}

impl Cuda {
    pub fn on(stream: &Arc<CudaStream>) -> Self {
        Self { stream: SharedStream::new(stream), is_dependent: false }
    }

    /// Makes the context current, once any error that was held back is reported.
    #[inline(always)]
    pub fn enter(&self) -> Result<Current> {
        check_earlier_calls(self.stream.context())?;
        Current::enter(self.stream.context())
    }

    /// If the stream is in a capture other than `last`, keeps a value for as long as that graph lives.
    pub fn share_with_capture<T: Send + Sync + 'static>(
        &self,
        _: &Current,
        last: &mut Option<u64>,
        value: impl FnOnce() -> T,
    ) {
        if let Some(capture) = active_capture(&self.stream).filter(|capture| *last != Some(capture.id)) {
            *last = Some(capture.id);
            capture::park(&self.stream, value());
        }
    }

    fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
    }

    fn address<'a>(&self, memory: &Memory<'a>) -> Result<Address<'a>> {
        Address::of(memory)
            .ok_or_else(|| Error::DeviceMismatch { expected: self.to_string(), found: "another device".into() })
    }

    /// A graph would replay a host transfer with whatever the host memory holds by then.
    fn bind_for_transfer(&self) -> Result<(Bound, Current)> {
        if Turn::on(&self.stream).is_capturing()? {
            return Err(Error::Storage {
                action: "copy to or from the host",
                reason: "the stream is capturing a graph",
            });
        }
        // A tuple drops from the left, so the outer guard goes on the right.
        let current = Current::relaxed(self.stream.context())?;
        Ok((Context::bind(self.stream.context())?, current))
    }
}

fn staging_bytes() -> usize {
    loops::POLICY.staging_bytes as usize
}

impl Backend for Cuda {
    fn description(&self) -> String {
        let context = self.stream.context();
        match (context.name(), context.compute_capability(), context.total_mem()) {
            (Ok(name), Ok((major, minor)), Ok(bytes)) => format!("{name}, sm_{major}{minor}, {} MiB", bytes >> 20),
            _ => "a GPU that does not answer".into(),
        }
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        (other as &dyn Any).downcast_ref::<Self>().is_some_and(|other| other.stream.context() == self.stream.context())
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<Box<dyn Buffer>> {
        if dtype.bits() > 4 {
            return with_element!(dtype, T => Ok(Box::new(DeviceBuffer::<T>::allocate(&self.stream, len)?)));
        }
        let buffer = DeviceBuffer::<u8>::allocate(&self.stream, len.div_ceil(2))?;
        if len % 2 == 1 {
            let (last, _current) = (buffer.pointer() + len as u64 / 2, Current::enter(self.stream.context())?);
            // SAFETY: that is the last byte of the new buffer.
            unsafe { result::memset_d8_async(last, 0, 1, self.stream.cu_stream()) }
                .during("cuMemsetD8Async", self.ordinal())?;
        }
        Ok(Box::new(buffer))
    }

    fn allocate_workspace(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(DeviceBuffer::<u64>::allocate_outside_graph(&self.stream, bytes.div_ceil(8))?))
    }

    fn prepare(&self, kernel: &Kernel, plan: &Plan) -> Result<()> {
        let context = Context::bind(self.stream.context())?;
        let launcher = Launcher::on(&context, &self.stream, self.is_dependent);
        match &plan.groups {
            Some(groups) => groups::prepare(&launcher, kernel, plan, groups),
            None => loops::prepare(&launcher, kernel, plan),
        }
    }

    fn segment_len(&self, kernel: &Kernel, plan: &Plan) -> Option<usize> {
        groups::segment_len(kernel, plan)
    }

    unsafe fn launch(&self, job: &Job<'_>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { launch(&Turn::on(&self.stream), job, self.is_dependent) }
    }

    unsafe fn launch_all(&self, jobs: &[Job<'_>]) -> Result<()> {
        let context = Context::bind(self.stream.context())?;
        let launcher = Launcher::on(&context, &self.stream, self.is_dependent);
        let memory: Vec<_> = jobs.iter().flat_map(|job| job.memory).copied().collect();
        // SAFETY: passed on to the caller.
        Turn::on(&self.stream).in_order(&memory, || unsafe { launcher.run_all(jobs) })
    }

    unsafe fn upload(&self, to: Memory<'_>, fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let (bound, pointer) = (self.bind_for_transfer()?, self.address(&to)?.pointer);
        let staging = bound.0.staging(staging_bytes());
        // SAFETY: the context is current, and the caller vouches for the memory.
        Turn::on(&self.stream).in_order(&[to], || unsafe { staging.upload(&self.stream, pointer, to.bytes, fill) })
    }

    unsafe fn download(
        &self,
        from: Memory<'_>,
        range: Range<usize>,
        drain: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (bound, pointer) = (self.bind_for_transfer()?, self.address(&from)?.pointer + range.start as u64);
        let staging = bound.0.staging(staging_bytes());
        // SAFETY: the context is current, and the caller vouches for the memory.
        Turn::on(&self.stream)
            .in_order(&[from], || unsafe { staging.download(&self.stream, pointer, range.len(), drain) })
    }

    unsafe fn copy_directly(&self, from: Memory<'_>, start: usize, to: Memory<'_>) -> Result<bool> {
        let (host, pinned) = match from.place {
            Place::Cuda(source) => {
                let source = Address { pointer: source.pointer + start as u64, ..source };
                // SAFETY: the caller vouches for both ranges.
                return unsafe { peer::copy(&self.stream, source, self.address(&to)?, to.bytes) }.map(|()| true);
            }
            Place::Host(host, Some(owner)) => (host, (owner as &dyn Any).downcast_ref::<PinnedBuffer>()),
            _ => return Ok(false),
        };
        let Some(pinned) = pinned else { return Ok(false) };
        let (_context, pointer) = (self.bind_for_transfer()?, self.address(&to)?.pointer);
        Turn::on(&self.stream).in_order(&[to], || {
            // SAFETY: the caller vouches for both ranges, and the buffer waits for its readers before it changes or goes.
            unsafe {
                result::memcpy_htod_async(
                    pointer,
                    std::slice::from_raw_parts(host.add(start), to.bytes),
                    self.stream.cu_stream(),
                )
            }
            .during("cuMemcpyHtoDAsync", self.ordinal())?;
            pinned.add_reader(&self.stream).map(|()| true)
        })
    }

    unsafe fn clear(&self, memory: Memory<'_>, bytes: Range<usize>) -> Result<bool> {
        let (first, _context) =
            (self.address(&memory)?.pointer + bytes.start as u64, Context::bind(self.stream.context())?);
        Turn::on(&self.stream).in_order(&[memory], || {
            // SAFETY: the context is current, and the caller vouches for the range.
            let cleared = unsafe { result::memset_d8_async(first, 0, bytes.len(), self.stream.cu_stream()) };
            cleared.during("cuMemsetD8Async", self.ordinal()).map(|()| true)
        })
    }

    fn synchronize(&self) -> Result<()> {
        check_earlier_calls(self.stream.context())?;
        let _current = Current::relaxed(self.stream.context())?;
        if Turn::on(&self.stream).is_capturing()? {
            return Err(Error::Storage { action: "wait for the device", reason: "the stream is capturing a graph" });
        }
        capture::sweep(|stream| stream == &**self.stream);
        self.stream.synchronize().during("cuStreamSynchronize", self.ordinal())?;
        deferred::drop_finished();
        Ok(())
    }
}

impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}

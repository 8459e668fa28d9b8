//! The CPU as a [`Backend`]. Every job has finished when `launch` returns.

use super::memory::{HostBuffer, address};
use super::{Engine, with_default_environment};
use crate::backend::{Backend, Buffer, Job, Memory};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::program::{Kernel, Step};
use std::{any::Any, fmt, ops::Range, slice};

/// The size of the pieces of a transfer. They are the buffer's own memory, so they can be large.
const PIECE_BYTES: usize = 64 << 20;

pub(crate) struct Cpu;

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("cpu")
    }
}

pub(super) fn refuse_custom_steps(kernel: &Kernel) -> Result<()> {
    if kernel.nodes.iter().any(|node| matches!(node.step, Step::Custom(_))) {
        let what = "custom operations, which are CUDA code; run this on a CUDA device".into();
        return Err(Error::Unsupported { device: Cpu.to_string(), what });
    }
    Ok(())
}

impl Backend for Cpu {
    fn description(&self) -> String {
        // Asking may start the pool, whose threads inherit the environment.
        let threads = with_default_environment(rayon::current_num_threads);
        format!("{} kernels on {threads} thread{}", Engine::get().simd.name(), if threads == 1 { "" } else { "s" })
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        (other as &dyn Any).is::<Self>()
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(HostBuffer::new(dtype, len)?))
    }

    fn prepare(&self, kernel: &Kernel, _: &Plan) -> Result<()> {
        refuse_custom_steps(kernel)
    }

    fn segment_len(&self, kernel: &Kernel, plan: &Plan) -> Option<usize> {
        // Asking how many threads there are may start the pool, which inherits the environment.
        let len = with_default_environment(|| super::groups::segment_len(Engine::get(), plan))?;
        // Threads share these by rows, however few.
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        if super::products::Products::find(Engine::get(), kernel, plan).is_some() {
            return None;
        }
        _ = kernel;
        Some(len)
    }

    unsafe fn launch(&self, job: &Job<'_>) -> Result<()> {
        refuse_custom_steps(job.kernel)?;
        // SAFETY: the caller keeps the job's promises.
        with_default_environment(|| unsafe { Engine::get().run(job) })
    }

    unsafe fn launch_all(&self, jobs: &[Job<'_>]) -> Result<()> {
        jobs.iter().try_for_each(|job| refuse_custom_steps(job.kernel))?;
        // SAFETY: the caller keeps the jobs' promises.
        with_default_environment(|| unsafe { Engine::get().run_all(jobs) })
    }

    unsafe fn upload(&self, to: Memory<'_>, fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        // SAFETY: host buffers are always initialised, and the caller has this one to itself.
        let bytes = unsafe { slice::from_raw_parts_mut(address(&to)?, to.bytes) };
        bytes.chunks_mut(PIECE_BYTES).enumerate().try_for_each(|(index, piece)| fill(index * PIECE_BYTES, piece))
    }

    unsafe fn download(
        &self,
        from: Memory<'_>,
        range: Range<usize>,
        drain: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the buffer is initialised and holds the range.
        let bytes = unsafe { slice::from_raw_parts(address(&from)?.add(range.start), range.len()) };
        bytes.chunks(PIECE_BYTES).enumerate().try_for_each(|(index, piece)| drain(index * PIECE_BYTES, piece))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

//! What the tensor layer asks of a device.

use crate::dtype::DType;
use crate::error::Result;
use crate::plan::{Plan, Track};
use crate::program::Kernel;
use std::{any::Any, fmt, ops::Range};

/// One queue on one device. Work runs in the order in which it was given. Prints as the device's name, such as `cuda:0`.
pub(crate) trait Backend: Any + fmt::Display + Send + Sync {
    /// The hardware and how it is driven, in one line for people.
    fn description(&self) -> String;

    /// Whether this back end's jobs can use the other's buffers.
    fn shares_memory_with(&self, other: &dyn Backend) -> bool;

    /// The narrowest store that the device has. See [`Job`].
    fn store_bits(&self) -> u32 {
        8
    }

    /// Room for `len` elements, 4-bit ones packed. The contents are arbitrary, but a spare last nibble is zero.
    /// The caller has checked that the size in bytes fits an `isize`.
    fn allocate(&self, dtype: DType, len: usize) -> Result<Box<dyn Buffer>>;

    /// Room for scratch of any type. Unlike what `allocate` gives during a graph capture, it is not the graph's.
    fn allocate_workspace(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        self.allocate(DType::U64, bytes.div_ceil(8))
    }

    /// Compiles all that a launch of this kernel could need, for any plan with the same kind of loop, rank,
    /// `Track::bits` and `Track::access`, whatever its lengths, strides and alignment. For a grouped plan that is any
    /// plan with the same `Track::bits`, levels, block and kind of group, in any layout.
    fn prepare(&self, kernel: &Kernel, plan: &Plan) -> Result<()>;

    /// The length of the segments into which to cut this plan's groups, which are whole rows or matrices, so that more
    /// of the device can share each. A later pass then reduces the segments' results. See `Groups::segment`.
    fn segment_len(&self, _kernel: &Kernel, _plan: &Plan) -> Option<usize> {
        None
    }

    /// Queues a job. Its buffers may be dropped as soon as this returns.
    ///
    /// # Safety
    /// The job must keep the promises listed on [`Job`].
    unsafe fn launch(&self, job: &Job<'_>) -> Result<()>;

    /// Queues jobs in any order, or side by side.
    ///
    /// # Safety
    /// As for `launch`, and no job may write a byte that another uses.
    unsafe fn launch_all(&self, jobs: &[Job<'_>]) -> Result<()> {
        // SAFETY: passed on to the caller.
        jobs.iter().try_for_each(|job| unsafe { self.launch(job) })
    }

    /// Fills all of `to`. `fill` is given consecutive pieces of staging memory, each with its offset in bytes.
    /// Pieces are initialised, of bounded size, and have an address and an offset that are multiples of 8.
    ///
    /// # Safety
    /// `to` must be this device's, and nothing else may use it meanwhile.
    unsafe fn upload(&self, to: Memory<'_>, fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()>;

    /// Waits for earlier work and reads a range of bytes. `drain` is given consecutive pieces of bounded size, each
    /// with its offset within the range. That offset and each piece's address are multiples of the element size.
    ///
    /// # Safety
    /// `from` must be this device's and hold `range`, which is not empty and starts and ends between elements.
    unsafe fn download(
        &self,
        from: Memory<'_>,
        range: Range<usize>,
        drain: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()>;

    /// Copies from another device's buffer without staging, if this back end knows a way. `to` gets the bytes from
    /// `start` on, and `false` means that nothing was done.
    ///
    /// # Safety
    /// As for `upload`, and `from` must hold those bytes.
    unsafe fn copy_directly(&self, _from: Memory<'_>, _start: usize, _to: Memory<'_>) -> Result<bool> {
        Ok(false)
    }

    /// Queues the zeroing of a range of bytes, if this back end has a way that needs no kernel.
    ///
    /// # Safety
    /// The memory must be this device's and hold the range, which is not empty, and which nothing else may use meanwhile.
    unsafe fn clear(&self, _memory: Memory<'_>, _bytes: Range<usize>) -> Result<bool> {
        Ok(false)
    }

    /// Waits for all queued work, and reports its errors.
    fn synchronize(&self) -> Result<()>;
}

/// Memory that a tensor owns.
pub(crate) trait Buffer: Any + Send + Sync {
    fn memory(&self) -> Memory<'_>;

    /// Called before a write. Pinned memory waits for the copies that read it, and read-only memory refuses.
    fn claim_for_writing(&self) -> Result<()> {
        Ok(())
    }
}

/// A whole buffer, owned or borrowed. It is aligned for its elements.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub place: Place<'a>,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    /// With the buffer that owns it, if it is page-locked.
    Host(*mut u8, Option<&'a dyn Buffer>),
    #[cfg(feature = "cuda")]
    Cuda(super::cuda::Address<'a>),
    /// A buffer object, which its back end downcasts.
    #[cfg_attr(not(any(feature = "wgpu", feature = "opencl")), allow(dead_code))]
    Object(&'a (dyn Any + Send + Sync)),
}

impl Place<'_> {
    /// The numeric address. A buffer object has none, and counts as perfectly aligned.
    pub fn address(self) -> usize {
        match self {
            Self::Host(start, _) => start.addr(),
            #[cfg(feature = "cuda")]
            Self::Cuda(address) => address.pointer as usize,
            Self::Object(_) => 0,
        }
    }
}

// SAFETY: a `Place` is only an address. Reading or writing through it is `unsafe`, under the rules of `Job`.
unsafe impl Send for Place<'_> {}
// SAFETY: as above.
unsafe impl Sync for Place<'_> {}

/// One pass over memory. Whoever launches it promises that:
///
/// - The plan has at least one element, and its operands match the kernel's inputs and outputs.
/// - The memory is the back end's, and holds every address on its track.
/// - Nothing else writes an input, or uses an output, during the call.
/// - No output overlaps another operand, or itself but by repeated indices. An input may, though, have the same memory
///   and track as an output, and its old elements are then read. With groups, that track is a plain one of elements,
///   and if the kernel reduces, the output is the only one or is computed from that input.
/// - An output narrower than `Backend::store_bits` ascends in loop order, so elements that share a store are consecutive.
///   A grouped plan does not promise this, but never has a 4-bit output that is also an input.
///
/// The back end leaves the gaps in an output as they are, down to the other nibble of a byte. In host memory it does
/// not read any operand's gaps either, because they may be someone else's.
pub(crate) struct Job<'a> {
    pub kernel: &'a Kernel,
    /// Bit patterns, for `Step::Scalar`.
    pub scalars: &'a [u64],
    pub plan: &'a Plan,
    /// One for each of `Plan::operands`.
    pub memory: &'a [Memory<'a>],
}

impl Job<'_> {
    /// Whether an input starts where an output does, and so may be updated in place.
    pub fn is_in_place(&self) -> bool {
        let start = |(memory, track): (&Memory<'_>, &Track)| (memory.place.address(), track.offset);
        let (starts, inputs) = (self.memory.iter().zip(&self.plan.tracks).map(start), self.plan.inputs().len());
        starts.clone().skip(inputs).any(|output| starts.clone().take(inputs).any(|input| input == output))
    }
}

//! Transfers through a few reused pinned buffers, so that the host fills one while the bus empties another.
//!
//! The CPU back end shares each piece among its threads, and waits for them all before the next. Waking and joining
//! them can take longer than a small piece needs on the bus, so a large transfer's pieces grow with the threads.

use super::driver::{During, Handle};
use crate::backend::{cpu::with_default_environment, unpoisoned};
use crate::error::Result;
use cudarc::driver::{CudaStream, result, sys};
use std::{collections::VecDeque, ops::Range, sync::Mutex};

/// Idle buffers kept per context. A transfer in progress holds at most two more.
const MAX_IDLE: usize = 4;
/// A piece has half of the least size for each thread, up to this many. More threads than this outrun any bus.
const MAX_THREADS: usize = 16;
/// The bus is idle while the host works on the first piece or the last, so pieces grow only while there are this many.
const MIN_GROWN_PIECES: usize = 8;

pub(super) struct Staging {
    ordinal: usize,
    /// A power of two, as every piece's size is.
    least_piece_bytes: usize,
    /// Oldest first.
    idle: Mutex<VecDeque<PinnedSlot>>,
}

struct PinnedSlot {
    start: Handle<u8>,
    bytes: usize,
    /// Complete when the last copy that used the buffer is.
    done: Handle<sys::CUevent_st>,
}

/// Returns its piece to the pool, on any path.
struct Lease<'a>(Option<PinnedSlot>, &'a Staging);

impl Staging {
    pub fn new(ordinal: usize, least_piece_bytes: usize) -> Self {
        Self { ordinal, least_piece_bytes, idle: Mutex::default() }
    }

    /// # Safety
    /// The context must be current, and `to` must be `bytes` of its memory that nothing else uses.
    pub unsafe fn upload(
        &self,
        stream: &CudaStream,
        to: sys::CUdeviceptr,
        bytes: usize,
        fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let piece_bytes = self.piece_bytes(bytes);
        for range in pieces(bytes, piece_bytes) {
            let mut lease = self.lease(piece_bytes)?;
            let staged = lease.bytes(range.len())?;
            fill(range.start, staged)?;
            // SAFETY: the caller vouches for the destination, and the lease keeps the source until the copy is done.
            unsafe { result::memcpy_htod_async(to + range.start as u64, staged, stream.cu_stream()) }
                .during("cuMemcpyHtoDAsync", self.ordinal)?;
            lease.mark_busy(stream)?;
        }
        Ok(())
    }

    /// # Safety
    /// The context must be current, and `from` must be `bytes` of its memory.
    pub unsafe fn download(
        &self,
        stream: &CudaStream,
        from: sys::CUdeviceptr,
        bytes: usize,
        drain: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let piece_bytes = self.piece_bytes(bytes);
        let mut requests = pieces(bytes, piece_bytes).map(|range| {
            let mut lease = self.lease(piece_bytes)?;
            // SAFETY: the caller vouches for the source, and the lease keeps the destination until the copy is done.
            unsafe {
                result::memcpy_dtoh_async(lease.bytes(range.len())?, from + range.start as u64, stream.cu_stream())
            }
            .during("cuMemcpyDtoHAsync", self.ordinal)?;
            lease.mark_busy(stream).map(|()| (lease, range))
        });
        let mut next = requests.next().transpose()?;
        while let Some((mut lease, range)) = std::mem::replace(&mut next, requests.next().transpose()?) {
            drain(range.start, lease.bytes(range.len())?)?;
        }
        Ok(())
    }

    fn piece_bytes(&self, bytes: usize) -> usize {
        let growth = match bytes / self.least_piece_bytes / MIN_GROWN_PIECES {
            0 | 1 => 1,
            // Asking may start the pool, whose threads inherit the environment.
            most => (with_default_environment(rayon::current_num_threads).min(MAX_THREADS) / 2).clamp(1, most),
        };
        self.least_piece_bytes << growth.ilog2()
    }

    /// Reuses a buffer that is large enough and finished, or else grows the pool, or else takes the oldest. If the pool
    /// is full and has a buffer that is too small, a new one takes that one's place.
    fn lease(&self, bytes: usize) -> Result<Lease<'_>> {
        let taken = {
            let mut idle = unpoisoned(self.idle.lock());
            // SAFETY: the event is alive.
            let is_finished = |piece: &PinnedSlot| unsafe { result::event::query(piece.done.0) }.is_ok();
            let ready = idle.iter().position(|piece| piece.bytes >= bytes && is_finished(piece));
            let spare =
                (idle.len() >= MAX_IDLE).then(|| idle.iter().position(|piece| piece.bytes < bytes).unwrap_or(0));
            ready.or(spare).and_then(|index| idle.remove(index))
        };
        let piece = match taken {
            Some(piece) if piece.bytes >= bytes => piece,
            Some(small) => self.retire(small).and_then(|()| self.allocate(bytes))?,
            None => self.allocate(bytes)?,
        };
        Ok(Lease(Some(piece), self))
    }

    fn allocate(&self, bytes: usize) -> Result<PinnedSlot> {
        let done =
            result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("cuEventCreate", self.ordinal)?;
        // SAFETY: the memory is zeroed before any read, and on failure the new event has no other user.
        // It is not write-combined, which would make the host's reads crawl.
        unsafe {
            let start = result::malloc_host(bytes, 0).inspect_err(|_| _ = result::event::destroy(done));
            let start = start.allocating("cuMemHostAlloc", self.ordinal, bytes)?.cast::<u8>();
            start.write_bytes(0, bytes);
            Ok(PinnedSlot { start: Handle(start), bytes, done: Handle(done) })
        }
    }

    /// # Safety
    /// The piece's last copy must have finished.
    unsafe fn destroy(&self, piece: PinnedSlot) -> Result<()> {
        // SAFETY: the piece is owned, and nothing uses it.
        unsafe {
            let freed = result::free_host(piece.start.0.cast()).during("cuMemFreeHost", self.ordinal);
            freed.and(result::event::destroy(piece.done.0).during("cuEventDestroy", self.ordinal))
        }
    }

    /// A piece that cannot be waited for stays in the pool.
    fn retire(&self, piece: PinnedSlot) -> Result<()> {
        // SAFETY: the event is alive, and complete before the piece is destroyed.
        unsafe {
            if let Err(error) = result::event::synchronize(piece.done.0).during("cuEventSynchronize", self.ordinal) {
                unpoisoned(self.idle.lock()).push_front(piece);
                return Err(error);
            }
            self.destroy(piece)
        }
    }

    /// # Safety
    /// The context must be current, and all its copies finished.
    pub unsafe fn free(&self) -> Result<()> {
        let idle = std::mem::take(&mut *unpoisoned(self.idle.lock()));
        // SAFETY: passed on from the caller.
        idle.into_iter().map(|piece| unsafe { self.destroy(piece) }).fold(Ok(()), Result::and)
    }
}

fn pieces(bytes: usize, piece_bytes: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(piece_bytes).map(move |start| start..bytes.min(start + piece_bytes))
}

impl Lease<'_> {
    fn piece(&self) -> &PinnedSlot {
        self.0.as_ref().expect("only `drop` takes it")
    }

    /// Waits until no copy uses the buffer.
    fn bytes(&mut self, len: usize) -> Result<&mut [u8]> {
        // SAFETY: the event is alive. Once it is complete only this lease uses the buffer, which is initialised.
        unsafe {
            result::event::synchronize(self.piece().done.0).during("cuEventSynchronize", self.1.ordinal)?;
            Ok(std::slice::from_raw_parts_mut(self.piece().start.0, len.min(self.piece().bytes)))
        }
    }

    fn mark_busy(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both are alive.
        let recorded = unsafe { result::event::record(self.piece().done.0, stream.cu_stream()) };
        // Without the event, only waiting now keeps the next user off the buffer.
        recorded.inspect_err(|_| _ = stream.synchronize()).during("cuEventRecord", self.1.ordinal)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let surplus = {
            let mut idle = unpoisoned(self.1.idle.lock());
            idle.extend(self.0.take());
            if idle.len() > MAX_IDLE { idle.pop_front() } else { None }
        };
        if let Some(Err(error)) = surplus.map(|piece| self.1.retire(piece)) {
            log::warn!("could not free staging memory: {error}");
        }
    }
}

//! What the wgpu and OpenCL back ends share, which is all but the calls to their APIs.
//!
//! A launch picks a loop (`variant`), cuts the plan into dispatches (`piece`, or `groups` for reductions), and gets each one's shader (`source`)
//! from the cache (`pipelines`).

mod groups;
mod memory;
mod overlap;
mod piece;
mod pipelines;
mod policy;
mod source;
mod variant;

pub(crate) use policy::Limits;
pub(crate) use source::{Dialect, Shader};

use super::{Backend, Buffer, Job, Memory, Place, unpoisoned};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::plan::Plan;
use crate::program::{Kernel, Primitive};
use groups::GroupCutter;
use memory::{Allocation, Pool};
use piece::Cutter;
use pipelines::Pipelines;
use policy::{CHUNK_BYTES, Policy};
use smallvec::SmallVec;
use source::is_raised;
use std::sync::{Arc, Mutex, Weak};
use std::{any::Any, fmt, ops::Range};
use variant::{Form, Variant};

/// One in-order queue of a compute API. Prints as the device's name.
pub(crate) trait Driver: Any + fmt::Display + Send + Sync {
    /// The Cargo feature, with which device names start.
    const KIND: &str;
    type Buffer: Send + Sync + 'static;
    type Pipeline: Send + Sync;

    fn description(&self) -> String;
    fn limits(&self) -> Limits;
    fn has_same_queue(&self, other: &Self) -> bool;

    /// If the two buffers may share memory, how many bytes after the first one's start the second starts.
    fn distance(&self, first: &Self::Buffer, second: &Self::Buffer) -> Result<Option<i128>>;

    /// Whether the device has stopped for good.
    fn is_lost(&self) -> bool {
        false
    }

    /// Why the device cannot do this float arithmetic itself, if it cannot.
    fn lacks(&self, op: Primitive, dtype: DType) -> Option<&'static str>;

    /// `name` is for messages.
    fn compile(&self, shader: &Shader, name: &str) -> Result<Self::Pipeline>;

    /// Queues a shader, with a window of bytes in a buffer for each of its bindings.
    ///
    /// # Safety
    /// The arguments must be the shader's, and keep it within windows that lie within their buffers.
    unsafe fn dispatch(&self, dispatch: &Dispatch<'_, Self>) -> Result<()>;

    fn create_buffer(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Queues the zeroing of four bytes.
    fn clear_word(&self, buffer: &Self::Buffer, offset: usize) -> Result<()>;

    /// Writes whole words, in queue order. It may wait for earlier work.
    fn write(&self, to: &Self::Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for earlier work and shows `see` a range of whole elements, at an address that is aligned for them.
    fn read(&self, from: &Self::Buffer, range: Range<usize>, see: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

    fn finish(&self) -> Result<()>;
}

pub(crate) struct Dispatch<'a, D: Driver + ?Sized> {
    pub pipeline: &'a D::Pipeline,
    pub arguments: &'a [u32],
    pub bindings: &'a [(&'a D::Buffer, Range<usize>)],
    pub groups: usize,
    #[cfg_attr(not(feature = "opencl"), allow(dead_code))]
    pub threads: usize,
}

/// The [`Backend`] over a [`Driver`].
pub(crate) struct Portable<D: Driver>(Arc<State<D>>);

struct State<D: Driver> {
    policy: Policy,
    pipelines: Pipelines<D>,
    pool: Arc<Pool<D::Buffer>>,
    driver: D,
}

/// The devices opened by index, which stay open so that opening one again finds its tensors and pipelines usable.
pub(crate) struct Opened<D: Driver>(Mutex<Vec<(usize, Arc<State<D>>)>>);

impl<D: Driver> Opened<D> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get(&self, index: usize, open: impl FnOnce() -> Result<D>) -> Result<Portable<D>> {
        let mut opened = unpoisoned(self.0.lock());
        opened.retain(|(_, state)| !state.driver.is_lost());
        if let Some((_, state)) = opened.iter().find(|&&(known, _)| known == index) {
            return Ok(Portable(state.clone()));
        }
        let backend = Portable::new(open()?);
        opened.push((index, backend.0.clone()));
        Ok(backend)
    }
}

impl<D: Driver> Portable<D> {
    pub fn new(driver: D) -> Self {
        let policy = Policy::new(driver.limits(), crate::settings::tuned);
        log::debug!("{driver} is {}, with {policy:?}", driver.description());
        Self(Arc::new(State { policy, pipelines: Pipelines::new(), pool: Pool::new(policy.pool_bytes), driver }))
    }

    pub fn driver(&self) -> &D {
        &self.0.driver
    }

    /// Makes a tensor's storage of a user's buffer, which holds at least `bytes`.
    pub fn adopt(buffer: D::Buffer, bytes: usize) -> Arc<dyn Buffer> {
        Arc::new(Allocation::new(buffer, bytes, bytes, Weak::new()))
    }

    /// The buffer behind some memory, for a user.
    pub fn expose(memory: Memory<'_>) -> Result<&D::Buffer> {
        Self::allocation(memory).map(Allocation::expose)
    }

    fn allocation(memory: Memory<'_>) -> Result<&Allocation<D::Buffer>> {
        let object = if let Place::Object(object) = memory.place { object.downcast_ref() } else { None };
        object.ok_or(Error::Storage { action: "use the buffer", reason: "it belongs to another kind of device" })
    }

    fn create_buffer(&self, bytes: usize) -> Result<D::Buffer> {
        let State { driver, pool, policy, .. } = &*self.0;
        if bytes > policy.limits.buffer_bytes {
            return Err(Error::OutOfMemory { device: driver.to_string(), bytes: bytes as u128 });
        }
        driver.create_buffer(bytes).or_else(|error| {
            let Error::OutOfMemory { .. } = error else { return Err(error) };
            pool.clear();
            driver.finish()?;
            driver.create_buffer(bytes)
        })
    }

    /// The inputs that, in the memory of the sole output, would share its binding.
    fn mergeable(&self, kernel: &Kernel, plan: &Plan) -> impl Iterator<Item = usize> {
        let is_wanted = self.0.policy.limits.dialect == Dialect::Wgsl && !is_raised(kernel.node(kernel.outputs[0]));
        (0..plan.inputs().len()).filter(move |&input| match (&plan.tracks[input], plan.outputs()) {
            (input, [output]) if is_wanted => {
                input.bits == output.bits && (plan.groups.is_some() || input.access == output.access)
            }
            _ => false,
        })
    }

    /// WGSL cannot read a buffer through one binding and write it through another, so such inputs are read from this.
    fn duplicate(&self, memory: Memory<'_>) -> Result<Box<dyn Buffer>> {
        let words = Self::allocation(memory)?.capacity / 4;
        let (copy, layout) = (self.allocate(DType::U32, words)?, Layout::flat(words));
        let (kernel, plan) = (&Kernel::copy(DType::U32), &Plan::new(&[(&layout, 32)], &[(&layout, 32)], &[]));
        // SAFETY: both buffers hold that many words, and the second is new.
        unsafe { self.launch(&Job { kernel, scalars: &[], plan, memory: &[memory, copy.memory()] })? };
        Ok(copy)
    }
}

impl<D: Driver> Backend for Portable<D> {
    fn description(&self) -> String {
        self.driver().description()
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        (other as &dyn Any).downcast_ref::<Self>().is_some_and(|other| self.driver().has_same_queue(other.driver()))
    }

    /// Partly filled words are written atomically, so outputs may lie in any order.
    fn store_bits(&self) -> u32 {
        4
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<Box<dyn Buffer>> {
        let bytes = dtype.bytes_for(len).unwrap_or(isize::MAX as usize);
        // The vector loop moves whole chunks.
        let capacity = bytes.max(1).next_multiple_of(CHUNK_BYTES);
        let buffer = self.0.pool.take(capacity).map_or_else(|| self.create_buffer(capacity), Ok)?;
        if dtype.bits() == 4 && len % 2 == 1 {
            self.driver().clear_word(&buffer, (bytes - 1) / 4 * 4)?;
        }
        Ok(Box::new(Allocation::new(buffer, bytes, capacity, Arc::downgrade(&self.0.pool))))
    }

    fn prepare(&self, kernel: &Kernel, plan: &Plan) -> Result<()> {
        let State { driver, policy, pipelines, .. } = &*self.0;
        for in_place in self.mergeable(kernel, plan).map(Some).chain([None]) {
            pipelines.get(driver, kernel, Variant::fastest(kernel, plan, in_place, policy), policy)?;
            if plan.groups.is_none() {
                pipelines.get(driver, kernel, Variant::gather(plan, in_place, policy), policy)?;
            }
        }
        Ok(())
    }

    fn segment_len(&self, kernel: &Kernel, plan: &Plan) -> Option<usize> {
        groups::segment_len(kernel, plan, &self.0.policy)
    }

    unsafe fn launch(&self, job: &Job<'_>) -> Result<()> {
        let (State { driver, policy, pipelines, .. }, &Job { kernel, plan, .. }) = (&*self.0, job);
        let buffers =
            job.memory.iter().map(|&memory| Self::allocation(memory)).collect::<Result<SmallVec<[_; 4]>>>()?;
        let capacities: SmallVec<[_; 4]> = buffers.iter().map(|buffer| buffer.capacity).collect();
        let (inputs, maps) = (plan.inputs().len(), plan.groups.as_ref().map_or(&[][..], |groups| &groups.maps));
        let is_written = |input: usize| buffers[inputs..].iter().any(|&output| std::ptr::eq(output, buffers[input]));
        let in_place = self.mergeable(kernel, plan).find(|&input| {
            is_written(input) && plan.tracks[input] == plan.tracks[inputs] && maps.get(input) == maps.get(inputs)
        });
        if let Some(input) = (0..inputs).find(|&input| is_written(input) && in_place != Some(input))
            && policy.limits.dialect == Dialect::Wgsl
        {
            let copy = self.duplicate(job.memory[input])?;
            let source = |(k, &own): (usize, _)| {
                if k < inputs && std::ptr::eq(buffers[k], buffers[input]) { copy.memory() } else { own }
            };
            let memory: SmallVec<[_; 4]> = job.memory.iter().enumerate().map(source).collect();
            // SAFETY: the copy holds all that the inputs' buffer does.
            return unsafe { self.launch(&Job { memory: &memory, ..*job }) };
        }
        let mut fastest = Variant::fastest(kernel, plan, in_place, policy);
        // The vector loop rewrites what lies beside the ends of a row, which may be another output's.
        if matches!(fastest.form, Form::Vector { .. }) && overlap::share_memory(driver, &buffers[inputs..])? {
            fastest = Variant::gather(plan, in_place, policy);
        }

        // Whatever can be refused is refused before anything is written.
        overlap::check(driver, plan, &buffers)?;
        let pieces = match &plan.groups {
            Some(groups) => GroupCutter::new(kernel, plan, groups, policy)
                .and_then(|cutter| cutter.pieces(fastest, &capacities))
                .map_err(|what| Error::Unsupported { device: driver.to_string(), what })?,
            None => Cutter { plan, capacities: &capacities, fastest, policy }.pieces(),
        };
        let mut ready = SmallVec::<[_; 2]>::new();
        for piece in pieces {
            if piece.windows.iter().zip(&capacities).any(|(window, &capacity)| window.end > capacity) {
                let reason = "their buffer ends inside a 32-bit word; make its size a multiple of 4 bytes";
                return Err(Error::Storage { action: "reach the last 4-bit elements", reason });
            }
            ready.push((pipelines.get(driver, kernel, piece.variant, policy)?, piece));
        }
        for (compiled, mut piece) in ready {
            piece.arguments.extend(compiled.values(job.scalars));
            let operands = buffers.iter().map(|buffer| buffer.buffer()).zip(piece.windows);
            let bindings: SmallVec<[_; 4]> =
                operands.enumerate().filter(|&(k, _)| Some(k) != in_place).map(|(_, it)| it).collect();
            let (pipeline, arguments, groups) = (&*compiled.pipeline, &piece.arguments, piece.groups);
            // SAFETY: the shader was made for this piece's variant, and each window, which was checked above, covers
            // every block that its loop touches.
            unsafe {
                driver.dispatch(&Dispatch {
                    pipeline,
                    arguments,
                    bindings: &bindings,
                    groups,
                    threads: policy.threads,
                })?
            };
        }
        Ok(())
    }

    unsafe fn upload(&self, to: Memory<'_>, fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let (buffer, most) = (Self::allocation(to)?.buffer(), self.0.policy.staging_bytes);
        let mut staging = vec![0u64; to.bytes.min(most).div_ceil(8)];
        let staging: &mut [u8] = bytemuck::cast_slice_mut(&mut staging);
        for start in (0..to.bytes).step_by(most) {
            let len = most.min(to.bytes - start);
            fill(start, &mut staging[..len])?;
            if start > 0 {
                // The driver keeps its own copy of a piece until it has arrived.
                self.driver().finish()?;
            }
            self.driver().write(buffer, start, &staging[..len.next_multiple_of(4)])?;
        }
        Ok(())
    }

    unsafe fn download(
        &self,
        from: Memory<'_>,
        range: Range<usize>,
        drain: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (buffer, most) = (Self::allocation(from)?.buffer(), self.0.policy.staging_bytes);
        range.clone().step_by(most).try_for_each(|start| {
            self.driver()
                .read(buffer, start..range.end.min(start + most), &mut |piece| drain(start - range.start, piece))
        })
    }

    fn synchronize(&self) -> Result<()> {
        self.driver().finish()
    }
}

impl<D: Driver> Drop for Portable<D> {
    /// Software drivers crash if the process exits while their threads work, and [`Opened`] is never dropped.
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) <= 2
            && let Err(error) = self.driver().finish()
        {
            log::debug!("while closing: {error}");
        }
    }
}

impl<D: Driver> fmt::Display for Portable<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver().fmt(f)
    }
}

/// How [`Backend::description`] ends for a driver that runs on the host's processor.
pub(crate) fn software_note(is_software: bool) -> &'static str {
    if is_software { ", a software driver" } else { "" }
}

//! A rig is a device with a source buffer, a target buffer, a clock, and its own API's plain copy.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod host_buffer;
#[cfg(any(feature = "wgpu", feature = "opencl"))]
mod portable;

use crate::Result;
use crate::catalogue::{Task, common_pairs};
use crate::formulas::CLIP_BOUNDS;
use crate::options::Options;
use crate::record::Kind;
use crate::work::{Op, Work};
use castiron::{DType, Device, Element, TensorViewMut, bf16};
use std::ops::Range;

/// Launches a graph.
pub type Replay = Box<dyn Fn() -> Result<()>>;

pub trait Rig {
    fn device(&self) -> &Device;

    fn kind(&self) -> Kind;

    /// As `--device` takes it.
    fn name(&self) -> String {
        self.device().to_string()
    }

    fn hardware(&self) -> String {
        self.device().description()
    }

    /// The host threads that share the work.
    fn threads(&self) -> usize {
        1
    }

    /// Whether a GPU's API is running on the CPU.
    fn is_software(&self) -> bool {
        false
    }

    /// Whether this stands in for a GPU and only computes its results.
    fn is_simulated(&self) -> bool {
        self.hardware().contains("simulated")
    }

    fn is_timed(&self, options: &Options) -> bool {
        !options.only_checks && !self.is_simulated()
    }

    /// The size of a cache that calls must not find their data in.
    fn cache_bytes(&self) -> usize;

    /// Replaces both buffers.
    fn allocate(&mut self, bytes: usize) -> Result<()>;

    /// The source and the target.
    fn buffers(&mut self) -> Result<[TensorViewMut<'_, u8>; 2]>;

    /// Copies these bytes of the source to the target, without castiron.
    fn copy(&mut self, bytes: Range<usize>, repeats: usize) -> Result<()>;

    /// Does flat work through the device's slice functions, if it has them for these types.
    fn call_typed(&mut self, _work: &Work, _start: usize, _repeats: usize) -> Result<bool> {
        Ok(false)
    }

    /// Records the calls that `work` makes as a graph, if the device has those.
    fn capture(&mut self, _work: &mut dyn FnMut(&mut dyn Rig) -> Result<()>) -> Result<Option<Replay>> {
        Ok(None)
    }

    fn start_clock(&mut self) -> Result<()>;

    /// The seconds that the work since `start_clock` took.
    fn stop_clock(&mut self) -> Result<f64>;
}

/// Where flat work lies in the buffers, and how often to do it.
#[derive(Clone, Copy)]
struct Flat {
    start: usize,
    offset: usize,
    len: usize,
    repeats: usize,
}

impl Flat {
    fn bytes<T>(self) -> Range<usize> {
        let start = self.start + self.offset * size_of::<T>();
        start..start + self.len * size_of::<T>()
    }
}

/// A rig whose device has functions over typed buffers, which cost less per call than tensors.
trait Typed {
    fn cast<S: Element + bytemuck::Pod, D: Element + bytemuck::Pod>(&mut self, flat: Flat) -> Result<()>;

    fn clip<T: Element + bytemuck::Pod>(&mut self, flat: Flat, bounds: [T; 2]) -> Result<()>;

    fn dispatch(&mut self, work: &Work, start: usize, repeats: usize) -> Result<bool> {
        let flat = Flat { start, offset: work.output.offset, len: work.len(), repeats };
        macro_rules! choose {
            ($($from:ty => $to:ty,)*) => {
                match (work.op, work.from, work.to) {
                    $((Op::Cast, <$from>::DTYPE, <$to>::DTYPE) => self.cast::<$from, $to>(flat)?,)*
                    (Op::Clip, DType::F32, _) => self.clip::<f32>(flat, CLIP_BOUNDS.map(castiron::cast))?,
                    (Op::Clip, DType::BF16, _) => self.clip::<bf16>(flat, CLIP_BOUNDS.map(castiron::cast))?,
                    _ => return Ok(false),
                }
            };
        }
        common_pairs!(choose);
        Ok(true)
    }
}

/// Slots in the buffers, used in turn so that each has left the cache before its next use.
pub struct Rotation {
    pub slots: usize,
    pub slot_bytes: usize,
    next: usize,
}

impl Rotation {
    pub fn new(task: &Task, cache_bytes: usize) -> Self {
        // Work too small to pass the cache in this many calls is bound by the launch, not by memory.
        const MOST_SLOTS: usize = 1024;
        let slots = (4 * cache_bytes).div_ceil(task.bytes_moved()).clamp(1, MOST_SLOTS);
        Self { slots, slot_bytes: task.slot_bytes(), next: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.slots * self.slot_bytes
    }

    /// The next calls: the byte at which a slot starts, and how many calls in a row use it.
    pub fn take(&mut self, calls: usize) -> impl Iterator<Item = (usize, usize)> {
        let (turns, repeats) = if self.slots == 1 { (1, calls) } else { (calls, 1) };
        (0..turns).map(move |_| {
            self.next = (self.next + 1) % self.slots;
            (self.next * self.slot_bytes, repeats)
        })
    }
}

/// Visits each device that the options name, or else each that this build finds.
pub fn for_each(options: &Options, mut visit: impl FnMut(&mut dyn Rig) -> Result<()> + Send) -> Result<()> {
    let every = ["cpu", "cuda", "wgpu", "opencl"].map(String::from);
    for name in options.devices.as_deref().unwrap_or(&every) {
        let mut on_one_thread =
            || rayon::ThreadPoolBuilder::new().num_threads(1).build()?.install(|| visit(&mut cpu::Cpu::new()));
        match name.as_str() {
            "cpu-one" => on_one_thread()?,
            "cpu" if rayon::current_num_threads() > 1 => on_one_thread().and_then(|()| visit(&mut cpu::Cpu::new()))?,
            "cpu-all" => visit(&mut cpu::Cpu::new())?,
            _ => match name.parse() {
                Ok(device) => visit(&mut *open(device)?)?,
                Err(why) if options.devices.is_none() => println!("\nleft out {name}: {why}"),
                Err(error) => return Err(error.into()),
            },
        }
    }
    Ok(())
}

fn open(device: Device) -> Result<Box<dyn Rig>> {
    Ok(match device.to_string().split(':').next() {
        #[cfg(feature = "cuda")]
        Some("cuda") => Box::new(cuda::Cuda::new(device)?),
        #[cfg(feature = "wgpu")]
        Some("wgpu") => Box::new(portable::Portable::new(device, portable::wgpu_copy)),
        #[cfg(feature = "opencl")]
        Some("opencl") => Box::new(portable::Portable::new(device, portable::opencl_copy)),
        Some("cpu") => Box::new(cpu::Cpu::new()),
        _ => return Err(format!("the benchmark has no rig for {device}").into()),
    })
}

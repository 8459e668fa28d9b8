//! The host, on the threads of the current rayon pool, against `memcpy` on as many.

use super::host_buffer::HostBuffer;
use super::{Flat, Rig, Typed};
use crate::Result;
use crate::record::Kind;
use crate::work::Work;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use castiron::{Device, Element, Error, TensorViewMut};
use rayon::prelude::*;
use std::{hint::black_box, ops::Range, time::Instant};

/// Below this, waking threads costs a copy more than it gains.
const PARALLEL_COPY_BYTES: usize = 1 << 20;

pub struct Cpu {
    device: Device,
    source: HostBuffer,
    target: HostBuffer,
    started: Instant,
}

/// A field of a file in Linux's /proc.
fn proc_field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/proc/{file}")).ok()?;
    Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().into())
}

impl Cpu {
    pub fn new() -> Self {
        Self {
            device: Device::cpu(),
            source: HostBuffer::default(),
            target: HostBuffer::default(),
            started: Instant::now(),
        }
    }

    fn slices<S: Pod, D: Pod>(&mut self, flat: Flat) -> (&[S], &mut [D]) {
        (
            cast_slice(&self.source.bytes()[flat.bytes::<S>()]),
            cast_slice_mut(&mut self.target.bytes()[flat.bytes::<D>()]),
        )
    }
}

impl Rig for Cpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> Kind {
        Kind::Cpu
    }

    fn name(&self) -> String {
        if self.threads() == 1 { "cpu-one" } else { "cpu-all" }.into()
    }

    fn hardware(&self) -> String {
        let model = proc_field("cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
        format!("{model}, {}", self.device.description())
    }

    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    /// Small sizes are meant to show the speed in cache.
    fn cache_bytes(&self) -> usize {
        0
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        (self.source, self.target) = Default::default();
        let free =
            proc_field("meminfo", "MemAvailable").and_then(|text| text.trim_end_matches(" kB").parse::<usize>().ok());
        // The system would promise more than it has, and the peers need buffers too.
        if free.is_some_and(|kibibytes| 4 * bytes > kibibytes << 10) {
            return Err(Error::OutOfMemory { device: self.name(), bytes: 2 * bytes as u128 }.into());
        }
        (self.source, self.target) = (HostBuffer::new(bytes), HostBuffer::new(bytes));
        Ok(())
    }

    fn buffers(&mut self) -> Result<[TensorViewMut<'_, u8>; 2]> {
        let shape = [self.source.bytes().len()];
        Ok([
            TensorViewMut::from_slice(self.source.bytes(), shape)?,
            TensorViewMut::from_slice(self.target.bytes(), shape)?,
        ])
    }

    fn copy(&mut self, bytes: Range<usize>, repeats: usize) -> Result<()> {
        let share = bytes.len().div_ceil(self.threads()).next_multiple_of(4096);
        let (source, target) = (&self.source.bytes()[bytes.clone()], &mut self.target.bytes()[bytes]);
        for _ in 0..repeats {
            if source.len() < PARALLEL_COPY_BYTES {
                black_box(&mut *target).copy_from_slice(source);
            } else {
                target
                    .par_chunks_mut(share)
                    .zip(source.par_chunks(share))
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
        }
        Ok(())
    }

    fn call_typed(&mut self, work: &Work, start: usize, repeats: usize) -> Result<bool> {
        self.dispatch(work, start, repeats)
    }

    fn start_clock(&mut self) -> Result<()> {
        self.started = Instant::now();
        Ok(())
    }

    fn stop_clock(&mut self) -> Result<f64> {
        Ok(self.started.elapsed().as_secs_f64())
    }
}

impl Typed for Cpu {
    fn cast<S: Element + Pod, D: Element + Pod>(&mut self, flat: Flat) -> Result<()> {
        let (source, target) = self.slices::<S, D>(flat);
        Ok((0..flat.repeats).try_for_each(|_| castiron::cast_into(source, black_box(&mut *target)))?)
    }

    fn clip<T: Element + Pod>(&mut self, flat: Flat, [min, max]: [T; 2]) -> Result<()> {
        let (source, target) = self.slices::<T, T>(flat);
        Ok((0..flat.repeats).try_for_each(|_| castiron::clip_into(source, black_box(&mut *target), min, max))?)
    }
}

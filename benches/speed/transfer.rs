//! Tensors to and from a CUDA GPU, against the driver's copy of as many bytes from or to pinned memory.

use crate::check::Sample;
use crate::data::{self, Pattern};
use crate::options::Options;
use crate::record::{Group, Row};
use crate::rig::Rig;
use crate::work::{Op, View, Work, bytes_of};
use crate::{Result, report::Journal, timing};
use castiron::{DType, Device, Mode, Order, Tensor};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Pageable,
    Pinned,
    Gpu,
}

const ROWS: [(&str, Origin, DType, DType); 5] = [
    ("upload f32", Origin::Pageable, DType::F32, DType::F32),
    ("upload pinned f32", Origin::Pinned, DType::F32, DType::F32),
    ("upload f32 to bf16", Origin::Pageable, DType::F32, DType::BF16),
    ("download f32", Origin::Gpu, DType::F32, DType::F32),
    ("download bf16 to f32", Origin::Gpu, DType::BF16, DType::F32),
];

/// The bus is the limit long before this size, and a larger one would pin gigabytes.
const LONGEST: usize = 64 << 20;

pub fn run(rig: &dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    let is_timed = rig.is_timed(options);
    let default = [if is_timed { LONGEST } else { 64 << 10 }];
    for &len in options.sizes.as_deref().unwrap_or(&default).iter().filter(|&&len| len <= LONGEST) {
        for (name, origin, from, to) in ROWS.into_iter().filter(|row| options.selects(row.0)) {
            // Only the narrower form has to cross.
            let mut row = Row::new(name, Group::Transfer, len, bytes_of(from, len).min(bytes_of(to, len)));
            let work = Work::new(Op::Cast, from, to, View::dense(&[len]));
            let outcome = measure(rig.device(), &work, origin, &mut row, is_timed.then_some(options.seconds));
            journal.add(row, outcome)?;
        }
    }
    Ok(())
}

fn measure(gpu: &Device, work: &Work, origin: Origin, row: &mut Row, seconds: Option<f64>) -> Result<()> {
    let (pattern, bytes) = (Pattern::new(work.from), bytes_of(work.from, work.len()));
    let mut host = Tensor::from_vec(vec![0u8; bytes], [bytes])?;
    data::repeat(&pattern.bytes(), host.view_mut()?)?;
    let host = host.view_as(work.from, [work.len()])?;
    let (source, destination) = match origin {
        Origin::Pageable => (host, gpu.clone()),
        Origin::Pinned => (host.pinned(gpu)?, gpu.clone()),
        Origin::Gpu => (host.to_device(gpu)?, Device::cpu()),
    };
    let send = || source.lazy().cast_to(work.to, Mode::new()).eval_on(&destination, Order::Keep);
    Sample::new(work, &pattern)?.check(&send()?)?;

    let stream = gpu.cuda_stream().ok_or("not a CUDA device")?;
    let mut on_gpu = stream.alloc_zeros::<u8>(row.bytes)?;
    // SAFETY: it is filled before it is read. No flags, because write-combined memory is slow to read.
    let mut pinned = unsafe { stream.context().alloc_pinned_with_flags::<u8>(row.bytes, 0) }?;
    stream.memcpy_dtoh(&on_gpu, &mut pinned)?;
    // Staging is host work, so the clock is the host's.
    let run = |who, calls| {
        gpu.synchronize()?;
        let started = Instant::now();
        for _ in 0..calls {
            match (who, origin) {
                (0, _) => drop(send()?),
                (_, Origin::Gpu) => stream.memcpy_dtoh(&on_gpu, &mut pinned)?,
                _ => stream.memcpy_htod(&pinned, &mut on_gpu)?,
            }
            gpu.synchronize()?;
        }
        Ok(started.elapsed().as_secs_f64())
    };
    timing::measure(row, seconds, run)
}

//! A job's driver calls, worked out once and then made again with other addresses and scalars.
//!
//! The loops need not know of this. A job is laid out twice, at different made-up addresses and with different scalars,
//! and the parameters that differ are the ones to fill in. If one differs in any other way, there is no recording.

use super::address::{Address, Turn};
use super::launcher::{Call, Launcher, Target};
use super::loops::Arguments;
use super::{Context, Cuda};
use crate::backend::{Job, Memory, Place};
use crate::error::Result;
use crate::program::Schedule;
use cudarc::driver::CudaStream;
use smallvec::SmallVec;
use std::{cell::RefCell, iter::zip, sync::Arc};

/// No loop looks at more of an address than its remainder by this, a cache line.
pub(crate) const ADDRESS_PERIOD: usize = 128;
/// Made-up buffers lie 2 to this power of bytes apart, which is more than any real one has.
const SPACING: u32 = 48;

/// What a recording knows of one of a schedule's slots.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// The remainder of its address by [`ADDRESS_PERIOD`].
    pub phase: usize,
    pub bytes: usize,
}

pub(crate) struct Recording(SmallVec<[Recorded; 1]>);

struct Recorded {
    call: Call,
    /// With each address counted from its buffer's start.
    words: Box<[u64]>,
    addresses: Box<[Hole]>,
    scalars: Box<[Hole]>,
}

#[derive(Clone, Copy)]
#[repr(align(8))]
struct Hole {
    word: u16,
    /// The number of the buffer or the scalar.
    source: u16,
    /// For an address: takes one that counts half bytes to one that counts elements.
    shift: u8,
}

/// The first byte of a made-up buffer. An odd multiple tells the buffer from its distance at any element size.
fn made_up_address(slot: usize, room: Room, take: u64) -> u64 {
    let slot = slot as u64;
    ((slot + 1) << SPACING) + (take * (2 * slot + 1) * ADDRESS_PERIOD as u64) + room.phase as u64
}

fn made_up_scalar(index: usize, take: u64) -> u64 {
    [0xc0de_5ca1_0000_0000, 0x5eed_beef_0000_0000][take as usize] + index as u64
}

impl Cuda {
    /// Compiles the schedule's kernels, which then stay loaded, and works out its calls. `rooms` has one entry for each
    /// slot. The first `free_scalars` of the scalars are given at each replay.
    pub fn record(&self, schedule: &Schedule, rooms: &[Room], free_scalars: usize) -> Result<Option<Recording>> {
        let context = Context::bind(self.stream.context())?;
        let lay_out = |take: u64| -> Result<_> {
            let calls = RefCell::default();
            let launcher = Launcher {
                context: &context,
                is_dependent: self.is_dependent,
                is_listed: false,
                target: Target::List(&calls),
            };
            let mut scalars = schedule.scalars.clone();
            (0..free_scalars).for_each(|index| scalars[index] = made_up_scalar(index, take));
            let made_up = |&slot: &usize| {
                let address =
                    Address { pointer: made_up_address(slot, rooms[slot], take), stream: &self.stream, event: None };
                Memory { place: Place::Cuda(address), bytes: rooms[slot].bytes }
            };
            for pass in &schedule.passes {
                let memory: SmallVec<[_; 8]> = pass.slots.iter().map(made_up).collect();
                // SAFETY: the calls go into a list.
                unsafe {
                    launcher.run(&Job { kernel: &pass.kernel, scalars: &scalars, plan: &pass.plan, memory: &memory })?
                };
            }
            Ok(calls.into_inner())
        };
        let (first, second) = (lay_out(0)?, lay_out(1)?);
        let are_alike = first.len() == second.len();
        let calls = zip(first, second).map(|(first, second)| Recorded::of(first, second, rooms));
        let calls = calls.collect::<Option<SmallVec<_>>>().filter(|_| are_alike);
        calls.iter().flatten().for_each(|recorded: &Recorded| context.keep(recorded.call.function));
        Ok(calls.map(Recording))
    }
}

impl Recorded {
    fn of((call, mut words): (Call, Vec<u64>), other: (Call, Vec<u64>), rooms: &[Room]) -> Option<Self> {
        if (call, words.len()) != (other.0, other.1.len()) {
            return None;
        }
        let (mut addresses, mut scalars) = (Vec::new(), Vec::new());
        for (word, (first, second)) in
            zip(0.., zip(&mut words, other.1)).filter(|(_, (first, second))| *first != second)
        {
            let index = *first as u16;
            if [*first, second] == [0, 1].map(|take| made_up_scalar(index.into(), take)) {
                scalars.push(Hole { word, source: index, shift: 0 });
                continue;
            }
            let distance = second.wrapping_sub(*first);
            let shift = (2 * ADDRESS_PERIOD).ilog2().checked_sub(distance.trailing_zeros())?;
            let slot = usize::try_from(distance >> distance.trailing_zeros() >> 1).ok()?;
            *first = first.wrapping_sub(made_up_address(slot, *rooms.get(slot)?, 0) << 1 >> shift);
            if (*first as i64).unsigned_abs() >> (SPACING - shift) != 0 {
                return None;
            }
            addresses.push(Hole { word, source: slot as u16, shift: shift as u8 });
        }
        Some(Self { call, words: words.into(), addresses: addresses.into(), scalars: scalars.into() })
    }
}

impl Recording {
    /// Queues the calls, in order with other uses of the buffers.
    ///
    /// # Safety
    /// The recording's context must be current and be the stream's. Each slot's buffer must be in that too, with the phase
    /// and the bytes of its [`Room`], and keep the promises listed on [`Job`].
    /// There must be as many scalars as were free.
    pub unsafe fn replay(&self, stream: &Arc<CudaStream>, buffers: &[Memory<'_>], scalars: &[u64]) -> Result<()> {
        let start = |memory| Address::of(memory).map_or(0, |address| address.pointer);
        let starts: SmallVec<[_; 48]> = buffers.iter().map(start).collect();
        // SAFETY: the buffers are ready by then, and the caller vouches for the rest.
        let replay = || unsafe { self.replay_ready(stream, &starts, scalars) };
        let are_ready = buffers.iter().all(|memory| Address::if_ready(memory, stream).is_some());
        if are_ready { replay() } else { Turn::on(stream).in_order(buffers, replay) }
    }

    /// # Safety
    /// As for `replay`, with the first byte of each slot's buffer, which must be ready on the stream.
    #[inline(always)]
    pub unsafe fn replay_ready(&self, stream: &CudaStream, starts: &[u64], scalars: &[u64]) -> Result<()> {
        let mut arguments = Arguments::new();
        for recorded in &self.0 {
            let words = arguments.fill(&recorded.words);
            // SAFETY: a hole is one of the words, and names a slot or a free scalar, of which the caller gives each. The
            // words are then those that the loop would have laid out for them, and the context is current.
            unsafe {
                for &Hole { word, source, shift } in &recorded.addresses {
                    let word = words.get_unchecked_mut(usize::from(word));
                    *word = word.wrapping_add(starts.get_unchecked(usize::from(source)) << 1 >> shift);
                }
                for &Hole { word, source, .. } in &recorded.scalars {
                    *words.get_unchecked_mut(usize::from(word)) = *scalars.get_unchecked(usize::from(source));
                }
                recorded.call.make(stream, arguments.as_pointer())?;
            }
        }
        Ok(())
    }
}

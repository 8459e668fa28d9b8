//! Looking up the rows of an indexed track.

use super::transfer::Operand;
use crate::backend::Job;
use crate::backend::cpu::memory::address;
use crate::error::Result;
use crate::plan::{Groups, Indexed, Plan};
use rustc_hash::FxHashMap;

/// The indices of one track.
pub(super) struct Indices<'a> {
    pub rows: Indexed,
    pub operand: Operand<'a>,
    /// For an output whose indices repeat: the address of the last index that names each row. The others write
    /// nothing, so threads cannot meet.
    last: Option<FxHashMap<u64, usize>>,
}

impl<'a> Indices<'a> {
    /// # Safety
    /// The job must keep its promises for as long as the result is used, which must be only for its tracks' addresses.
    pub unsafe fn all(job: &Job<'a>, groups: &'a Groups) -> Result<Vec<Self>> {
        let indexed = groups.maps.iter().enumerate().filter_map(|(track, map)| Some((track, map.indexed?)));
        let new = |(track, rows @ Indexed { by, .. })| {
            let (base, map) = (address(&job.memory[by])?, &groups.maps[by]);
            let this =
                Self { rows, operand: Operand { track: &job.plan.tracks[by], map, base, indices: None }, last: None };
            let is_output = track >= job.plan.inputs().len();
            Ok(Self { last: is_output.then(|| this.last_of_repeated(job.plan)).flatten(), ..this })
        };
        indexed.map(new).collect()
    }

    fn last_of_repeated(&self, plan: &Plan) -> Option<FxHashMap<u64, usize>> {
        let Operand { track, map, .. } = self.operand;
        let axes = (plan.shape.iter().zip(&map.blocks).zip(&track.strides))
            .filter(|&(_, &stride)| stride != 0)
            .map(|((len, &block), &stride)| (len.div_ceil(block), stride));
        let (mut last, mut repeats) = (FxHashMap::default(), false);
        for number in 0..axes.clone().map(|(len, _)| len).product() {
            let step = |(at, rest): (usize, usize), (len, stride): (usize, isize)| {
                (at.wrapping_add_signed((rest % len) as isize * stride), rest / len)
            };
            let (at, _) = axes.clone().fold((track.offset, number), step);
            if let Some(row) = self.row(at) {
                let known = last.entry(row).or_insert(at);
                repeats |= *known != at;
                *known = at.max(*known);
            }
        }
        repeats.then_some(last)
    }

    fn row(&self, at: usize) -> Option<u64> {
        let base = self.operand.base;
        // SAFETY: `all` was promised that the address is one of the track's, in aligned memory that holds those.
        let index = unsafe {
            match self.operand.track.bits {
                8 => base.add(at).read().into(),
                16 => base.cast::<u16>().add(at).read().into(),
                32 => base.cast::<u32>().add(at).read().into(),
                _ => base.cast::<u64>().add(at).read(),
            }
        };
        (index < self.rows.limit).then_some(index)
    }

    /// What the index at this address adds to an element's, or `None` if the element is to be passed over.
    pub fn distance(&self, at: usize) -> Option<isize> {
        let row = self.row(at).filter(|row| self.last.as_ref().is_none_or(|last| last[row] == at))?;
        Some(row as isize * self.rows.stride)
    }
}

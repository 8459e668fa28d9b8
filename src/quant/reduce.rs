//! Launches the passes that find peaks and scales.

use super::quantized::{check_destination, check_single};
use crate::backend::quant::{Cell, Grouping, Job, Recipe, SCALES, Swizzle, Track};
use crate::error::{Error, Result};
use crate::layout::{Dims, Layout, Order};
use crate::tensor::{Device, Pass, Raw};
use smallvec::SmallVec;

/// What a pass reads and writes besides its expression's tensors. `backend::quant::Rule` says what each rule uses.
#[derive(Clone, Copy, Default)]
pub(super) struct Operands<'a> {
    pub elements: Option<&'a Raw<'a>>,
    /// In the shape that the scheme gives them.
    pub scales: Option<&'a Raw<'a>>,
    /// The elements again, through a view of the same shape.
    pub transposed: Option<&'a Raw<'a>>,
    pub given: Option<&'a Raw<'a>>,
    pub result: Option<&'a Raw<'a>>,
    /// As `Grouping::new` takes them.
    pub axes: &'a [(usize, usize)],
    pub is_swizzled: bool,
}

impl Operands<'_> {
    /// All that can be wrong, other than types, so that a caller can find it out before it writes anything.
    pub fn check(&self, pass: &Pass<'_>, device: &Device) -> Result<()> {
        let outputs = || [self.elements, self.scales, self.transposed].into_iter().flatten();
        let cells = || [self.given, self.result].into_iter().flatten();
        pass.inputs.iter().chain(outputs()).chain(cells()).try_for_each(|raw| device.check_same(&raw.device))?;
        outputs().try_for_each(|output| output.layout.check_writable())?;
        cells().try_for_each(|cell| check_single("use a peak or a multiplier of", cell))?;
        let refusal = |reason| Err(Error::Storage { action: "quantise into these tensors", reason });
        if let Some(elements) = self.elements {
            check_destination(&pass.shape, elements.layout.shape())?;
            if elements.bits != elements.dtype.packed_bits() {
                return refusal("their 4-bit elements are not packed two to a byte");
            }
        }
        match self.scales {
            Some(scales) if self.is_swizzled && !scales.layout.is_in(Order::RowMajor)? => {
                refusal("swizzled scales must be contiguous")
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// The operands must be those of the recipe, with its types. Those that it writes must be writable, and nothing
    /// else may use them.
    pub unsafe fn launch(&self, pass: &Pass<'_>, recipe: Recipe, device: &Device) -> Result<()> {
        fn track(layout: &Layout, bits: u32) -> Track<'_> {
            Track { bits, offset: layout.offset(), strides: layout.strides() }
        }
        fn cell<'a>(raw: &'a Raw<'_>) -> Cell<'a> {
            Cell { memory: raw.memory(), index: raw.layout.offset() }
        }

        let quantizer = device.backend.quantizer()?;
        self.check(pass, device)?;
        let swizzled = self.swizzle(&pass.shape)?;
        let operands = [self.elements, self.scales, self.transposed].into_iter().chain(pass.inputs.iter().map(Some));
        let mut tracks: SmallVec<[Track<'_>; 6]> =
            operands.clone().map(|raw| raw.map_or(Track::default(), |raw| track(&raw.layout, raw.bits))).collect();
        tracks.extend(pass.positions.iter().map(|layout| track(layout, 0)));
        let mut memory: SmallVec<[_; 6]> = operands.map(|raw| raw.map(Raw::memory)).collect();
        memory.resize(tracks.len(), None);

        if let Some((_, rows)) = &swizzled {
            tracks[SCALES] = track(rows, 8);
        }
        let grouping = Grouping::new(&pass.shape, &tracks, self.axes, swizzled.as_ref().map(|&(swizzle, _)| swizzle));
        log::trace!("{} on {device}: {recipe:?}, {grouping:?}", pass.kernel);
        let (given, result) = (self.given.map(cell), self.result.map(cell));
        let job = Job {
            kernel: pass.kernel,
            scalars: pass.scalars,
            recipe,
            grouping: &grouping,
            memory: &memory,
            given,
            result,
        };
        // SAFETY: each layout lies within its memory, which is on this device. No output overlaps itself, and the
        // caller vouches for the rest.
        unsafe { quantizer.launch(&job) }
    }

    /// With the layout that numbers the rows of the scales' matrix.
    fn swizzle(&self, shape: &[usize]) -> Result<Option<(Swizzle, Layout)>> {
        let (Some(scales), &[(axis, group)], true) = (self.scales, self.axes, self.is_swizzled) else {
            return Ok(None);
        };
        let mut rows = Dims::from_slice(shape);
        rows[axis] = 1;
        let rows = Layout::row_major(&rows)?;
        let bytes = scales.layout.len();
        let swizzle = Swizzle {
            start: scales.layout.span().start,
            bytes,
            tiles_across: scales.layout.shape()[1],
            is_padded: bytes != rows.len() * shape[axis].div_ceil(group),
        };
        Ok(Some((swizzle, rows.broadcast(shape)?)))
    }
}

//! What a launch can be given, and the check of that against what it was bound for.

use crate::backend::{Memory, Place};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Dim, Dims, Layout, TensorSpec};
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Raw, Storage, TensorView, TensorViewMut};
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {
    super::{Found, Usual},
    cudarc::driver::CudaStream,
};

/// What a [`Launch`](crate::Launch) reads: any tensor, or a cudarc buffer or view, whose length then gives its shape.
pub trait Source: Lend {}

/// What a [`Launch`](crate::Launch) writes: a mutable view, a tensor that shares its buffer with no other, or a cudarc
/// buffer or mutable view, whose length then gives its shape.
pub trait Destination: LendMut {}

pub trait Lend {
    fn lend<'a>(&'a self, device: &'a Device) -> Result<Loan<'a>>;

    /// `None` unless it is as usual, and ready on the stream.
    #[cfg(feature = "cuda")]
    fn find(&self, usual: &Usual, stream: &Arc<CudaStream>) -> Found;
}

pub trait LendMut {
    /// Nothing else may use what the loan reaches.
    fn lend_mut<'a>(&'a mut self, device: &'a Device) -> Result<Loan<'a>>;

    /// [`Lend::find`] for elements that nothing else may use.
    #[cfg(feature = "cuda")]
    fn find_mut(&mut self, usual: &Usual, stream: &Arc<CudaStream>) -> Found;
}

/// Elements on the device that they were asked for on.
pub struct Loan<'a>(pub(crate) Lent<'a>);

pub(crate) enum Lent<'a> {
    Tensor(&'a Raw<'a>),
    /// Full of Rust values of this type.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only cudarc lends these"))]
    Buffer(Memory<'a>, DType),
}

#[inline]
fn lend<'a>(raw: &'a Raw<'a>, device: &Device) -> Result<Loan<'a>> {
    if !Arc::ptr_eq(&raw.device.backend, &device.backend) {
        device.check_same(&raw.device)?;
    }
    Ok(Loan(Lent::Tensor(raw)))
}

macro_rules! sources {
    ($($tensor:ident),*) => {$(
        impl<T: Kind> Source for $tensor<'_, T> {}

        impl<T: Kind> Lend for $tensor<'_, T> {
            fn lend<'a>(&'a self, device: &'a Device) -> Result<Loan<'a>> {
                lend(&self.raw, device)
            }

            #[cfg(feature = "cuda")]
            fn find(&self, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
                usual.tensor(&self.raw, stream)
            }
        }
    )*};
}
sources!(TensorView, TensorViewMut);

impl<T: Kind> Destination for TensorViewMut<'_, T> {}

impl<T: Kind> LendMut for TensorViewMut<'_, T> {
    fn lend_mut<'a>(&'a mut self, device: &'a Device) -> Result<Loan<'a>> {
        lend(&self.raw, device)
    }

    #[cfg(feature = "cuda")]
    fn find_mut(&mut self, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
        usual.tensor(&self.raw, stream)
    }
}

impl<T: Kind> Destination for TensorView<'_, T> {}

impl<T: Kind> LendMut for TensorView<'_, T> {
    fn lend_mut<'a>(&'a mut self, device: &'a Device) -> Result<Loan<'a>> {
        let sole = if let Storage::Owned(buffer) = &mut self.raw.storage { Arc::get_mut(buffer) } else { None };
        match sole {
            Some(buffer) => buffer.claim_for_writing()?,
            // It knows why not.
            None => drop(self.view_mut()?),
        }
        lend(&self.raw, device)
    }

    #[cfg(feature = "cuda")]
    fn find_mut(&mut self, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
        let Storage::Owned(buffer) = &mut self.raw.storage else { return None };
        Arc::get_mut(buffer)?.claim_for_writing().ok()?;
        usual.tensor(&self.raw, stream)
    }
}

/// One operand's spec, in the form that is quickest to check.
pub(super) struct Expected {
    pub spec: TensorSpec,
    name: String,
    /// From the fastest to the slowest.
    axes: Box<[Axis]>,
    /// Where its part of a run's key starts: its phase, and then the length of each axis that has a range.
    pub key: usize,
}

struct Axis {
    number: usize,
    dim: Dim,
    /// `None` if the tensor is dense at every size.
    stride: Option<isize>,
    /// Where a run's key has its length, if that has a range.
    key: Option<usize>,
}

impl Expected {
    /// Takes its places from `key_len` on.
    pub fn new(name: String, spec: &TensorSpec, key_len: &mut usize) -> Self {
        let mut next_place = || std::mem::replace(key_len, *key_len + 1);
        let key = next_place();
        let axis = |&number: &usize| {
            let (dim, stride) = (spec.dims()[number], spec.has_fixed_strides().then(|| spec.strides()[number]));
            Axis { number, dim, stride, key: (dim.min() < dim.max()).then(&mut next_place) }
        };
        Self { axes: spec.axis_order().iter().rev().map(axis).collect(), spec: spec.clone(), name, key }
    }

    /// Checks an operand, writes its part of the key, and gives the memory from its lowest address to its highest.
    #[inline(always)]
    pub fn admit<'a>(&self, Loan(lent): Loan<'a>, key: &mut [usize]) -> Result<Memory<'a>> {
        let raw = match lent {
            Lent::Tensor(raw) => raw,
            Lent::Buffer(memory, dtype) => return self.admit_buffer(memory, dtype, key),
        };
        let (shape, strides, bits) = (raw.layout.shape(), raw.layout.strides(), raw.bits);
        if (raw.dtype, bits, shape.len()) != (self.spec.dtype(), self.spec.stored_bits(), self.axes.len()) {
            return Err(self.refusal(raw));
        }
        // The product of the faster axes' lengths, and how far the elements reach below and above the first.
        let (mut len_so_far, mut below, mut above, mut steps_alike) = (1usize, 0isize, 0isize, true);
        for axis in &self.axes {
            let (len, stride) = (shape[axis.number], strides[axis.number]);
            if !axis.dim.allows(len) {
                return Err(self.refusal(raw));
            }
            if let Some(place) = axis.key {
                key[place] = len;
            }
            steps_alike &= len == 1 || stride == axis.stride.unwrap_or(len_so_far as isize);
            // Only the strides of a tensor without elements can make these wrap.
            let reach = stride.wrapping_mul(len as isize - 1);
            (below, above) = (below.wrapping_add(reach.min(0)), above.wrapping_add(reach.max(0)));
            len_so_far *= len;
        }
        if len_so_far == 0 {
            key[self.key] = 0;
            return Ok(Memory { bytes: 0, ..raw.memory() });
        }
        if !steps_alike {
            return Err(self.refusal(raw));
        }
        let [lowest, highest] = [below, above].map(|reach| raw.layout.offset().wrapping_add_signed(reach));
        let memory;
        (memory, key[self.key]) = narrowed(raw.memory(), [lowest, highest + 1].map(|at| at * (bits as usize / 4)));
        Ok(memory)
    }

    /// The buffer's length decides that of the one axis that has a range.
    #[inline]
    fn admit_buffer<'a>(&self, memory: Memory<'a>, dtype: DType, key: &mut [usize]) -> Result<Memory<'a>> {
        let (mut fixed_len, mut ranges, mut is_dense) = (1, (0, None), true);
        for axis in &self.axes {
            is_dense &= axis.stride.is_none();
            match axis.key {
                Some(place) => ranges = (ranges.0 + 1, Some((place, axis.dim))),
                None => fixed_len *= axis.dim.max(),
            }
        }
        let len = memory.bytes / dtype.size();
        let (place, dim) = ranges.1.unwrap_or((self.key, 1.into()));
        let count = len.checked_div(fixed_len).unwrap_or(dim.min());
        let is_alike = (dtype, 8 * dtype.size() as u32) == (self.spec.dtype(), self.spec.stored_bits());
        if !(is_alike && is_dense && ranges.0 <= 1 && dim.allows(count) && count * fixed_len == len) {
            return Err(self.buffer_refusal(dtype, len, is_alike, is_dense && ranges.0 <= 1));
        }
        key[place] = count;
        key[self.key] = if len == 0 { 0 } else { narrowed(memory, [0, 0]).1 };
        Ok(memory)
    }

    /// The shape that a key stands for.
    pub fn shape_in(&self, key: &[usize]) -> Dims<usize> {
        let mut shape = Dims::from_elem(0, self.axes.len());
        self.axes.iter().for_each(|axis| shape[axis.number] = axis.key.map_or(axis.dim.max(), |place| key[place]));
        shape
    }

    /// Writes its part of the key of an aligned operand of this shape.
    pub fn describe_in(&self, key: &mut [usize], shape: &[usize]) {
        key[self.key] = 0;
        self.axes.iter().filter_map(|axis| Some((axis.key?, axis.number))).for_each(|(at, axis)| key[at] = shape[axis]);
    }

    /// See [`narrowed`].
    pub fn phase_in(&self, key: &[usize]) -> usize {
        key[self.key]
    }

    /// The layout that a key stands for, in memory that starts `offset` elements before its lowest address.
    pub fn layout_in(&self, key: &[usize], offset: usize) -> Result<Layout> {
        let layout = self.spec.layout_at(&self.shape_in(key))?;
        Layout::strided(layout.shape(), layout.strides(), layout.offset() + offset, usize::MAX)
    }

    #[cold]
    fn refusal(&self, raw: &Raw<'_>) -> Error {
        let (shape, dims) = (raw.layout.shape(), self.spec.dims());
        let outside = shape.iter().zip(dims).position(|(&len, dim)| !dim.allows(len));
        self.error(match outside {
            _ if raw.dtype != self.spec.dtype() => format!("the type {}", raw.dtype),
            _ if raw.bits != self.spec.stored_bits() => format!("elements that take {} bits each", raw.bits),
            _ if shape.len() != dims.len() => format!("the shape {shape:?}, of rank {}", shape.len()),
            Some(axis) => format!("the shape {shape:?}, whose axis {axis} is not {}", dims[axis]),
            None => {
                let wanted = self.spec.layout_at(shape).map(|layout| layout.strides().to_vec()).unwrap_or_default();
                format!("the strides {:?} at the shape {shape:?}, not {wanted:?}", raw.layout.strides())
            }
        })
    }

    #[cold]
    fn buffer_refusal(&self, dtype: DType, len: usize, is_alike: bool, has_one_shape: bool) -> Error {
        self.error(match () {
            () if dtype != self.spec.dtype() => format!("the type {dtype}"),
            () if !is_alike => "elements that take 8 bits each".into(),
            () if !has_one_shape => "only a length, which gives no shape or strides; view it as a tensor".into(),
            () => format!("{len} elements"),
        })
    }

    fn error(&self, found: String) -> Error {
        Error::NotAsBound { operand: self.name.clone(), found, bound: self.spec.to_string() }
    }
}

/// The part of some memory that holds a range of half bytes, and the range's *phase*: all that a plan or a recording must
/// know of where it starts, in half bytes. A buffer object has no parts, so there the phase is the start itself.
#[inline(always)]
fn narrowed(memory: Memory<'_>, [start, end]: [usize; 2]) -> (Memory<'_>, usize) {
    let (skipped, bytes) = (start / 2, end.div_ceil(2) - start / 2);
    match memory.place {
        Place::Host(first, owner) => {
            (Memory { place: Place::Host(first.wrapping_add(skipped), owner), bytes }, start % 2)
        }
        #[cfg(feature = "cuda")]
        Place::Cuda(mut address) => {
            address.pointer += skipped as u64;
            let phase = 2 * (address.pointer as usize % crate::backend::cuda::ADDRESS_PERIOD) + start % 2;
            (Memory { place: Place::Cuda(address), bytes }, phase)
        }
        Place::Object(_) => (memory, start),
    }
}

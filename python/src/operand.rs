//! Python's arrays as views, for the length of one call.

use crate::capsule::{self, Taken};
use crate::error::{OrRaise, name_of, not_given, of_description};
use crate::exchange::Described;
use crate::kind::{Autograd, Framework, Kind, Protocol};
use crate::process::Queue;
use crate::strided::Strided;
use castiron::dlpack::{self, Description, PADDED};
use castiron::{DType, Device, Dyn, DynTensor, Expr, Result, TensorView, TensorViewMut};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

pub type Input = Operand<TensorView<'static, Dyn>>;
pub type Output = Operand<TensorViewMut<'static, Dyn>>;

/// A framework's array.
pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    pub framework: &'static Framework,
    /// If it is the bytes of a `castiron.Array`: what they hold.
    pub held: Option<(DType, Vec<usize>)>,
}

impl<'py> Array<'py> {
    pub fn of(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::of_kind(object.clone(), Kind::of(object)?)
    }

    #[inline]
    pub fn of_kind(object: Bound<'py, PyAny>, kind: Kind) -> PyResult<Self> {
        match kind {
            Kind::Array(framework) => Ok(Self { object, framework, held: None }),
            Kind::Bytes => Self::of_bytes(&object),
            _ => Err(PyTypeError::new_err(format!("expected an array, not a {}", name_of(&object)))),
        }
    }

    fn of_bytes(array: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, part) = (array.py(), |name| array.getattr(name));
        let dtype = part(intern!(py, "dtype"))?.extract::<&str>()?.parse().or_raise()?;
        let (shape, bytes) = (part(intern!(py, "shape"))?, part(intern!(py, "bytes"))?);
        let lens = shape.extract().map_err(|_| PyValueError::new_err(format!("{shape} is not a shape")))?;
        match Kind::of(&bytes)? {
            Kind::Array(framework) => Ok(Self { object: bytes, framework, held: Some((dtype, lens)) }),
            _ => Err(PyTypeError::new_err(format!("expected an array of bytes, not a {}", name_of(&bytes)))),
        }
    }

    /// Tells autograd that the elements have changed.
    pub fn note_write(&self) -> PyResult<()> {
        let Some(Autograd(_, increment_versions)) = &self.framework.autograd else { return Ok(()) };
        increment_versions.call1(self.object.py(), ((&self.object,),)).map(drop)
    }
}

pub trait View: Sized {
    const IS_WRITTEN: bool;

    /// # Safety
    /// As for `dlpack::borrow_mut`.
    unsafe fn borrow(description: &Description, flags: u64, device: &'static Device) -> Result<Self>;
    fn bytes_as(self, dtype: DType, shape: &[usize]) -> Result<Self>;
    fn layout(&self) -> (DType, &[usize], &[isize]);
}

macro_rules! views {
    ($($view:ident: $borrow:ident, $is_written:literal;)*) => {$(
        impl View for $view<'static, Dyn> {
            const IS_WRITTEN: bool = $is_written;

            unsafe fn borrow(description: &Description, flags: u64, device: &'static Device) -> Result<Self> {
                // SAFETY: passed on to the caller.
                unsafe { dlpack::$borrow(description, flags, device) }
            }

            fn bytes_as(self, dtype: DType, shape: &[usize]) -> Result<Self> {
                self.typed::<u8>()?.view_as(dtype, shape)
            }

            fn layout(&self) -> (DType, &[usize], &[isize]) {
                (self.dtype(), self.shape(), self.strides())
            }
        }
    )*};
}

views! {
    TensorView: borrow, false;
    TensorViewMut: borrow_mut, true;
}

/// The view must not outlive this, which keeps its memory.
pub struct Operand<V> {
    pub view: V,
    /// Of the first element.
    pub address: usize,
    /// The room that an element takes.
    pub bits: usize,
    /// The view is of a copy, which lies elsewhere.
    pub is_copy: bool,
    owner: (Py<PyAny>, Option<DynTensor>),
}

/// The arrays of one call. The first that is read chooses the queue.
#[derive(Default)]
pub struct Reader {
    leader: Option<(&'static Framework, &'static Queue)>,
}

impl Reader {
    /// Lets an array lead whose stream is known, since a capsule can be asked for on any.
    pub fn led_by<'a, 'py: 'a>(mut arrays: impl Iterator<Item = &'a Array<'py>>) -> PyResult<Self> {
        let (mut reader, is_capsule) =
            (Self::default(), |array: &Array<'_>| matches!(array.framework.protocol, Protocol::Capsule));
        if arrays.next().is_some_and(is_capsule)
            && let Some(leader) = arrays.find(|array| !is_capsule(array))
        {
            let _: Input = reader.read(leader)?;
        }
        Ok(reader)
    }

    /// Once an array has been read.
    pub fn queue_found(&self) -> &'static Queue {
        self.leader.expect("an array has been read").1
    }

    #[inline]
    pub fn read<V: View>(&mut self, array: &Array<'_>) -> PyResult<Operand<V>> {
        match &array.framework.autograd {
            Some(autograd) => {
                let operand = self.view(array, with_plain_values::<V>(&array.object, autograd)?)?;
                check_not_freed(array, &operand).map(|()| operand)
            }
            None => self.view(array, array.object.clone()),
        }
    }

    /// For a destination that is also an input, whose view is of its own memory and so has passed every other check.
    #[inline]
    pub fn read_again(&mut self, array: &Array<'_>) -> PyResult<Output> {
        self.view(array, array.object.clone())
    }

    /// For what an allocator gave.
    #[inline]
    pub fn read_new(&mut self, array: &Array<'_>) -> PyResult<Output> {
        if array.held.as_ref().is_some_and(|(dtype, shape)| dtype.bits() == 4 && shape.iter().all(|len| len % 2 == 1)) {
            self.clear_last_byte(array)?;
        }
        self.view(array, array.object.clone())
    }

    /// Its high half is no element's, and would otherwise be whatever the memory held.
    #[cold]
    fn clear_last_byte(&mut self, array: &Array<'_>) -> PyResult<()> {
        let mut bytes: Output = self.read(&Array { object: array.object.clone(), held: None, ..*array })?;
        let last = bytes.view.len().saturating_sub(1);
        let mut last = bytes.view.view_mut().slice(0, last..).or_raise()?;
        self.queue_found().detach(array.object.py(), || Expr::scalar(0u8).into_dyn().eval_into(&mut last)).or_raise()
    }

    /// `object` has the array's values.
    fn view<V: View>(&mut self, array: &Array<'_>, mut object: Bound<'_, PyAny>) -> PyResult<Operand<V>> {
        let (py, framework) = (array.object.py(), array.framework);
        let (strided, taken);
        let (description, flags, queue) = match framework.protocol {
            // SAFETY: the table is that of the array's type, and the tensor that it may give is ours.
            Protocol::Exchange(exchange) => match unsafe { exchange.describe(&object) } {
                Ok(Described::Borrowed(description)) => {
                    taken = None;
                    (description, 0, self.queue(py, framework, description.gpu().map_err(of_description)?)?)
                }
                // SAFETY: the producer has given the tensor up, and it is ready on that producer's stream.
                Ok(Described::Managed(managed)) => unsafe {
                    let gpu = managed.as_ref().tensor.gpu().map_err(of_description);
                    let queue = gpu.and_then(|gpu| self.queue(py, framework, gpu));
                    let found = queue.and_then(|queue| Ok((Taken::new(managed, queue)?, queue)));
                    let (Taken { tensor, description, flags }, queue) =
                        found.inspect_err(|_| capsule::delete(managed))?;
                    taken = Some(tensor);
                    (description, flags, queue)
                },
                Err(cause) => return Err(not_given(&object, cause)),
            },
            Protocol::NumPy | Protocol::CuPy => {
                (strided, taken) = (aligned::<V>(&mut object, framework.protocol)?, None);
                let description = strided.description();
                (description, strided.flags, self.queue(py, framework, description.gpu().map_err(of_description)?)?)
            }
            Protocol::Capsule => {
                let queue = self.queue(py, framework, capsule::place_of(&object)?)?;
                let Taken { tensor, description, flags } = Taken::from(&object, framework, queue)?;
                taken = Some(tensor);
                (description, flags, queue)
            }
        };
        // SAFETY: the operand keeps the array, whose framework reuses its memory only after the work on its stream.
        // `overlap` keeps a call's destinations apart from its other operands, and other threads are the caller's.
        let mut view = unsafe { V::borrow(&description, flags, &queue.device) }.map_err(of_description)?;
        let mut is_padded = flags & PADDED != 0;
        if let Some((dtype, shape)) = &array.held {
            (view, is_padded) = (view.bytes_as(*dtype, shape).or_raise()?, false);
        }
        let bits = crate::packed_bits(view.layout().0).max(if is_padded { 8 } else { 0 });
        let address = description.data.addr().wrapping_add(description.byte_offset as usize);
        Ok(Operand { view, address, bits, is_copy: false, owner: (object.unbind(), taken) })
    }

    fn queue(&mut self, py: Python<'_>, framework: &'static Framework, gpu: Option<usize>) -> PyResult<&'static Queue> {
        let own = || Queue::of(py, gpu, |gpu| framework.stream(py, gpu));
        let Some((leader, queue)) = self.leader else { return Ok(self.leader.insert((framework, own()?)).1) };
        if gpu != queue.gpu {
            let found = gpu.map_or("cpu".into(), |gpu| format!("cuda:{gpu}"));
            return Err(PyValueError::new_err(format!(
                "the arrays are on {} and on {found}; move them to one",
                queue.device
            )));
        }
        let is_ordered =
            gpu.is_none() || std::ptr::eq(leader, framework) || matches!(framework.protocol, Protocol::Capsule);
        if is_ordered || std::ptr::eq(own()?, queue) {
            return Ok(queue);
        }
        Err(PyValueError::new_err("the arrays are of frameworks whose current streams differ; give them the same one"))
    }
}

/// A tensor of PyTorch's that is no more than its memory.
fn with_plain_values<'py, V: View>(
    tensor: &Bound<'py, PyAny>,
    Autograd(is_on, _): &Autograd,
) -> PyResult<Bound<'py, PyAny>> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? && is_on.bind(py).call0()?.is_truthy()? {
        return Err(PyRuntimeError::new_err(NO_GRADIENTS));
    }
    match tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        false => Ok(tensor.clone()),
        true if V::IS_WRITTEN => Err(PyValueError::new_err("cannot write to a tensor that is a negated view")),
        true => tensor.call_method0("resolve_neg"),
    }
}

/// Sharded training frees a tensor's storage and keeps its shape. PyTorch then gives its offset from null as its address.
#[inline]
fn check_not_freed(array: &Array<'_>, operand: &Operand<impl View>) -> PyResult<()> {
    const BEYOND_ANY_OFFSET: u64 = 1 << 40;
    if operand.address as u64 >= BEYOND_ANY_OFFSET || operand.view.layout().1.contains(&0) {
        return Ok(());
    }
    let offset = array.object.call_method0(intern!(array.object.py(), "storage_offset"))?.extract::<usize>()?;
    let size = if array.held.is_some() { 1 } else { operand.bits.div_ceil(8) };
    match offset * size == operand.address {
        true => Err(PyTypeError::new_err("cannot use this tensor: its memory has been freed")),
        false => Ok(()),
    }
}

pub const NO_GRADIENTS: &str = "a tensor requires a gradient, which castiron does not compute; pass `tensor.detach()`, \
    or call it under `torch.no_grad()` or from the `forward` of a `torch.autograd.Function`";

/// Replaces an input by a copy if its elements are misaligned or in the other byte order.
fn aligned<V: View>(array: &mut Bound<'_, PyAny>, protocol: Protocol) -> PyResult<Strided> {
    let read = if matches!(protocol, Protocol::NumPy) { Strided::of_numpy } else { Strided::of_cupy };
    let mut found = read(array)?;
    if found.is_none() && !V::IS_WRITTEN {
        *array = array.call_method1("astype", (array.getattr("dtype")?.call_method1("newbyteorder", ("=",))?,))?;
        found = read(array)?;
    }
    found.ok_or_else(|| PyValueError::new_err("cannot write to an array that is misaligned or in the other byte order"))
}

impl Input {
    /// Whether it views this very object, and no copy of it.
    pub fn is_of(&self, array: &Array<'_>) -> bool {
        array.object.is(&self.owner.0)
    }

    /// Moves the elements to memory of castiron's own.
    pub fn copy(&mut self, py: Python<'_>, queue: &Queue) -> PyResult<()> {
        self.view = queue.detach(py, || self.view.lazy().eval()).or_raise()?;
        (self.bits, self.is_copy) = (crate::packed_bits(self.view.dtype()), true);
        Ok(())
    }
}

//! Stored programs, and their prepared launches.

use crate::operand::{self, Operand, array, check_apart, required};
use crate::status::{Failure, Result, Status, guarded, invalid};
use castiron::cudarc::driver::sys::CUstream;
use castiron::dlpack::Description;
use castiron::traits::{Destination, Source};
use castiron::{Device, Number, TensorSpec};
use smallvec::SmallVec;
use std::{ffi::c_char, fmt, ptr};

/// Kernels use programmatic dependent launch, on sm_90 and later. The results are the same.
pub const CASTIRON_BIND_DEPENDENT_LAUNCH: u32 = 1;
/// Lets the program's custom operations run. They are CUDA code that nothing checks.
pub const CASTIRON_BIND_TRUST_DEVICE_CODE: u32 = 2;

/// A computation, apart from any data or device. Threads may share one.
pub struct Program(castiron::Program);

/// A program that is compiled for its operands, with its own workspace. One thread may use it at a time.
pub struct Launch {
    launch: castiron::Launch,
    /// The last stream that it ran on, if that is not the one that it was bound to.
    other_stream: Option<Device>,
    is_dependent: bool,
}

/// An operand of a launch, without its data.
#[repr(C)]
pub struct Spec {
    /// Its device, its type and its largest shape. With NULL strides it is row-major at every shape. Other strides hold
    /// at every shape.
    pub largest: Description,
    /// The least length of each axis, or NULL if the shape is fixed.
    pub min_shape: *const i64,
}

/// Names an operand without allocating.
#[derive(Clone, Copy)]
struct Numbered(&'static str, usize);

impl fmt::Display for Numbered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0, self.1)
    }
}

impl Spec {
    /// # Safety
    /// Its arrays must be null or have an entry for each axis.
    unsafe fn checked(&self, name: Numbered) -> Result<TensorSpec> {
        // SAFETY: passed on to the caller.
        let mut spec = unsafe { Operand::new(name, &self.largest) }.spec()?;
        let named = |error| Failure::from(error).about(name);
        if !self.largest.strides.is_null() {
            spec = spec.clone().with_strides(spec.strides()).map_err(named)?;
        }
        let rank = if self.min_shape.is_null() { 0 } else { self.largest.rank as usize };
        // SAFETY: `spec` has checked the rank, and the caller vouches for the arrays.
        let (least, most) =
            unsafe { (array("min_shape", self.min_shape, rank)?, array("shape", self.largest.shape, rank)?) };
        for (axis, (&min, &max)) in least.iter().zip(most).enumerate() {
            if !(0..=max).contains(&min) {
                return Err(invalid(format!("min_shape[{axis}] is {min}, which is not from 0 to {max}")).about(name));
            }
            // An axis of pairs has twice the elements.
            let len = spec.dims()[axis].max();
            spec = spec.with_dim(axis, min as usize * (len / max.max(1) as usize)..=len).map_err(named)?;
        }
        Ok(spec)
    }
}

/// Gives C a new object, or NULL if `make` fails.
///
/// # Safety
/// `handle` must be null or writable.
unsafe fn create<T>(name: &str, handle: *mut *mut T, make: impl FnOnce() -> Result<T>) -> Status {
    guarded(|| {
        if handle.is_null() {
            return Err(invalid(format!("{name} is NULL; pass the address of a pointer")));
        }
        // SAFETY: passed on to the caller.
        let write = |object| unsafe { handle.write(object) };
        write(ptr::null_mut());
        make().map(|object| write(Box::into_raw(Box::new(object))))
    })
}

/// # Safety
/// The pointer must be null, or from `create` and not used again.
unsafe fn destroy<T>(object: *mut T) {
    guarded(|| {
        // SAFETY: passed on to the caller.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object) }));
        Ok(())
    });
}

/// Reads and checks a stored program: `length` bytes of JSON, in UTF-8. On failure `*program` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_program_load(
    json: *const c_char,
    length: usize,
    program: *mut *mut Program,
) -> Status {
    let load = || {
        // SAFETY: the caller keeps the header's conditions.
        let bytes = unsafe { array("json", json.cast::<u8>(), length) }?;
        if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err(invalid("cannot load the program: it is in UTF-16; save it as UTF-8"));
        }
        // Editors add the first, and `sizeof` the second.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let bytes = bytes.strip_suffix(b"\0").unwrap_or(bytes);
        serde_json::from_slice(bytes).map(Program).map_err(|error| invalid(format!("cannot load the program: {error}")))
    };
    // SAFETY: the caller keeps the header's conditions.
    unsafe { create("program", program, load) }
}

/// Frees a program, or nothing for NULL. Its launches keep working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_program_free(program: *mut Program) {
    // SAFETY: the caller keeps the header's conditions.
    unsafe { destroy(program) }
}

/// Compiles a program for operands so described, and allocates the workspace that the largest need. The stream must
/// outlive the launch. `flags` is `CASTIRON_BIND_` constants, joined by `|`. On failure `*launch` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_program_bind(
    program: *const Program,
    inputs: *const Spec,
    input_count: usize,
    outputs: *const Spec,
    output_count: usize,
    flags: u32,
    stream: CUstream,
    launch: *mut *mut Launch,
) -> Status {
    // SAFETY: the caller keeps the header's conditions, and vouches for the device code by the flag.
    let bind = || unsafe {
        let [is_dependent, is_trusted] =
            operand::flags(flags, [CASTIRON_BIND_DEPENDENT_LAUNCH, CASTIRON_BIND_TRUST_DEVICE_CODE])?;
        let program = required("program", program)?.0.clone();
        let program = if is_trusted { program.trust_device_code() } else { program };
        let (inputs, outputs) = (array("inputs", inputs, input_count)?, array("outputs", outputs, output_count)?);
        let first = outputs.first().ok_or_else(|| invalid("there are no outputs, but every program has one"))?;
        let first = Operand::new("output 0", &first.largest);
        let specs = |role, specs: &[Spec]| {
            let check = |(index, spec): (usize, &Spec)| match Numbered(role, index) {
                name if Operand::new(name, &spec.largest).gpu()? == first.gpu()? => spec.checked(name),
                name => Err(invalid(format!("{name} is on another device than output 0"))),
            };
            specs.iter().enumerate().map(check).collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) = (specs("input", inputs)?, specs("output", outputs)?);
        let launch = program.bind(&with_choice(first.device(stream)?, is_dependent), &inputs, &outputs)?;
        Ok(Launch { launch, other_stream: None, is_dependent })
    };
    // SAFETY: the caller keeps the header's conditions.
    unsafe { create("launch", launch, bind) }
}

fn with_choice(device: Device, is_dependent: bool) -> Device {
    if is_dependent { device.with_dependent_launch() } else { device }
}

impl Launch {
    /// # Safety
    /// The stream must be alive while the device is used.
    unsafe fn device(&mut self, stream: CUstream) -> Result<Device> {
        let is_on_it = |device: &&Device| device.cuda_stream().is_none_or(|own| own.cu_stream() == stream);
        if let Some(device) = [self.launch.device()].into_iter().chain(&self.other_stream).find(is_on_it) {
            return Ok(device.clone());
        }
        let gpu = self.launch.device().cuda_stream().map_or(0, |own| own.context().ordinal());
        // SAFETY: it holds only handles, and is used again only by a call that is given the same stream.
        let device = unsafe { Device::from_raw_stream(gpu, stream) }?;
        if device != *self.launch.device() {
            return Err(invalid("the stream is of another context than the one that the launch was bound to"));
        }
        Ok(self.other_stream.insert(with_choice(device, self.is_dependent)).clone())
    }
}

/// # Safety
/// The pointer must be null, or to a launch that nothing else uses for `'a`.
unsafe fn exclusive<'a>(launch: *mut Launch) -> Result<&'a mut Launch> {
    // SAFETY: passed on to the caller.
    unsafe { launch.as_mut() }.ok_or_else(|| invalid("launch is NULL"))
}

/// Queues the program on any stream of the context that it was bound in. `inputs` and `outputs` are arrays of tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_launch_run(
    launch: *mut Launch,
    inputs: *const Description,
    input_count: usize,
    outputs: *const Description,
    output_count: usize,
    stream: CUstream,
) -> Status {
    // SAFETY: the caller keeps the header's conditions, and no view is used unless each output is apart from the rest.
    guarded(|| unsafe {
        let launch = exclusive(launch)?;
        let device = launch.device(stream)?;
        let (mut views, mut mutable_views) = (SmallVec::<[_; 24]>::new(), SmallVec::<[_; 8]>::new());
        for (index, tensor) in array("inputs", inputs, input_count)?.iter().enumerate() {
            views.push(Operand::new(Numbered("input", index), tensor).view(&device)?);
        }
        for (index, tensor) in array("outputs", outputs, output_count)?.iter().enumerate() {
            mutable_views.push(Operand::new(Numbered("output", index), tensor).view_mut(&device)?);
        }
        let name =
            |index: usize| index.checked_sub(input_count).map_or(Numbered("input", index), |at| Numbered("output", at));
        check_apart(&views, &mutable_views, name)?;
        let sources: SmallVec<[_; 24]> = views.iter().map(|view| view as &dyn Source).collect();
        let mut destinations: SmallVec<[_; 8]> =
            mutable_views.iter_mut().map(|view| view as &mut dyn Destination).collect();
        Ok(launch.launch.run_on(&device, &sources, &mut destinations)?)
    })
}

/// # Safety
/// As for `exclusive`.
unsafe fn set_scalar(launch: *mut Launch, index: usize, value: Number) -> Status {
    // SAFETY: passed on to the caller.
    guarded(|| Ok(unsafe { exclusive(launch) }?.launch.set_scalar(index, value)?))
}

/// Changes a scalar for the runs that follow. `index` counts the program's "scalar" nodes. A float type takes its nearest
/// value, and an integer type must hold the number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_launch_set_double(launch: *mut Launch, index: usize, value: f64) -> Status {
    // SAFETY: the caller keeps the header's conditions.
    unsafe { set_scalar(launch, index, value.into()) }
}

/// `castiron_launch_set_double` for any signed integer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_launch_set_int64(launch: *mut Launch, index: usize, value: i64) -> Status {
    // SAFETY: the caller keeps the header's conditions.
    unsafe { set_scalar(launch, index, value.into()) }
}

/// `castiron_launch_set_double` for any unsigned integer, such as a seed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_launch_set_uint64(launch: *mut Launch, index: usize, value: u64) -> Status {
    // SAFETY: the caller keeps the header's conditions.
    unsafe { set_scalar(launch, index, value.into()) }
}

/// Frees a launch, or nothing for NULL. Work that is queued, and graphs that captured it, are not affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_launch_free(launch: *mut Launch) {
    // SAFETY: the caller keeps the header's conditions.
    unsafe { destroy(launch) }
}

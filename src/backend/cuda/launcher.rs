//! What a loop is given to get its kernel and launch it: on a stream, or into a list of calls for later.

use super::context::{Code, Context, Function, Wanted};
use super::driver::{self, During};
use super::list::as_listed;
use super::loops::Arguments;
use crate::error::Result;
use crate::program::Kernel;
use cudarc::driver::{CudaStream, sys};
use std::{cell::RefCell, ffi::c_void, fmt, hash::Hash, ops::Deref};

/// A kernel with its grid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    pub function: Function,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Call {
    /// # Safety
    /// The function's context must be current and be the stream's, and `argument` must be what the kernel needs.
    #[inline(always)]
    pub unsafe fn make(&self, stream: &CudaStream, mut argument: *mut c_void) -> Result<()> {
        let Self { function, blocks, threads, shared_bytes } = *self;
        let (handle, queue, arguments) = (function.handle.0, stream.cu_stream(), &raw mut argument);
        // SAFETY: passed on to the caller. A dependent kernel waits by itself for the work before it.
        let outcome = unsafe {
            match function.is_dependent {
                true => driver::launch_dependent(handle, [blocks, threads, shared_bytes], queue, arguments)?,
                false => {
                    let extra = std::ptr::null_mut();
                    sys::cuLaunchKernel(handle, blocks, 1, 1, threads, 1, 1, shared_bytes, queue, arguments, extra)
                }
            }
        };
        outcome.result().during("cuLaunchKernel", stream.context().ordinal())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Stream(&'a CudaStream),
    /// Each call is kept with its argument, and not made.
    List(&'a RefCell<Vec<(Call, Vec<u64>)>>),
}

/// Its context is current.
pub(crate) struct Launcher<'a> {
    pub(super) context: &'a Context,
    /// Whether the caller chose programmatic dependent launch.
    pub(super) is_dependent: bool,
    /// Whether its kernels are to serve many jobs at once. Their calls must then go into a list. See `run_all`.
    pub(super) is_listed: bool,
    pub(super) target: Target<'a>,
}

impl Deref for Launcher<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}

impl<'a> Launcher<'a> {
    pub(super) fn on(context: &'a Context, stream: &'a CudaStream, is_dependent: bool) -> Self {
        Self { context, is_dependent, is_listed: false, target: Target::Stream(stream) }
    }

    /// A variant of a kernel, built on first use. `form` describes the variant to people.
    pub fn compiled<V: Hash + Eq + Clone + Send + Sync + 'static>(
        &self,
        kernel: &Kernel,
        variant: &V,
        form: &dyn fmt::Display,
        code: impl FnOnce() -> Result<Code>,
    ) -> Result<Function> {
        let is_dependent = self.is_dependent && self.context.has_dependent_launch();
        if !self.is_listed {
            return self.context.wanted(Wanted { kernel, form, is_dependent }, variant, code);
        }
        let form = &format_args!("{form}, for a list of tensors");
        // In a tuple, the variant is another key.
        self.context.wanted(Wanted { kernel, form, is_dependent }, &(variant.clone(),), || {
            code().map(|code| if let Code::Source(source) = code { Code::Listed(as_listed(&source)) } else { code })
        })
    }

    /// # Safety
    /// The function must be this context's, and the arguments must be what its kernel needs.
    pub unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        arguments: &mut Arguments,
    ) -> Result<()> {
        let call = Call { function, blocks, threads, shared_bytes };
        match self.target {
            Target::Stream(stream) => {
                self.context.keep_if_capturing(function, stream)?;
                // SAFETY: the context is current and the stream's, and the caller vouches for the rest.
                unsafe { call.make(stream, arguments.as_pointer()) }
            }
            Target::List(calls) => {
                calls.borrow_mut().push((call, arguments.words().into()));
                Ok(())
            }
        }
    }
}

/// The source with a kernel that may start before the one ahead of it ends. It waits for that before it touches memory,
/// and only then lets the next one start, so that no more than one kernel is ever waiting.
pub(super) fn as_dependent(source: &str) -> String {
    const PROLOGUE: &str = r#"
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");"#;
    let entry = source.rfind(" castiron_kernel(").expect("the source ends with its entry point");
    let body = entry + source[entry..].find('{').expect("the entry point has a body") + 1;
    [&source[..body], PROLOGUE, &source[body..]].concat()
}

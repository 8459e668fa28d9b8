//! What the crate holds for each CUDA context: loaded kernels and staging memory.
//!
//! Only raw handles are kept, under the context's unique id, so nothing here keeps a context alive. When one is
//! destroyed the driver frees what the handles name, and its id never comes back. Its entry goes when the next
//! new context is met.

use super::current::{Current, check_earlier_calls};
use super::driver::{During, Handle, OLDEST_ARCH, Version, context_id, driver_version};
use super::{capture, deferred, launcher, nvrtc, pool, staging::Staging, unprepared};
use crate::backend::unpoisoned;
use crate::error::{Error, Result};
use crate::program::Kernel;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::any::Any;
use std::ffi::CString;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

/// Locked only to look an entry up.
static CONTEXTS: RwLock<Vec<Arc<Context>>> = RwLock::new(Vec::new());

pub(crate) struct Context {
    id: u64,
    is_primary: bool,
    /// The first wrapper that was seen. Unless the context is primary, it ends with that.
    wrapper: OnceLock<Weak<CudaContext>>,
    ordinal: usize,
    arch: u32,
    /// By the hash of their keys, so that a look-up need not build an owned key.
    slots: RwLock<FxHashMap<u64, Vec<Arc<Slot>>>>,
    modules: Mutex<Vec<Loaded>>,
    refuses_cubins: AtomicBool,
    forbids_compiling: AtomicBool,
    staging: OnceLock<Staging>,
}

/// A context that is current on this thread, until this is dropped.
pub(crate) struct Bound {
    context: Arc<Context>,
    _current: Current,
}

impl std::ops::Deref for Bound {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

struct Loaded {
    module: Module,
    /// The address of its fat binary, if it has one.
    image: Option<usize>,
    /// Whether a graph or a recording has one of its kernels. That may be launched at any time, so it is never unloaded.
    is_kept: bool,
}

struct Slot {
    kernel: Kernel,
    variant: Box<dyn Any + Send + Sync>,
    form: String,
    is_dependent: bool,
    function: OnceLock<Function>,
    /// Makes threads that want the same kernel wait for one compile. A failure leaves it to be tried again.
    building: Mutex<()>,
}

impl Slot {
    fn described(&self) -> Wanted<'_> {
        Wanted { kernel: &self.kernel, form: &self.form, is_dependent: self.is_dependent }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub kernel: &'a Kernel,
    /// Describes the variant to people.
    pub form: &'a dyn fmt::Display,
    pub is_dependent: bool,
}

/// Where a kernel's code comes from.
pub(crate) enum Code {
    /// Self-contained, with an `extern "C"` kernel named `castiron_kernel`.
    Source(String),
    /// The same, from `list::as_listed`.
    Listed(String),
    #[cfg_attr(not(feature = "nvcc"), allow(dead_code))]
    FatBinary { image: &'static [u8], entry: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Function {
    pub(super) handle: Handle<sys::CUfunc_st>,
    module: Module,
    /// Whether it waits by itself for the kernel before it. See `launcher::as_dependent`.
    pub(super) is_dependent: bool,
    /// Whether it takes a table of jobs.
    pub(super) is_listed: bool,
}

type Module = Handle<sys::CUmod_st>;

impl Context {
    /// Also reports any error that cudarc held back. The result must not outlive the borrow.
    pub fn bind(context: &Arc<CudaContext>) -> Result<Bound> {
        Self::find(context).inspect(|bound| _ = bound.wrapper.get_or_init(|| Arc::downgrade(context)))
    }

    fn find(context: &CudaContext) -> Result<Bound> {
        check_earlier_calls(context)?;
        let (_current, id) = (Current::enter(context)?, context_id(context)?);
        let find = |known: &[Arc<Self>]| known.iter().rfind(|known| known.id == id).cloned();
        if let Some(context) = find(&unpoisoned(CONTEXTS.read())) {
            return Ok(Bound { context, _current });
        }
        let new = Arc::new(Self::new(id, context)?);
        let mut contexts = unpoisoned(CONTEXTS.write());
        let context = find(&contexts).unwrap_or_else(|| {
            contexts.retain(|known| !known.has_ended_before(&new));
            contexts.push(new.clone());
            new
        });
        Ok(Bound { context, _current })
    }

    /// The driver cannot be asked about a context that is gone. But a GPU has one primary context at a time, and
    /// cudarc destroys any other with its wrapper.
    fn has_ended_before(&self, new: &Self) -> bool {
        match self.is_primary {
            true => new.is_primary && new.ordinal == self.ordinal,
            false => self.wrapper.get().is_some_and(|wrapper| wrapper.strong_count() == 0),
        }
    }

    fn new(id: u64, context: &CudaContext) -> Result<Self> {
        let ordinal = context.ordinal();
        let (major, minor) = context.compute_capability().during("cuDeviceGetAttribute", ordinal)?;
        let arch = (10 * major + minor) as u32;
        if arch < OLDEST_ARCH {
            let reason = format!("it is an sm_{arch}, and castiron needs sm_{OLDEST_ARCH} or later");
            return Err(Error::Unavailable {
                what: format!("cuda:{ordinal}"),
                reason,
                remedy: "use the CPU or a newer GPU".into(),
            });
        }
        Ok(Self {
            id,
            is_primary: context.is_primary(),
            wrapper: OnceLock::new(),
            ordinal,
            arch,
            slots: RwLock::default(),
            modules: Mutex::default(),
            refuses_cubins: AtomicBool::new(false),
            forbids_compiling: AtomicBool::new(false),
            staging: OnceLock::new(),
        })
    }

    /// Waits for the context's work, then frees all that is held for it and that no graph can use.
    pub fn release(context: &CudaContext) -> Result<()> {
        check_earlier_calls(context)?;
        let (_current, id, ordinal) = (Current::relaxed(context)?, context_id(context)?, context.ordinal());
        let synchronize = || result::ctx::synchronize().during("cuCtxSynchronize", ordinal);
        // This fails if any stream is capturing.
        synchronize()?;
        capture::sweep(|stream| **stream.context() == *context);
        let removed: Vec<_> = unpoisoned(CONTEXTS.write()).extract_if(.., |known| known.id == id).collect();
        // Other threads hold one only for the length of a call.
        while removed.iter().any(|this| Arc::strong_count(this) > 1) {
            std::thread::yield_now();
        }
        let freed = synchronize().and_then(|()| {
            deferred::drop_finished();
            // SAFETY: the context is current and idle, and no other thread can reach these entries.
            let freed = removed.iter().map(|this| unsafe { this.free() }).fold(Ok(()), Result::and);
            freed.and(pool::shrink(context).during("cuMemPoolTrimTo", ordinal))
        });
        let is_needed = |this: &Arc<Self>| freed.is_err() || !unpoisoned(this.modules.lock()).is_empty();
        unpoisoned(CONTEXTS.write()).extend(removed.into_iter().filter(is_needed));
        freed
    }

    /// # Safety
    /// The context must be current and idle, and no other thread may use this entry.
    unsafe fn free(&self) -> Result<()> {
        self.forbids_compiling.store(false, Ordering::Relaxed);
        let unused: Vec<_> = unpoisoned(self.modules.lock()).extract_if(.., |loaded| !loaded.is_kept).collect();
        let stays = |function: &Function| unused.iter().all(|loaded| loaded.module != function.module);
        unpoisoned(self.slots.write()).retain(|_, slots| {
            slots.retain(|slot| slot.function.get().is_some_and(stays));
            !slots.is_empty()
        });
        // SAFETY: no slot or graph leads to these modules, and all kernels and copies have finished.
        unsafe {
            let unload =
                |loaded: &Loaded| result::module::unload(loaded.module.0).during("cuModuleUnload", self.ordinal);
            unused.iter().map(unload).fold(self.staging.get().map_or(Ok(()), |staging| staging.free()), Result::and)
        }
    }

    pub fn forbid_compiling(context: &CudaContext, forbidden: bool) -> Result<()> {
        Self::find(context).map(|bound| bound.forbids_compiling.store(forbidden, Ordering::Relaxed))
    }

    /// The first call decides the size of a piece.
    pub(super) fn staging(&self, piece_bytes: usize) -> &Staging {
        self.staging.get_or_init(|| Staging::new(self.ordinal, piece_bytes))
    }

    /// The compute capability, such as 90.
    #[cfg(feature = "nvcc")]
    pub fn arch(&self) -> u32 {
        self.arch
    }

    /// Whether kernels can start early here, in a graph too.
    pub(super) fn has_dependent_launch(&self) -> bool {
        self.arch >= 90 && driver_version().is_ok_and(|version| version >= Version { major: 12, minor: 3 })
    }

    /// A kernel of a fat binary that stands in for others.
    #[cfg(feature = "nvcc")]
    pub fn function<V>(&self, kernel: &Kernel, variant: &V, code: impl FnOnce() -> Result<Code>) -> Result<Function>
    where
        V: Hash + Eq + Clone + Send + Sync + 'static,
    {
        self.wanted(Wanted { kernel, form: &"general form", is_dependent: false }, variant, code)
    }

    /// A variant of a kernel, built on first use. A warm call does not allocate.
    pub(super) fn wanted<V: Hash + Eq + Clone + Send + Sync + 'static>(
        &self,
        wanted: Wanted<'_>,
        variant: &V,
        code: impl FnOnce() -> Result<Code>,
    ) -> Result<Function> {
        let Wanted { kernel, form, is_dependent } = wanted;
        let hash = FxBuildHasher.hash_one((kernel, variant));
        let is_wanted = |slot: &&Arc<Slot>| {
            slot.is_dependent == is_dependent && slot.variant.downcast_ref() == Some(variant) && slot.kernel == *kernel
        };
        let ready = |slots: &Vec<Arc<Slot>>| slots.iter().find(is_wanted)?.function.get().copied();
        if let Some(function) = unpoisoned(self.slots.read()).get(&hash).and_then(ready) {
            return Ok(function);
        }
        if self.forbids_compiling.load(Ordering::Relaxed) {
            let slots = unpoisoned(self.slots.read());
            let loaded = slots.values().flatten().filter(|slot| slot.function.get().is_some());
            return Err(unprepared::refusal(wanted, loaded.map(|slot| slot.described())));
        }
        let slot = {
            let mut slots = unpoisoned(self.slots.write());
            let slots = slots.entry(hash).or_default();
            slots.iter().find(is_wanted).cloned().unwrap_or_else(|| {
                let (kernel, variant, form) = (kernel.clone(), Box::new(variant.clone()), form.to_string());
                let (function, building) = Default::default();
                slots.push(Arc::new(Slot { kernel, variant, form, is_dependent, function, building }));
                slots[slots.len() - 1].clone()
            })
        };
        let _building = unpoisoned(slot.building.lock());
        match slot.function.get() {
            Some(&function) => Ok(function),
            None => self.load(kernel, code()?, is_dependent).map(|function| *slot.function.get_or_init(|| function)),
        }
    }

    /// A kernel that was built ahead of time does not wait by itself, so it is never dependent.
    fn load(&self, kernel: &Kernel, code: Code, is_dependent: bool) -> Result<Function> {
        let is_listed = matches!(code, Code::Listed(_));
        let (module, entry, is_dependent) = match code {
            Code::Source(source) | Code::Listed(source) => {
                let source = if is_dependent { launcher::as_dependent(&source) } else { source };
                (self.compile(kernel, &source)?, "castiron_kernel".into(), is_dependent)
            }
            Code::FatBinary { image, entry } => (self.fat_binary(image)?, entry, false),
        };
        let entry = CString::new(entry).unwrap_or_default();
        // SAFETY: the module is loaded in this context.
        let handle = unsafe { result::module::get_function(module.0, entry) };
        Ok(Function {
            handle: Handle(handle.during("cuModuleGetFunction", self.ordinal)?),
            module,
            is_dependent,
            is_listed,
        })
    }

    fn compile(&self, kernel: &Kernel, source: &str) -> Result<Module> {
        let compiled = nvrtc::compile(kernel, source, self.arch, !self.refuses_cubins.load(Ordering::Relaxed))?;
        let no_binary = Err(DriverError(sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU));
        let has_cubin = !compiled.cubin.is_empty() && !self.refuses_cubins.load(Ordering::Relaxed);
        // SAFETY: NVRTC made both images.
        let load = |image: &[u8]| unsafe { result::module::load_data(image.as_ptr().cast()) };
        let mut module = if has_cubin { load(&compiled.cubin) } else { no_binary };
        if module == no_binary {
            if has_cubin {
                log::info!("cuda:{} refuses sm_{} machine code; using PTX", self.ordinal, self.arch);
                self.refuses_cubins.store(true, Ordering::Relaxed);
            }
            module = load(&compiled.ptx);
        }
        let module = self.loaded(module, "install an NVRTC no newer than the driver")?;
        unpoisoned(self.modules.lock()).push(Loaded { module, image: None, is_kept: false });
        Ok(module)
    }

    fn fat_binary(&self, image: &'static [u8]) -> Result<Module> {
        let (mut modules, address) = (unpoisoned(self.modules.lock()), Some(image.as_ptr().addr()));
        if let Some(loaded) = modules.iter().find(|loaded| loaded.image == address) {
            return Ok(loaded.module);
        }
        // SAFETY: nvcc made the image.
        let module = unsafe { result::module::load_data(image.as_ptr().cast()) };
        let module =
            self.loaded(module, "build with an nvcc no newer than the driver, and this GPU in CASTIRON_CUDA_ARCHS")?;
        modules.push(Loaded { module, image: address, is_kept: false });
        Ok(module)
    }

    fn loaded(&self, module: Result<sys::CUmodule, DriverError>, remedy: &str) -> Result<Module> {
        use sys::CUresult::{CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_UNSUPPORTED_PTX_VERSION};
        match module {
            Err(DriverError(code @ (CUDA_ERROR_UNSUPPORTED_PTX_VERSION | CUDA_ERROR_NO_BINARY_FOR_GPU))) => {
                Err(Error::Unavailable {
                    what: format!("code for cuda:{} (sm_{})", self.ordinal, self.arch),
                    reason: format!("the driver, for CUDA {}, refuses it with {code:?}", driver_version()?),
                    remedy: format!("update the driver, or {remedy}"),
                })
            }
            other => other.map(Handle).during("cuModuleLoadData", self.ordinal),
        }
    }

    /// Keeps the function loaded for as long as the context lives.
    pub(super) fn keep(&self, function: Function) {
        unpoisoned(self.modules.lock())
            .iter_mut()
            .for_each(|loaded| loaded.is_kept |= loaded.module == function.module);
    }

    pub(super) fn keep_if_capturing(&self, function: Function, stream: &CudaStream) -> Result<()> {
        if capture::is_capturing(stream).during("cuStreamIsCapturing", self.ordinal)? {
            self.keep(function);
        }
        Ok(())
    }
}

//! What the crate holds for each CUDA context: loaded kernels and staging memory.
//!
//! Only raw handles are kept, under the context's unique id, so nothing here keeps a context alive. When one is
//! destroyed the driver frees what the handles name, and its id never comes back.

use super::driver::{During, driver_version};
use super::{nvrtc, staging::Staging};
use crate::backend::unpoisoned;
use crate::error::{Error, Result};
use crate::program::Kernel;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::any::Any;
use std::ffi::{CString, c_void};
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

const OLDEST_ARCH: u32 = 75;

/// Locked only to look an entry up.
static CONTEXTS: RwLock<Vec<Arc<Context>>> = RwLock::new(Vec::new());

pub(crate) struct Context {
    id: u64,
    ordinal: usize,
    arch: u32,
    /// By the hash of their keys, so that a look-up need not build an owned key.
    slots: RwLock<FxHashMap<u64, Vec<Arc<Slot>>>>,
    /// Each with the address of its fat binary, if it has one.
    modules: Mutex<Vec<(Module, Option<usize>)>>,
    refuses_cubins: AtomicBool,
    forbids_compiling: AtomicBool,
    pub(super) staging: Staging,
}

struct Slot {
    kernel: Kernel,
    variant: Box<dyn Any + Send + Sync>,
    function: OnceLock<Function>,
    /// Makes threads that want the same kernel wait for one compile. A failure leaves it to be tried again.
    building: Mutex<()>,
}

/// Where a kernel's code comes from.
pub(crate) enum Code {
    /// Self-contained, with an `extern "C"` kernel named `castiron_kernel`.
    Source(String),
    #[cfg_attr(not(feature = "nvcc"), allow(dead_code))]
    FatBinary { image: &'static [u8], entry: String },
}

pub(crate) struct Handle<T>(pub(super) *mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}
// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub(crate) type Function = Handle<sys::CUfunc_st>;
type Module = Handle<sys::CUmod_st>;

fn bind_and_identify(context: &CudaContext) -> Result<u64> {
    driver_version()?;
    // This also reports any error that cudarc put off.
    context.bind_to_thread().during("binding the context, or an earlier call,", context.ordinal())?;
    let mut id = 0;
    // SAFETY: the context is alive, and the driver is new enough to have the function.
    unsafe { sys::cuCtxGetId(context.cu_ctx(), &mut id) }.result().during("cuCtxGetId", context.ordinal())?;
    Ok(id)
}

impl Context {
    /// Makes a context current on this thread. The result must not outlive the borrow.
    pub fn bind(context: &CudaContext) -> Result<Arc<Self>> {
        let id = bind_and_identify(context)?;
        let find = |known: &[Arc<Self>]| known.iter().rfind(|known| known.id == id).cloned();
        if let Some(known) = find(&unpoisoned(CONTEXTS.read())) {
            return Ok(known);
        }
        let new = Arc::new(Self::new(id, context)?);
        let mut contexts = unpoisoned(CONTEXTS.write());
        Ok(find(&contexts).unwrap_or_else(|| {
            contexts.push(new.clone());
            new
        }))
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
            ordinal,
            arch,
            slots: RwLock::default(),
            modules: Mutex::default(),
            refuses_cubins: AtomicBool::new(false),
            forbids_compiling: AtomicBool::new(false),
            staging: Staging::new(ordinal),
        })
    }

    /// Waits for the context's work, then frees all that is held for it.
    pub fn release(context: &CudaContext) -> Result<()> {
        let id = bind_and_identify(context)?;
        let removed = unpoisoned(CONTEXTS.write()).extract_if(.., |known| known.id == id).next();
        let Some(this) = removed else { return Ok(()) };
        // Other threads hold it only for the length of a call.
        while Arc::strong_count(&this) > 1 {
            std::thread::yield_now();
        }
        if let Err(error) = result::ctx::synchronize().during("cuCtxSynchronize", this.ordinal) {
            unpoisoned(CONTEXTS.write()).push(this);
            return Err(error);
        }
        let modules = std::mem::take(&mut *unpoisoned(this.modules.lock()));
        let unload = |(module, _): (Module, _)| {
            // SAFETY: no thread can reach the modules any more, and their kernels have finished.
            unsafe { result::module::unload(module.0) }.during("cuModuleUnload", this.ordinal)
        };
        // SAFETY: the context is current and idle.
        modules.into_iter().map(unload).fold(unsafe { this.staging.free() }, Result::and)
    }

    pub fn forbid_compiling(&self, forbidden: bool) {
        self.forbids_compiling.store(forbidden, Ordering::Relaxed);
    }

    /// The compute capability, such as 90.
    #[cfg(feature = "nvcc")]
    pub fn arch(&self) -> u32 {
        self.arch
    }

    /// A variant of a kernel, built on first use. A warm call does not allocate.
    pub fn function<V>(&self, kernel: &Kernel, variant: &V, code: impl FnOnce() -> Result<Code>) -> Result<Function>
    where
        V: Hash + Eq + Clone + Send + Sync + 'static,
    {
        let hash = FxBuildHasher.hash_one((kernel, variant));
        let is_wanted = |slot: &&Arc<Slot>| slot.variant.downcast_ref() == Some(variant) && slot.kernel == *kernel;
        let ready = |slots: &Vec<Arc<Slot>>| slots.iter().find(is_wanted)?.function.get().copied();
        if let Some(function) = unpoisoned(self.slots.read()).get(&hash).and_then(ready) {
            return Ok(function);
        }
        if self.forbids_compiling.load(Ordering::Relaxed) {
            return Err(Error::NotPrepared { kernel: kernel.to_string() });
        }
        let slot = {
            let mut slots = unpoisoned(self.slots.write());
            let slots = slots.entry(hash).or_default();
            slots.iter().find(is_wanted).cloned().unwrap_or_else(|| {
                let (kernel, variant) = (kernel.clone(), Box::new(variant.clone()));
                slots.push(Arc::new(Slot { kernel, variant, function: OnceLock::new(), building: Mutex::new(()) }));
                slots[slots.len() - 1].clone()
            })
        };
        let _building = unpoisoned(slot.building.lock());
        match slot.function.get() {
            Some(&function) => Ok(function),
            None => self.load(kernel, code()?).map(|function| *slot.function.get_or_init(|| function)),
        }
    }

    fn load(&self, kernel: &Kernel, code: Code) -> Result<Function> {
        let (module, entry) = match code {
            Code::Source(source) => (self.compile(kernel, &source)?, "castiron_kernel".into()),
            Code::FatBinary { image, entry } => (self.fat_binary(image)?, entry),
        };
        let entry = CString::new(entry).unwrap_or_default();
        // SAFETY: the module is loaded in this context.
        unsafe { result::module::get_function(module.0, entry) }.map(Handle).during("cuModuleGetFunction", self.ordinal)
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
        unpoisoned(self.modules.lock()).push((module, None));
        Ok(module)
    }

    fn fat_binary(&self, image: &'static [u8]) -> Result<Module> {
        let (mut modules, address) = (unpoisoned(self.modules.lock()), Some(image.as_ptr().addr()));
        if let Some(&(module, _)) = modules.iter().find(|(_, source)| *source == address) {
            return Ok(module);
        }
        // SAFETY: nvcc made the image.
        let module = unsafe { result::module::load_data(image.as_ptr().cast()) };
        let module =
            self.loaded(module, "build with an nvcc no newer than the driver, and this GPU in CASTIRON_CUDA_ARCHS")?;
        modules.push((module, address));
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

    /// # Safety
    /// The function and the stream must be this context's, and the arguments must be what the kernel needs.
    pub unsafe fn launch(
        &self,
        function: Function,
        stream: &CudaStream,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            result::launch_kernel(
                function.0,
                (blocks, 1, 1),
                (threads, 1, 1),
                shared_bytes,
                stream.cu_stream(),
                arguments,
            )
        }
        .during("cuLaunchKernel", self.ordinal)
    }
}

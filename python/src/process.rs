//! What belongs to the whole process: its devices, the GIL, and what a fork leaves usable.

use crate::error::OrRaise;
use castiron::Device;
use castiron::cudarc::driver::sys;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// DLPack's number for the default stream, whose handle is 0.
const DEFAULT_STREAM: usize = 1;

pub static COMPILER_FOLDERS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// How many forks lie between the process that loaded this module and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);
/// Threads that are working on the CPU without the GIL.
static WORKING: AtomicUsize = AtomicUsize::new(0);
static HAS_USED_CUDA: AtomicBool = AtomicBool::new(false);
static HAS_LOST_CUDA: AtomicBool = AtomicBool::new(false);

/// Every lock here is taken with the GIL, and given up before any Python code runs.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where a call runs.
pub struct Queue {
    pub device: Device,
    pub gpu: Option<usize>,
    /// A handle, as DLPack numbers them.
    pub stream: Option<usize>,
}

impl Queue {
    pub fn of(
        py: Python<'_>,
        gpu: Option<usize>,
        stream: impl FnOnce(usize) -> PyResult<usize>,
    ) -> PyResult<&'static Self> {
        static HOST: LazyLock<Queue> = LazyLock::new(|| Queue { device: Device::cpu(), gpu: None, stream: None });
        let Some(gpu) = gpu else {
            work_alone_after_a_fork();
            return Ok(&HOST);
        };
        if HAS_LOST_CUDA.load(Ordering::Relaxed) {
            let remedy = "start workers with the `spawn` method, or keep their arrays on the CPU";
            return Err(PyRuntimeError::new_err(format!("CUDA does not survive a fork; {remedy}")));
        }
        Self::on_gpu(py, gpu, stream(gpu)?.max(DEFAULT_STREAM))
    }

    /// It holds only the handle, so it also serves the next stream that gets the same one.
    fn on_gpu(py: Python<'_>, gpu: usize, stream: usize) -> PyResult<&'static Self> {
        static QUEUES: LazyLock<Mutex<FxHashMap<(usize, usize), &Queue>>> = LazyLock::new(Mutex::default);
        if let Some(queue) = lock(&QUEUES).get(&(gpu, stream)) {
            return Ok(queue);
        }
        add_compiler_folders(py)?;
        HAS_USED_CUDA.store(true, Ordering::Relaxed);
        let handle = if stream == DEFAULT_STREAM { 0 } else { stream };
        // SAFETY: a framework gave the handle for this GPU. The device is used only in calls that are given that handle,
        // and what is kept between them holds no memory that would be freed on it; see `Prepared::run`.
        let device = py.detach(|| unsafe { Device::from_raw_stream(gpu, handle as sys::CUstream) }).or_raise()?;
        let new = || &*Box::leak(Box::new(Self { device, gpu: Some(gpu), stream: Some(stream) }));
        Ok(lock(&QUEUES).entry((gpu, stream)).or_insert_with(new))
    }

    /// Whether its stream is a framework's own, and not the default one.
    pub fn is_borrowed(&self) -> bool {
        self.stream.is_some_and(|stream| stream != DEFAULT_STREAM)
    }

    /// Whether its work is going into a CUDA graph, or may be.
    pub fn is_capturing(&self) -> bool {
        let Some(stream) = self.device.cuda_stream() else { return false };
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is the call's, and the driver writes one status. The default stream cannot capture.
        let failed = self.is_borrowed()
            && unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) }.result().is_err();
        failed || status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    /// Runs work without the GIL. A fork waits for work on the CPU, whose locks the child will need.
    pub fn detach<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
        struct Working;
        impl Drop for Working {
            fn drop(&mut self) {
                WORKING.fetch_sub(1, Ordering::Release);
            }
        }
        let working = self.gpu.is_none().then(|| {
            WORKING.fetch_add(1, Ordering::Relaxed);
            Working
        });
        py.detach(|| {
            let _working = working;
            work()
        })
    }
}

pub fn add_compiler_folders(py: Python<'_>) -> PyResult<()> {
    if let Some(find) = COMPILER_FOLDERS.get(py).filter(|_| !HAS_USED_CUDA.load(Ordering::Relaxed)) {
        find.call0(py)?.extract::<Vec<PathBuf>>(py)?.into_iter().for_each(castiron::cuda::add_compiler_folder);
    }
    Ok(())
}

pub fn watch_for_forks() {
    #[cfg(unix)]
    {
        extern "C" fn before() {
            while WORKING.load(Ordering::Acquire) > 0 {
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
        }
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            WORKING.store(0, Ordering::Relaxed);
            HAS_LOST_CUDA.store(HAS_USED_CUDA.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        // SAFETY: the handlers touch only atomics, and Python never unloads a module.
        unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) };
    }
}

/// A child has none of the threads of its parent's pool, and would wait for them for ever. So each of its threads
/// becomes a pool of one, which also suits a set of workers that share the cores.
fn work_alone_after_a_fork() {
    if FORKS.load(Ordering::Relaxed) > 0 && rayon::current_thread_index().is_none() {
        std::mem::forget(rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build());
    }
}

/// A value that may hold something of the driver's, which a forked child must not try to free.
pub struct ForkSafe<T>(ManuallyDrop<T>, usize);

impl<T> ForkSafe<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value), FORKS.load(Ordering::Relaxed))
    }
}

impl<T> Deref for ForkSafe<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for ForkSafe<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for ForkSafe<T> {
    fn drop(&mut self) {
        if self.1 == FORKS.load(Ordering::Relaxed) {
            // SAFETY: this is the last use of the value.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

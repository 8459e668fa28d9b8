//! Naming and opening devices.

use crate::backend::{Backend, cpu::Cpu};
use crate::error::{Error, Excerpt, Result};
use std::sync::{Arc, LazyLock};
use std::{any::Any, fmt, str::FromStr};

/// Where tensors live and operations run.
///
/// Parses from `cpu`, `auto`, and `cuda`, `wgpu` or `opencl` with an optional `:index`. A device asked for by name
/// never falls back to another. Two devices are equal if one expression can mix their tensors.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    fallback_reason: Option<Arc<Error>>,
}

impl Device {
    pub(crate) fn new(backend: impl Backend) -> Self {
        Self { backend: Arc::new(backend), fallback_reason: None }
    }

    /// The host.
    pub fn cpu() -> Self {
        static CPU: LazyLock<Device> = LazyLock::new(|| Device::new(Cpu));
        CPU.clone()
    }

    /// A CUDA GPU's primary context and default stream. To use a stream of your own, see `cuda::StreamExt::device`.
    pub fn cuda(index: usize) -> Result<Self> {
        Self::open("cuda", index)
    }

    /// The first CUDA GPU if it is usable, or else the CPU, with a [reason](Self::fallback_reason).
    pub fn auto() -> Self {
        Self::cuda(0).unwrap_or_else(|reason| {
            log::info!("falling back to the CPU: {reason}");
            Self { fallback_reason: Some(Arc::new(reason)), ..Self::cpu() }
        })
    }

    /// The table of back ends. Each is named after its Cargo feature.
    fn open(kind: &str, index: usize) -> Result<Self> {
        match kind {
            #[cfg(feature = "cuda")]
            "cuda" => crate::backend::cuda::open(index).map(Self::new),
            #[cfg(feature = "wgpu")]
            "wgpu" => crate::backend::wgpu::open(index).map(Self::new),
            #[cfg(feature = "opencl")]
            "opencl" => crate::backend::opencl::open(index).map(Self::new),
            _ => Err(Error::Unavailable {
                what: format!("{kind}:{index}"),
                reason: "this build leaves that back end out".into(),
                remedy: format!("build with `--features {kind}`"),
            }),
        }
    }

    /// Why [`auto`](Self::auto) chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.fallback_reason.as_deref()
    }

    /// Whether this is the host.
    pub fn is_cpu(&self) -> bool {
        self.backend_as::<Cpu>().is_some()
    }

    /// Whether this is a CUDA GPU.
    pub fn is_cuda(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.backend_as::<crate::backend::cuda::Cuda>().is_some();
        #[cfg(not(feature = "cuda"))]
        false
    }

    /// The hardware and how it is driven, in one line for people.
    pub fn description(&self) -> String {
        self.backend.description()
    }

    /// Waits for all queued work, and reports any error in it.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.synchronize()
    }

    pub(crate) fn backend_as<B: Backend>(&self) -> Option<&B> {
        (&*self.backend as &dyn Any).downcast_ref()
    }

    /// Refuses an operand that lives on `other`.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let (expected, found) = (self.to_string(), other.to_string());
        let found = if found == expected { format!("another context of {found}") } else { found };
        Err(Error::DeviceMismatch { expected, found })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (kind, index) = name.split_once(':').unwrap_or((&name, "0"));
        match (kind, index.parse()) {
            ("cpu", Ok(0)) => Ok(Self::cpu()),
            ("auto", _) if name == kind => Ok(Self::auto()),
            ("cuda" | "wgpu" | "opencl", Ok(index)) => Self::open(kind, index),
            _ => Err(Error::Parse {
                text: Excerpt::new(text),
                expected: "`auto`, `cpu`, `cuda[:N]`, `wgpu[:N]` or `opencl[:N]`",
            }),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.backend.shares_memory_with(&*other.backend)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.backend.to_string())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! Compiling at run time. NVRTC is bound here because cudarc's loader takes no path and its wrapper gives no cubin.

mod disk_cache;
mod library;
mod search;

pub use search::add_compiler_folder;

use super::driver::{Version, driver_version};
use crate::error::{Error, Result};
use crate::settings;
use library::Library;
use std::{fmt, path::PathBuf, sync::LazyLock, time::Instant};

/// Searching again on every failure would be slow, and the answer does not change.
static NVRTC: LazyLock<Result<Library>> = LazyLock::new(search::find);

/// Either form may be absent, as an empty vector. The PTX ends with a NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Compiled {
    pub cubin: Vec<u8>,
    pub ptx: Vec<u8>,
}

/// The version and location of the NVRTC library in use, or why there is none that the driver can work with.
pub fn compiler() -> Result<(Version, PathBuf)> {
    library().map(|nvrtc| (nvrtc.version, nvrtc.path.clone()))
}

#[cfg(feature = "nvcc")]
pub(crate) fn is_available() -> bool {
    NVRTC.is_ok()
}

fn library() -> Result<&'static Library> {
    NVRTC.as_ref().map_err(Error::clone)
}

/// Compiles for a GPU's architecture, or takes the result from the disk cache. `name` is for messages.
pub(crate) fn compile(name: &dyn fmt::Display, source: &str, arch: u32, wants_cubin: bool) -> Result<Compiled> {
    let nvrtc = library().map_err(|error| match error {
        Error::Unavailable { what, reason, remedy } => {
            Error::Unavailable { what: format!("{what}, which {name} needs,"), reason, remedy }
        }
        other => other,
    })?;
    let target = nvrtc.architectures.iter().copied().filter(|&known| known <= arch).max().unwrap_or(arch);
    // The fp4 and fp6 conversions exist only in code tied to one architecture.
    let suffix = if target == arch && arch >= 100 { "a" } else { "" };
    let is_ptx_forced = settings::variable("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
    let form = if wants_cubin && target == arch && !is_ptx_forced { "sm" } else { "compute" };
    let options = [
        "--std=c++17".into(),
        "--fmad=false".into(),
        "-default-device".into(),
        format!("--gpu-architecture={form}_{target}{suffix}"),
    ];

    // `form` is left out, because a process learns only from its first cubin that this driver refuses them.
    let setting =
        format!("{} {:?} {:?} {target}{suffix} {is_ptx_forced}", nvrtc.version, driver_version().ok(), &options[..2]);
    let entry = disk_cache::Entry::new(&setting, source);
    if let Some(compiled) = entry.as_ref().and_then(disk_cache::Entry::read) {
        log::debug!("read {name} from the disk cache");
        return Ok(compiled);
    }
    let start = Instant::now();
    let compiled = nvrtc.compile(source, &options).map_err(|log| Error::Compile { kernel: name.to_string(), log })?;
    log::debug!("compiled {name} for {form}_{target}{suffix} in {:?}", start.elapsed());
    if let Some(entry) = entry {
        entry.write(&compiled);
    }
    Ok(compiled)
}

//! Finding an NVRTC that the driver can work with.

use super::super::driver::{OLDEST_ARCH, Version, architectures, driver_version};
use super::library::Library;
use crate::backend::unpoisoned;
use crate::error::{Error, Result};
use crate::settings::variable;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const FILE_NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};

const PREFIX_VARIABLES: &[&str] =
    &["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR", "CONDA_PREFIX", "VIRTUAL_ENV"];

/// Where libraries lie under a toolkit, a conda prefix or a Python installation.
const FOLDERS_IN_PREFIX: &[&str] = &[
    "lib64",
    "lib",
    "targets/*/lib",
    "bin/x64",
    "bin",
    "Library/bin/x64",
    "Library/bin",
    "lib/python3*/*-packages/nvidia/cu*/lib",
    "Lib/site-packages/nvidia/cu*/bin",
    "Lib/site-packages/nvidia/cu*/bin/*",
];

static ADDED_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has the search for NVRTC try a folder that a program knows of, right after the loader's path.
/// The search runs once, so call this before anything that uses CUDA.
pub fn add_compiler_folder(folder: impl Into<PathBuf>) {
    unpoisoned(ADDED_FOLDERS.lock()).push(folder.into());
}

pub(super) fn find() -> Result<Library> {
    let driver = driver_version().ok();
    let major = driver.map_or(13, |driver| driver.major.min(13));
    let package = if major == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("'nvidia-cuda-nvrtc=={major}.*'") };
    let unavailable = |reason: String| Error::Unavailable {
        what: "NVRTC".into(),
        reason,
        remedy: format!("run `pip install {package}`, or set CASTIRON_NVRTC to the library of a CUDA {major} toolkit"),
    };
    let setting = variable("CASTIRON_NVRTC").map(PathBuf::from);
    let candidates: Box<dyn Iterator<Item = PathBuf>> = match &setting {
        Some(path) if path.as_os_str() == "off" => return Err(unavailable("CASTIRON_NVRTC is `off`".into())),
        Some(path) if path.is_dir() => Box::new(files_under(path.clone())),
        Some(path) => Box::new([path.clone()].into_iter()),
        None => Box::new(FILE_NAMES.iter().map(PathBuf::from).chain(usual_prefixes().flat_map(files_under))),
    };
    let mut reason = match &setting {
        Some(path) => format!("CASTIRON_NVRTC names {}, which does not hold it", path.display()),
        None => "it is not on the loader's path, nor in a CUDA toolkit, conda prefix or Python installation".into(),
    };
    let gpus: Vec<_> = architectures().into_iter().filter(|&arch| arch >= OLDEST_ARCH).collect();
    let mut best: Option<(Fit, Library)> = None;
    for path in candidates {
        let knows_gpus = |nvrtc: &Library| gpus.iter().all(|arch| nvrtc.architectures.contains(arch));
        match Library::load(&path).map(|nvrtc| (fit(nvrtc.version, knows_gpus(&nvrtc), driver), nvrtc)) {
            Ok((Some(fit), nvrtc)) => best = best.filter(|(known, _)| *known >= fit).or(Some((fit, nvrtc))),
            Ok((None, nvrtc)) => {
                let driver = driver.map_or(String::new(), |driver| format!(" with a driver for CUDA {driver}"));
                reason = format!("{} is version {}, which does not work{driver}", path.display(), nvrtc.version);
            }
            Err(cause) if setting.is_some() => reason = format!("CASTIRON_NVRTC does not load: {cause}"),
            Err(cause) => log::trace!("no NVRTC at {}: {cause}", path.display()),
        }
        if matches!(best, Some((Fit::Whole, _))) {
            break;
        }
    }
    let (_, nvrtc) = best.ok_or_else(|| unavailable(reason))?;
    log::debug!("using NVRTC {} from {}", nvrtc.version, nvrtc.path.display());
    Ok(nvrtc)
}

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Fit {
    /// Its cubins serve only the GPUs that it knows, and its PTX is too new for the driver.
    SomeGpus,
    /// A GPU that it does not know compiles the PTX of an older one, without the newer instructions.
    OlderPtx,
    /// A driver loads cubins from any compiler of its major version, but no newer PTX.
    CubinsOnly,
    Whole,
}

fn fit(nvrtc: Version, knows_gpus: bool, driver: Option<Version>) -> Option<Fit> {
    if nvrtc.major < 12 || driver.is_some_and(|driver| nvrtc.major > driver.major) {
        return None;
    }
    Some(match (knows_gpus, driver.is_none_or(|driver| nvrtc <= driver)) {
        (true, true) => Fit::Whole,
        (true, false) => Fit::CubinsOnly,
        (false, true) => Fit::OlderPtx,
        (false, false) => Fit::SomeGpus,
    })
}

fn usual_prefixes() -> impl Iterator<Item = PathBuf> {
    let named = PREFIX_VARIABLES.iter().filter_map(|name| variable(name)).map(PathBuf::from);
    let toolkits = if cfg!(windows) {
        ["Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*"].as_slice()
    } else {
        &["usr/local/cuda*", "opt/cuda*"]
    };
    let user = std::env::home_dir().map(|home| home.join(".local"));
    // Whatever is on PATH: nvcc's toolkit, or the Python that pip installs into.
    let programs: Vec<_> =
        variable("PATH").iter().flat_map(std::env::split_paths).filter(|folder| folder.is_absolute()).collect();
    let installations = programs.into_iter().filter_map(|folder| Some(folder.parent()?.to_owned()));
    let added = unpoisoned(ADDED_FOLDERS.lock()).clone();
    added
        .into_iter()
        .chain(named)
        .chain(toolkits.iter().flat_map(|pattern| matching(Path::new("/"), pattern)))
        .chain(user)
        .chain(installations)
}

fn files_under(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = FOLDERS_IN_PREFIX.iter().flat_map(|pattern| matching(&prefix, pattern)).collect();
    let in_folder = |folder: PathBuf| FILE_NAMES.iter().map(move |name| folder.join(name));
    [prefix].into_iter().chain(folders).flat_map(in_folder).filter(|file| file.is_file())
}

/// Later names, and so newer versions, come first. `root` is no pattern, whatever it holds.
fn matching(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let escaped = root.to_str().map(|root| Path::new(&glob::Pattern::escape(root)).join(pattern));
    match escaped.and_then(|pattern| glob::glob(pattern.to_str()?).ok()) {
        Some(paths) => paths.flatten().collect::<Vec<_>>().into_iter().rev().collect(),
        None => vec![root.join(pattern)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefers_what_the_driver_can_load() {
        let version = |major, minor| Version { major, minor };
        let driver = Some(version(12, 4));
        let fits =
            [version(12, 4), version(12, 9), version(13, 0), version(11, 8)].map(|nvrtc| fit(nvrtc, true, driver));
        assert_eq!(fits, [Some(Fit::Whole), Some(Fit::CubinsOnly), None, None]);
        assert!(fit(version(12, 9), true, driver) > fit(version(12, 4), false, driver));
        assert!(fit(version(12, 4), false, driver) > fit(version(12, 9), false, driver));
    }

    #[test]
    #[cfg(unix)]
    fn looks_in_toolkits_conda_and_pip() {
        for folder in [
            "lib64",
            "lib",
            "targets/sbsa-linux/lib",
            "Library/bin/x64",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
            "lib/python3.11/dist-packages/nvidia/cu13/lib",
        ] {
            let prefix = tempfile::TempDir::with_prefix("cuda [13]*").unwrap();
            let file = prefix.path().join(folder).join("libnvrtc.so.13");
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(&file, "").unwrap();
            assert_eq!(files_under(prefix.path().into()).collect::<Vec<_>>(), [file]);
        }
    }
}

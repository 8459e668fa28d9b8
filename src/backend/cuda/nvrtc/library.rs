//! The NVRTC functions that the crate calls.

use super::super::driver::{Version, with_cause};
use super::Compiled;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

type Status = c_int;
type Program = *mut c_void;
type Strings = *const *const c_char;

/// A pair such as `nvrtcGetPTXSize` and `nvrtcGetPTX`.
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    get: unsafe extern "C" fn(Program, *mut u8) -> Status,
}

pub(super) struct Library {
    pub version: Version,
    pub path: PathBuf,
    pub architectures: Vec<u32>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    log: Getter,
    ptx: Getter,
    cubin: Getter,
}

impl Library {
    /// Loads a library for the rest of the process.
    pub fn load(path: &Path) -> Result<Self, String> {
        // SAFETY: the path was chosen as NVRTC's, whose initialisers have no preconditions.
        let library = unsafe { libloading::Library::new(path) }.map_err(|error| with_cause(&error))?;
        let library = std::mem::ManuallyDrop::new(library);
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: each use gives the signature from nvrtc.h, and the library is never unloaded.
                *unsafe { library.get($name) }.map_err(|error| with_cause(&error))?
            };
        }
        let get_version: unsafe extern "C" fn(*mut u32, *mut u32) -> Status = function!("nvrtcVersion");
        let count_architectures: unsafe extern "C" fn(*mut u32) -> Status = function!("nvrtcGetNumSupportedArchs");
        let get_architectures: unsafe extern "C" fn(*mut u32) -> Status = function!("nvrtcGetSupportedArchs");
        let (mut version, mut count) = (Version { major: 0, minor: 0 }, 0);
        // SAFETY: each pointer is to as many integers as the call writes.
        let architectures = unsafe {
            check(get_version(&mut version.major, &mut version.minor))?;
            check(count_architectures(&mut count))?;
            let mut architectures = vec![0; count as usize];
            check(get_architectures(architectures.as_mut_ptr()))?;
            architectures
        };
        load_builtins(path, version);
        Ok(Self {
            version,
            path: path.into(),
            architectures,
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            log: Getter { size: function!("nvrtcGetProgramLogSize"), get: function!("nvrtcGetProgramLog") },
            ptx: Getter { size: function!("nvrtcGetPTXSize"), get: function!("nvrtcGetPTX") },
            cubin: Getter { size: function!("nvrtcGetCUBINSize"), get: function!("nvrtcGetCUBIN") },
        })
    }

    /// On failure, gives the compiler's message.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Compiled, String> {
        let c_string = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = c_string(source)?;
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, none) = (std::ptr::null_mut(), std::ptr::null());
        // SAFETY: the strings end with NULs and outlive the calls, and the program lives until it is destroyed.
        unsafe {
            check((self.create)(&mut program, source.as_ptr(), c"castiron.cu".as_ptr(), 0, none, none))?;
            let result = match check((self.compile)(program, options.len() as c_int, options.as_ptr())) {
                Ok(()) => self.ptx.read(program).and_then(|ptx| Ok(Compiled { cubin: self.cubin.read(program)?, ptx })),
                Err(status) => {
                    let log = self.log.read(program).unwrap_or_default();
                    Err(format!("{}{status}", String::from_utf8_lossy(&log).trim_end_matches('\0')))
                }
            };
            (self.destroy)(&mut program);
            result
        }
    }
}

impl Getter {
    /// # Safety
    /// The program must be alive.
    unsafe fn read(&self, program: Program) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            check((self.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                check((self.get)(program, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }
}

fn check(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("NVRTC returned status {status}")) }
}

/// NVRTC opens this companion by name, which fails outside the loader's path unless it is already loaded.
fn load_builtins(nvrtc: &Path, Version { major, minor }: Version) {
    let name = if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    };
    // SAFETY: it is part of NVRTC. If it is missing, the first compile says so.
    std::mem::forget(unsafe { libloading::Library::new(nvrtc.with_file_name(name)) });
}

//! The header, compiled by the host's C++ compiler into a library that is then loaded.

use crate::machine::{Inputs, Machine, SUBJECTS};
use libloading::Library;
use std::{env::consts, fs, path::Path};
use tempfile::TempDir;

pub struct Host;

type Subject = unsafe extern "C" fn(*const u32, *const u32, *const u32, *mut u32, u32);

/// Cargo tells only build scripts what the target is. The compiler's own default is right; `cc` just needs its kind.
fn target() -> String {
    let system = match consts::OS {
        "macos" => "apple-darwin",
        "windows" => "pc-windows-msvc",
        _ => "unknown-linux-gnu",
    };
    format!("{}-{system}", consts::ARCH)
}

impl Machine for Host {
    type Module = (Library, TempDir);

    const BATCH: usize = 2500;

    fn isa(&self) -> u32 {
        0
    }

    fn compile(&self, subjects: &[String]) -> Self::Module {
        let folder = tempfile::tempdir().unwrap();
        let (source, library) =
            (folder.path().join("subjects.cpp"), folder.path().join(libloading::library_filename("subjects")));
        let table = format!("extern \"C\" {{ EXPORT Subject subjects[] = {{\n{}\n}}; }}\n", subjects.join(",\n"));
        fs::write(&source, ["#include \"castiron/caster.cuh\"\n", SUBJECTS, &table].concat()).unwrap();

        // Thousands of instantiations take far longer to optimise than to run.
        let compiler = cc::Build::new()
            .cpp(true)
            .std("c++17")
            .opt_level(0)
            .debug(false)
            .target(&target())
            .host(&target())
            .cargo_metadata(false)
            .include(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels"))
            .get_compiler();
        let mut command = compiler.to_command();
        if compiler.is_like_msvc() {
            command.args(["/LD", "/bigobj", "/DEXPORT=__declspec(dllexport)"]).arg(format!("/Fe{}", library.display()));
        } else {
            command.args(["-shared", "-fvisibility=hidden", "-DEXPORT=__attribute__((visibility(\"default\")))"]);
            command.args(["-fno-exceptions", "-fno-function-sections", "-o"]).arg(&library);
        }
        let output = command.arg(&source).current_dir(folder.path()).output().expect("a C++ compiler is needed");
        let log = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&log));
        // SAFETY: the library was built just now, and has no initialisers.
        (unsafe { Library::new(&library) }.unwrap(), folder)
    }

    fn run(&self, module: &Self::Module, subject: usize, inputs: Inputs, groups: usize, words: usize) -> Vec<u32> {
        let mut out = vec![u32::MAX; groups * words];
        let [a, b, c] = inputs.map(<[u32]>::as_ptr);
        // SAFETY: `subjects` is the array that `compile` wrote, and the checks size every array for `groups` groups.
        unsafe {
            let subject = *module.0.get::<*const Subject>(b"subjects").unwrap().add(subject);
            (0..groups as u32).for_each(|i| subject(a, b, c, out.as_mut_ptr(), i));
        }
        out
    }
}

//! Modules, functions and launches.

use super::offer;
use crate::decode::decode;
use crate::driver::*;
use crate::exec::Launch;
use crate::memory::Owner;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::Ordering;

const DEFAULT_SHARED: usize = 48 << 10;

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const EARLY_START: u32 = 6;

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: u32,
}

impl Driver {
    unsafe fn load(&mut self, image: *const u8) -> Outcome<Handle> {
        let owner = Owner::Device(self.context()?.device);
        // SAFETY: the driver API requires a cubin, a fat binary or NUL-terminated text.
        let module = unsafe { crate::image::load(image, &self.settings) }?;
        self.log("module", format_args!("\"target\":{:?},\"functions\":{}", module.target, module.functions.len()));
        let variables = || module.variables.iter().filter(|variable| variable.space != "shared");
        let mut globals = HashMap::new();
        for variable in variables() {
            globals.insert(variable.name.clone(), self.memory.allocate(variable.size, owner).ok_or(OUT_OF_MEMORY)?);
        }
        for variable in variables() {
            let mut bytes = variable.init.clone();
            bytes.resize(variable.size, 0);
            for reference in &variable.references {
                // Functions have no address; calling through one is refused elsewhere.
                let address =
                    globals.get(&reference.name).map_or(1, |address| address.wrapping_add_signed(reference.offset));
                bytes[reference.at..][..reference.len]
                    .copy_from_slice(&(address >> reference.shift).to_le_bytes()[..reference.len]);
            }
            let pointer = self.memory.resolve(globals[&variable.name], bytes.len() as u64).ok_or(OUT_OF_MEMORY)?;
            // SAFETY: `resolve` checked the range.
            unsafe { pointer.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        let handle = self.handle();
        self.modules.insert(handle, Loaded { module, globals, context: CURRENT.get() });
        Ok(handle)
    }

    pub(super) fn unload(&mut self, module: Handle) -> Outcome {
        for (_, entry) in self.functions.extract_if(|_, entry| entry.module == module) {
            entry.kernel.is_unloaded.store(true, Ordering::Relaxed);
        }
        for address in self.modules.remove(&module).ok_or(INVALID_HANDLE)?.globals.into_values() {
            self.memory.release(address);
        }
        self.log("unload", format_args!("\"module\":{module}"));
        Ok(())
    }

    fn function(&mut self, function: Handle) -> Outcome<&mut Entry> {
        self.functions.get_mut(&function).ok_or(INVALID_HANDLE)
    }

    unsafe fn launch(&mut self, function: Handle, config: &Config, args: *const *const u8) -> Outcome {
        let &Config { grid, block, shared, stream, attributes, attribute_count } = config;
        // SAFETY: the driver API requires so many attributes, each with the value that its id calls for.
        let is_dependent = (0..attribute_count as usize).any(|index| unsafe {
            let attribute = attributes.add(index);
            (*attribute).id == EARLY_START && (*attribute).value[0] != 0
        });
        let (devices, stream) = (self.context()?.reachable, self.stream(stream)?);
        let entry = self.functions.get(&function).ok_or(INVALID_HANDLE)?;
        let kernel = entry.kernel.clone();
        if [self.modules[&entry.module].context, self.streams[&stream].context] != [CURRENT.get(); 2] {
            return Err(complain(
                INVALID_HANDLE,
                "the function, the stream and the current context do not belong together",
            ));
        }
        let within = |size: [u32; 3], most: [u32; 3]| (0..3).all(|axis| (1..=most[axis]).contains(&size[axis]));
        let fits = within(grid, [i32::MAX as u32, 65535, 65535])
            && within(block, [1024, 1024, 64])
            && block.iter().product::<u32>() <= kernel.max_threads
            && shared as usize <= entry.max_dynamic_shared
            && (kernel.params.is_empty() || !args.is_null());
        if !fits {
            let why =
                format!("{} cannot launch with grid {grid:?}, block {block:?} and {shared} shared bytes", kernel.name);
            return Err(complain(INVALID_VALUE, &why));
        }
        let (mut params, counted, checks_races) = (Vec::new(), self.settings.is_logging(), self.settings.races);
        for (index, &(offset, size)) in kernel.params.iter().enumerate() {
            params.resize(offset, 0);
            // SAFETY: the driver API requires one pointer for each parameter, to a value of its size.
            params.extend(unsafe { std::slice::from_raw_parts(*args.add(index), size) });
        }
        let dynamic_shared = shared as usize;
        let launch = Launch { grid, block, dynamic_shared, params, devices, counted, checks_races, is_dependent };
        self.submit(stream, Work::Kernel(kernel, launch))
    }
}

export! {
    cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary (driver) (module: *mut Handle, image: *const u8) {
        *module = driver.load(image)?
    }
    cuModuleLoad (driver) (module: *mut Handle, path: *const c_char) {
        let mut image = std::fs::read(&*CStr::from_ptr(path).to_string_lossy()).or(Err(FILE_NOT_FOUND))?;
        image.push(0);
        *module = driver.load(image.as_ptr())?
    }
    cuModuleUnload (driver) (module: Handle) {
        driver.drain_all()?;
        driver.unload(module)?
    }
    cuModuleGetFunction (driver) (function: *mut Handle, module: Handle, name: *const c_char) {
        let (name, loaded) = (CStr::from_ptr(name).to_string_lossy(), driver.modules.get(&module).ok_or(INVALID_HANDLE)?);
        let known = driver.functions.iter().find(|(_, entry)| entry.module == module && entry.kernel.name == name);
        if let Some((&handle, _)) = known {
            *function = handle;
            return Ok(());
        }
        let entry = loaded.module.functions.get(&*name).filter(|function| function.is_entry).ok_or(NOT_FOUND)?;
        let kernel = decode(&loaded.module, &loaded.globals, &name, entry).map_err(|why| complain(NOT_SUPPORTED, &format!("{name}: {why}")))?;
        let max_dynamic_shared = DEFAULT_SHARED.checked_sub(kernel.shared_bytes).ok_or_else(|| complain(INVALID_PTX, "too much static shared memory"))?;
        *function = driver.handle();
        driver.functions.insert(*function, Entry { kernel: Arc::new(kernel), module, max_dynamic_shared })
    }
    cuModuleGetGlobal_v2 (driver) (address: *mut u64, len: *mut u64, module: Handle, name: *const c_char) {
        let globals = &driver.modules.get(&module).ok_or(INVALID_HANDLE)?.globals;
        let region = globals.get(&*CStr::from_ptr(name).to_string_lossy()).and_then(|&at| driver.memory.near(at)).ok_or(NOT_FOUND)?;
        offer(address, region.start);
        offer(len, region.len)
    }

    cuFuncGetAttribute (driver) (value: *mut u32, id: u32, function: Handle) {
        let arch = driver.settings.arch;
        let entry = driver.function(function)?;
        *value = match id {
            0 => entry.kernel.max_threads,
            1 => entry.kernel.shared_bytes as u32,
            3 => (entry.kernel.local_bytes - entry.kernel.argument_bytes) as u32,
            4 => 32,
            5 | 6 => arch,
            8 => entry.max_dynamic_shared as u32,
            _ => 0,
        }
    }
    cuFuncSetAttribute (driver) (function: Handle, id: u32, value: u32) {
        let most = driver.settings.max_shared() as usize;
        let entry = driver.function(function)?;
        if id == 8 {
            entry.max_dynamic_shared = Some(value as usize).filter(|bytes| bytes + entry.kernel.shared_bytes <= most).ok_or(INVALID_VALUE)?
        }
    }
    cuFuncSetCacheConfig | cuFuncLoad (driver) (function: Handle) { driver.function(function)? }
    cuFuncIsLoaded (driver) (state: *mut u32, function: Handle) { *state = driver.function(function).map(|_| 1)? }
    cuOccupancyMaxActiveBlocksPerMultiprocessor | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    (driver) (blocks: *mut u32, function: Handle, threads: u32, dynamic_shared: usize) {
        let (most_threads, most_blocks, most_shared) = driver.settings.multiprocessor();
        let shared = driver.function(function)?.kernel.shared_bytes + dynamic_shared + (most_shared - driver.settings.max_shared()) as usize;
        *blocks = (most_threads / threads.max(1).next_multiple_of(32)).min(most_blocks).min((most_shared as usize / shared.max(1)) as u32)
    }
    cuOccupancyMaxPotentialBlockSize | cuOccupancyMaxPotentialBlockSizeWithFlags
    (driver) (blocks: *mut u32, threads: *mut u32, function: Handle, _shared_for: usize, _shared: usize, limit: u32) {
        *threads = driver.function(function)?.kernel.max_threads.min(if limit == 0 { 1024 } else { limit });
        *blocks = 132 * (driver.settings.multiprocessor().0 / *threads)
    }
    cuOccupancyAvailableDynamicSMemPerBlock (driver) (bytes: *mut usize, function: Handle, blocks: u32) {
        let share = (driver.settings.max_shared() / blocks.max(1)) as usize;
        let entry = driver.function(function)?;
        *bytes = share.saturating_sub(entry.kernel.shared_bytes).min(entry.max_dynamic_shared)
    }
    cuLaunchCooperativeKernel | cuOccupancyMaxActiveClusters | cuOccupancyMaxPotentialClusterSize | cuImportExternalMemory (_) () {
        return Err(complain(NOT_SUPPORTED, "cooperative launches, clusters and external memory are not simulated"))
    }

    cuLaunchKernel (driver) (function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle, args: *const *const u8) {
        let (grid, block, attributes) = ([gx, gy, gz], [bx, by, bz], std::ptr::null());
        driver.launch(function, &Config { grid, block, shared, stream, attributes, attribute_count: 0 }, args)?
    }
    cuLaunchKernelEx (driver) (config: *const Config, function: Handle, args: *const *const u8) {
        driver.launch(function, &*config, args)?
    }
}

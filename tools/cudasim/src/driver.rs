//! Contexts, streams, events and graphs.
//!
//! Work runs as late as the rules allow: only when something waits for it. A missing wait, or a
//! page-locked buffer reused too early, therefore gives a wrong result every time.

use crate::exec::{self, Counters, Fault, ILLEGAL_ADDRESS, Kernel, Launch, Traffic};
use crate::memory::{Memory, Owner};
use crate::parse::Module;
use crate::pool::Pools;
use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

pub type Code = u32;
pub type Handle = usize;
pub type Outcome<T = ()> = Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const NO_BINARY_FOR_GPU: Code = 209;
pub const INVALID_PTX: Code = 218;
pub const UNSUPPORTED_PTX_VERSION: Code = 222;
pub const FILE_NOT_FOUND: Code = 301;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ALREADY_REGISTERED: Code = 712;
pub const NOT_PERMITTED: Code = 800;
pub const NOT_SUPPORTED: Code = 801;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;
pub const CAPTURE_UNMATCHED: Code = 903;
pub const CAPTURE_UNJOINED: Code = 904;
pub const CAPTURE_ISOLATION: Code = 905;
pub const CAPTURE_IMPLICIT: Code = 906;
pub const CAPTURED_EVENT: Code = 907;
/// Not a CUDA code: the call must wait for a host function, and then start again.
pub const BLOCKED: Code = Code::MAX;

/// Bounds on what laziness may hold back.
const MAX_QUEUED: usize = 1024;
const MAX_IDLE_BYTES: u64 = 2 << 30;

thread_local! {
    pub static CURRENT: Cell<Handle> = const { Cell::new(0) };
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(GLOBAL_MODE) };
}

const GLOBAL_MODE: u32 = 0;
const RELAXED_MODE: u32 = 2;

pub fn this_thread() -> usize {
    CURRENT.with(|current| current.as_ptr() as usize)
}

fn call_back(function: unsafe extern "C" fn(*mut c_void), data: usize) {
    IN_CALLBACK.set(true);
    // SAFETY: the function and its data are the caller's own.
    unsafe { function(data as *mut c_void) };
    IN_CALLBACK.set(false);
}

pub fn complain(code: Code, why: &str) -> Code {
    eprintln!("cudasim: {why}");
    code
}

pub struct Settings {
    pub arch: u32,
    pub driver: u32,
    pub devices: usize,
    pub memory: u64,
    pub ptxas: bool,
    pub races: bool,
    pub peers: bool,
    pub dump: Option<PathBuf>,
    /// A function's name, and how many calls of it succeed before one fails.
    pub fail: Option<(String, i64)>,
    log: Option<File>,
}

impl Settings {
    pub fn is_logging(&self) -> bool {
        self.log.is_some()
    }

    /// Threads, blocks and bytes of shared memory that one multiprocessor holds.
    pub fn multiprocessor(&self) -> (u32, u32, u32) {
        match self.arch {
            75 => (1024, 16, 64 << 10),
            ..80 => (2048, 32, 96 << 10),
            80 => (2048, 32, 164 << 10),
            81..=88 => (1536, 16, 100 << 10),
            90..110 => (2048, 32, 228 << 10),
            _ => (1536, 24, 100 << 10),
        }
    }

    /// The most shared memory that a block can opt in to.
    pub fn max_shared(&self) -> u32 {
        self.multiprocessor().2 - if self.arch >= 80 { 1024 } else { 0 }
    }
}

impl Default for Settings {
    fn default() -> Self {
        let text = |name: &str| std::env::var(format!("CUDASIM_{name}")).ok().filter(|value| !value.is_empty());
        let number =
            |name, default| text(name).map_or(default, |value| value.parse::<u64>().expect("CUDASIM_* wants a number"));
        Self {
            arch: number("ARCH", 90) as u32,
            driver: number("DRIVER", 13000) as u32,
            devices: number("DEVICES", 1).min(8) as usize,
            memory: number("MEMORY", 16 << 30),
            ptxas: number("PTXAS", 0) != 0,
            races: number("RACES", 1) != 0,
            peers: number("PEERS", 1) != 0,
            dump: text("DUMP").map(PathBuf::from),
            fail: text("FAIL").map(|value| {
                let (name, nth) = value.split_once(':').unwrap_or((&value, "1"));
                (name.to_owned(), nth.parse::<i64>().expect("CUDASIM_FAIL wants NAME:N") - 1)
            }),
            log: text("LOG").map(|path| {
                File::options().create(true).append(true).open(path).expect("CUDASIM_LOG cannot be opened")
            }),
        }
    }
}

pub enum Work {
    Kernel(Arc<Kernel>, Launch),
    /// `pageable` marks the ends, to and from, that are plain host pointers.
    Copy {
        to: u64,
        from: u64,
        len: u64,
        pageable: [bool; 2],
    },
    Upload(u64, Vec<u8>),
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: u64,
    },
    Free(u64),
    Callback(unsafe extern "C" fn(*mut c_void), usize),
    Stamp(Handle),
    /// Waits until a stream has done this many pieces of work.
    Wait(Handle, u64),
    /// A graph, or the rows of a copy.
    Sequence(Arc<Vec<Work>>),
    /// A graph's reference, which its copies and unfinished launches share.
    Retain(#[expect(dead_code, reason = "only dropping it matters")] Arc<UserObject>),
}

/// A destructor and its argument.
pub struct UserObject(pub unsafe extern "C" fn(*mut c_void), pub usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        call_back(self.0, self.1);
    }
}

pub struct Context {
    /// A primary context keeps its handle when it is reset, but not this.
    pub id: usize,
    pub device: usize,
    pub reachable: u32,
    pub default_stream: Handle,
    /// A kernel fault ruins its context for good.
    pub fault: Option<Code>,
    pub retained: u32,
}

#[derive(Default)]
pub struct Stream {
    pub context: Handle,
    /// Whether it orders itself against the default stream.
    pub blocking: bool,
    pub capture: Option<Handle>,
    /// How much of each stream's captured work this one comes after.
    pub follows: HashMap<Handle, usize>,
    /// The position up to which a query has been told "not ready".
    queried: u64,
    /// Whether the host function at the front of the queue has been started.
    calling: bool,
    queue: VecDeque<Work>,
    submitted: u64,
}

#[derive(Default)]
pub struct Event {
    pub position: Option<(Handle, u64)>,
    pub capture: Option<Handle>,
    pub follows: HashMap<Handle, usize>,
    pub context: Handle,
    pub time: Option<Instant>,
    pub timed: bool,
}

#[derive(Default)]
pub struct Capture {
    pub work: Vec<Work>,
    pub allocations: Vec<u64>,
    pub retained: Vec<Arc<UserObject>>,
    pub origin: Handle,
    pub thread: usize,
    pub mode: u32,
    pub invalid: bool,
}

pub struct Loaded {
    pub module: Module,
    pub globals: HashMap<String, u64>,
    pub context: Handle,
}

pub struct Entry {
    pub kernel: Arc<Kernel>,
    pub module: Handle,
    pub max_dynamic_shared: usize,
}

#[derive(Default)]
pub struct Driver {
    pub settings: Settings,
    pub initialised: bool,
    pub memory: Memory,
    pub primary: HashMap<usize, Handle>,
    pub contexts: HashMap<Handle, Context>,
    pub streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,
    pub captures: HashMap<Handle, Capture>,
    pub graphs: HashMap<Handle, Arc<Vec<Work>>>,
    pub modules: HashMap<Handle, Loaded>,
    pub functions: HashMap<Handle, Entry>,
    pub pools: Pools,
    /// One item for each reference that the caller holds.
    pub user_objects: HashMap<Handle, Vec<Arc<UserObject>>>,
    /// Limits and cache preferences, which are stored and have no effect.
    pub preferences: HashMap<(Handle, u32), u64>,
    handles: Handle,
}

impl Driver {
    pub fn handle(&mut self) -> Handle {
        self.handles += 16;
        0x1000 + self.handles
    }

    pub fn log(&self, event: &str, fields: std::fmt::Arguments) {
        if let Some(mut file) = self.settings.log.as_ref() {
            _ = file.write_all(format!("{{\"event\":\"{event}\",{fields}}}\n").as_bytes());
        }
    }

    pub fn device(&self, ordinal: i32) -> Outcome<usize> {
        usize::try_from(ordinal).ok().filter(|&device| device < self.settings.devices).ok_or(INVALID_DEVICE)
    }

    pub fn new_context(&mut self, device: usize) -> Handle {
        let handle = self.handle();
        let default_stream = self.new_stream(handle, false);
        self.contexts.insert(
            handle,
            Context { id: handle, device, reachable: 1 << device, default_stream, fault: None, retained: 0 },
        );
        handle
    }

    pub fn new_stream(&mut self, context: Handle, blocking: bool) -> Handle {
        let handle = self.handle();
        self.streams.insert(handle, Stream { context, blocking, ..Stream::default() });
        handle
    }

    /// The calling thread's context.
    pub fn context(&mut self) -> Outcome<&mut Context> {
        self.healthy(CURRENT.get())
    }

    fn healthy(&mut self, context: Handle) -> Outcome<&mut Context> {
        let context = self.contexts.get_mut(&context).ok_or(INVALID_CONTEXT)?;
        context.fault.map_or(Ok(context), Err)
    }

    /// Resolves the null, legacy and per-thread handles to the context's default stream.
    pub fn stream(&mut self, stream: Handle) -> Outcome<Handle> {
        if stream <= 2 {
            return Ok(self.context()?.default_stream);
        }
        self.healthy(self.streams.get(&stream).ok_or(INVALID_HANDLE)?.context).map(|_| stream)
    }

    pub fn allocate(&mut self, len: usize, owner: Owner) -> Outcome<u64> {
        if self.memory.used.saturating_add(len as u64) > self.settings.memory.min(MAX_IDLE_BYTES) {
            _ = self.drain_all();
        }
        if owner != Owner::Host && self.memory.used.saturating_add(len as u64) > self.settings.memory {
            return Err(OUT_OF_MEMORY);
        }
        self.log("alloc", format_args!("\"bytes\":{len},\"host\":{}", owner == Owner::Host));
        self.memory.allocate(len, owner).ok_or(OUT_OF_MEMORY)
    }

    /// Fails, and spoils the capture, when `stream` is being captured.
    pub fn forbid_capture(&mut self, stream: Handle, code: Code) -> Outcome {
        match self.capture(stream) {
            Some(capture) => {
                capture.invalid = true;
                Err(code)
            }
            None => Ok(()),
        }
    }

    /// Fails, and spoils them, when there are captures that `clashes` picks.
    pub fn forbid_captures(&mut self, code: Code, clashes: impl Fn(&Capture, &Stream) -> bool) -> Outcome {
        let streams = &self.streams;
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| clashes(capture, &streams[&capture.origin])) {
            capture.invalid = true;
            outcome = Err(complain(code, "this call is not allowed while a stream is being captured"));
        }
        outcome
    }

    /// For the calls that a capture's mode may prohibit: allocating, freeing and waiting.
    pub fn forbid_strict_captures(&mut self) -> Outcome {
        let (mode, thread) = (CAPTURE_MODE.get(), this_thread());
        self.forbid_captures(CAPTURE_UNSUPPORTED, |capture, _| match capture.thread == thread {
            true => mode != RELAXED_MODE && capture.mode != RELAXED_MODE,
            false => mode == GLOBAL_MODE && capture.mode == GLOBAL_MODE,
        })
    }

    pub fn capture(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.captures.get_mut(&self.streams.get(&stream)?.capture?)
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Outcome {
        let stream = self.stream(stream)?;
        if let Some(capture) = self.capture(stream) {
            if capture.invalid {
                return Err(CAPTURE_INVALIDATED);
            }
            if !matches!(work, Work::Stamp(_)) {
                capture.work.push(work);
                self.streams.entry(stream).and_modify(|state| *state.follows.entry(stream).or_default() += 1);
            }
            return Ok(());
        }
        let Stream { context, blocking, .. } = self.streams[&stream];
        let default = self.contexts[&context].default_stream;
        self.forbid_captures(CAPTURE_IMPLICIT, |_, origin| {
            stream == default && origin.blocking && origin.context == context
        })?;
        let precedes = |id, other: &Stream| {
            if stream == default { other.blocking && other.context == context } else { blocking && id == default }
        };
        let busy = self.streams.iter().filter(|(id, other)| !other.queue.is_empty() && precedes(**id, other));
        let waits: Vec<_> = busy.map(|(&id, other)| Work::Wait(id, other.submitted)).collect();
        let state = self.streams.get_mut(&stream).ok_or(INVALID_HANDLE)?;
        state.submitted += waits.len() as u64 + 1;
        state.queue.extend(waits.into_iter().chain([work]));
        if state.queue.len() > MAX_QUEUED {
            _ = self.drain(stream, u64::MAX);
        }
        Ok(())
    }

    pub fn position(&self, stream: Handle) -> (Handle, u64) {
        (stream, self.streams[&stream].submitted)
    }

    pub fn wait_for(&mut self, stream: Handle, count: u64) -> Outcome {
        self.log("sync", format_args!("\"stream\":{stream}"));
        self.finish(stream, count).map(|()| self.pools.release_above_thresholds())
    }

    fn finish(&mut self, stream: Handle, count: u64) -> Outcome {
        self.drain(stream, count)?;
        let context = self.streams.get(&stream).map(|stream| stream.context);
        context.map_or(Ok(()), |context| self.healthy(context).map(drop))
    }

    /// Unfinished work is "not ready" when first asked about, and finished the next time.
    pub fn query(&mut self, stream: Handle, count: u64) -> Outcome {
        if let Some(state) = self.streams.get_mut(&stream) {
            let pending = count.saturating_sub(state.submitted - state.queue.len() as u64) as usize;
            if state.queried < count && state.queue.iter().take(pending).any(|work| !matches!(work, Work::Stamp(_))) {
                state.queried = count;
                return Err(NOT_READY);
            }
        }
        self.finish(stream, count).map_err(|code| if code == BLOCKED { NOT_READY } else { code })
    }

    pub fn synchronize(&mut self, stream: Handle) -> Outcome {
        let stream = self.stream(stream)?;
        self.forbid_capture(stream, CAPTURE_UNSUPPORTED)?;
        // The default stream waits for the blocking ones, so it takes a marker.
        if self.contexts[&self.streams[&stream].context].default_stream == stream {
            self.submit(stream, Work::Stamp(0))?;
        }
        self.wait_for(stream, u64::MAX)
    }

    pub fn drain_all(&mut self) -> Outcome {
        self.drain_where(|_| true)
    }

    pub fn drain_context(&mut self, context: Handle) -> Outcome {
        self.drain_where(|stream| stream.context == context)
    }

    /// Newest stream first, the order least likely to hide a missing wait.
    fn drain_where(&mut self, wanted: impl Fn(&Stream) -> bool) -> Outcome {
        let busy = self.streams.iter().filter(|(_, stream)| !stream.queue.is_empty() && wanted(stream));
        let mut busy: Vec<_> = busy.map(|(&id, _)| id).collect();
        busy.sort_unstable();
        busy.into_iter().rev().map(|stream| self.drain(stream, u64::MAX)).fold(Ok(()), Result::and)
    }

    /// Runs a stream until it has done `count` pieces of work, or is `BLOCKED`.
    pub fn drain(&mut self, stream: Handle, count: u64) -> Outcome {
        while let Some(state) = self.streams.get_mut(&stream)
            && state.submitted - (state.queue.len() as u64) < count
        {
            let context = state.context;
            match state.queue.front() {
                None => break,
                Some(&Work::Wait(other, count)) => self.drain(other, count)?,
                Some(&Work::Callback(function, data)) => {
                    if !std::mem::replace(&mut state.calling, true) {
                        std::thread::spawn(move || {
                            call_back(function, data);
                            crate::api::resume(stream);
                        });
                    }
                    return Err(BLOCKED);
                }
                _ => {}
            }
            if let Some(work) = self.streams.get_mut(&stream).and_then(|state| state.queue.pop_front())
                && self.healthy(context).is_ok()
                && let Err(Fault(code, why)) = self.perform(&work)
            {
                self.contexts.entry(context).and_modify(|context| context.fault = Some(complain(code, &why)));
            }
        }
        Ok(())
    }

    /// Host functions cannot be lazy: the caller may wait for one without calling the driver again.
    pub fn start_callbacks(&mut self) {
        _ = self.drain_where(|stream| stream.queue.iter().any(|work| matches!(work, Work::Callback(..))));
    }

    pub fn end_callback(&mut self, stream: Handle) {
        if let Some(state) = self.streams.get_mut(&stream) {
            state.queue.pop_front();
            state.calling = false;
        }
        self.start_callbacks();
    }

    fn perform(&mut self, work: &Work) -> Result<(), Fault> {
        let freed = || Fault(ILLEGAL_ADDRESS, "memory was freed before the work queued on it ran".into());
        let at = |address, len| self.memory.resolve(address, len).ok_or_else(freed);
        match work {
            Work::Kernel(kernel, _) if kernel.is_unloaded.load(Ordering::Relaxed) => {
                return Err(Fault(
                    ILLEGAL_ADDRESS,
                    format!("a graph launched {} after its module was unloaded", kernel.name),
                ));
            }
            Work::Kernel(kernel, launch) => self.report(kernel, launch, &exec::run(kernel, launch, &self.memory)?),
            &Work::Copy { to, from, len, pageable } => {
                let end = |address, pageable| if pageable { Ok(address as *mut u8) } else { at(address, len) };
                // SAFETY: `at` checks each range; pageable ones are the caller's promise.
                unsafe { end(to, pageable[0])?.copy_from(end(from, pageable[1])?, len as usize) }
            }
            // SAFETY: `at` checks the range.
            Work::Upload(to, bytes) => unsafe { at(*to, bytes.len() as u64)?.copy_from(bytes.as_ptr(), bytes.len()) },
            Work::Fill { to, pattern, count } => {
                let len = count * pattern.len() as u64;
                // SAFETY: `at` checks the range, and nothing else runs while the driver is locked.
                match (unsafe { std::slice::from_raw_parts_mut(at(*to, len)?, len as usize) }, &pattern[..]) {
                    (bytes, &[byte]) => bytes.fill(byte),
                    (bytes, _) => bytes.chunks_exact_mut(pattern.len()).for_each(|item| item.copy_from_slice(pattern)),
                }
            }
            Work::Free(address) => self.free(*address).ok_or_else(freed)?,
            &Work::Callback(function, data) => call_back(function, data),
            Work::Stamp(event) => drop(self.events.entry(*event).and_modify(|event| event.time = Some(Instant::now()))),
            Work::Wait(..) | Work::Retain(_) => {}
            Work::Sequence(all) => return all.iter().try_for_each(|work| self.perform(work)),
        }
        Ok(())
    }

    pub fn free(&mut self, address: u64) -> Option<()> {
        let len = self.memory.near(address)?.len;
        self.log("free", format_args!("\"bytes\":{len}"));
        self.pools.note_free(address, len);
        self.memory.release(address)
    }

    fn report(&self, kernel: &Kernel, launch: &Launch, counters: &Counters) {
        let traffic = |Traffic { requests, accesses, bytes, sectors }| {
            format!("{{\"requests\":{requests},\"accesses\":{accesses},\"bytes\":{bytes},\"sectors\":{sectors}}}")
        };
        let Counters { warp_instructions, loads, stores, shared_requests, bank_conflicts, local_accesses, atomics } =
            *counters;
        self.log(
            "launch",
            format_args!(
                "\"kernel\":{:?},\"grid\":{:?},\"block\":{:?},\"warp_instructions\":{warp_instructions},\"loads\":{},\"stores\":{},\
                 \"shared_requests\":{shared_requests},\"bank_conflicts\":{bank_conflicts},\"local_accesses\":{local_accesses},\
                 \"atomics\":{atomics},\"fusable_float_ops\":{},\"dependent\":{}",
                kernel.name, launch.grid, launch.block, traffic(loads), traffic(stores), kernel.fusable_float_ops,
                launch.is_dependent
            ),
        );
    }
}

//! The instruction sets, and the one loop that the compiler vectorises for each of them.
//!
//! A kernel is a branch-free function of one element, which [`map!`] inlines into that loop. Only what the compiler
//! cannot find is written by hand: moving memory in `x86` and `neon`, and converting it in `cast`.

#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
#[path = "neon.rs"]
mod arch;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[path = "x86.rs"]
mod arch;
#[cfg(not(any(
    all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"),
    all(target_arch = "x86_64", target_feature = "sse2"),
)))]
#[path = "portable.rs"]
mod arch;
#[cfg(feature = "std")]
mod lookahead;
#[cfg(feature = "std")]
mod transpose;

use super::policy::Policy;
use arch::Level;
use core::mem::MaybeUninit;
#[cfg(feature = "std")]
pub(crate) use {
    lookahead::{Ahead, Lookahead, Rows},
    transpose::Transposition,
};

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Simd(Level);

impl Simd {
    pub const PORTABLE: Self = Self(Level::Portable);

    /// From the least capable up. Without `std`, these are the ones that the build's target guarantees.
    pub fn available() -> impl Iterator<Item = Self> {
        Level::ALL.iter().filter(|level| level.is_present()).map(|&level| Self(level))
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    /// The named level if the processor has it, and otherwise the best that it has.
    #[cfg(feature = "std")]
    pub fn at_most(name: &str) -> Self {
        Self::available().find(|simd| simd.name().eq_ignore_ascii_case(name)).unwrap_or_else(|| {
            let (names, best) = (Self::available().map(Self::name).collect::<Vec<_>>(), Self::best());
            log::warn!("CASTIRON_SIMD is `{name}`, but this processor has only {names:?}; using {}", best.name());
            best
        })
    }

    #[cfg(feature = "std")]
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// Writes `element(i)` to each `out[i]`. Mark the closure `#[inline(always)]` and `move`.
    ///
    /// # Safety
    /// `out` must be aligned and have room for `len` elements, none of which the closure reads.
    #[inline(always)]
    pub unsafe fn fill<T>(self, out: *mut T, len: usize, element: impl Fn(usize) -> T) {
        // SAFETY: the caller vouches for the memory, and `self` for the instruction set.
        unsafe {
            self.fill_groups::<T, 1>(
                out,
                len,
                #[inline(always)]
                move |index, _| element(index),
            )
        }
    }

    /// Writes `element(i, j)` to each `out[i * N + j]`.
    ///
    /// # Safety
    /// As for [`Self::fill`], with room for `groups * N` elements.
    #[inline(always)]
    pub unsafe fn fill_groups<T, const N: usize>(
        self,
        out: *mut T,
        groups: usize,
        element: impl Fn(usize, usize) -> T,
    ) {
        // SAFETY: the caller vouches for the memory.
        let out: &mut [[MaybeUninit<T>; N]] = unsafe { core::slice::from_raw_parts_mut(out.cast(), groups) };
        self.vectorise(
            out,
            #[inline(always)]
            move |out| {
                let mut index = 0;
                // Plain loops: there are hundreds of copies of this, and iterators would double the time to compile them.
                while index < out.len() {
                    let mut member = 0;
                    while member < N {
                        out[index][member] = MaybeUninit::new(element(index, member));
                        member += 1;
                    }
                    index += 1;
                }
            },
        );
    }

    /// Compiles `body` for this instruction set. Taking `out` as a parameter tells the compiler that nothing aliases it.
    #[inline(always)]
    pub fn vectorise<T>(self, out: &mut [T], body: impl FnOnce(&mut [T])) {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        // SAFETY: a `Simd` holds only a level that is present.
        unsafe {
            arch::vectorise(self.0, out, body)
        };
        // Other targets have their vector instructions in the baseline.
        #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
        baseline(out, body);
    }
}

#[inline(never)]
fn baseline<T>(out: &mut [T], body: impl FnOnce(&mut [T])) {
    body(out);
}

/// What a kernel works on: `len` contiguous elements of each argument and of the result, a byte or more each.
///
/// Whoever runs a kernel promises that the pointers it uses are aligned and valid for that many elements of the
/// kernel's types, and that `out` overlaps no argument.
///
/// Pass it by reference. A copy reads several fresh fields at once, and such a load waits for all earlier stores,
/// streamed ones included.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub simd: Simd,
    pub args: [*const u8; 3],
    pub out: *mut u8,
    pub len: usize,
}

impl Block {
    pub fn unary(simd: Simd, arg: *const u8, out: *mut u8, len: usize) -> Self {
        Self { simd, args: [arg; 3], out, len }
    }
}

/// Applies `|a: A, b: B| result` to a [`Block`]. Needs an `unsafe` block that keeps the promises made there.
macro_rules! map {
    ($block:expr, |$($arg:ident: $type:ty),+| $result:expr) => {{
        let block: &$crate::backend::cpu::simd::Block = &$block;
        let $crate::backend::cpu::simd::Block { simd, args: [$($arg,)+ ..], out, len } = *block;
        simd.fill(out.cast(), len, #[inline(always)] move |index| {
            $(let $arg = $arg.cast::<$type>().add(index).read();)+
            $result
        })
    }};
}
pub(crate) use map;

/// Evaluates `$body` with `$alias` naming the unsigned integer of `$bytes` bytes.
macro_rules! with_word {
    ($bytes:expr, $alias:ident => $body:expr) => {
        $crate::backend::cpu::simd::with_type!($bytes, $alias: [1 => u8, 2 => u16, 4 => u32, _ => u64] $body)
    };
}
pub(crate) use with_word;

/// Evaluates `$body` with `$alias` naming the type that `$key` selects.
macro_rules! with_type {
    ($key:expr, $alias:ident: [$($pattern:pat => $type:ty),+] $body:expr) => {
        match $key {
            $($pattern => {
                type $alias = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_type;

/// How to go through memory that is too large for the caches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Streaming {
    /// How far ahead to ask for the source.
    pub prefetch_bytes: usize,
    /// The parts of the range to work on in turns.
    pub fronts: usize,
}

impl Streaming {
    pub const IN_ORDER: Self = Self { prefetch_bytes: 0, fronts: 1 };

    pub fn new(policy: &Policy) -> Self {
        Self { prefetch_bytes: policy.prefetch_bytes, fronts: policy.fronts }
    }

    /// Visits each of `0..len` once, going round the fronts.
    #[inline(always)]
    pub fn order(self, len: usize) -> impl Iterator<Item = usize> {
        // An odd distance keeps the fronts out of each other's cache sets.
        let (apart, mut turn, mut next) = (len.div_ceil(self.fronts) | 1, 0, 0);
        (0..len).map(move |_| {
            if next >= len {
                turn += 1;
                next = turn;
            }
            next += apart;
            next - apart
        })
    }
}

/// The kernels that an instruction set may have by hand. Each returns `false`, having done nothing, if it has not.
///
/// The `unsafe` ones ask for the promises of [`Block`].
#[allow(unused_variables)]
pub(crate) trait Native: Copy {
    /// Whether [`Self::stream`] does better than a plain copy.
    fn can_stream(self) -> bool {
        false
    }

    /// Copies between distinct memory, past the caches. Call [`Self::fence`] before anything else uses `to`.
    unsafe fn stream(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller gives two valid ranges that do not overlap.
        unsafe { to.copy_from_nonoverlapping(from, bytes) }
    }

    /// [`Self::stream`] for each row, while `ahead` keeps pace. Reads and writes overlap only if they come in turns.
    #[cfg(feature = "std")]
    unsafe fn stream_rows(self, rows: &Rows, ahead: &mut [Lookahead]) {
        // SAFETY: passed on from the caller.
        rows.for_each(ahead, |from, to, bytes| unsafe { self.stream(from, to, bytes) });
    }

    /// Waits for this thread's streamed stores.
    fn fence(self) {}

    /// Asks for the line that holds this address, which need not be valid.
    fn prefetch(self, address: *const u8) {}

    /// Also declines a matrix that is too small for its vectors. It advances `ahead` as it goes.
    #[cfg(feature = "std")]
    unsafe fn transpose(self, matrix: &Transposition, ahead: &mut Lookahead) -> bool {
        false
    }

    /// [`Self::transpose`] of runs that are in the cache, an odd number of lines apart.
    #[cfg(feature = "std")]
    unsafe fn transpose_in_cache(self, matrix: &Transposition) -> bool {
        false
    }
}

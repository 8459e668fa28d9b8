//! Targets with no kernels of their own. The compiler still vectorises for whatever the build enables.

use super::{Native, Simd, fill_portable};
use core::mem::MaybeUninit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Portable,
}

impl Level {
    pub const ALL: &[Self] = &[Self::Portable];

    pub fn is_present(self) -> bool {
        true
    }

    #[cfg(feature = "std")]
    pub fn name(self) -> &'static str {
        "portable"
    }
}

/// # Safety
/// None here; other targets need `level` to be present.
#[inline(always)]
pub(super) unsafe fn fill<T, const N: usize>(
    _level: Level,
    out: &mut [[MaybeUninit<T>; N]],
    element: impl Fn(usize, usize) -> T,
) {
    fill_portable(out, element);
}

impl Native for Simd {}

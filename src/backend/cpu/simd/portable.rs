//! Targets with no kernels of their own. The compiler still vectorises for whatever the build enables.

use super::{Native, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl Native for Simd {}

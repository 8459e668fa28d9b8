//! Keeps the loops that a thread has compiled lately. Compiling takes longer than one token's work.

use crate::program::Kernel;
use crate::recent::Recent;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use std::hash::{BuildHasher, Hash};
use std::{rc::Rc, thread::LocalKey};

/// The patterns that compiling folds in: a job's scalars, and then for each track its value if it has only one.
pub(super) type Numbers = SmallVec<[Option<u64>; 24]>;

pub(super) struct Compiled<Context, Loops> {
    kernel: Kernel,
    pub context: Context,
    pub loops: Loops,
}

impl<Context: Hash + Eq, Loops> Compiled<Context, Loops> {
    /// `compile` must depend on nothing but the kernel and the context.
    pub fn get(
        recent: &'static LocalKey<Recent<Self>>,
        kernel: &Kernel,
        context: Context,
        compile: impl FnOnce(&Context) -> Loops,
    ) -> Rc<Self> {
        let hash = FxBuildHasher.hash_one((kernel, &context));
        Recent::find(recent, hash).filter(|known| known.context == context && known.kernel == *kernel).unwrap_or_else(
            || Recent::keep(recent, hash, Self { kernel: kernel.clone(), loops: compile(&context), context }),
        )
    }
}

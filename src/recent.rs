//! What a thread has made lately, for work that takes longer to set up than to do.

use rustc_hash::FxHashMap;
use std::{cell::RefCell, rc::Rc, thread::LocalKey};

/// Enough for a model's layer at several batch sizes. When they are full, all go.
const KEPT: usize = 256;

/// Entries by a hash of what they depend on. Whoever finds one must check that it fits.
pub(crate) struct Recent<T>(RefCell<FxHashMap<u64, Rc<T>>>);

impl<T> Recent<T> {
    pub const fn new() -> Self {
        Self(RefCell::new(FxHashMap::with_hasher(rustc_hash::FxBuildHasher)))
    }

    pub fn find(recent: &'static LocalKey<Self>, hash: u64) -> Option<Rc<T>> {
        recent.try_with(|recent| recent.0.borrow().get(&hash).cloned()).ok().flatten()
    }

    /// A thread that is ending keeps nothing.
    pub fn keep(recent: &'static LocalKey<Self>, hash: u64, entry: T) -> Rc<T> {
        let entry = Rc::new(entry);
        _ = recent.try_with(|recent| {
            let mut entries = recent.0.borrow_mut();
            if entries.len() == KEPT {
                entries.clear();
            }
            entries.insert(hash, entry.clone());
        });
        entry
    }
}

//! Device buffers, and a bounded pool of freed ones.

use crate::backend::{Buffer, Memory, Place, unpoisoned};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

/// Freed buffers with their sizes, oldest first. One in-order queue uses them all, so reuse needs no wait.
pub(super) struct Pool<B> {
    free: Mutex<VecDeque<(B, usize)>>,
    most_bytes: usize,
}

impl<B> Pool<B> {
    /// Bounds the search for a size.
    const MOST_BUFFERS: usize = 64;

    pub fn new(most_bytes: usize) -> Arc<Self> {
        Arc::new(Self { free: Mutex::default(), most_bytes })
    }

    pub fn take(&self, capacity: usize) -> Option<B> {
        let mut free = unpoisoned(self.free.lock());
        let found = free.iter().rposition(|&(_, size)| size == capacity)?;
        free.remove(found).map(|(buffer, _)| buffer)
    }

    pub fn clear(&self) {
        unpoisoned(self.free.lock()).clear();
    }

    fn give(&self, buffer: B, capacity: usize) {
        if capacity <= self.most_bytes {
            let mut free = unpoisoned(self.free.lock());
            free.push_back((buffer, capacity));
            while free.len() > Self::MOST_BUFFERS || free.iter().map(|(_, size)| size).sum::<usize>() > self.most_bytes
            {
                free.pop_front();
            }
        }
    }
}

/// A tensor's storage.
pub(super) struct Allocation<B> {
    /// Present until the drop.
    buffer: Option<B>,
    /// What the elements take.
    bytes: usize,
    /// The buffer's size.
    pub capacity: usize,
    /// Where the buffer goes afterwards: nowhere, if the user may hold it too.
    pool: Mutex<Weak<Pool<B>>>,
}

impl<B> Allocation<B> {
    pub fn new(buffer: B, bytes: usize, capacity: usize, pool: Weak<Pool<B>>) -> Self {
        Self { buffer: Some(buffer), bytes, capacity, pool: Mutex::new(pool) }
    }

    pub fn buffer(&self) -> &B {
        self.buffer.as_ref().expect("only the drop takes the buffer")
    }

    /// The buffer, for the user. It will never be reused.
    pub fn expose(&self) -> &B {
        *unpoisoned(self.pool.lock()) = Weak::new();
        self.buffer()
    }
}

impl<B: Send + Sync + 'static> Buffer for Allocation<B> {
    fn memory(&self) -> Memory<'_> {
        Memory { place: Place::Object(self), bytes: self.bytes }
    }
}

impl<B> Drop for Allocation<B> {
    fn drop(&mut self) {
        if let (Some(pool), Some(buffer)) = (unpoisoned(self.pool.lock()).upgrade(), self.buffer.take()) {
            pool.give(buffer, self.capacity);
        }
    }
}

//! A few threads that each read, convert and write a piece at a time, so that the three overlap.

use crate::error::Result;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

/// Enough to keep a disk and a device busy; the library spreads each piece over the cores. Memory grows with this.
const WORKERS: usize = 4;

/// A panic in another thread ends the run anyway, so poison says nothing new.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes the tasks in order, and stops at the first failure. Each thread has its own `S` to reuse.
pub fn for_each<T, S: Default>(
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T, &mut S) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(Ok(tasks));
    let next = || lock(&queue).as_mut().ok()?.next();
    let run = || {
        let mut state = S::default();
        if let Err(error) = std::iter::from_fn(next).try_for_each(|task| work(task, &mut state)) {
            let mut queue = lock(&queue);
            if queue.is_ok() {
                *queue = Err(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..WORKERS {
            // With fewer threads the same work only takes longer.
            let _ = thread::Builder::new().spawn_scoped(scope, run);
        }
        run();
    });
    queue.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)
}

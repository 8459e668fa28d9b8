//! Counts this binary's heap use.

use crate::common::process::{Child, has_simulator, is_child};
use crate::stream;
use castiron::cuda::StreamExt;
use castiron::{Mode, bf16};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

pub fn live_bytes() -> isize {
    LIVE_BYTES.load(Relaxed)
}

/// By this thread.
pub fn heap_calls() -> usize {
    CALLS.get()
}

#[test]
fn a_warm_flat_call_does_not_touch_the_heap() {
    let Some(stream) = stream() else { return };
    let (mut x, mut y) = (stream.alloc_zeros::<f32>(1000).unwrap(), stream.alloc_zeros::<bf16>(1000).unwrap());
    let mut calls = || {
        let before = CALLS.get();
        stream.cast_into(&x, &mut y).unwrap();
        stream.cast_into_with(&x, &mut y, Mode::stochastic(1)).unwrap();
        stream.clip_in_place(&mut x, 0.0, 1.0).unwrap();
        CALLS.get() - before
    };
    calls();
    assert_eq!(calls(), 0);
}

#[test]
fn a_warm_into_call_is_one_launch_and_nothing_else() {
    if is_child() {
        let stream = stream().unwrap();
        let (x, mut y) = (stream.alloc_zeros::<f32>(1000).unwrap(), stream.alloc_zeros::<bf16>(1000).unwrap());
        for _ in 0..std::env::var("CALLS").unwrap().parse().unwrap() {
            stream.cast_into(&x, &mut y).unwrap();
        }
        return stream.synchronize().unwrap();
    }
    if has_simulator() {
        let [once, thrice] = ["1", "3"].map(|calls| Child::run(&[("CALLS", calls)]));
        assert_eq!((thrice.count("launch"), thrice.events.len()), (3, once.events.len() + 2));
    }
}

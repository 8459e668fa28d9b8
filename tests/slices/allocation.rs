//! Counts each thread's allocations.

use castiron::{F8E4M3, Mode, bf16};
use std::alloc::{GlobalAlloc, Layout, System};
use std::{cell::Cell, hint::black_box};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does the work, and the counter needs no allocation.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn slices_and_arrays_allocate_nothing() {
    assert_eq!(allocations_in(|| drop(black_box(Box::new(1)))), 1, "the counter is not counting");
    // The first call copies whichever settings the environment has.
    castiron::cast_array::<u8, 1>([0.0f32]);

    let (mut source, mut halves, mut bytes) = (super::ramp(20_000), [bf16::ZERO; 20_000], [F8E4M3::ONE; 20_000]);
    let allocations = allocations_in(|| {
        castiron::cast_into(&source, &mut halves).unwrap();
        castiron::cast_into_with(&halves, &mut bytes, Mode::stochastic(1)).unwrap();
        castiron::clip_into(&[1, 2], &mut [0; 2], 0, 1).unwrap();
        castiron::clip_in_place(&mut source, 0.0, 1.0).unwrap();
        castiron::cast_in_place_with::<i16>(&mut source, Mode::SATURATE).unwrap();
        black_box(castiron::cast_array::<f64, 3>([1u64, 2, 3]));
        black_box(castiron::clip_array([1.0f32, 2.0], None, 1.5)).unwrap();
        castiron::cast_into(&source, &mut [0u8; 1]).unwrap_err();
    });
    assert_eq!(allocations, 0);
}

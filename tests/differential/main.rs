//! Random work through the public API, on every device in use, against the scalar definition.
//!
//! A seed decides all of a trial, so devices that each match the definition match each other. A failure prints the
//! command that replays it. `CASTIRON_SEEDS=FIRST..END` picks the trials, and `CASTIRON_SECONDS` ends each test early.
//!
//! A kind of work is a module with a test that hands one trial to [`trial::run`].

#[path = "../common/mod.rs"]
mod common;

mod casts;
mod chains;
mod indexed;
mod lists;
mod placed;
mod products;
mod reductions;
mod schemes;
mod transposed;
mod trial;
mod updates;
mod values;

use castiron::{Dyn, DynTensor, TensorView, traits::Kind};
use common::process::Child;
use values::Values;

/// Each moves the thresholds of the fast paths to where small tensors cross them, and makes their pieces uneven.
const TUNINGS: [(&str, &str); 3] = [
    (
        "avx2",
        "cpu_stream_from=0,cpu_parallel_from=4096,cpu_long_row=40,cpu_cached_from=0,\
         cpu_group_strip=300,cpu_kept=2000,cpu_lanes=24,cpu_transposed_depth=5,cpu_transposed_strip=700,\
         cpu_slab=64,\
         cuda_max_segment=1024,cuda_plenty_of_units=1,cuda_short_row_threads=32,cuda_team_block=32,\
         cuda_threads=512,cuda_max_launch=1000,cuda_min_tile_fill=0,cuda_min_ragged_chunks=1,\
         cuda_min_box=1,cuda_spread_below=0,cuda_box_threads=64,cuda_box_bytes=512,cuda_few_chunks=0,\
         portable_groups=3,portable_least_tiled=1,portable_staging_bytes=1000,portable_segment=64",
    ),
    (
        "avx2",
        "cpu_block=37,cpu_tile_read=72,cpu_tile_write=264,cpu_strip=100,cpu_join_rows_below=9,cpu_parallel_from=0,\
         cpu_stream_from=20000,cpu_fronts=3,cpu_stream_block=100,cpu_group_strip=64,cpu_lanes=256,\
         cuda_block_unroll=1,cuda_long_row_threads=256,cuda_min_segment=1024,cuda_short_row_unroll=4,\
         cuda_bytes_in_flight=16,cuda_tile_bytes=4096,cuda_gather_unroll=1,cuda_code_budget=64,\
         cuda_min_box=1,cuda_min_boxes=1,cuda_min_tile_fill=101,cuda_min_row_bytes=9999,cuda_light_bytes=64,\
         portable_threads=32,portable_lanes=2,portable_tile_side=8,portable_window_bytes=4096,portable_least_run=2",
    ),
    ("portable", "cpu_parallel_from=1000,cuda_few_chunks=0"),
];

// The model of the schemes, which the tests of the quantisers share, asks for these three.

fn assert_same(got: &TensorView<'_, impl Kind>, want: &TensorView<'_, impl Kind>, what: &str) {
    Values::of(got).assert_equals(&Values::of(want), what);
}

fn fetched(tensor: &TensorView<'_, impl Kind>) -> DynTensor {
    Values::of(tensor).tensor()
}

fn floats(tensor: &TensorView<'_, Dyn>) -> Vec<f32> {
    Values::of(tensor).codes.into_iter().map(|code| values::float(tensor.dtype(), code) as f32).collect()
}

#[test]
fn no_tuning_changes_a_result() {
    for (simd, tuning) in TUNINGS {
        let settings = [("CASTIRON_TUNE", tuning), ("CASTIRON_SIMD", simd)];
        Child::run_tests(&["--skip", "no_tuning_changes_a_result"], &settings);
    }
}

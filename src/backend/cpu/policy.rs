//! Every tuning constant of the CPU back end. They were chosen on AMD Zen 3.

/// The most elements that a block can have. Without `std` the stack may be a few kilobytes in all.
pub(crate) const MAX_BLOCK_LEN: usize = if cfg!(feature = "std") { 1024 } else { 64 };

/// Sizes of a job count the bytes that it reads and those that it writes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), allow(dead_code))]
pub(crate) struct Policy {
    pub block_len: usize,
    pub stream_block_len: usize,
    pub stream_from_bytes: usize,
    pub prefetch_bytes: usize,
    pub fronts: usize,
    pub parallel_from_bytes: usize,
    pub tile_read_bytes: usize,
    pub tile_write_bytes: usize,
    pub join_rows_below: usize,
    pub cached_from_bytes: usize,
    pub cache_bytes: usize,
}

impl Policy {
    /// `tuned(name, default)` may replace each value. Whatever it gives, results stay the same.
    pub fn new(tuned: impl Fn(&'static str, usize) -> usize) -> Self {
        let block = |name, default| tuned(name, default).clamp(1, MAX_BLOCK_LEN);
        let tile = |name, default| tuned(name, default).clamp(8, 1 << 13);
        Self {
            // A few registers of this many `f32` stay in a 32 KiB first-level cache.
            block_len: block("cpu_block", 1024),
            // Memory works only while requests keep coming, so a long stretch of arithmetic leaves it idle.
            stream_block_len: block("cpu_stream_block", 256),
            // From the size of a last-level cache on, a result would be evicted before anyone reads it. Streaming
            // then saves reading each line in order to overwrite it.
            stream_from_bytes: tuned("cpu_stream_from", 32 << 20),
            // Latency times bandwidth, and a margin.
            prefetch_bytes: tuned("cpu_prefetch", 1024),
            // The hardware prefetches only so far along one stream, and stops at each page. Reading four at once
            // gets 40% more from memory.
            fronts: tuned("cpu_fronts", 4).clamp(1, 64),
            // Waking another thread takes about as long as one core needs for this much.
            parallel_from_bytes: tuned("cpu_parallel_from", 2 << 20),
            // The runs in which a transposition reads and writes. Shorter ones waste DRAM's open rows; with longer
            // ones, the tile being prefetched evicts itself when strides are powers of two.
            tile_read_bytes: tile("cpu_tile_read", 512),
            tile_write_bytes: tile("cpu_tile_write", 512),
            // Copying shorter rows together into a block costs less than starting the kernels for each.
            join_rows_below: tuned("cpu_join_rows_below", 128),
            // Allocators keep smaller buffers themselves, and map fresh pages for larger ones.
            cached_from_bytes: tuned("cpu_cached_from", 128 << 10),
            // Holds the temporaries of a loop over large tensors, and is little beside them.
            cache_bytes: tuned("cpu_cache", 1 << 30),
        }
    }
}

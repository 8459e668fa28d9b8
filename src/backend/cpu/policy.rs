//! Every tuning constant of the CPU back end. They were chosen on AMD Zen 3.

/// The most elements that a block can have. Without `std` the stack may be a few kilobytes in all.
pub(crate) const MAX_BLOCK_LEN: usize = if cfg!(feature = "std") { 1024 } else { 64 };

/// A thread's share of a job grows beyond the second-level cache only while there are still this many shares.
#[cfg(feature = "std")]
pub(crate) const FEWEST_SHARES: usize = 32;

/// Sizes of a job count the bytes that it reads and those that it writes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), allow(dead_code))]
pub(crate) struct Policy {
    pub block_len: usize,
    pub stream_block_bytes: usize,
    pub stream_from_bytes: usize,
    pub stream_part_from_bytes: usize,
    pub prefetch_bytes: usize,
    pub fronts: usize,
    pub parallel_from_bytes: usize,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub pooled_product_gain: usize,
    pub tile_read_bytes: usize,
    pub tile_write_bytes: usize,
    pub strip_bytes: usize,
    pub slab_side: usize,
    pub turning_quarters: usize,
    pub busy_turning_quarters: usize,
    pub slab_lead: usize,
    pub join_rows_below: usize,
    pub long_row_len: usize,
    pub group_strip_bytes: usize,
    pub transposed_strip_len: usize,
    pub transposed_depth: usize,
    pub lanes: usize,
    pub kept_len: usize,
    pub cached_from_bytes: usize,
    pub cache_bytes: usize,
}

impl Policy {
    /// `tuned(name, default)` may replace each value. Whatever it gives, results stay the same.
    pub fn new(tuned: impl Fn(&'static str, usize) -> usize) -> Self {
        let tile = |name, default| tuned(name, default).clamp(8, 1 << 13);
        Self {
            // A few registers of this many `f32` stay in a 32 KiB first-level cache.
            block_len: tuned("cpu_block", 1024).clamp(1, MAX_BLOCK_LEN),
            // Memory works only while requests keep coming, so a long stretch of arithmetic leaves it idle. A core also
            // drops prefetches when it is asked for more than about twenty lines at once.
            stream_block_bytes: tuned("cpu_stream_block", 1024).min(1 << 16),
            // From half of a last-level cache on, which other work shares, a result would be evicted before anyone
            // reads it. Streaming then saves reading each line in order to overwrite it.
            stream_from_bytes: tuned("cpu_stream_from", 16 << 20),
            // The same for one tensor of a list that is so large. A smaller one is over before its prefetches arrive.
            stream_part_from_bytes: tuned("cpu_stream_part_from", 64 << 10),
            // Latency times bandwidth, and a margin.
            prefetch_bytes: tuned("cpu_prefetch", 1024),
            // The hardware prefetches only so far along one stream, and stops at each page. Reading four at once
            // gets 40% more from memory.
            fronts: tuned("cpu_fronts", 4).clamp(1, 64),
            // Waking another thread takes about as long as one core needs for this much.
            parallel_from_bytes: tuned("cpu_parallel_from", 2 << 20),
            // How many times smaller a product of a matrix and a vector may be, if the pool's threads need no waking.
            pooled_product_gain: tuned("cpu_pooled_product", 16).max(1),
            // The runs in which a transposition reads and writes. Shorter ones waste DRAM's open rows; with longer
            // ones, the tile being prefetched evicts itself when strides are powers of two.
            tile_read_bytes: tile("cpu_tile_read", 256),
            tile_write_bytes: tile("cpu_tile_write", 512),
            // The part of a tile that is turned at a time. It should still be in the first-level cache when it is written.
            strip_bytes: tuned("cpu_strip", 8 << 10).min(1 << 20),
            // A slab of `f32` then takes half of the second-level cache, and both its sides are long runs.
            slab_side: tuned("cpu_slab", 256).clamp(1, 1 << 10),
            // The runs of a slab's source by which prefetches lead.
            slab_lead: tuned("cpu_slab_lead", 8).min(1 << 10),
            // The part of its next input that a transposition prefetches while it turns the present one. That is its share
            // of the time, which is less where arithmetic follows.
            turning_quarters: tuned("cpu_turning", 3).min(4),
            busy_turning_quarters: tuned("cpu_busy_turning", 1).min(4),
            // Copying shorter rows together into a block costs less than starting the kernels for each.
            join_rows_below: tuned("cpu_join_rows_below", 128).min(1 << 20),
            // From here on, starting a hand-written loop for each row costs less than passing blocks through registers.
            long_row_len: tuned("cpu_long_row", 256).max(1),
            // What a strip of groups reads and writes. Less would not hide the cost of finding it and of starting the
            // loops for its scales, and more would not stay in the second-level cache beside the next one.
            group_strip_bytes: tuned("cpu_group_strip", 256 << 10).min(1 << 22),
            // The elements in one where an operand is transposed, which needs runs of some length both ways.
            transposed_strip_len: tuned("cpu_transposed_strip", 64 << 10).clamp(1, 1 << 20),
            transposed_depth: tile("cpu_transposed_depth", 128),
            // The groups to take side by side where they run down the slow axis. They make the runs that memory sees.
            lanes: tile("cpu_lanes", 4096),
            // Up to this many elements, fetching a value from the last-level cache beats computing it again.
            kept_len: tuned("cpu_kept", 512 << 10).min(1 << 24),
            // Allocators keep smaller buffers themselves, and map fresh pages for larger ones.
            cached_from_bytes: tuned("cpu_cached_from", 128 << 10),
            // Holds the temporaries of a loop over large tensors, and is little beside them.
            cache_bytes: tuned("cpu_cache", 1 << 30),
        }
    }

    /// The length of a block of a job that is too large for the caches, given its widest input and output.
    pub fn stream_block_len(&self, read_bits: usize, written_bits: usize) -> usize {
        // Streamed stores queue up where prefetches would be dropped, so twice as many may come at once.
        (self.stream_block_bytes * 8 / read_bits.max(written_bits / 2).max(1)).clamp(1, self.block_len)
    }
}

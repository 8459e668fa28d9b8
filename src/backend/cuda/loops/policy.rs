//! Every tuning decision of the CUDA back end, as pure functions. build.rs shares this file.

use super::variant::{Access, Form, Variant};

/// The widest access that every supported GPU has.
pub const VECTOR_BITS: u32 = 128;
/// `lanes_per_line` in `tiled.cuh`.
pub const LANES_PER_LINE: u32 = 8;
/// The most elements that a lane moves between global and shared memory at once.
pub const LONGEST_RUN: u32 = 16;
/// The most that a thread of a box collects from its inputs at once. An element counts as at least 16 bits, since the
/// address of each takes a register.
const BOX_INPUT_BITS: u32 = 512;
pub const CACHE_LINE_BITS: u32 = 128 * 8;
pub const WARP: u32 = 32;

/// The tuning constants. `CASTIRON_TUNE=cuda_threads=512,…` overrides a field by its name after `cuda_`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub threads: u32,
    pub light_threads: u32,
    pub light_bytes: u32,
    pub light_row_bytes: u32,
    pub bytes_in_flight: u32,
    pub spread_below: u32,
    pub thin_elements: u32,
    pub max_unroll: u32,
    pub code_budget: u32,
    pub tile_bytes: u32,
    pub min_tile_fill: u32,
    pub box_threads: u32,
    pub box_bytes: u32,
    pub box_alignment: u32,
    pub min_box: u32,
    pub min_boxes: u32,
    pub min_row_bytes: u32,
    pub gather_unroll: u32,
    pub min_ragged_chunks: u32,
    pub max_launch: u32,
    pub block_unroll: u32,
    pub short_row_unroll: u32,
    pub short_row_threads: u32,
    pub long_row_threads: u32,
    pub many_reductions: u32,
    pub team_block: u32,
    pub plenty_of_units: u32,
    pub min_segment: u32,
    pub max_segment: u32,
    pub grouped_bytes: u32,
    pub few_chunks: u32,
    pub staging_bytes: u32,
}

/// What the policy knows of an operand, or of a position track.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// 0 for a position.
    pub bits: u32,
    /// Along the plan's last axis.
    pub access: Access,
    pub is_input: bool,
}

/// What the policy knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub nodes: usize,
    /// Whether it takes only a few instructions an element.
    pub is_light: bool,
}

/// The shape of the tiled loop's tiles. See `Tiled` in `params.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileShape {
    pub width: u32,
    pub height: u32,
    pub walk: u32,
}

impl Policy {
    /// `tuned(name, default)` may override each constant. An override is moved to the nearest value that is valid.
    pub fn new(tuned: impl Fn(&str, usize) -> usize) -> Self {
        let within = |name, default, least, most| tuned(name, default).clamp(least, most) as u32;
        let power_of_two = |name, default, least, most| within(name, default, least, most).next_power_of_two();
        Self {
            // Divides the resident threads of every architecture. H200: blocks of 1,024 lose up to 4%.
            threads: power_of_two("cuda_threads", 256, 128, 1024),
            // For a light kernel. H200: with one chunk each, 128 and 256 reach 1.00 of a copy; with two, 0.99 and 0.97.
            light_threads: power_of_two("cuda_light_threads", 128, 64, 1024),
            // What a thread of a light kernel moves on the side that has fewer bytes. H200: 16 reach 1.00 of a copy at
            // equal widths, 0.97 at 1:2 and 0.94 at 1:4, where 64 reach 0.95, 0.92 and 0.91.
            light_bytes: power_of_two("cuda_light_bytes", 16, 4, 256),
            // The same in rows, which take a thread longer to find. H200: two chunks each reach 0.99.
            light_row_bytes: power_of_two("cuda_light_row_bytes", 32, 4, 256),
            // What a thread of any other kernel loads before its first use, to share its set-up. H200: activations
            // reach 0.96 to 0.98 with 32 and with 64.
            bytes_in_flight: within("cuda_bytes_in_flight", 64, 1, 1024),
            // Such a kernel is spread thin over fewer elements than this, which one wave of an H200 then holds. There
            // SwiGLU of one token took 2.3 µs on 896 threads, of which the launch is 0.9.
            spread_below: within("cuda_spread_below", 256 << 10, 0, 1 << 30),
            // What each thread then has.
            thin_elements: power_of_two("cuda_thin_elements", 2, 2, 16),
            // Reaches `bytes_in_flight` for fp8 to f32. Casts that widen more are bound by their stores.
            max_unroll: power_of_two("cuda_max_unroll", 16, 1, 32),
            // Nodes × elements for each thread. Past this a kernel is bound by arithmetic, and more compiles slower.
            code_budget: within("cuda_code_budget", 1024, 1, 1 << 16),
            // Of the widest operand. H200: 0.93 to 0.99 of a copy. Four blocks fit in the 64 KiB of sm_75.
            tile_bytes: power_of_two("cuda_tile_bytes", 16 << 10, 4 << 10, 32 << 10),
            // Per cent. H200: matrices that fill 56% of their tiles reach 0.82 to 0.95 of a copy, and 28% only 0.68.
            min_tile_fill: within("cuda_min_tile_fill", 50, 0, 101),
            // Each then has about eight chunks, which share its set-up. Not measured.
            box_threads: power_of_two("cuda_box_threads", 128, 64, 1024),
            // Half of what a box reads and writes. H200: 16 KiB suit most boxes, and twice that those with odd rows.
            box_bytes: within("cuda_box_bytes", 16 << 10, 256, 32 << 10),
            // The bytes at whose multiples a box cuts its lines. H200: a destination that is off by 32 costs nothing,
            // by 16 1.4% and by 4 5%.
            box_alignment: power_of_two("cuda_box_alignment", 32, 16, 128),
            // Fewer elements are gathered, which waits for no barrier and needs no shaping on the host. Not measured.
            min_box: within("cuda_min_box", 64 << 10, 1, 1 << 30),
            // Boxes shrink until there are about as many as an H200 has multiprocessors.
            min_boxes: within("cuda_min_boxes", 128, 1, 1 << 20),
            // Shorter rows that change their order go in boxes. H200: as rows, those of 32 bytes reach 0.52 to 0.91 of
            // a copy, of 64 and 96 bytes 0.70 to 0.83, and of 128 bytes 0.94.
            min_row_bytes: within("cuda_min_row_bytes", 128, 0, 1 << 20),
            // Shares the reading of each axis's parameters; more would only spend registers on addresses.
            gather_unroll: power_of_two("cuda_gather_unroll", 4, 1, 16),
            // A ragged row costs about two chunks more than its length, and shares a sector with each neighbour.
            min_ragged_chunks: within("cuda_min_ragged_chunks", 64, 1, 1 << 20),
            // All loops but the flat ones index with 32 bits, and larger work is split. The rest is room for padding.
            max_launch: within("cuda_max_launch", 1 << 29, 2, 1 << 29),
            // Where no group reduces: what a thread loads at once, and in at most how many chunks. They share its set-up
            // and its blocks' scales. H200: four chunks reach 0.95 of a copy at equal widths, and 1.00 at 2:1.
            grouped_bytes: within("cuda_grouped_bytes", 128, 1, 1024),
            block_unroll: power_of_two("cuda_block_unroll", 4, 1, 8),
            // With fewer, each chunk gets a thread. H200: it holds about this many threads, and a trial RMSNorm of
            // 256 × 4096 takes 2.2 µs so, against 2.8 with four chunks for each.
            few_chunks: within("cuda_few_chunks", 256 << 10, 0, 1 << 30),
            // H200: two chunks for each thread reach 0.96 to 0.99 while a row takes no more than this many threads,
            // and one chunk 0.80 to 0.88.
            short_row_unroll: power_of_two("cuda_short_row_unroll", 2, 1, 4),
            short_row_threads: power_of_two("cuda_short_row_threads", 512, 32, 1024),
            // For a row that does not fit in registers. No GPU has measured it.
            long_row_threads: power_of_two("cuda_long_row_threads", 512, 256, 1024),
            // From this many on, a thread has four chunks, which saves about an instruction a byte. H200: four reach
            // 0.96 to 0.98 in rows of 1,024 and more.
            many_reductions: within("cuda_many_reductions", 2, 1, 1 << 10),
            // Smaller teams share a block of this size. H200: rows of 128 reach 0.98 so.
            team_block: power_of_two("cuda_team_block", 128, 32, 1024),
            // With fewer long groups than an H200 has multiprocessors, each is cut into segments. No GPU has measured it.
            plenty_of_units: within("cuda_plenty_of_units", 128, 1, 1 << 20),
            // A shorter segment would mostly set itself up, and a longer one would not fit in registers. No GPU has
            // measured them.
            min_segment: power_of_two("cuda_min_segment", 2048, 1024, 16384),
            max_segment: power_of_two("cuda_max_segment", 8192, 1024, 16384),
            // A pinned buffer for transfers. Large enough that a copy's fixed cost (about 10 µs) is a few per cent, and
            // small enough to stay in the last-level cache.
            staging_bytes: power_of_two("cuda_staging_bytes", 4 << 20, 64 << 10, 256 << 20),
        }
    }

    /// The variant of this form for a kernel. It is the same on every architecture, so that PTX that was built ahead
    /// of time for one is right for the next.
    #[inline]
    pub fn variant(&self, form: Form, rank: usize, cost: Cost, operands: impl Iterator<Item = Operand>) -> Variant {
        let (mut tracks, mut accesses, mut packed, mut has_noise) = (0, 0, 0, false);
        let (mut widest, mut widest_direct, mut widest_output, mut staged_count) = (4, 4, 8, 0);
        let (mut loaded_bits, mut stored_bits, mut collected_bits) = (0, 0, 0);
        for operand in operands {
            let access = access_in(form, operand);
            accesses |= (access as u128) << (2 * tracks);
            packed |= u64::from(operand.bits == 4) << tracks;
            tracks += 1;
            has_noise |= operand.bits == 0;
            staged_count += u32::from(access == Access::Staged);
            if operand.access != Access::Broadcast {
                collected_bits += if operand.is_input { operand.bits.max(16) } else { 0 };
                widest = widest.max(operand.bits);
                widest_direct = widest_direct.max(if access == Access::Contiguous { operand.bits } else { 0 });
                widest_output = widest_output.max(if operand.is_input { 0 } else { operand.bits });
                *if operand.is_input { &mut loaded_bits } else { &mut stored_bits } += operand.bits;
            }
        }

        let affordable = 1 << (self.code_budget / cost.nodes as u32).max(1).ilog2();
        let (mut threads, axes) =
            (self.threads, if matches!(form, Form::Flat | Form::Shifted) { 1 } else { rank.max(4) });
        // One run of Philox gives the noise of eight elements.
        let fewest = if has_noise { 8 } else { 2 };
        let (elements, unroll) = match form {
            Form::Gather => (1, self.gather_unroll.min(affordable)),
            Form::BoxTile => {
                threads = self.box_threads;
                let in_registers = 1 << (BOX_INPUT_BITS / collected_bits.max(1)).max(1).ilog2();
                ((VECTOR_BITS / widest_output).min(in_registers).max(fewest).min(4 * affordable), 1)
            }
            Form::WideTile | Form::TurnedTile => {
                threads = threads.max(256);
                // Several staged operands share the room of two.
                let sharers = staged_count.div_ceil(2).next_power_of_two();
                let per_thread = (self.tile_bytes * 8 / widest.max(8) / threads / sharers).min(affordable).max(8);
                let elements = (VECTOR_BITS / widest_direct).min(per_thread).min(LONGEST_RUN);
                (elements, per_thread / elements)
            }
            Form::Flat | Form::Shifted | Form::Rows | Form::Ragged => {
                let elements = (VECTOR_BITS / widest).max(fewest).min(4 * affordable);
                // In a row each chunk keeps addresses of its own in registers, and in a ragged one a second chunk too.
                let most = self.max_unroll.min(match form {
                    Form::Rows => 4,
                    Form::Ragged => 2,
                    _ => u32::MAX,
                });
                let fewer_bits = if loaded_bits == 0 { stored_bits } else { loaded_bits.min(stored_bits) };
                let (bytes, bits);
                (threads, bytes, bits) = match form {
                    Form::Flat if cost.is_light => (self.light_threads, self.light_bytes, fewer_bits),
                    Form::Rows if cost.is_light => (self.light_threads, self.light_row_bytes, fewer_bits),
                    _ => (threads, self.bytes_in_flight, loaded_bits),
                };
                let unroll = (bytes * 8).div_ceil(elements * bits.max(4)).min(most).min(affordable / elements).max(1);
                // Keeps tiles of about one size.
                threads = if unroll > 4 { threads.min(self.light_threads) } else { threads };
                (elements, unroll)
            }
        };
        Variant { form, threads, elements, unroll, axes, tracks, accesses, packed }
    }

    /// A flat or row variant with little for each thread. Eight elements share their noise.
    #[inline]
    pub fn spread_thin(&self, variant: Variant, has_noise: bool) -> Variant {
        let elements = variant.elements.min(self.thin_elements.max(if has_noise { 8 } else { 2 }));
        Variant { threads: self.light_threads, elements, unroll: 1, ..variant }
    }
}

fn access_in(form: Form, operand: Operand) -> Access {
    match (form, operand.access) {
        (Form::BoxTile, Access::Contiguous | Access::Strided) if operand.is_input => Access::Staged,
        (Form::TurnedTile, Access::Staged) => Access::Contiguous,
        (Form::TurnedTile, Access::Contiguous) if operand.bits != 0 => Access::Staged,
        (Form::Gather | Form::TurnedTile, _) => Access::Strided,
        (_, access) => access,
    }
}

/// The fewest columns that keep a wide tile's lanes busy.
pub fn narrowest_tile(variant: &Variant) -> u32 {
    LANES_PER_LINE * variant.elements
}

/// Shapes a tile for a matrix. It is as long in bytes one way as the other, unless the matrix is shorter.
pub fn tile_shape(variant: &Variant, columns: u32, lines: u32, staged_bits: u32) -> TileShape {
    let area = variant.tile() * variant.elements;
    let unit = narrowest_tile(variant);
    let balanced = 1 << ((area * staged_bits * variant.elements / VECTOR_BITS).ilog2() / 2);
    let width = balanced.min(area / LONGEST_RUN).min(columns).next_multiple_of(unit);
    let height = lines.min(area / width / LONGEST_RUN * LONGEST_RUN);
    // A warp covers four lines. If it wrapped around to the next columns, two of them would share banks.
    let walk = if height > 2 { height.next_multiple_of(WARP / LANES_PER_LINE) } else { height };
    TileShape { width: area / walk / unit * unit, height, walk }
}

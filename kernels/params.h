// The kernel parameters that the host fills in. After a change, run scripts/generate-params for the Rust side.
//
// An "element address" is a device address divided by the size of an element, so a 4-bit element has one too.
// Every struct is a whole number of 64-bit words, so that they follow one another without padding.

#ifndef CASTIRON_PARAMS_H
#define CASTIRON_PARAMS_H

namespace castiron {
namespace params {

/// Division by multiplying: `n / value` is `(mulhi(n, multiplier) + n) >> shift` for any `n` below 2^31.
struct alignas(8) Divisor {
    unsigned value;
    unsigned multiplier;
    unsigned shift;
    unsigned unused;
};

/// An operand, or the noise positions of a stochastic cast.
struct Track {
    /// The element address at which every coordinate is zero.
    unsigned long long origin;
    /// The element address and the length of what may be read around the operand: its whole buffer in a box, and the
    /// buffer's whole chunks in ragged rows. Other loops leave them zero.
    unsigned long long readable_start;
    unsigned long long readable_len;
};

/// The flat loops cover elements `start..end` from the origins, at which the outputs are aligned.
struct Flat {
    /// Less than a warp's chunks.
    unsigned long long start;
    unsigned long long end;
    /// A range of whole chunks, which may be empty. At most two chunks lie before it, and two after.
    unsigned long long body_start;
    unsigned long long body_end;
    /// The blocks that do the body. If any chunks lie outside it, one more block follows for them.
    unsigned long long tiles;
};

/// Axis 0 of the row loops counts the chunks of a row, from the first output's last aligned address before it.
struct alignas(8) Rows {
    unsigned rank;
    /// In all rows together.
    unsigned chunks;
    /// The elements in a row.
    unsigned len;
    unsigned unused;
};

/// Axis 0 of the tiled loops counts tiles across the columns, and axis 1 down the lines. Strides are per element,
/// and the addresses within a tile differ by less than 2^31.
struct Tiled {
    /// The lines of a tile.
    Divisor height;
    /// The same, with the lines at which threads stand idle.
    Divisor walk;
    unsigned rank;
    /// The columns of a tile.
    unsigned width;
    unsigned columns;
    unsigned lines;
};

/// Every axis of the box tile counts boxes. The addresses within one differ by less than 2^30.
struct Box {
    /// The neighbouring lanes that take consecutive chunks of a line. The next take those of the next line.
    Divisor abreast;
    /// In one round: the chunks of a line, and the lanes that all lines take, with the idle ones.
    unsigned chunks;
    unsigned lanes;
    /// How far each lane moves from one round to the next: along the fastest axis of the lines, or along the columns.
    unsigned lines_in_round;
    unsigned columns_in_round;
    /// These low bits of a lane's line change places with those two above them, which moves a warp's lines apart.
    unsigned line_exchange;
    /// What a line's chunks cover in all rounds.
    unsigned columns;
    unsigned rank;
    /// The slowest axis of the columns, and the columns for each of its indices. The axes before it are whole.
    unsigned top;
    unsigned columns_in_slice;
    /// The columns before a box's own. The origins are early by as much.
    unsigned halo;
    /// The elements in a sector of the outputs, less one.
    unsigned sector_mask;
    /// Where the legs of the columns end, and those of the lines.
    unsigned column_legs;
    unsigned legs;
    unsigned unused;
};

/// A box along one axis.
struct alignas(8) Extent {
    /// From one box to the next.
    unsigned step;
    unsigned with_halo;
    /// Of the whole axis, with the halo.
    unsigned len;
    unsigned unused;
};

/// An axis of a box, as a part of an index.
struct Leg {
    Divisor extent;
    unsigned axis;
    /// Of the columns only: `mulhi(column, reciprocal)` counts how often the axes before this one have wrapped around.
    unsigned reciprocal;
};

/// An operand's part of a box in shared memory. See `BoxStage` in box_stage.cuh.
struct Stage {
    /// The aligned chunks that a row may touch.
    Divisor chunks;
    /// The same of all rows at one index of their slowest axis.
    unsigned chunks_in_slice;
    unsigned row_legs;
    /// From the box's corner to the lowest address of its first row, in elements.
    int lowest;
    /// A row is `span + top_stride * the box's extent along axis top` elements long.
    int span;
    unsigned top;
    unsigned top_stride;
    /// Its slots.
    unsigned start;
    unsigned size;
    /// The slot of the box's corner, less `Box::columns_in_round` columns, if the first row starts on a chunk.
    unsigned corner;
    unsigned swizzle_shift;
    unsigned swizzle_mask;
    /// Every so many columns are contiguous and aligned: a power of two.
    unsigned grain;
    /// Where the legs of the columns end that may wrap within a chunk, and all that matter to this operand.
    unsigned wrapping_legs;
    unsigned column_legs;
};

/// Every axis of the gather loop counts elements.
struct alignas(8) Gather {
    unsigned rank;
    unsigned len;
};

/// The axes that the grouped loop has room for.
const unsigned GROUPED_AXES = 5;

/// The grouped loop cuts axes 0 and 1 into boxes, and each box into segments. A team of threads takes each of those.
struct Groups {
    /// Is added to the number of each element in its group.
    unsigned long long first_index;
    /// A bit for each track that is made of aligned chunks along axis 0.
    unsigned long long as_chunks;
    /// Its threads: a power of two, or whole warps.
    Divisor team;
    Divisor segments;
    /// The chunks in a row of a box, and of one that is cut short; or their elements, if chunks run on across rows.
    Divisor across;
    Divisor across_last;
    /// The boxes along axes 0 and 1, and the lengths of the others.
    Divisor counts[GROUPED_AXES];
    unsigned rank;
    /// The teams in all, and in a block.
    unsigned units;
    unsigned teams;
    /// The threads of a team in one warp.
    unsigned lanes;
    unsigned rounds;
    /// In chunks, or in rows if groups run down the columns.
    unsigned segment_len;
    unsigned columns;
    unsigned rows;
    /// Of a box.
    unsigned width;
    unsigned height;
    /// How a 4-bit element is stored by itself: if the remainder of its address by 2 is this, or if this is 2, always
    /// and by atomic operations on its word.
    unsigned nibbles;
    unsigned unused;
};

/// A `Divisor` that gives only quotients. All zeros divide by 1.
struct alignas(8) Reciprocal {
    unsigned multiplier;
    unsigned shift;
};

/// A track of the grouped loop: `Map` in src/plan/groups.rs.
struct Map {
    unsigned long long origin;
    long long segment_stride;
    long long strides[GROUPED_AXES];
    Reciprocal blocks[GROUPED_AXES];
};

/// `Swizzle` in src/plan/groups.rs.
struct Swizzle {
    unsigned long long origin;
    long long strides[5];
    unsigned shift;
    unsigned column_mask;
};

/// The scalars of the general kernel: a cast and perhaps a clip, on types that are known at run time.
struct General {
    unsigned long long seed;
    unsigned long long offset;
    /// Bit patterns.
    unsigned long long min;
    unsigned long long max;
    /// The values of `castiron::DType`, `Round` and `Overflow`.
    unsigned char from;
    unsigned char to;
    unsigned char round;
    unsigned char overflow;
    /// The room that an element takes in memory.
    unsigned char from_bits;
    unsigned char to_bits;
    /// 0 or 1.
    unsigned char is_stochastic;
    /// 1 to clip before the cast, 2 to clip after it, and 0 not to clip.
    unsigned char clip_step;
};

}  // namespace params
}  // namespace castiron

#endif

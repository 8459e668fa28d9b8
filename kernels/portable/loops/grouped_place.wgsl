// The address of the element at `row` and `column`.
var at_$i: u32 = origin_$i + row / arguments.block_$i_$rows * arguments.stride_$i_$rows;
at_$i += column / arguments.block_$i_$last * arguments.stride_$i_$last;
#if swizzled
let down_$i: u32 = at_$i >> arguments.shift_$i;
let across_$i: u32 = at_$i - (down_$i << arguments.shift_$i);
at_$i = arguments.tiles_offset_$i + down_$i / 128u * arguments.tile_row_$i + across_$i / 4u * arguments.tile_column_$i;
at_$i += down_$i % 32u * arguments.row_$i + down_$i % 128u / 32u * arguments.band_$i + across_$i % 4u * arguments.column_$i;
#end
#if indexed
// Without a row of its own, it stays in the first.
var found_$i: bool = false;
#each indices
{
    #include place
    #include load
    #if wide
    let chosen: u32 = select(0xffffffffu, low_64(raw_$i), equal_64(raw_$i, word_64(low_64(raw_$i))));
    #else
    let chosen: u32 = raw_$i & (0xffffffffu >> (32u - $bits));
    #end
    found_$user = chosen < arguments.limit_$user;
    at_$user += select(0u, chosen, found_$user) * arguments.row_stride_$user;
}
#end
#end

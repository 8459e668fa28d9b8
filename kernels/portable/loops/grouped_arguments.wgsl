// All that varies between launches of the grouped loop, in the order in which `GroupCutter::arguments` gives it.
struct Arguments {
    // The threads that share a group or a segment, and the elements that each takes. Both are powers of two.
    team: u32,
    run: u32,
    block: u32,
    segment_len: u32,
    // 1 in the dispatch that writes the uniform outputs.
    leads: u32,
    #each axes
    // Groups are `side` long on an axis of length `len`. This dispatch takes `count` of them, from number `first` on.
    len_$axis: u32,
    side_$axis: u32,
    first_$axis: u32,
    count_$axis: u32,
    #end
    first_segment: u32,
    segments: u32,
    #each operands
    // Of the plan's first element, from the start of the window. It wraps, as negative strides do.
    offset_$i: u32,
    segment_stride_$i: u32,
    #each axes
    stride_$i_$axis: u32,
    block_$i_$axis: u32,
    #end
    #if indexed
    limit_$i: u32,
    row_stride_$i: u32,
    #end
    #if swizzled
    shift_$i: u32,
    tiles_offset_$i: u32,
    tile_row_$i: u32,
    tile_column_$i: u32,
    row_$i: u32,
    band_$i: u32,
    column_$i: u32,
    #end
    #end
    #each values
    value_$value: u32,
    #end
}

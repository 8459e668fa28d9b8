// All that varies between launches, in the order in which `Piece::arguments` gives it.
struct Arguments {
    // The elements, chunks or tiles in all.
    count: u32,
    phase: u32,
    #each axes
    // The loop takes `steps` steps of `step` elements along an axis of length `len`.
    len_$axis: u32,
    step_$axis: u32,
    steps_$axis: u32,
    #end
    #each operands
    // In elements from the start of the window. Negative strides wrap.
    offset_$i: u32,
    #each axes
    stride_$i_$axis: u32,
    #end
    #end
    #each values
    value_$value: u32,
    #end
}

// One tile for each workgroup. It reads the staged inputs down its columns, and then computes along its rows.
let index: u32 = group;
#include locate
let height: u32 = arguments.step_$rows;
let width: u32 = arguments.step_$last;
let rows_left: u32 = min(height, arguments.len_$rows - coordinate_$rows);
let columns_left: u32 = min(width, arguments.len_$last - coordinate_$last);

let over_height: u32 = reciprocal(height);
for (var turn: u32 = 0u; turn < $loads; turn++) {
    let element: u32 = turn * $threads + thread;
    let column: u32 = small_quotient(element, over_height);
    let row: u32 = element - column * height;
    if ((row < rows_left) & (column < columns_left)) {
        #each inputs
        #if staged
        let at_$i: u32 = origin_$i + row * arguments.stride_$i_$rows + column * arguments.stride_$i_$last;
        #include load
        tile_$i[tile_slot(row * width + column)] = raw_$i;
        #end
        #end
    }
}
workgroupBarrier();

let over_width: u32 = reciprocal(width);
for (var turn: u32 = 0u; turn < $runs; turn++) {
    let start: u32 = (turn * $threads + thread) * $run;
    #include run
}

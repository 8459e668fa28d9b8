let row: u32 = small_quotient(element, over_width);
let column: u32 = element - row * width;
if ((element >= height * width) | (row >= rows_left) | (column >= columns_left)) { continue; }
#each operands
let at_$i: u32 = origin_$i + row * arguments.stride_$i_$rows + column * arguments.stride_$i_$last;
#end

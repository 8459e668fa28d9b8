// Splits `index` into a coordinate on each axis, fastest first, and finds each operand's address there.
var rest: u32 = index;
#each inner
let coordinate_$axis: u32 = (rest % arguments.steps_$axis) * arguments.step_$axis;
rest /= arguments.steps_$axis;
#end
let coordinate_0: u32 = rest * arguments.step_0;
#each operands
var origin_$i: u32 = arguments.offset_$i;
#each axes
origin_$i += coordinate_$axis * arguments.stride_$i_$axis;
#end
#end

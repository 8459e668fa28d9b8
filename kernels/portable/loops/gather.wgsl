// Any strides. Neighbouring threads write neighbouring elements, and `phase` starts each run at a word of output 0.
let start: u32 = (group * $threads + thread) * $run - arguments.phase;
#include run

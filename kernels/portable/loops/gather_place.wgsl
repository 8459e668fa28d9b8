if (element >= arguments.count) { continue; }
let index: u32 = element;
#include locate
#each operands
let at_$i: u32 = origin_$i;
#end

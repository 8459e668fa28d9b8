// Reads the element at `at_$i`. Higher bits may hold its neighbours.
#if packed
#if atomic
let cell_$i: u32 = atomicLoad(&$buffer[at_$i / $per]);
#else
let cell_$i: u32 = $buffer[at_$i / $per];
#end
var raw_$i: u32 = cell_$i >> ((at_$i % $per) * $bits);
#else
var raw_$i: $Word = $buffer[at_$i];
#end
#if indexed
if (!found_$i) {
    raw_$i = word_$width(0u);
}
#end

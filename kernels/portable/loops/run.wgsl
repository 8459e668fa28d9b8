// Computes `$run` consecutive elements from `start` on: enough to fill a word of the narrowest packed output.
// `place` skips those that do not exist, and finds `at_` for the others.
#each outputs
#if packed
var pending_at_$i: u32 = 0u;
var pending_bits_$i: u32 = 0u;
var pending_mask_$i: u32 = 0u;
#end
#end
for (var lane: u32 = 0u; lane < $run; lane++) {
    let element: u32 = start + lane;
    #include place
    #each inputs
    #if staged
    let raw_$i: $Word = tile_$i[tile_slot(element)];
    #else
    #include load
    #end
    #end
    #include compute
    #each outputs
    #if packed
    if (at_$i / $per != pending_at_$i) {
        #include flush
        pending_at_$i = at_$i / $per;
        pending_bits_$i = 0u;
        pending_mask_$i = 0u;
    }
    pending_bits_$i |= $result << ((at_$i % $per) * $bits);
    pending_mask_$i |= ((1u << $bits) - 1u) << ((at_$i % $per) * $bits);
    #else
    $buffer[at_$i] = $result;
    #end
    #end
}
#each outputs
#if packed
#include flush
#end
#end

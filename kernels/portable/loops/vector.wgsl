// Each thread owns one aligned chunk of `$chunk` elements in every operand that is not broadcast, and moves it in
// packs of up to four words. A row starts `phase` elements into its first chunk.
let index: u32 = group * $threads + thread;
if (index >= arguments.count) { return; }
#include locate

#each inputs
#if broadcast
let at_$i: u32 = origin_$i;
#include load
#else
#each packs
let pack_$i_$pack: $Cell = $buffer[origin_$i / $per + $pack];
#each words
let word_$i_$word: u32 = pack_$i_$pack$component;
#end
#end
#end
#end
#each outputs
#each packs
#each words
var word_$i_$word: u32 = 0u;
#end
#end
#end

#each lanes
{
    #each sources
    #if wide
    let raw_$i: Word_64 = join(word_$i_$word, word_$i_$next);
    #else
    let raw_$i: u32 = word_$i_$word >> $shift;
    #end
    #end
    #include compute
    #each targets
    #if wide
    word_$i_$word = low_64($result);
    word_$i_$next = low_64(shr_64($result, 32u));
    #else
    word_$i_$word |= $result << $shift;
    #end
    #end
}
#end

// A chunk at either end of a row keeps what lies outside the row.
let first: u32 = arguments.phase - min(arguments.phase, coordinate_$last);
let end: u32 = min(arguments.phase + arguments.len_$last - coordinate_$last, u32($chunk));
if (end - first != $chunk) {
    #each outputs
    #each packs
    let old_$i_$pack: $Cell = $buffer[origin_$i / $per + $pack];
    #each words
    word_$i_$word = merge(old_$i_$pack$component, word_$i_$word, first * $bits, end * $bits, $word * 32u);
    #end
    #end
    #end
}
#each outputs
#each packs
$buffer[origin_$i / $per + $pack] = $Cell($members);
#end
#end

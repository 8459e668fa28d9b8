// Goes once through the block from `start` to `end`, or through the whole run if the plan has no blocks.
#each subtotals
var $name: $Word = word_$n(0u);
#if ordered
var stack_$name: Stack_$n = Stack_$n();
#end
#end
if ($wanted) {
    #each steady
    let $name: $Word = $expression;
    #end
    for (var number: u32 = start; number < $until; number++) {
        let row: u32 = corner_$rows + number / width;
        let column: u32 = corner_$last + number % width;
        #each inputs
        #include place
        #include load
        #end
        #include compute
        #each reductions
        {
            var right: $Word = $term;
            #if ordered
            // The stack holds the sum of a finished subtree for each set bit of the count so far.
            let kept: u32 = select(countOneBits(number - $from + 1u) - 1u, 0u, number + 1u == $to);
            for (var depth: u32 = countOneBits(number - $from); depth > kept; depth--) {
                let left: $Word = stack_$name[depth - 1u];
                right = $combined;
            }
            stack_$name[kept] = right;
            $name = right;
            #else
            let left: $Word = $name;
            $name = select($combined, right, number == $from);
            #end
        }
        #end
        #each stores
        if ($first) {
            #include place
            #if indexed
            #include put
            #else
            #include store
            #end
        }
        #end
    }
}

// Writes the element at `at_$i` if it has a row. Another thread may write it too, so its bits change all at once.
#if packed
let shift: u32 = (at_$i % $per) * $bits;
for (var waits: bool = found_$i; waits;) {
    let seen: u32 = atomicLoad(&$buffer[at_$i / $per]);
    let wanted: u32 = (seen & ~(((1u << $bits) - 1u) << shift)) | ($result << shift);
    waits = !atomicCompareExchangeWeak(&$buffer[at_$i / $per], seen, wanted).exchanged;
}
#else
if (found_$i) {
    $buffer[at_$i] = $result;
}
#end

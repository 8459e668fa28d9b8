// The rest of a partly filled word is a gap or another thread's, so only atomic operations may change it.
if (pending_mask_$i == 0xffffffffu) {
    atomicStore(&$buffer[pending_at_$i], pending_bits_$i);
} else if (pending_mask_$i != 0u) {
    atomicAnd(&$buffer[pending_at_$i], ~pending_mask_$i);
    atomicOr(&$buffer[pending_at_$i], pending_bits_$i);
}

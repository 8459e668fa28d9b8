// As the flat loop along axis 0, with more axes outside it. Every row is a whole number of aligned chunks.

namespace castiron::loops {

// Finds each of a thread's chunks: the start of its row, and which chunk of that row it is.
template <class V>
CASTIRON_DEVICE void find_rows(const Parameters<params::Rows, V>& p, Place<V> (&rows)[V::unroll],
                               u32 (&chunks)[V::unroll], bool (&active)[V::unroll]) {
    u32 indices[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        indices[u] = (blockIdx.x * V::unroll + u) * V::threads + threadIdx.x;
        active[u] = indices[u] < p.shape.chunks;
        chunks[u] = take(indices[u], p.axes[0].count);
        rows[u] = Place<V>::origin(p);
    }
    locate(p, 1, indices, rows);
}

template <class V>
CASTIRON_DEVICE void rows(const Parameters<params::Rows, V>& p) {
    V::Functor::set_up();
    Place<V> places[V::unroll];
    u32 chunks[V::unroll];
    bool active[V::unroll];
    find_rows(p, places, chunks, active);
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) places[u] = places[u].ahead(p, chunks[u] * V::elements);
    run_chunks<V>(p, places, active);
}

}  // namespace castiron::loops

// Runs one loop for many jobs in one launch. This goes ahead of the loop's source, which stays as it is: a block finds
// its job, puts that job's parameters together in shared memory, and is then shown that job's grid.

namespace castiron::list {

struct Coordinate {
    unsigned x;
};

__shared__ Coordinate block_index, block_size;

// A kernel's one argument. src/backend/cuda/list.rs writes it.
struct Table {
    // The 32-bit words of a job's parameters, and of its row.
    unsigned size, columns;
    unsigned jobs;
    // The first job's parameters. Then for each of their words, in 16 bits, the column that replaces it, or 0. Then a
    // row for each job: its first block, its threads, and the words in which jobs differ.
    unsigned words[1021];

    // Returns whether the job has a use for this thread. Those that it has not are whole warps.
    __device__ __forceinline__ bool enter(unsigned* parameters) const {
        unsigned row = size + size / 2;
        for (unsigned left = jobs; left > 1; left -= left / 2) {
            const unsigned later = row + left / 2 * columns;
            row = words[later] <= blockIdx.x ? later : row;
        }
        for (unsigned word = threadIdx.x; word < size; word += blockDim.x) {
            const unsigned column = words[size + word / 2] >> word % 2 * 16 & 0xffff;
            parameters[word] = words[column ? row + column : word];
        }
        if (threadIdx.x == 0) block_index = {blockIdx.x - words[row]}, block_size = {words[row + 1]};
        __syncthreads();
        return threadIdx.x < words[row + 1];
    }
};

}  // namespace castiron::list

#define blockIdx castiron::list::block_index
#define blockDim castiron::list::block_size

// Tests the installed library through its header and PyTorch's copy of dlpack.h. scripts/check-c builds and runs it.

#include "support.h"

#include "elementwise.h"
#include "programs.h"
#include "quantize.h"
#ifdef WITH_CUDA
#include "streams.h"
#endif

int main() {
    stream = open_stream();
    test_casts(), test_clips_and_copies(), test_bad_tensors();
    test_schemes(), test_bad_schemes();
    test_launches(), test_bad_programs();
#ifdef WITH_CUDA
    test_streams(), test_graphs(), test_contexts();
#endif
    printf("castiron %s: %d failures\n", castiron_version(), failures);
    return failures != 0;
}

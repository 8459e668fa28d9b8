// Clips a matrix in place, casts it to column-major bf16, and quantises it to MXFP4 and back.
//
//     cc quantize.c $(pkg-config --cflags --libs castiron) -o quantize
//     cc quantize.c $(pkg-config --cflags --libs castiron) -DWITH_CUDA -lcuda -o quantize

#include "host.h"

enum { ROWS = 2, COLUMNS = 32, LEN = ROWS * COLUMNS };

static DLTensor matrix(void *data, uint8_t code, uint8_t bits, int64_t *shape) {
    return (DLTensor){.data = data, .device = device, .ndim = 2, .dtype = {code, bits, 1}, .shape = shape};
}

int main(void) {
    castiron_stream stream = open_stream();
    float *values = allocate(LEN * sizeof *values);
    uint16_t *halves = allocate(LEN * sizeof *halves);
    for (int i = 0; i < LEN; ++i) values[i] = (float)i;

    int64_t shape[] = {ROWS, COLUMNS};
    DLTensor x = matrix(values, kDLFloat, 32, shape), by_columns = matrix(halves, kDLBfloat, 16, shape);
    by_columns.strides = (int64_t[]){1, ROWS};
    CHECK(castiron_clip(&x, &x, 4, 50, stream));
    CHECK(castiron_cast(&x, &by_columns, &(castiron_mode){.round = CASTIRON_ROUND_UP}, stream));

    const castiron_scheme mx = {.format = CASTIRON_FORMAT_MX};
    int64_t scale_shape[2];
    DLTensor elements = matrix(allocate(LEN / 2), kDLFloat4_e2m1fn, 4, shape);
    DLTensor scales = matrix(NULL, kDLFloat8_e8m0fnu, 8, scale_shape);
    CHECK(castiron_scale_shape(&mx, &elements, &scales.ndim, scale_shape));
    scales.data = allocate((size_t)(scale_shape[0] * scale_shape[1]));
    const castiron_parts parts = {.elements = &elements, .scales = &scales};
    CHECK(castiron_quantize(&x, &mx, &parts, stream));
    CHECK(castiron_dequantize(&parts, &mx, &x, stream));

    synchronize(stream);
    printf("in bf16, the first column is %04x %04x\n", halves[0], halves[1]);
    printf("in MXFP4, 0, 11 and 63 became %g, %g and %g\n", values[0], values[11], values[63]);
    release(values), release(halves), release(elements.data), release(scales.data);
    return 0;
}

// Binds a stored RMSNorm once, and runs it at several batch sizes with a new epsilon each time.
//
//     cmake -B build -DCMAKE_PREFIX_PATH=PREFIX [-DWITH_CUDA=ON] && cmake --build build && build/rms_norm rms_norm.json

#include "host.h"

#include <algorithm>
#include <castiron/caster.cuh>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>

using castiron::bf16;
using Buffer = std::unique_ptr<bf16[], decltype(&release)>;
using Launch = std::unique_ptr<castiron_launch, decltype(&castiron_launch_free)>;

constexpr int64_t max_batch = 64, width = 128;

static Buffer filled(int64_t len, float value) {
    Buffer buffer(static_cast<bf16 *>(allocate(len * sizeof(bf16))), release);
    std::fill_n(buffer.get(), len, castiron::cast<bf16>(value));
    return buffer;
}

static DLTensor tensor(bf16 *data, int32_t ndim, int64_t *shape) {
    return {data, device, ndim, {kDLBfloat, 16, 1}, shape, nullptr, 0};
}

static Launch bind(const std::string &json, castiron_stream stream) {
    int64_t largest[] = {max_batch, width}, least[] = {1, width};
    const castiron_spec rows{tensor(nullptr, 2, largest), least}, weight{tensor(nullptr, 1, &largest[1]), nullptr};
    const castiron_spec inputs[] = {rows, weight};

    castiron_program *program;
    castiron_launch *launch;
    CHECK(castiron_program_load(json.data(), json.size(), &program));
    CHECK(castiron_program_bind(program, inputs, 2, &rows, 1, CASTIRON_BIND_DEPENDENT_LAUNCH, stream, &launch));
    castiron_program_free(program);
    return {launch, castiron_launch_free};
}

int main(int argc, char **argv) {
    std::ifstream file(argc == 2 ? argv[1] : "");
    if (!file) return fprintf(stderr, "usage: rms_norm PATH/TO/rms_norm.json\n"), 2;
    const castiron_stream stream = open_stream();
    const Launch launch = bind({std::istreambuf_iterator<char>(file), {}}, stream);
    const Buffer x = filled(max_batch * width, 3), weight = filled(width, 5), y = filled(max_batch * width, 0);

    for (const int64_t batch : {7, 27, 55}) {
        int64_t shape[] = {batch, width};
        const DLTensor inputs[] = {tensor(x.get(), 2, shape), tensor(weight.get(), 1, &shape[1])};
        const DLTensor output = tensor(y.get(), 2, shape);
        CHECK(castiron_launch_set_double(launch.get(), 0, double(batch)));
        CHECK(castiron_launch_run(launch.get(), inputs, 2, &output, 1, stream));

        synchronize(stream);
        printf("the last of %d rows has %g\n", int(batch), castiron::cast<double>(y[batch * width - 1]));
    }
}

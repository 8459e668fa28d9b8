// Tensors, programs and expectations for the tests of the C interface.

#include <ATen/dlpack.h>

#include "../examples/host.h"

#include <castiron/caster.cuh>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

namespace ci = castiron;
template <class T> using Values = std::vector<T>;
using Shape = Values<int64_t>;
using Bytes = Values<uint8_t>;
using Floats = Values<float>;

constexpr DLDataType F32{kDLFloat, 32, 1}, BF16{kDLBfloat, 16, 1}, I8{kDLInt, 8, 1}, U8{kDLUInt, 8, 1};
constexpr DLDataType I32{kDLInt, 32, 1}, I64{kDLInt, 64, 1}, U64{kDLUInt, 64, 1};
constexpr DLDataType E4M3{kDLFloat8_e4m3fn, 8, 1}, E8M0{kDLFloat8_e8m0fnu, 8, 1}, FP6{kDLFloat6_e2m3fn, 8, 1};
constexpr DLDataType FP4{kDLFloat4_e2m1fn, 4, 1}, FP4_PAIRS{kDLFloat4_e2m1fn, 4, 2};

castiron_stream stream;
int failures = 0;

void expect(bool holds, const char *file, int line, const std::string &what) {
    if (!holds) printf("%s:%d: %s\n", file, line, what.c_str()), ++failures;
}

void expect_failure(castiron_status got, castiron_status want, const char *words, const char *file, int line) {
    const std::string message = got == CASTIRON_STATUS_OK ? "" : castiron_last_error();
    expect(got == want && message.find(words) != message.npos, file, line, std::to_string(got) + ": " + message);
}

#define EXPECT(...) expect((__VA_ARGS__), __FILE__, __LINE__, "not so: " #__VA_ARGS__)
#define FAILS(status, call, words) expect_failure(call, CASTIRON_STATUS_##status, words, __FILE__, __LINE__)
#define REFUSED(call, words) FAILS(INVALID_ARGUMENT, call, words)

// Owns its shape and strides. Its memory lasts until the program ends.
struct Tensor {
    template <class T>
    Tensor(DLDataType dtype, Shape lens, const Values<T> &values) : shape(lens), bytes(values.size() * sizeof(T)) {
        dl = {std::memcpy(allocate(bytes), values.data(), bytes), device, 0, dtype, nullptr, nullptr, 0};
    }

    // Each byte is 0x55.
    Tensor(DLDataType dtype, Shape lens, size_t size) : Tensor(dtype, lens, Bytes(size, 0x55)) {}

    Tensor view(Shape lens, Shape steps = {}, uint64_t byte_offset = 0) const {
        Tensor view = *this;
        view.shape = lens, view.strides = steps, view.dl.byte_offset = byte_offset;
        return view;
    }

    Tensor as(DLDataType dtype) const {
        Tensor other = *this;
        other.dl.dtype = dtype;
        return other;
    }

    operator const DLTensor *() const {
        dl.ndim = int32_t(shape.size()), dl.shape = shape.data();
        dl.strides = strides.empty() ? nullptr : strides.data();
        return &dl;
    }

    // All its memory, once the stream is done.
    template <class T>
    Values<T> read() const {
        synchronize(stream);
        return Values<T>(static_cast<T *>(dl.data), static_cast<T *>(dl.data) + bytes / sizeof(T));
    }

    mutable DLTensor dl;
    mutable Shape shape, strides;
    size_t bytes;
};

std::string node(std::string op, std::string dtype, std::string args, Values<const char *> options = {}) {
    std::string list;
    for (const char *option : options) list += (list.empty() ? "\"" : ", \"") + std::string(option) + '"';
    return R"({"op": ")" + op + R"(", "dtype": ")" + dtype + R"(", "args": [)" + args + R"(], "options": [)" + list + "]}";
}

// Its one output is its last node.
std::string stored(const Values<std::string> &nodes) {
    std::string list;
    for (const std::string &each : nodes) list += (list.empty() ? "" : ",\r\n") + each;
    return R"({"version": 1, "nodes": [)" + list + R"(], "outputs": [)" + std::to_string(nodes.size() - 1) + "]}";
}

castiron_program *load(const std::string &json) {
    castiron_program *program;
    CHECK(castiron_program_load(json.data(), json.size(), &program));
    return program;
}

// Adds the sums of a matrix's columns and rows, times a scalar, to the output. It takes two passes and a workspace.
std::string crossing_sums() {
    return stored({node("input", "i64", "", {"0"}), node("sum", "i64", "0", {"0", "1"}),
                   node("sum", "i64", "0", {"1", "2"}), node("add", "i64", "1, 2"), node("scalar", "i64", "", {"1"}),
                   node("mul", "i64", "3, 4"), node("old", "i64", "", {"0"}), node("add", "i64", "5, 6")});
}

castiron_launch *bind_crossing_sums() {
    const Tensor largest(I64, {3, 2}, 48);
    const int64_t least[] = {1, 2};
    const castiron_spec spec{*largest, least};
    castiron_program *program = load(crossing_sums());
    castiron_launch *launch;
    CHECK(castiron_program_bind(program, &spec, 1, &spec, 1, 0, stream, &launch));
    castiron_program_free(program);
    return launch;
}

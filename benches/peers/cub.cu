// Serves cub::DeviceTransform as a peer of the benchmark: `cub DEVICE THREADS cub`. See README.md.

#include <cub/device/device_transform.cuh>
#include <cub/version.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using bf16 = __nv_bfloat16;
using f8e4m3 = __nv_fp8_e4m3;

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // Clears it, so that the next row starts afresh.
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

// The numbers in a field, whatever separates them.
std::vector<size_t> numbers(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c == ',' || c == '/'; }, ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<size_t>(stream), {}};
}

template <class To>
struct Cast {
  template <class From>
  __device__ To operator()(From x) const {
    return static_cast<To>(static_cast<float>(x));
  }
  __device__ To operator()(double x) const { return static_cast<To>(x); }
};

template <class To>
struct ScaleClip {
  float scale, min, max;
  __device__ To operator()(float x) const { return static_cast<To>(fminf(fmaxf(x * scale, min), max)); }
};

template <class T>
struct Clip {
  T min, max;
  __device__ T operator()(T x) const { return x < min ? min : x > max ? max : x; }
};

struct Gelu {
  __device__ float operator()(float x) const { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
};

struct SiluMul {
  __device__ bf16 operator()(bf16 a, bf16 b) const {
    const float x = a;
    return bf16(x / (1.0f + expf(-x))) * b;
  }
};

class Server {
 public:
  Server() {
    check(cudaEventCreate(&started));
    check(cudaEventCreate(&stopped));
  }

  std::string setup(std::istream& request) {
    std::string op, from, to, shape, views, windows, pattern;
    request >> op >> from >> to >> shape >> views >> slots >> slot_bytes >> windows >> std::ws;
    std::getline(request, pattern);
    inputs = numbers(views);
    // It runs over plain ranges only.
    if (numbers(shape).size() != 1 || !choose(op + " " + from + " " + to)) return "cannot";
    len = numbers(shape)[0];
    fill(pattern);
    check(cudaMemset(target, 0xa5, slot_bytes));
    call(0);

    std::string reply = "ok ";
    const std::vector<size_t> bounds = numbers(windows);
    for (size_t at = 0; at < bounds.size(); at += 2) {
      std::vector<uint8_t> bytes((bounds[at + 1] - bounds[at]) * result_size);
      const char* start = target + (inputs[0] + bounds[at]) * result_size;
      check(cudaMemcpy(bytes.data(), start, bytes.size(), cudaMemcpyDeviceToHost));
      for (uint8_t byte : bytes) reply += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    }
    return reply;
  }

  std::string time(std::istream& request) {
    size_t calls = 0;
    request >> calls;
    check(cudaEventRecord(started));
    while (calls--) call(++turn % slots * slot_bytes);
    check(cudaEventRecord(stopped));
    check(cudaEventSynchronize(stopped));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, started, stopped));
    std::ostringstream reply;
    reply << "ok " << milliseconds / 1e3;
    return reply.str();
  }

 private:
  // `Input` numbers the operands. Each has an offset and one stride in `inputs`; the output has the first's offset.
  template <class From, class To, size_t... Input, class Op>
  bool transform(Op op) {
    result_size = sizeof(To);
    call = [this, op](size_t start) {
      const auto from = cuda::std::make_tuple(reinterpret_cast<const From*>(source + start) + inputs[2 * Input]...);
      check(cub::DeviceTransform::Transform(from, reinterpret_cast<To*>(target + start) + inputs[0], int64_t(len), op));
    };
    return true;
  }

  template <class From, class To>
  bool cast() {
    return transform<From, To, 0>(Cast<To>{});
  }

  bool choose(const std::string& work) {
    if (work == "cast f32 bf16") return cast<float, bf16>();
    if (work == "cast bf16 f32") return cast<bf16, float>();
    if (work == "cast f32 f16") return cast<float, __half>();
    if (work == "cast f16 f32") return cast<__half, float>();
    if (work == "cast f32 f8e4m3") return cast<float, f8e4m3>();
    if (work == "cast f32 i8") return cast<float, int8_t>();
    if (work == "cast f64 f16") return cast<double, __half>();
    if (work == "cast i64 f32") return cast<int64_t, float>();
    if (work == "cast u8 f32") return cast<uint8_t, float>();
    if (work == "cast bf16 f8e4m3") return cast<bf16, f8e4m3>();
    if (work == "cast f8e4m3 bf16") return cast<f8e4m3, bf16>();
    if (work == "cast f8e5m2 f16") return cast<__nv_fp8_e5m2, __half>();
    if (work == "clip f32 f32") return transform<float, float, 0>(Clip<float>{-1.0f, 3.0f});
    if (work == "clip bf16 bf16") return transform<bf16, bf16, 0>(Clip<bf16>{bf16(-1.0f), bf16(3.0f)});
    if (work == "scale_clip_cast f32 f8e4m3") return transform<float, f8e4m3, 0>(ScaleClip<f8e4m3>{0.75f, -240, 240});
    if (work == "gelu f32 f32") return transform<float, float, 0>(Gelu{});
    if (work == "silu_mul bf16 bf16") return transform<bf16, bf16, 0, 1>(SiluMul{});
    return false;
  }

  // Repeats the pattern along the source by doubling what is there.
  void fill(const std::string& pattern) {
    const size_t bytes = slots * slot_bytes;
    if (bytes > capacity) {
      check(cudaFree(source));
      check(cudaFree(target));
      source = target = nullptr;
      capacity = 0;
      check(cudaMalloc(&source, bytes));
      check(cudaMalloc(&target, bytes));
      capacity = bytes;
    }
    std::ifstream file(pattern, std::ios::binary);
    const std::vector<char> period{std::istreambuf_iterator<char>(file), {}};
    if (period.empty()) throw std::runtime_error("cannot read " + pattern);
    size_t filled = std::min(period.size(), bytes);
    check(cudaMemcpy(source, period.data(), filled, cudaMemcpyHostToDevice));
    for (; filled < bytes; filled *= 2) {
      check(cudaMemcpy(source + filled, source, std::min(filled, bytes - filled), cudaMemcpyDeviceToDevice));
    }
  }

  cudaEvent_t started, stopped;
  char *source = nullptr, *target = nullptr;
  size_t capacity = 0, slots = 0, slot_bytes = 0, turn = 0, len = 0, result_size = 0;
  std::vector<size_t> inputs;
  std::function<void(size_t)> call;
};

}  // namespace

int main(int count, char** args) try {
  int index = 0;
  if (count > 1) std::sscanf(args[1], "cuda:%d", &index);
  check(cudaSetDevice(index));
  Server server;
  std::cout << "= have cub " << CUB_MAJOR_VERSION << '.' << CUB_MINOR_VERSION << "\n= ready" << std::endl;
  for (std::string line, verb, library, reply; std::getline(std::cin, line);) {
    std::istringstream request(line);
    request >> verb >> library;
    try {
      reply = verb == "setup" ? server.setup(request) : server.time(request);
    } catch (const std::exception& error) {
      reply = std::string("failed ") + error.what();
    }
    std::cout << "= " << reply << std::endl;
  }
} catch (const std::exception& error) {
  std::cout << "= lack cub: " << error.what() << "\n= ready" << std::endl;
}

// Prints "ok COUNT" or "FAIL ..." for each check: of counters and planted faults if CUDASIM_LOG is set,
// and otherwise of what a GPU must do too.
// Without the name of a PTX file, it prints the first GPU's architecture.
#include "cases.h"
#include <atomic>
#include <cstdio>
#include <cuda.h>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#define CHECK(...) ((__VA_ARGS__) ? puts("ok 1") : printf("FAIL line %d: %s\n", __LINE__, #__VA_ARGS__))
#define MUST(call) if (int code = (call)) printf("FAIL line %d: error %d\n", __LINE__, code), exit(1)
const char* ptx;
CUcontext context;
CUmodule module;
CUdeviceptr p, q;
CUstream one, two;

int architecture() {
  int major, minor;
  MUST(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  MUST(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
  return 10 * major + minor;
}
// A new context, since a fault ruins the last.
void start() {
  if (context) MUST(cuCtxDestroy(context));
  MUST(cuCtxCreate(&context, nullptr, 0, 0)); MUST(cuModuleLoad(&module, ptx));
  MUST(cuStreamCreate(&one, CU_STREAM_NON_BLOCKING)); MUST(cuStreamCreate(&two, CU_STREAM_NON_BLOCKING));
  for (auto* buffer : {&p, &q}) { MUST(cuMemAlloc(buffer, 4096)); MUST(cuMemsetD8(*buffer, 0, 4096)); }
  MUST(cuCtxSynchronize());
}
template <class... Args> int launch(const char* name, u32 blocks, u32 threads, CUstream stream, Args... args) {
  CUfunction function; void* pointers[] = {&args...};
  MUST(cuModuleGetFunction(&function, module, name));
  return cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 256, stream, pointers, nullptr);
}
int run(const char* name, u32 threads, u32 n, u32 blocks = 1) { MUST(launch(name, blocks, threads, one, p, q, n)); return cuStreamSynchronize(one); }
int run_early(u32 n) {
  CUfunction function; void* pointers[] = {&p, &q, &n};
  CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION}; early.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{1, 1, 1, 64, 1, 1, 0, one, &early, 1};
  MUST(cuModuleGetFunction(&function, module, "dependent")); MUST(launch("fill", 1, 64, one, p, q, 9));
  MUST(cuLaunchKernelEx(&config, function, pointers, nullptr));
  return cuStreamSynchronize(one);
}
template <class T = u32> T word(u32 index, CUdeviceptr from = p) { T value; MUST(cuMemcpyDtoH(&value, from + sizeof value * index, sizeof value)); return value; }

template <class T> bool near(T x, T y, int ulps) {
  if constexpr (std::is_same_v<T, __half2> || std::is_same_v<T, __nv_bfloat162>) return near(x.x, y.x, ulps) && near(x.y, y.y, ulps);
  else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, __half> || std::is_same_v<T, bf16>)
    return x == x && y == y ? as<u64>(x) - as<u64>(y) + ulps <= 2u * ulps : !(x == x) && !(y == y);
  else return false;
}
struct Compare {
  int arch; const u64 *got, *in; u32 n, i, k; std::vector<bool> failed;
  template <class T> void operator()(const char* text, int ulps, T want) {
    if (k == failed.size()) failed.push_back(false);
    u64 bits = got[u64(k) * n + i];
    if (bits != as<u64>(want) && (ulps < 0 || !near(as<T>(bits), want, ulps)) && !failed[k])
      failed[k] = printf("FAIL %s: %llx, not %llx, from %016llx %016llx %016llx\n", text, bits, as<u64>(want), in[i], in[n + i], in[2 * n + i]);
    k++;
  }
};
// The first input takes every top 16 bits, over ties, near-ties and noise. The others mix edges, noise and near copies.
void values(const char* name, u32 n, void (*reference)(Compare&, const u64*, u32, u64, u64, u64)) {
  const u64 edges[] = {0, 1, 0x80, 0x400, 0x3C00, 0x3F80, 0x3FF0, 0x7BFF, 0x7C00, 0x7F7F, 0x7F80, 0x7FF0, 0x7FFF};
  std::mt19937_64 random(n);
  std::vector<u64> in(3 * n), got(200ull * n);
  for (u32 i = 0; i < n; i++) {
    u64 tie = (random() | 1) << (32 + random() % 16), low[] = {0, tie, tie + (1ull << 32), tie - (1ull << 32), 1ull << 47, random(), ~0ull};
    in[i] = u64(i * 40503) << 48 | low[n > 65536 && i < 65536 ? 0 : random() % 7] << 16 >> 16;
    if (n < 65536) in[i] = random();
    for (u32 at : {n + i, 2 * n + i}) {
      u64 sign = random() << 63, choices[] = {edges[random() % 13] << 48 | sign, in[i] ^ sign, in[i] ^ random() >> 6 ^ sign, random(), random()};
      in[at] = choices[random() % 5];
    }
  }
  CUdeviceptr inputs, results;
  MUST(cuMemAlloc(&inputs, 8 * in.size())); MUST(cuMemAlloc(&results, 8 * got.size())); MUST(cuMemcpyHtoD(inputs, in.data(), 8 * in.size()));
  MUST(launch(name, n / 128, 128, nullptr, results, inputs)); MUST(cuMemcpyDtoH(got.data(), results, 8 * got.size())); MUST(cuMemFree(results));
  Compare out{architecture(), got.data(), in.data(), n};
  for (u32& i = out.i; i < n; i++) out.k = 0, reference(out, in.data(), i, in[i], in[n + i], in[2 * n + i]);
  for (bool failed : out.failed) if (!failed) printf("ok %u\n", n);
}

bool logged(const char* text) {
  std::ifstream log(getenv("CUDASIM_LOG")); std::string line, last;
  while (getline(log, line)) if (line.find("\"launch\"") != line.npos) last = line;
  return last.find(text) != last.npos;
}
void kernels() {
  CHECK(!run("copy", 32, 1) && logged(R"("loads":{"requests":1,"accesses":32,"bytes":128,"sectors":4})"));
  CHECK(!run("copy", 64, 2) && logged(R"("loads":{"requests":2,"accesses":64,"bytes":256,"sectors":16})"));
  CHECK(!run("copy", 32, 32) && logged(R"("sectors":32})")); CHECK(!run("copy", 32, 0) && logged(R"("sectors":1})"));
  CHECK(!run("vector", 32, 4) && logged(R"("bytes":512,"sectors":17},"stores":{"requests":1,"accesses":32,"bytes":512,"sectors":16})"));
  CHECK(!run("banks", 32, 32) && logged(R"("bank_conflicts":31,)")); CHECK(!run("banks", 32, 33) && logged(R"("bank_conflicts":0,)"));
  CHECK(!run("banks", 32, 2) && logged(R"("shared_requests":2,"bank_conflicts":1,"local_accesses":0,)"));
  CHECK(!run("reverse", 64, 1) && word(3) == 60); CHECK(!run("flag", 64, 1)); CHECK(!run("largest", 96, 1) && word(0) == 95);
  CHECK(!run("early_exit", 128, 41) && word(0) == 40); CHECK(!run("branches", 32, 7) && word(4) == 7); CHECK(!run("dynamic", 64, 63) && word(0) == 63);
  MUST(cuMemsetD32Async(q, 9, 1024, one)); CHECK(!run("hinted", 32, 0) && word(3) == 9 && word(255) == 9 && word(256) == 0);
  Mixed m{1, 2, {10, 20, 30, 40, 50}}; CHECK(!launch("by_value", 1, 32, nullptr, p, m, m) && word(0) == 21 && word(3) == 66);
  start(); CHECK(!run("atomics", 64, 0, 100) && word(0) == 6400 && word(1) == 6390 && word<int>(2) == -9 && word(3) == 77 && word(4) == 0);
  CHECK(word<float>(5) == 3200 && word<u64>(3) == 6400ull << 31 && word<double>(4) == 12800 && word<u16>(20) == 0x5640 && word(11) == 12800);
  start(); CHECK(run("copy", 33, 32) == CUDA_ERROR_ILLEGAL_ADDRESS); CHECK(cuMemAlloc(&p, 4) == CUDA_ERROR_ILLEGAL_ADDRESS);
  start(); CHECK(run("fill", 205, 0, 5) == CUDA_ERROR_ILLEGAL_ADDRESS);
  start(); q -= 4; CHECK(run("copy", 32, 1) == CUDA_ERROR_ILLEGAL_ADDRESS);
  start(); CHECK(run("vector", 32, 2) == CUDA_ERROR_MISALIGNED_ADDRESS);
  start(); CHECK(run("dynamic", 64, 64) == CUDA_ERROR_ILLEGAL_ADDRESS);
  for (auto name : {"reverse", "flag", "largest", "stuck", "unlike"}) { start(); CHECK(run(name, 64, 0) == CUDA_ERROR_LAUNCH_FAILED); }
  start(); CHECK(run("spin", 1, 1) == CUDA_ERROR_LAUNCH_FAILED);
  start(); CHECK(!run("checked", 8, 8) && run("checked", 8, 7) == CUDA_ERROR_ASSERT);
  start(); MUST(cuMemFree(q)); CHECK(run("copy", 32, 1) == CUDA_ERROR_ILLEGAL_ADDRESS);
  start(); launch("copy", 1, 32, one, p, q, 1); cuMemFreeAsync(q, two); CHECK(cuCtxSynchronize() == CUDA_ERROR_ILLEGAL_ADDRESS);
  start(); CHECK(launch("fill", 1, 1025, one, p, q, 0) == CUDA_ERROR_INVALID_VALUE && launch("fill", 0, 1, one, p, q, 0) == CUDA_ERROR_INVALID_VALUE);
  if (architecture() < 90) return;
  start(); CHECK(!run("dependent", 64, 0) && logged(R"("dependent":false)")); CHECK(!run_early(64) && logged(R"("dependent":true)"));
  for (u32 n : {0, 63, 100, 264}) { start(); CHECK(run_early(n) == CUDA_ERROR_LAUNCH_FAILED); }
}

// The checks from here to `streams` hold for a GPU too.
void branches() {
  start(); CHECK(!run("arms", 32, 100) && word(5) == 400 && word(4, q) == 105);
  CHECK(!run("ballots", 32, 8) && word(0) == 0xCCCCCCAA && word(31, q) == 0xCCCCCCAA);
  if (architecture() >= 90) for (u32 n : {64, 101}) CHECK(!run_early(n) && word(63) == 1);
}
void pools() {
  const u64 size = 64 << 20; CUmemoryPool pool, origin; CUdeviceptr at;
  CUmemPoolProps properties{CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  auto reserved = [&] { u64 bytes; MUST(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes)); return bytes; };
  start(); MUST(cuMemPoolCreate(&pool, &properties));
  for (u64 threshold : {0ull, 4 * size}) {
    start();  // A pool outlives a context.
    MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold)); MUST(cuMemAllocFromPoolAsync(&at, size, pool, one));
    CHECK(!cuPointerGetAttribute(&origin, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, at) && origin == pool);
    CHECK(!cuMemFreeAsync(at, one) && !cuStreamSynchronize(one) && (reserved() >= size) == (threshold > 0));
  }
  CHECK(!cuMemPoolTrimTo(pool, 0) && reserved() == 0);
}
void captures() {
  CUgraph graph; CUgraphExec exec; CUuserObject object; CUstreamCaptureStatus status; static std::atomic<bool> destroyed;
  for (auto mode : {CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_GLOBAL}) {
    bool is_relaxed = mode == CU_STREAM_CAPTURE_MODE_RELAXED; CUdeviceptr at;
    start(); MUST(cuStreamBeginCapture(one, CU_STREAM_CAPTURE_MODE_GLOBAL));
    std::thread([&] { cuCtxSetCurrent(context), cuThreadExchangeStreamCaptureMode(&mode); CHECK(!cuMemAllocAsync(&at, 4, two) == is_relaxed); }).join();
    CHECK(!cuStreamEndCapture(one, &graph) == is_relaxed);
  }
  start(); MUST(cuStreamCreate(&two, CU_STREAM_DEFAULT)); MUST(cuStreamBeginCapture(two, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuStreamIsCapturing(nullptr, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT && !cuStreamEndCapture(two, &graph));
  start(); MUST(cuStreamBeginCapture(one, CU_STREAM_CAPTURE_MODE_GLOBAL)); MUST(launch("fill", 1, 32, one, p, q, 8));
  MUST(cuStreamGetCaptureInfo(one, &status, nullptr, &graph, nullptr, nullptr, nullptr));
  MUST(cuUserObjectCreate(&object, &destroyed, [](void*) { destroyed = true; }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  MUST(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  MUST(cuStreamEndCapture(one, &graph)); MUST(cuGraphInstantiate(&exec, graph, 0)); MUST(cuGraphDestroy(graph));
  CHECK(!cuGraphLaunch(exec, one) && !cuStreamSynchronize(one) && word(0) == 8 && !destroyed);
  MUST(cuGraphExecDestroy(exec));
  for (int tries = 0; tries < 5000 && !destroyed; tries++) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  CHECK(destroyed.load());
}
void resets() {
  CUcontext primary; u64 ids[2];
  for (u64& id : ids) { MUST(cuDevicePrimaryCtxRetain(&primary, 0)); MUST(cuCtxGetId(primary, &id)); MUST(cuDevicePrimaryCtxRelease(0)); }
  CHECK(ids[0] != ids[1]);
}

void streams() {
  CUevent event; CUgraph graph; CUgraphExec exec; u32 *pinned, plain[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  start(); MUST(cuEventCreate(&event, 0)); MUST(cuMemAllocHost((void**)&pinned, 4));
  for (u32 waits : {0, 1}) {
    launch("fill", 1, 32, two, q, q, 5 + waits); cuEventRecord(event, two);
    if (waits) cuStreamWaitEvent(one, event, 0);
    CHECK(!run("copy", 32, 1) && (word(0) == 5 + waits) == waits);
    *pinned = 1; cuMemcpyHtoDAsync(p, pinned, 4, one); cuEventRecord(event, one);
    if (waits) cuEventSynchronize(event);
    *pinned = 2; CHECK(!cuStreamSynchronize(one) && word(0) == 2 - waits);
  }
  cuMemcpyDtoHAsync(pinned, q, 4, one); cuEventRecord(event, one);
  CHECK(cuEventQuery(event) == CUDA_ERROR_NOT_READY && *pinned == 2 && !cuEventQuery(event) && *pinned == 6);
  CHECK(cuMemcpyHtoD(p + 4093, plain, 4) == CUDA_ERROR_INVALID_VALUE && cuMemFree(p + 256) == CUDA_ERROR_INVALID_VALUE);
  CUDA_MEMCPY2D copy{4, 0, CU_MEMORYTYPE_HOST, plain, 0, nullptr, 16, 0, 1, CU_MEMORYTYPE_DEVICE, nullptr, p, nullptr, 8, 8, 2};
  CHECK(!cuMemcpy2DAsync(&copy, nullptr) && word(2) == 2 && word(5) == 7);
  std::atomic<int> gate = 0;
  cuLaunchHostFunc(one, [](void* at) { while (*(std::atomic<int>*)at == 0) std::this_thread::yield(); }, &gate);
  cuLaunchHostFunc(one, [](void* at) { *(std::atomic<int>*)at = cuCtxSynchronize(); }, &gate);
  CHECK(cuStreamQuery(one) == CUDA_ERROR_NOT_READY && cuStreamQuery(one) == CUDA_ERROR_NOT_READY && !cuStreamSynchronize(two));
  gate = 1; CHECK(!cuStreamSynchronize(one) && gate == CUDA_ERROR_NOT_PERMITTED);

  auto capture = [&](auto body) { MUST(cuStreamBeginCapture(one, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)); int code = body(); return std::pair<int, int>(code, cuStreamEndCapture(one, &graph)); };
  auto fork = [&] { cuEventRecord(event, one), cuStreamWaitEvent(two, event, 0); return cuMemcpyHtoDAsync(q, plain, 32, two); };
  std::pair<int, int> spoiled(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  CHECK(capture([] { return cuStreamSynchronize(one); }) == spoiled); CHECK(capture(cuCtxSynchronize) == spoiled);
  CHECK(capture([] { CUdeviceptr at; return cuMemAlloc(&at, 4); }) == spoiled); CHECK(capture(fork).second == CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  CHECK(!capture([&] { fork(), cuEventRecord(event, two), cuStreamWaitEvent(one, event, 0); return launch("copy", 1, 8, one, p, q, 1); }).second && word(0, q) == 6);
  plain[7] = 70; CHECK(!cuGraphInstantiate(&exec, graph, 0) && !cuGraphLaunch(exec, nullptr) && word(7) == 70);

  std::vector<std::thread> threads;
  for (u32 id = 0; id < 16; id++) threads.emplace_back([id] {
    CUstream stream; CUdeviceptr at; u32 right = 0;
    cuCtxSetCurrent(context), cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    for (u32 round = 0, seen; round < 20; round++) {
      cuMemAllocAsync(&at, 4 * 6400, stream), launch("fill", 100, 64, stream, at, at, id + round);
      right += !cuMemcpyDtoHAsync(&seen, at, 4, stream) && !cuMemFreeAsync(at, stream) && seen == id + round;
    }
    CHECK(right == 20);
  });
  for (auto& thread : threads) thread.join();

  MUST(capture([] { return launch("fill", 1, 1, one, p, q, 1); }).second); MUST(cuGraphInstantiate(&exec, graph, 0));
  CHECK(!cuModuleUnload(module) && !cuGraphLaunch(exec, one) && cuStreamSynchronize(one) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

int main(int count, char** args) {
  MUST(cuInit(0));
  if (count == 1) return printf("%d\n", architecture()), 0;
  ptx = args[1];
  start();
#define VALUES(name, log_count) values("test_" #name, 1 << log_count, name<Compare>);
  if (getenv("CUDASIM_LOG")) kernels(), streams();
  else { GROUPS(VALUES) branches(), pools(), captures(), resets(); }
}

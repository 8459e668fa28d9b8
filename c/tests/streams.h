#include <thread>

CUcontext current_context() {
    CUcontext context;
    CHECK_CUDA(cuCtxGetCurrent(&context));
    return context;
}

// Plain device memory, on each default stream, and on a thread that has no context and is left with none.
void test_streams() {
    const Tensor x(I32, {2}, Values<int32_t>{1, 99}), y(I32, {2}, 8);
    CUdeviceptr memory;
    CHECK_CUDA(cuMemAlloc(&memory, 8));
    Tensor plain = y;
    plain.dl.data = reinterpret_cast<void *>(memory), plain.dl.device = {kDLCUDA, 0};
    int max = 2;
    for (const CUstream queue : {CUstream(nullptr), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, stream}) {
        const auto work = [&] {
            CHECK(castiron_clip(x, plain, 0, ++max, queue));
            CHECK(castiron_copy(plain, y, queue));
        };
        work();
        synchronize(queue);
        EXPECT(y.read<int32_t>() == Values<int32_t>{1, max});
        if (queue == CU_STREAM_PER_THREAD) continue;
        std::thread([&] { work(), EXPECT(current_context() == nullptr); }).join();
        synchronize(queue);
        EXPECT(y.read<int32_t>() == Values<int32_t>{1, max});
    }
    CHECK_CUDA(cuMemFree(memory));
}

// A graph captures each kind of call, on another stream than the launch's own, and outlives the launch.
void test_graphs() {
    const Tensor x(I64, {3, 2}, Values<int64_t>(6, 1)), y(I64, {3, 2}, Values<int64_t>(6, 0));
    const Tensor floats(F32, {3, 2}, 24), elements(I8, {3, 2}, 6), scale(F32, {}, 4);
    const auto scheme = scheme_of(CASTIRON_FORMAT_INT, CASTIRON_SCHEME_POWER_OF_TWO_SCALES);
    const castiron_parts parts{elements, scale, nullptr, nullptr};
    castiron_launch *launch = bind_crossing_sums();
    const CUstream side = open_stream();
    CHECK(castiron_launch_run(launch, x, 1, y, 1, side));
    synchronize(side);

    CUgraph graph;
    CUgraphExec executable;
    CHECK_CUDA(cuStreamBeginCapture(side, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(castiron_launch_run(launch, x, 1, y, 1, side));
    CHECK(castiron_cast(y, floats, nullptr, side));
    CHECK(castiron_quantize(floats, &scheme, &parts, side));
    CHECK_CUDA(cuStreamEndCapture(side, &graph));
    castiron_launch_free(launch);
    CHECK_CUDA(cuGraphInstantiate(&executable, graph, 0));
    for (int replay = 0; replay < 2; ++replay) CHECK_CUDA(cuGraphLaunch(executable, side));
    synchronize(side);
    EXPECT(y.read<int64_t>() == Values<int64_t>(6, 15) && elements.read<int8_t>() == Values<int8_t>(6, 120));
    CHECK_CUDA(cuGraphExecDestroy(executable));
    CHECK_CUDA(cuGraphDestroy(graph));
}

// A stream brings its own context, and a default stream is the current one's.
void test_contexts() {
    const CUcontext primary = current_context();
    castiron_launch *launch = bind_crossing_sums();
    int gpus;
    CHECK_CUDA(cuDeviceGetCount(&gpus));
    if (gpus == 1) puts("skipped: a stream of another GPU, which needs two");
    for (int round = 0; round < 2; ++round) {
        CUcontext own;
        CUstream queue;
        CHECK_CUDA(cuCtxCreate(&own, nullptr, 0, 0));
        CHECK_CUDA(cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING));
        const Tensor x(I64, {1, 2}, Values<int64_t>{1, 9}), y(I64, {1, 2}, 16);
        CHECK(castiron_clip(x, x, 2, 9, nullptr));
        synchronize(nullptr);
        CHECK_CUDA(cuCtxPopCurrent(&own));
        CHECK(castiron_clip(x, y, 0, 8, queue));
        REFUSED(castiron_launch_run(launch, x, 1, y, 1, queue), "another context");
        EXPECT(current_context() == primary);
        synchronize(queue);
        EXPECT(y.read<int64_t>() == Values<int64_t>{2, 8});

        Tensor other = y;
        other.dl.device.device_id = 1;
        if (gpus > 1) REFUSED(castiron_copy(other, other, queue), "on cuda:1, but the call runs on the stream's GPU");
        CHECK_CUDA(cuCtxDestroy(own));
    }
    castiron_launch_free(launch);
}

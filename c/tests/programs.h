void test_launches() {
    castiron_launch *launch = bind_crossing_sums();
    const Tensor x(I64, {3, 2}, Values<int64_t>(6, 1)), y(I64, {3, 2}, Values<int64_t>(6, 0));
    CHECK(castiron_launch_run(launch, x, 1, y, 1, stream));
    CHECK(castiron_launch_set_int64(launch, 0, -(1ll << 53) - 1));
    CHECK(castiron_launch_run(launch, x.view({1, 2}), 1, y.view({1, 2}, {}, 32), 1, stream));
    const Values<int64_t> want{5, 5, 5, 5, 2 - (3ll << 53), 2 - (3ll << 53)};
    EXPECT(y.read<int64_t>() == want);

    REFUSED(castiron_launch_set_double(launch, 0, 0.5), "0.5 is not a value of i64");
    REFUSED(castiron_launch_set_uint64(launch, 0, UINT64_MAX), "18446744073709551615 is not a value of i64");
    REFUSED(castiron_launch_set_int64(launch, 1, 1), "the program has 1");
    REFUSED(castiron_launch_set_double(nullptr, 0, 1), "launch is NULL");
    REFUSED(castiron_launch_run(nullptr, x, 1, y, 1, stream), "launch is NULL");
    REFUSED(castiron_launch_run(launch, nullptr, 1, y, 1, stream), "inputs is NULL");
    REFUSED(castiron_launch_run(launch, x, SIZE_MAX, y, 1, stream), "cannot have the length");
    REFUSED(castiron_launch_run(launch, nullptr, 0, y, 1, stream), "0 inputs and 1 outputs");
    REFUSED(castiron_launch_run(launch, x.as(U64), 1, y, 1, stream), "input 0 has the type u64");
    REFUSED(castiron_launch_run(launch, x, 1, y.view({2, 3}), 1, stream), "output 0 has the shape [2, 3]");
    REFUSED(castiron_launch_run(launch, x.view({3, 2}, {1, 3}), 1, y, 1, stream), "the strides [1, 3]");
    REFUSED(castiron_launch_run(launch, y, 1, y, 1, stream), "output 0 overlaps input 0");
    EXPECT(y.read<int64_t>() == want);
    castiron_launch_free(launch);

    // Strides that are given hold at every shape, and a range of pairs counts pairs.
    auto *cast = load(stored({node("input", "f32", "", {"0"}), node("cast", "f4e2m1", "0", {"up", "default"})}));
    const Tensor values(F32, {2, 4}, Floats{0.4f, 1, 0, 0, 6, -6, 0, 0}), pairs(FP4_PAIRS, {2, 2}, 4);
    const Tensor strided = values.view({2, 4}, {4, 1});
    const int64_t two[] = {2, 2}, one[] = {2, 1};
    const castiron_spec input{*strided, two}, output{*pairs, one};
    CHECK(castiron_program_bind(cast, &input, 1, &output, 1, 0, stream, &launch));
    CHECK(castiron_launch_run(launch, values.view({2, 2}, {4, 1}), 1, pairs.view({2, 1}), 1, stream));
    EXPECT(pairs.read<uint8_t>() == Bytes{0x21, 0xf7, 0x55, 0x55});
    castiron_launch_free(launch), castiron_program_free(cast);
    castiron_launch_free(nullptr), castiron_program_free(nullptr);
}

void test_bad_programs() {
    const std::string json = crossing_sums();
    castiron_program *program = load("\xef\xbb\xbf" + json + "\r\n" + '\0'), *loaded = program;
    const auto loading = [&](std::string text) { return castiron_program_load(text.data(), text.size(), &loaded); };
    for (size_t len = 0; len < json.size(); ++len) REFUSED(loading(json.substr(0, len)), "cannot load the program");
    EXPECT(loaded == nullptr);
    REFUSED(loading(std::string("\xff\xfe{\0", 4)), "UTF-16");
    REFUSED(loading(R"({"version": 2})"), "format 2 is unknown");
    REFUSED(loading(stored({node("neg", "f32", "7")})), "%0");
    REFUSED(loading(stored({node("\\u001b[2J\\u0000", "f32", "")})), "\\u{1b}[2J\\0");
    REFUSED(castiron_program_load(nullptr, 5, &loaded), "json is NULL");
    REFUSED(castiron_program_load(json.data(), json.size(), nullptr), "program is NULL");

    const Tensor x(I64, {3, 2}, 48), other_type = x.as(U64), other_shape = x.view({2, 3});
    const int64_t too_long[] = {4, 2}, negative[] = {1, -2};
    const castiron_spec spec{*x, nullptr};
    castiron_launch *launch;
    const auto binding = [&](castiron_spec input, uint32_t flags = 0) {
        return castiron_program_bind(program, &input, 1, &spec, 1, flags, stream, &launch);
    };
    REFUSED(castiron_program_bind(nullptr, &spec, 1, &spec, 1, 0, stream, &launch), "program is NULL");
    EXPECT(launch == nullptr);
    REFUSED(castiron_program_bind(program, &spec, 1, &spec, 1, 0, stream, nullptr), "launch is NULL");
    REFUSED(castiron_program_bind(program, &spec, 1, nullptr, 0, 0, stream, &launch), "no outputs");
    REFUSED(castiron_program_bind(program, nullptr, 0, &spec, 1, 0, stream, &launch), "was given [0, 1]");
    REFUSED(binding(spec, 4), "flags 0x4");
    REFUSED(binding({*x, too_long}), "input 0: min_shape[0] is 4");
    REFUSED(binding({*x, negative}), "min_shape[1] is -2");
    REFUSED(binding({*other_type, nullptr}), "was given (u64");
    REFUSED(binding({*other_shape, nullptr}), "do not broadcast");
    castiron_spec elsewhere = spec;
    elsewhere.largest.device = {kDLCUDA, 5};
    REFUSED(binding(elsewhere), "input 0 is on another device");
    castiron_program_free(program);

    program = load(stored({node("input", "i64", "", {"0"}), node("custom", "i64", "0", {"x0 +"})}));
    REFUSED(binding(spec), "CASTIRON_BIND_TRUST_DEVICE_CODE");
#ifdef WITH_CUDA
    FAILS(DEVICE_ERROR, binding(spec, CASTIRON_BIND_TRUST_DEVICE_CODE), "expected an expression");
#else
    FAILS(UNSUPPORTED, binding(spec, CASTIRON_BIND_TRUST_DEVICE_CODE), "custom");
#endif
    castiron_program_free(program);
}

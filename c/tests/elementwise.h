// The caster header, a separate implementation, gives the expected bits.
template <ci::Round R, ci::Overflow O>
void expect_cast(uint32_t round, uint32_t overflow) {
    const Floats values{1.0625f, 1.1875f, -1.0625f, 1.01f, -1.01f, 1.12f, 1e9f, 0};
    const Tensor x(F32, {8}, values), y(E4M3, {8}, 8);
    const castiron_mode mode{round, overflow, 0, 0};
    CHECK(castiron_cast(x, y, &mode, stream));
    Bytes want;
    for (const float value : values) want.push_back(ci::cast<ci::f8e4m3, R, O>(value).bits);
    EXPECT(y.read<uint8_t>() == want);
}

void test_casts() {
    using R = ci::Round;
    using O = ci::Overflow;
    expect_cast<R::Default, O::Default>(CASTIRON_ROUND_DEFAULT, CASTIRON_OVERFLOW_DEFAULT);
    expect_cast<R::NearestEven, O::NonFinite>(CASTIRON_ROUND_NEAREST_EVEN, CASTIRON_OVERFLOW_NON_FINITE);
    expect_cast<R::NearestAway, O::Default>(CASTIRON_ROUND_NEAREST_AWAY, 0);
    expect_cast<R::TowardZero, O::Default>(CASTIRON_ROUND_TOWARD_ZERO, 0);
    expect_cast<R::Down, O::Default>(CASTIRON_ROUND_DOWN, 0);
    expect_cast<R::Up, O::Default>(CASTIRON_ROUND_UP, 0);

    const Tensor wide(I32, {2}, Values<int32_t>{300, -300}), narrow(I8, {2}, 2);
    const castiron_mode saturate{0, CASTIRON_OVERFLOW_SATURATE, 0, 0}, noisy{CASTIRON_ROUND_STOCHASTIC, 0, 7, 24};
    CHECK(castiron_cast(wide, narrow, &saturate, stream));
    EXPECT(narrow.read<int8_t>() == Values<int8_t>{127, -128});

    const Tensor between(F32, {32}, Floats(32, 1.004f)), rounded(BF16, {32}, 64);
    CHECK(castiron_cast(between, rounded, &noisy, stream));
    Values<uint16_t> want;
    for (int i = 0; i < 32; ++i) want.push_back(ci::cast_stochastic<ci::bf16>(1.004f, ci::noise(7, 24 + i)).bits);
    EXPECT(rounded.read<uint16_t>() == want);

    const Tensor small(F32, {4}, Floats{0.5f, 1, 6, -6});
    const Tensor nibbles(FP4, {4}, 2), pairs(FP4_PAIRS, {2}, 2), bytes(FP6, {4}, 4);
    for (const Tensor &y : {nibbles, pairs, bytes}) CHECK(castiron_cast(small, y, nullptr, stream));
    EXPECT(nibbles.read<uint8_t>() == Bytes{0x21, 0xf7} && pairs.read<uint8_t>() == Bytes{0x21, 0xf7});
    EXPECT(bytes.read<uint8_t>() == Bytes{0x04, 0x08, 0x1c, 0x3c});
}

void test_clips_and_copies() {
    const Tensor x(I32, {2, 3}, Values<int32_t>{1, 2, 3, 4, 5, 6}), y(I32, {2, 3}, 24);
    CHECK(castiron_clip(x, y, 1.5, INFINITY, stream));
    EXPECT(y.read<int32_t>() == Values<int32_t>{2, 2, 3, 4, 5, 6});
    CHECK(castiron_clip(y, y.view({2, 3}, {3, 1}), -INFINITY, 4.9, stream));
    EXPECT(y.read<int32_t>() == Values<int32_t>{2, 2, 3, 4, 4, 4});

    CHECK(castiron_copy(x.view({3, 2}, {1, 3}), y.view({3, 2}), stream));
    EXPECT(y.read<int32_t>() == Values<int32_t>{1, 4, 2, 5, 3, 6});
    CHECK(castiron_copy(x.view({3}, {-1}, 8), y, stream));
    EXPECT(y.read<int32_t>() == Values<int32_t>{3, 2, 1, 3, 2, 1});
    CHECK(castiron_copy(x.view({2, 1}, {3, 1}), x.view({2, 2}, {3, 1}, 4), stream));
    EXPECT(x.read<int32_t>() == Values<int32_t>{1, 1, 1, 4, 4, 4});

    Tensor empty = x.view({0, 3});
    empty.dl.data = nullptr;
    CHECK(castiron_copy(empty, y.view({0, 3}), stream));
}

void test_bad_tensors() {
    const Tensor x(I32, {2, 3}, Values<int32_t>{1, 2, 3, 4, 5, 6}), y(I32, {2, 3}, 24);
    const auto changed = [&](auto change) {
        DLTensor tensor = *x;
        change(tensor);
        return castiron_copy(&tensor, y, stream);
    };
    REFUSED(castiron_cast(nullptr, y, nullptr, stream), "source is NULL");
    REFUSED(castiron_clip(x, nullptr, 0, 1, stream), "destination is NULL");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.data = nullptr; }), "no memory");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.shape = nullptr; }), "no shape");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.ndim = -1; }), "-1 axes");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.byte_offset = 1; }), "misaligned");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.dtype = {kDLComplex, 64, 1}; }), "source: ");
    FAILS(UNSUPPORTED, changed([](DLTensor &it) { it.dtype = {kDLFloat6_e2m3fn, 6, 1}; }), "6 packed bits");
    REFUSED(changed([](DLTensor &it) { it.device = {kDLCUDA, 5}; }), "source: it is on cuda:5");
    FAILS(UNSUPPORTED, castiron_copy(x.view({-2, 3}), y, stream), "the shape [-2, 3]");
    REFUSED(castiron_copy(x.view({2, 3}, {INT64_MAX, INT64_MIN}), y, stream), "source: ");
    REFUSED(castiron_copy(x.view({3, 2}), y, stream), "the result has shape [3, 2]");
    REFUSED(castiron_copy(x, y.view({2, 3}, {0, 1}), stream), "strides [0, 1]");
    REFUSED(castiron_copy(x.as(F32), y, stream), "the source is f32 but the destination is i32");
    REFUSED(castiron_copy(y.view({3}), y.view({3}, {}, 4), stream), "the destination overlaps the source");
    REFUSED(castiron_copy(y.view({2, 2}, {1, 2}), y.view({2, 2}), stream), "overlaps");
    REFUSED(castiron_cast(y.as(F32), y, nullptr, stream), "overlaps");
    REFUSED(castiron_clip(x, y, NAN, 1, stream), "the bounds are NaN and 1");
    const castiron_mode no_round{7, 0, 0, 0}, no_overflow{0, 3, 0, 0};
    REFUSED(castiron_cast(x, y, &no_round, stream), "round is 7");
    REFUSED(castiron_cast(x, y, &no_overflow, stream), "overflow is 3");

    Tensor elsewhere = y;
    elsewhere.dl.device = {kDLCUDA, 99};
    FAILS(UNAVAILABLE, castiron_copy(x, elsewhere, stream), "is unavailable");
    elsewhere.dl.device = {kDLVulkan, 0};
    FAILS(UNSUPPORTED, castiron_copy(x, elsewhere, stream), "of type 7");
    EXPECT(y.read<uint8_t>() == Bytes(24, 0x55));
}

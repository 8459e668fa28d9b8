castiron_scheme scheme_of(uint32_t format, uint32_t flags = 0, uint32_t group = 0, uint32_t columns = 0) {
    return {format, group, 0, columns, flags, 0};
}

Shape scale_shape(const castiron_scheme &scheme, const DLTensor *elements) {
    Shape shape(5);
    int32_t ndim;
    CHECK(castiron_scale_shape(&scheme, elements, &ndim, shape.data()));
    shape.resize(ndim);
    return shape;
}

// Quantises one row and gives its scales, after checking what it dequantises to.
template <class Scale>
Values<Scale> scales_of(const castiron_scheme &scheme, DLDataType element, DLDataType scale, Floats row, Floats back,
                        const DLTensor *tensor_scale = nullptr, const DLTensor *zero_points = nullptr) {
    const Tensor x(F32, {1, int64_t(row.size())}, row), elements(element, x.shape, row.size());
    const Shape shape = scale_shape(scheme, elements);
    size_t count = 1;
    for (const int64_t len : shape) count *= len;
    const Tensor scales(scale, shape, count * sizeof(Scale)), y(F32, x.shape, x.bytes);
    const castiron_parts parts{elements, scales, tensor_scale, zero_points};
    CHECK(castiron_quantize(x, &scheme, &parts, stream));
    CHECK(castiron_dequantize(&parts, &scheme, y, stream));
    EXPECT(y.read<float>() == back);
    return scales.read<Scale>();
}

void test_schemes() {
    EXPECT(scales_of<uint8_t>(scheme_of(CASTIRON_FORMAT_MX), FP4, E8M0, {7.9f, 1}, {6, 1}) == Bytes{127});
    EXPECT(scales_of<uint8_t>(scheme_of(CASTIRON_FORMAT_MX_RCEIL), FP4, E8M0, {7.9f, 1}, {8, 1}) == Bytes{128});
    const auto searching = scheme_of(CASTIRON_FORMAT_MX, CASTIRON_SCHEME_LEAST_SQUARES | CASTIRON_SCHEME_SWIZZLED);
    Bytes padded(512);
    padded[0] = 128;
    EXPECT(scales_of<uint8_t>(searching, FP4, E8M0, {7.9f, 1}, {8, 1}) == padded);

    const Tensor tensor_scale(F32, {}, 4), zero_points(U8, {1, 1}, 1);
    const auto nvfp4 = scheme_of(CASTIRON_FORMAT_NVFP4);
    EXPECT(scales_of<uint8_t>(nvfp4, FP4, E4M3, {5376, 896}, {5376, 896}, tensor_scale) == Bytes{0x7e});
    EXPECT(tensor_scale.read<float>() == Floats{2});

    const auto blocks = scheme_of(CASTIRON_FORMAT_FP8, 0, CASTIRON_GROUP_BLOCK, 2);
    EXPECT(scales_of<float>(blocks, E4M3, F32, {896, 2, -56}, {896, 2, -56}) == Floats{2, 0.125f});
    auto floored = scheme_of(CASTIRON_FORMAT_FP8_BY_DIVISION, 0, CASTIRON_GROUP_ROW);
    floored.amax_floor = 1792;
    EXPECT(scales_of<uint16_t>(floored, E4M3, BF16, {8, -4}, {8, -4}) == Values<uint16_t>{0x4080});
    const auto powers = scheme_of(CASTIRON_FORMAT_INT, CASTIRON_SCHEME_POWER_OF_TWO_SCALES);
    EXPECT(scales_of<float>(powers, I8, F32, {200, 3}, {200, 4}) == Floats{2});
    const auto shifted = scheme_of(CASTIRON_FORMAT_INT_WITH_ZERO_POINTS, 0, CASTIRON_GROUP_ROW);
    EXPECT(scales_of<float>(shifted, U8, F32, {-10, 500}, {-10, 500}, nullptr, zero_points) == Floats{2});
    EXPECT(zero_points.read<uint8_t>() == Bytes{5});

    const auto affine = scheme_of(CASTIRON_FORMAT_AFFINE, 0, CASTIRON_GROUP_CHANNEL);
    const Tensor x(F32, {2}, Floats{-1, 9}), elements(U8, {2}, 2);
    const Tensor given(F32, {2}, Floats{0.5f, 3}), points(U8, {2}, Bytes{128, 1});
    const castiron_parts parts{elements, given, nullptr, points};
    CHECK(castiron_quantize(x, &affine, &parts, stream));
    EXPECT(elements.read<uint8_t>() == Bytes{126, 4} && given.read<float>() == Floats{0.5f, 3});

    Tensor batch = elements.as(E4M3).view({3, 10, 300});
    batch.dl.data = nullptr;
    EXPECT(scale_shape({CASTIRON_FORMAT_FP8, CASTIRON_GROUP_TILE, 4, 128, 0, 0}, batch) == Shape{3, 3, 3});
    const auto mx = [&](uint32_t flags) { return scale_shape(scheme_of(CASTIRON_FORMAT_MX, flags), batch); };
    EXPECT(mx(CASTIRON_SCHEME_SWIZZLED) == Shape{1, 3, 32, 4, 4});
    EXPECT(mx(CASTIRON_SCHEME_SWIZZLED_PER_MATRIX) == Shape{3, 3, 32, 4, 4});
}

void test_bad_schemes() {
    const Tensor x(F32, {32}, Floats(32, 1)), elements(E4M3, {32}, 32), scales(E8M0, {1}, 1), single(F32, {}, 4);
    const castiron_parts parts{elements, scales, nullptr, nullptr};
    const auto mx = scheme_of(CASTIRON_FORMAT_MX);
    const auto by = [&](castiron_scheme scheme) { return castiron_quantize(x, &scheme, &parts, stream); };
    const auto into = [&](castiron_parts other) { return castiron_quantize(x, &mx, &other, stream); };
    REFUSED(castiron_quantize(x, nullptr, &parts, stream), "scheme is NULL");
    REFUSED(castiron_dequantize(nullptr, &mx, x, stream), "parts is NULL");
    REFUSED(castiron_scale_shape(&mx, elements, nullptr, nullptr), "is NULL");
    REFUSED(by({}), "format is 0");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_MX, 0x31)), "flags 0x30");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_MX, 0, 9)), "group is 9");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_MX, 0, CASTIRON_GROUP_BLOCK, 16)), "blocks of its own");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_FP8, 0, 0, 128)), "128 columns");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_FP8, 0, CASTIRON_GROUP_BLOCK)), "cannot be empty");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_INT)), "i8 or i4");
    REFUSED(by(scheme_of(CASTIRON_FORMAT_NVFP4)), "NVFP4 needs [2]");
    REFUSED(into({elements, nullptr, nullptr, nullptr}), "scales is NULL");
    REFUSED(into({elements, scales.as(U8), nullptr, nullptr}), "expected f8e8m0 but found u8");
    REFUSED(into({elements.view({16}), scales, nullptr, nullptr}), "the result has shape [32]");
    REFUSED(into({elements, scales, single, nullptr}), "only NVFP4");
    REFUSED(into({elements, scales, single.as(I32), nullptr}), "tensor_scale: expected f32");
    REFUSED(into({elements, elements.as(E8M0).view({1}, {}, 31), nullptr, nullptr}), "scales overlaps elements");
    REFUSED(castiron_dequantize(&parts, &mx, elements, stream), "destination overlaps elements");
    EXPECT(elements.read<uint8_t>() == Bytes(32, 0x55) && scales.read<uint8_t>() == Bytes{0x55});
}

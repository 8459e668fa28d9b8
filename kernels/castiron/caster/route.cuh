// Which way a cast goes. src/backend/cuda/route.rs says the same in Rust, and a test holds the two equal.

namespace castiron {

enum class Route {
    Copy,        // the bits as they are
    Direct,      // one hardware conversion
    Integer,     // between integers, or to or from boolean: no rounding
    ThroughF32,  // widened to f32 exactly, then rounded once
    Wide,        // from a source that f32 cannot hold: rounded to odd first, or in integer arithmetic
    Table,       // a look-up is fastest. `cast` does it for 4-bit sources; for others a loop can fill a table from it
};

namespace detail {

// Whether the float format `to` holds every finite value of `from`, or clamps it whatever the rounding.
CASTIRON_FN constexpr bool is_exact(Format from, Format to) {
    if (to.kind == Kind::Scale || from.precision() > to.precision()) return false;
    return !from.is_float() ||
           (from.max_exponent() <= to.max_exponent() && from.bias + from.mantissa <= to.bias + to.mantissa);
}

// Modes that cannot differ for a pair become one, the one that hardware does best.
CASTIRON_FN constexpr Round effective_round(Format from, Format to, Round round) {
    const bool rounds = to.is_float() ? !is_exact(from, to) : from.is_float() && to.kind != Kind::Boolean;
    return resolve(rounds ? round : Round::Default, to);
}

CASTIRON_FN constexpr bool effective_saturate(Format from, Format to, Overflow overflow) {
    const bool always_fits = to.is_float() && from.kind != Kind::Ieee && from.max_exponent() < to.max_exponent();
    return always_fits ? to.bits <= 8 : saturates(from, to, overflow);
}

// Whether `cvt` has a packed form between this small float and the wider ones.
CASTIRON_FN constexpr bool has_packed_cvt(DType dtype, int isa) {
    if (dtype == DType::f8e4m3 || dtype == DType::f8e5m2) return isa >= 89;
    return format(dtype).kind == Kind::Finite && isa >= 100;
}

// Whether one instruction does the cast. Where a second, cheap step through f32 lets the packed forms work, as from
// f16 to i8, that is preferred. `round` is an effective one.
CASTIRON_FN constexpr bool is_direct(DType from, DType to, Round round, int isa) {
    const Format source = format(from), target = format(to);
    if (isa < 75 || from == to || round == Round::NearestAway) return false;
    if (!target.is_float()) return from == DType::f32 || from == DType::f64;
    const bool nearest = round == Round::NearestEven;
    switch (to) {
        case DType::f64: return !source.is_float() || from == DType::f32 || from == DType::f16;
        case DType::f32: return !source.is_float() || source.bits >= 16;
        case DType::f16:
            if (from == DType::bf16) return isa >= 90;
            return source.bits >= 32 || from == DType::f8e5m2 || (source.bits > 4 && has_packed_cvt(from, isa));
        case DType::bf16:
            if (from == DType::f32 && (nearest || round == Round::TowardZero)) return isa >= 80;
            return isa >= 90 && (source.bits >= 32 || from == DType::f16);
        default:
            if (!nearest || !has_packed_cvt(to, isa)) return false;
            return from == DType::f32 || (from == DType::f16 && target.bits == 8);
    }
}

CASTIRON_FN constexpr Route route(DType from, DType to, Round round, Overflow overflow, int isa) {
    const Format source = format(from), target = format(to);
    if (is_copy(from, to, overflow)) return Route::Copy;
    if (from == DType::boolean || to == DType::boolean || !(source.is_float() || target.is_float())) {
        return Route::Integer;
    }
    round = effective_round(source, target, round);
    if (is_direct(from, to, round, isa)) return Route::Direct;
    if (source.precision() > 24) return Route::Wide;
    if (source.bits > 8 || target.bits > 16) return Route::ThroughF32;
    // A look-up takes about four instructions an element. Only hardware on both sides of f32 beats that.
    const bool widens = !source.is_float() || is_direct(from, DType::f16, Round::NearestEven, isa);
    const bool narrows = target.bits > 4 && is_direct(DType::f32, to, round, isa);
    return source.bits > 4 && widens && narrows ? Route::ThroughF32 : Route::Table;
}

}  // namespace detail

// The route of `cast<Dst, R, O>(Src)` on the architecture being compiled for.
template <class Src, class Dst, Round R = Round::Default, Overflow O = Overflow::Default>
CASTIRON_FN constexpr Route route() {
    return detail::route(dtype_of<Src>, dtype_of<Dst>, R, O, CASTIRON_ISA);
}

}  // namespace castiron

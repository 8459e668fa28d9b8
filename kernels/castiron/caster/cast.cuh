// `cast` and `cast_stochastic`: each takes its route. One element is a Vec of one, so there is one implementation.

namespace castiron {
namespace detail {

// R and Saturate are the effective ones.
template <class Dst, Route Way, Round R, bool Saturate, class Src, int N>
CASTIRON_FN Vec<Dst, N> follow(Vec<Src, N> v) {
    if constexpr (Way == Route::Copy) {
        return tidy(v);
    } else if constexpr (is_same<Dst, boolean>) {
        return tidy(to_boolean(v));
    } else if constexpr (is_same<Src, boolean>) {
        return tidy(from_boolean<Dst>(v));
    } else if constexpr (Way == Route::Integer) {
        return tidy(cast_integer<Dst, Saturate>(v));
    } else if constexpr (Way == Route::Direct) {
        return tidy(direct<Dst, R, Saturate>(v));
    } else if constexpr (Way == Route::Table && width_of<Src> == 4) {
        return tidy(look_up<Dst, R, Saturate>(v));
    } else if constexpr (Way != Route::Wide) {
        return tidy(narrow<Dst, R, Saturate, is_float<Src>>(widen(v)));
    } else if constexpr (CASTIRON_ISA && is_float<Dst> && sizeof(Dst) <= 2) {
        return tidy(narrow<Dst, R, Saturate, is_float<Src>>(round_to_odd<Dst>(v)));
    } else {
        return tidy(recode_each<Dst, R, Saturate>(v));
    }
}

// What casting a Src to Dst returns: a Vec for a Vec, and otherwise Dst itself.
template <class Dst, class Src>
struct Result {
    static_assert(Traits<Dst>::count == Traits<Src>::count, "a pair casts to a pair, one element to one element");
    using Type = Dst;
};

template <class Dst, class Src, int N>
struct Result<Dst, Vec<Src, N>> {
    using Type = Vec<Dst, N>;
};

}  // namespace detail

// The exact value of x, rounded once to Dst. A Vec<Src, N> gives a Vec<Dst, N>, and a pair such as float2 another pair.
template <class Dst, Round R = Round::Default, Overflow O = Overflow::Default, class Src>
CASTIRON_FN typename detail::Result<Dst, Src>::Type cast(Src x) {
    using namespace detail;
    constexpr Format from = format<Src>(), to = format<Dst>();
    return from_vec<typename Result<Dst, Src>::Type>(
        follow<Element<Dst>, route<Src, Dst, R, O>(), effective_round(from, to, R), effective_saturate(from, to, O)>(
            as_vec(x)));
}

// Rounds the magnitude up if the top 16 bits of its discarded fraction, plus the noise, reach 65536. Overflow is as for
// nearest. `noise` is a u16 for one element and a Vec<u16, N> for N.
template <class Dst, Overflow O = Overflow::Default, class Src>
CASTIRON_FN typename detail::Result<Dst, Src>::Type cast_stochastic(Src x, Vec<u16, detail::Traits<Src>::count> noise) {
    using namespace detail;
    using Out = typename Result<Dst, Src>::Type;
    constexpr Format from = format<Src>(), to = format<Dst>();
    constexpr bool saturate = saturates(from, to, O);
    if constexpr (route<Src, Dst, Round::Default, O>() == Route::Copy || dtype_of<Src> == DType::boolean ||
                  effective_round(from, to, Round::Up) != Round::Up) {
        return cast<Dst, Round::Default, O>(x);
    } else if constexpr (from.precision() <= 24) {
        return from_vec<Out>(tidy(narrow<Element<Dst>, Round::NearestAway, saturate, true>(widen(as_vec(x)), noise)));
    } else {
        return from_vec<Out>(tidy(recode_each<Element<Dst>, Round::NearestAway, saturate>(as_vec(x), noise)));
    }
}

template <class Dst, Overflow O = Overflow::Default, class Src>
CASTIRON_FN typename detail::Result<Dst, Src>::Type cast_stochastic(Src x, u16 noise) {
    static_assert(detail::Traits<Src>::count == 1, "each element needs noise of its own: pass a Vec<u16, N>");
    return cast_stochastic<Dst, O>(x, Vec<u16, 1>::splat(noise));
}

}  // namespace castiron

//! Operations on lanes of 32 bits, for code that is the same with AVX2 and with AVX-512.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: the processor has the vector")]
#![cfg_attr(not(feature = "std"), allow(dead_code))]

use core::arch::x86_64::*;
use core::mem::transmute;

/// Each row gives an operation for 256 bits and for 512: first those on floats, then those on integers.
macro_rules! operations {
    (
        floats { $($(#[$doc:meta])* $name:ident($($arg:ident),+) = $narrow:expr, $wide:expr;)+ }
        integers { $($(#[$int_doc:meta])* $int_name:ident = $int_narrow:ident, $int_wide:ident;)+ }
    ) => {
        pub(crate) trait Vector: Copy {
            unsafe fn splat(bits: u32) -> Self;
            $($(#[$doc])* unsafe fn $name($($arg: Self),+) -> Self;)+
            $($(#[$int_doc])* unsafe fn $int_name(a: Self, b: Self) -> Self;)+

            #[inline(always)]
            unsafe fn abs(x: Self) -> Self {
                Self::and_not(Self::splat(1 << 31), x)
            }

            #[inline(always)]
            unsafe fn neg(x: Self) -> Self {
                Self::xor(Self::splat(1 << 31), x)
            }

            /// Where neither is less, the union of their bits prefers −0 and keeps a NaN.
            #[inline(always)]
            unsafe fn minimum(a: Self, b: Self) -> Self {
                Self::or(Self::min(a, b), Self::min(b, a))
            }
        }
        operations!(__m256, __m256i, _mm256_set1_ps; $($name($($arg),+) = $narrow),+; $($int_name = $int_narrow),+);
        operations!(__m512, __m512i, _mm512_set1_ps; $($name($($arg),+) = $wide),+; $($int_name = $int_wide),+);
    };
    (
        $floats:ty, $integers:ty, $splat:ident;
        $($name:ident($($arg:ident),+) = $body:expr),+; $($int_name:ident = $int_body:ident),+
    ) => {
        impl Vector for $floats {
            #[inline(always)]
            unsafe fn splat(bits: u32) -> Self {
                $splat(f32::from_bits(bits))
            }

            $(#[inline(always)]
            unsafe fn $name($($arg: Self),+) -> Self {
                $body
            })+

            $(#[inline(always)]
            unsafe fn $int_name(a: Self, b: Self) -> Self {
                transmute::<$integers, Self>($int_body(transmute::<Self, $integers>(a), transmute::<Self, $integers>(b)))
            })+
        }
    };
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

operations! {
    floats {
        add(a, b) = _mm256_add_ps(a, b), _mm512_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b), _mm512_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b), _mm512_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b), _mm512_div_ps(a, b);
        mul_add(a, b, c) = _mm256_fmadd_ps(a, b, c), _mm512_fmadd_ps(a, b, c);
        sqrt(x) = _mm256_sqrt_ps(x), _mm512_sqrt_ps(x);
        round(x) = _mm256_round_ps::<NEAREST>(x), _mm512_roundscale_ps::<NEAREST>(x);
        /// `b`, unless `a` is strictly less.
        min(a, b) = _mm256_min_ps(a, b), _mm512_min_ps(a, b);
        /// `b`, unless `a` is strictly greater.
        max(a, b) = _mm256_max_ps(a, b), _mm512_max_ps(a, b);
        and(a, b) = _mm256_and_ps(a, b), _mm512_and_ps(a, b);
        or(a, b) = _mm256_or_ps(a, b), _mm512_or_ps(a, b);
        xor(a, b) = _mm256_xor_ps(a, b), _mm512_xor_ps(a, b);
        /// `b` without the bits of `a`.
        and_not(a, b) = _mm256_andnot_ps(a, b), _mm512_andnot_ps(a, b);
        /// All bits or none.
        less(a, b) =
            _mm256_cmp_ps::<_CMP_LT_OQ>(a, b),
            _mm512_castsi512_ps(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b)));
        select(mask, a, b) =
            _mm256_blendv_ps(b, a, mask), _mm512_mask_blend_ps(_mm512_movepi32_mask(_mm512_castps_si512(mask)), b, a);
        /// Keeps the steps on several vectors interleaved. To save registers the compiler would finish one before it starts
        /// the next, and a core cannot look far enough ahead to overlap chains that long.
        in_turn(x) = in_turn_256(x), in_turn_512(x);
    }
    integers {
        add_words = _mm256_add_epi32, _mm512_add_epi32;
        sub_words = _mm256_sub_epi32, _mm512_sub_epi32;
        max_words = _mm256_max_epi32, _mm512_max_epi32;
        shift_left = _mm256_sllv_epi32, _mm512_sllv_epi32;
        shift_right = _mm256_srlv_epi32, _mm512_srlv_epi32;
        /// The product of the lower halves and that of the upper halves, added.
        dot_halves = _mm256_madd_epi16, _mm512_madd_epi16;
    }
}

#[target_feature(enable = "avx")]
#[inline]
unsafe fn in_turn_256(mut x: __m256) -> __m256 {
    core::arch::asm!("/* {0} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags));
    x
}

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn in_turn_512(mut x: __m512) -> __m512 {
    core::arch::asm!("/* {0} */", inout(zmm_reg) x, options(nomem, nostack, preserves_flags));
    x
}

//! From codes of 8 bits or fewer to `bf16` by look-up, where runs of them share all other operands. That is dequantising.
//!
//! The chain's arithmetic is done on the codes 0 to 15 alone. Those are all that a type of 4 bits has. Any other code
//! of a minifloat is one of them with a sign and a greater exponent, which carry over to the result.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole window")]

use super::avx2::join_pairs;
use super::step::{Action, Reading, Step, Stretch, for_each_line, for_each_window};
use super::window::{Integer, Window, put, seldom};
use crate::backend::cpu::cast::x86::group::*;
use crate::backend::cpu::chain::link::{Binary, Chain, Link, Place, Source, Target, WINDOW};
use crate::backend::cpu::chain::port::{Port, Sweep};
use crate::backend::cpu::simd::Ahead;
use crate::dtype::DType;
use core::{arch::x86_64::*, mem::MaybeUninit};

/// The low and the high bytes of 16 results, in each lane.
type Table = [__m256i; 2];

/// The forms of chain that have a loop: `(x − offset) × scale` of 4 bits, with or without the offset, `x × scale × factor`
/// of `f4e2m1`, with or without the factor, and `x × scale` of a wider minifloat.
const INTEGER: u8 = 0;
const FLOAT: u8 = 1;
const WIDER: u8 = 2;

pub(super) unsafe fn try_run<W: Window>(
    chain: &Chain,
    steps: &mut [Step],
    sweep: &Sweep<'_>,
    ahead: &mut Ahead<'_>,
) -> bool {
    use Binary::{Mul, Sub};
    let [Link::Binary(Binary::Load, source, Place::Port(_)), .., Link::Store(Target::Bf16, Place::Port(_))] =
        chain.links[..]
    else {
        return false;
    };
    let between = &steps[1..steps.len() - 2];
    let op = |index: usize| match between.get(index)?.action {
        Action::Binary(op, Reading::Shared | Reading::Runs) => Some(op),
        _ => None,
    };
    let shift = between.iter().map(|step| step.port.shift).min().unwrap_or(0);
    let are_shared = between.iter().all(|step| matches!(step.action, Action::Binary(_, Reading::Shared)));
    let remembers = Memo::suits(between, sweep);
    macro_rules! looped {
        ($form:ident) => {
            match shift {
                _ if are_shared => run_shared::<$form>,
                4 if $form == WIDER => return false,
                4 if remembers && $form == FLOAT => run_remembering::<FLOAT, 16>,
                4 => run_short::<$form, 16>,
                5 if remembers && $form != INTEGER => run_remembering::<$form, 32>,
                _ => run_short::<$form, 32>,
            }
        };
    }
    let run = match (source, between.len(), op(0), op(1)) {
        (Source::Byte { mask: 0xf, .. }, 1, Some(Mul), _)
        | (Source::Byte { mask: 0xf, .. }, 2, Some(Sub), Some(Mul)) => looped!(INTEGER),
        (Source::Minifloat(DType::F4E2M1), 1, Some(Mul), _)
        | (Source::Minifloat(DType::F4E2M1), 2, Some(Mul), Some(Mul)) => looped!(FLOAT),
        (Source::Minifloat(_), 1, Some(Mul), _) => looped!(WIDER),
        _ => return false,
    };
    let (codes, mut memo) = (Codes::new(source, &steps[0]), Memo::new());
    for_each_line::<W>(steps, sweep, |steps, stretch| run(&codes, &mut memo, steps, stretch, ahead));
    true
}

/// For runs of whole windows. It makes a table for each.
#[target_feature(enable = "avx2,f16c,fma")]
unsafe fn run_shared<const FORM: u8>(
    codes: &Codes,
    _: &mut Memo,
    steps: &[Step],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    let (ends, operands) = (Ends::new(steps), Operands::new(steps));
    // The bits of a window's start that are not all zero if it can keep the last window's table.
    let in_run = (1 << operands.first.port.shift.min(operands.last.port.shift)) - 1;
    let Some(mut table) = codes.table::<FORM>(&operands, stretch.first) else { return Some(stretch.first) };
    for_each_window!(stretch, ahead, |first| {
        if first & in_run == 0 {
            let Some(next) = codes.table::<FORM>(&operands, first) else { return Some(first) };
            table = next;
        }
        if !codes.translate::<FORM>([table; 2], &ends, first) {
            return Some(first);
        }
    })
}

/// For runs of `RUN` elements. It makes a table for each.
#[target_feature(enable = "avx2,f16c,fma")]
unsafe fn run_short<const FORM: u8, const RUN: usize>(
    codes: &Codes,
    _: &mut Memo,
    steps: &[Step],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    let (ends, operands) = (Ends::new(steps), Operands::new(steps));
    for_each_window!(stretch, ahead, |first| {
        let tables = each!(at in [0, 16, 32, 48] => {
            let Some(table) = codes.table::<FORM>(&operands, first + at / RUN * RUN) else { return Some(first) };
            table
        });
        if !codes.translate_runs::<FORM, RUN>(tables, &ends, first) {
            return Some(first);
        }
    })
}

/// For runs of `RUN` elements. It finds their tables in the memo.
#[target_feature(enable = "avx2,f16c,fma")]
unsafe fn run_remembering<const FORM: u8, const RUN: usize>(
    codes: &Codes,
    memo: &mut Memo,
    steps: &[Step],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    let (ends, all_scales) = (Ends::new(steps), steps[1].line.cast::<u32>());
    for_each_window!(stretch, ahead, |first| {
        let tables = each!(at in [0, 16, 32, 48] => {
            let scale = *all_scales.add(first / RUN + at / RUN);
            let slot = Memo::slot(scale);
            if at % RUN == 0 && memo.scales[slot] != scale {
                seldom();
                let Some(table) = codes.table::<FORM>(&Operands::new(steps), first + at) else { return Some(first) };
                memo.scales[slot] = scale;
                memo.tables[slot].write(each!(i in [0, 1] => _mm256_castsi256_si128(table[i])));
            }
            each!(i in [0, 1] => _mm256_broadcastsi128_si256(memo.tables[slot].assume_init()[i]))
        });
        if !codes.translate_runs::<FORM, RUN>(tables, &ends, first) {
            return Some(first);
        }
    })
}

/// Copies of the steps that read and write, which a loop can keep in registers.
struct Ends {
    source: Step,
    target: Step,
}

impl Ends {
    #[inline(always)]
    fn new(steps: &[Step]) -> Self {
        Self { source: steps[0], target: steps[steps.len() - 2] }
    }

    /// The codes of each half of a window. The lower lanes have the first 8 of each 16.
    #[inline(always)]
    unsafe fn read(&self, first: usize, are_nibbles: bool) -> [__m256i; 2] {
        if are_nibbles && let Some(from) = self.source.packed(first) {
            let order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
            let pairs = _mm256_permutevar8x32_epi32(_mm256_loadu_si256(from.cast()), order);
            let [even, odd] = each!(x in [pairs, _mm256_srli_epi16::<4>(pairs)] => _mm256_and_si256(x, bytes(0xf)));
            return [_mm256_unpacklo_epi8(even, odd), _mm256_unpackhi_epi8(even, odd)];
        }
        let from = self.source.line.add(first).cast::<__m256i>();
        let codes = each!(i in [0, 1] => opaque(swap_middle(_mm256_loadu_si256(from.add(i)))));
        if are_nibbles { each!(i in [0, 1] => _mm256_and_si256(codes[i], bytes(0xf))) } else { codes }
    }

    #[inline(always)]
    unsafe fn write(&self, results: [__m256i; 4], first: usize) {
        put(results, self.target.line.add(2 * first), self.target.manner);
    }
}

/// The steps between the ends. If there is only one, it is both.
struct Operands {
    first: Step,
    last: Step,
    are_two: bool,
}

impl Operands {
    #[inline(always)]
    unsafe fn new(steps: &[Step]) -> Self {
        Self { first: *steps.get_unchecked(1), last: *steps.get_unchecked(steps.len() - 3), are_two: steps.len() > 4 }
    }
}

/// The tables of the scales met so far. MX and NVFP4 store theirs in a byte, so a tensor has few different ones.
struct Memo {
    scales: [u32; Self::SLOTS],
    /// Written wherever a scale is in its own slot.
    tables: [MaybeUninit<[__m128i; 2]>; Self::SLOTS],
}

impl Memo {
    const SLOTS: usize = 256;
    /// The bits of an `f32` that are zero in any float of one byte.
    const DROPPED: u32 = 20;

    /// Whether the first of these steps has such scales, and any other one a constant.
    unsafe fn suits(between: &[Step], sweep: &Sweep<'_>) -> bool {
        let [Step { port: scales, action: Action::Binary(_, Reading::Runs), .. }, others @ ..] = between else {
            return false;
        };
        let is_constant = |step: &Step| (step.port.shift, step.port.pitch) == (Port::STILL, 0);
        let is_worthwhile = sweep.lines * sweep.len >= 32 * WINDOW;
        is_worthwhile
            && others.iter().all(is_constant)
            && (*scales.start.cast::<u32>()).trailing_zeros() >= Self::DROPPED
    }

    #[inline(always)]
    fn new() -> Self {
        // No scale is in its own slot.
        let scales = std::array::from_fn(|slot| !(slot as u32) << Self::DROPPED);
        Self { scales, tables: [const { MaybeUninit::uninit() }; Self::SLOTS] }
    }

    #[inline(always)]
    fn slot(scale: u32) -> usize {
        (scale >> Self::DROPPED) as usize % Self::SLOTS
    }
}

/// What the loops know of the source's type.
struct Codes {
    /// Of the even codes below 16, and of the odd ones.
    values: [__m256; 2],
    magnitude_mask: __m256i,
    max_code: __m256i,
    /// The code of −0 where that is NaN, and otherwise one that is seldom met or no number either.
    lone_nan: __m256i,
    /// The factors that take a sign to the top of a byte, and an exponent to that of `bf16`.
    sign_factor: __m256i,
    exponent_factor: __m256i,
}

impl Codes {
    #[target_feature(enable = "avx2,f16c,fma")]
    unsafe fn new(source: Source, step: &Step) -> Self {
        let codes = _mm256_zextsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
        let [even, odd, ..] = match step.action {
            Action::LoadMinifloat(format) => format.widener.decode(&codes),
            Action::LoadByte(format) => Integer::decode(&format, &codes),
            _ => unreachable!("the source has one byte"),
        };
        let dtype = if let Source::Minifloat(dtype) = source { dtype } else { DType::F4E2M1 };
        let format = dtype.float_format();
        Self {
            values: [even, odd],
            magnitude_mask: bytes(format.sign_bit() as u32 - 1),
            max_code: bytes(format.max_code() as u32),
            lone_nan: bytes(if format.has_negative_zero() { 0xff } else { 0x80 }),
            sign_factor: halves(1 << (8 - dtype.bits())),
            exponent_factor: halves(1 << (7 - format.mantissa_bits)),
        }
    }

    /// For the run that holds this element, unless look-up cannot serve its scale.
    #[inline(always)]
    unsafe fn table<const FORM: u8>(&self, operands: &Operands, element: usize) -> Option<Table> {
        let (mut x, scale) = (self.values, operands.last.shared(element));
        // Within 2^±100, every code but zero stays a normal number, and so changes no digit with its exponent.
        if FORM == WIDER && (*scale.cast::<u32>() << 1).wrapping_sub((127 - 100) << 24) >= 200 << 24 {
            return None;
        }
        if FORM != WIDER && operands.are_two {
            let y = _mm256_set1_ps(*operands.first.shared(element));
            x = each!(i in [0, 1] => if FORM == INTEGER { _mm256_sub_ps(x[i], y) } else { _mm256_mul_ps(x[i], y) });
        }
        let [even, odd] = each!(i in [0, 1] => _mm256_mul_ps(x[i], _mm256_set1_ps(*scale)));
        let low_then_high =
            opaque(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)));
        let sorted = _mm256_shuffle_epi8(join_pairs(even, odd), low_then_high);
        Some([_mm256_permute4x64_epi64::<0b10_00_10_00>(sorted), _mm256_permute4x64_epi64::<0b11_01_11_01>(sorted)])
    }

    /// Writes a window's results, given a table for each half. Returns `false`, having written nothing, if a code is no number.
    #[inline(always)]
    unsafe fn translate<const FORM: u8>(&self, tables: [Table; 2], ends: &Ends, first: usize) -> bool {
        let codes = ends.read(first, FORM != WIDER);
        if FORM == WIDER && self.has_specials(codes) {
            return false;
        }
        let [a, b] = each!(i in [0, 1] => match FORM {
            WIDER => self.look_up_wider(tables[i], codes[i]),
            _ => look_up(tables[i], codes[i], words(0)),
        });
        ends.write([a[0], a[1], b[0], b[1]], first);
        true
    }

    /// The same with a table for each quarter. They differ within a half only for runs of 16, which have 4 bits.
    #[inline(always)]
    unsafe fn translate_runs<const FORM: u8, const RUN: usize>(
        &self,
        tables: [Table; 4],
        ends: &Ends,
        first: usize,
    ) -> bool {
        if RUN == 32 {
            return self.translate::<FORM>([tables[0], tables[2]], ends, first);
        }
        let codes = ends.read(first, true);
        ends.write(each!(i in [0, 1, 2, 3] => look_up(tables[i], codes[i / 2], words(0))[i % 2]), first);
        true
    }

    #[inline(always)]
    unsafe fn has_specials(&self, codes: [__m256i; 2]) -> bool {
        let [a, b] = each!(i in [0, 1] => _mm256_and_si256(codes[i], self.magnitude_mask));
        let is_beyond = _mm256_cmpgt_epi8(_mm256_max_epi8(a, b), self.max_code);
        let [a, b] = each!(i in [0, 1] => _mm256_cmpeq_epi8(codes[i], self.lone_nan));
        _mm256_movemask_epi8(_mm256_or_si256(is_beyond, _mm256_or_si256(a, b))) != 0
    }

    #[inline(always)]
    unsafe fn look_up_wider(&self, table: Table, codes: __m256i) -> [__m256i; 2] {
        let magnitudes = _mm256_and_si256(codes, self.magnitude_mask);
        // No minifloat has more than three bits of mantissa, so the codes from 8 to 15 are normal and have them all.
        let indices = _mm256_min_epu8(magnitudes, _mm256_or_si256(_mm256_and_si256(codes, bytes(7)), bytes(8)));
        let signs = _mm256_and_si256(_mm256_mullo_epi16(codes, self.sign_factor), bytes(0x80));
        let (found, excess) = (look_up(table, indices, signs), _mm256_sub_epi8(magnitudes, indices));
        let excess = [_mm256_unpacklo_epi8(excess, words(0)), _mm256_unpackhi_epi8(excess, words(0))];
        each!(i in [0, 1] => _mm256_add_epi16(found[i], _mm256_mullo_epi16(excess[i], self.exponent_factor)))
    }
}

/// The first and the last eight results of each lane, whose signs are flipped by the top bits of `signs`.
#[inline(always)]
unsafe fn look_up(table: Table, indices: __m256i, signs: __m256i) -> [__m256i; 2] {
    let (low, high) =
        (_mm256_shuffle_epi8(table[0], indices), _mm256_xor_si256(_mm256_shuffle_epi8(table[1], indices), signs));
    [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
}

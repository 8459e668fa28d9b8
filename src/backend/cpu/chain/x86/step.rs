//! A link, bound to its memory and ready to be jumped to.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: the window's level and its memory")]

use super::avx512::ByteTable;
use super::window::{Code, Integer, Manner, Temporary, Window};
use crate::backend::cpu::cast::Truncator;
use crate::backend::cpu::cast::x86::minifloat::{Narrower, Widener, with_minifloat};
use crate::backend::cpu::chain::link::{Binary, Chain, Link, Place, Source, Target, Unary, WINDOW};
use crate::backend::cpu::chain::port::{Port, Sweep, Writing};
use crate::dtype::DType;
use crate::program::{Primitive, Reducer};
use smallvec::SmallVec;

/// Without optimisation, the calls from step to step nest. A pause after this many links bounds the stack.
const LINKS_BETWEEN_PAUSES: usize = 32;

pub(super) type Steps = SmallVec<[Step; 32]>;

/// How a binary link reads its operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    F32,
    F16,
    Bf16,
    Pairs,
    /// An `f32` for the whole window, or for each run in it.
    Shared,
    Runs,
}

impl Reading {
    pub const ALL: [Self; 6] = [Self::F32, Self::F16, Self::Bf16, Self::Pairs, Self::Shared, Self::Runs];
}

/// How each level widens a type.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    pub widener: &'static Widener,
    pub table: &'static ByteTable,
}

impl Minifloat {
    fn new(dtype: DType) -> Self {
        let table = with_minifloat!(dtype, FROM => const { &ByteTable::new(FROM) });
        Self { widener: Widener::get(dtype, DType::BF16), table }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Action {
    Binary(Binary, Reading),
    /// The readings of the factor and the addend. This step has the addend's memory, and the next one the factor's.
    MulAdd([Reading; 2]),
    LoadMinifloat(Minifloat),
    LoadByte(Integer),
    Square,
    Sqrt,
    Neg,
    Abs,
    Round,
    Shorten,
    Function(Primitive),
    StoreF32,
    StoreF16,
    StoreBf16,
    StorePairs,
    StoreMinifloat {
        format: Narrower,
        is_last: bool,
    },
    StoreByte {
        format: Truncator,
        rounds: bool,
    },
    ClearNonFinite,
    /// It ends the chain.
    Reduce {
        reducer: Reducer,
        is_paired: bool,
    },
    /// Stores the window and returns. The next step loads it again.
    Pause,
    End,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub code: Code,
    pub manner: Manner,
    pub action: Action,
    /// The start of the port's current line.
    pub line: *mut u8,
    /// Zero for a temporary, which serves every window.
    mask: usize,
    pub port: Port,
}

impl Link {
    /// Whether it can work on a paired window. Whatever the order in a temporary, it is read as it was written.
    fn suits_pairs(&self, ports: &[Port]) -> bool {
        let suits = |operand| match operand {
            (Source::F32, Place::Port(port)) => ports[port].shift > 0,
            (source, Place::Port(_)) => source == Source::Bf16,
            _ => true,
        };
        match *self {
            Self::Store(target, Place::Port(_)) => matches!(target, Target::Bf16 | Target::Reduced { .. }),
            _ => self.reads().all(suits),
        }
    }
}

/// Turns a chain's links into steps.
pub(super) struct Binder<'a> {
    pub chain: &'a Chain,
    pub sweep: &'a Sweep<'a>,
    /// The chain's own, and then a spare one.
    pub temporaries: *mut Temporary,
}

impl Binder<'_> {
    /// The steps point into the chain. The last is `End`.
    #[inline]
    pub fn bind<W: Window>(&self, steps: &mut Steps) {
        let (links, spare) = (&self.chain.links, &Place::Temporary(self.chain.temporaries));
        // With its permutes of 16-bit lanes, AVX-512 gains nothing by pairs.
        let is_paired = !W::IS_AVX512 && links.iter().all(|link| link.suits_pairs(self.sweep.ports));
        let mut push = |action, place| steps.push(self.step::<W>(action, place));
        for (index, link) in links.iter().enumerate() {
            if index > 0 && index % LINKS_BETWEEN_PAUSES == 0 {
                push(Action::Pause, spare);
                push(Action::Binary(Binary::Load, Reading::F32), spare);
            }
            match *link {
                Link::Unary(op) => push(unary(op), spare),
                Link::Binary(_, Source::Minifloat(dtype), ref place) => {
                    push(Action::LoadMinifloat(Minifloat::new(dtype)), place);
                }
                Link::Binary(_, Source::Byte { mask, sign }, ref place) => {
                    push(Action::LoadByte(Integer { mask, sign }), place);
                }
                Link::Binary(op, source, ref place) => {
                    push(Action::Binary(op, self.reading(source, place, is_paired)), place);
                }
                Link::MulAdd(ref both) => {
                    let readings = both.each_ref().map(|(source, place)| self.reading(*source, place, is_paired));
                    both.iter().rev().for_each(|(_, place)| push(Action::MulAdd(readings), place));
                }
                Link::Store(target, ref place) => {
                    if let Target::Reduced { skips_non_finite, .. } = target {
                        debug_assert_eq!(index + 1, links.len());
                        skips_non_finite.then(|| push(Action::ClearNonFinite, spare));
                    }
                    push(store(target, is_paired, index + 1 == links.len()), place);
                }
            }
        }
        push(Action::End, spare);
    }

    #[inline]
    fn port(&self, place: &Place) -> Port {
        match *place {
            Place::Port(port) => self.sweep.ports[port],
            Place::Temporary(index) => Port::plain(self.temporaries.wrapping_add(index).cast(), 4),
            Place::Constant(ref value) => {
                Port { shift: Port::STILL, ..Port::plain(std::ptr::from_ref(value).cast(), 4) }
            }
        }
    }

    fn reading(&self, source: Source, place: &Place, is_paired: bool) -> Reading {
        let (shift, len) = (self.port(place).shift, self.sweep.len);
        let stays_in_run = shift >= WINDOW.ilog2() && len.is_multiple_of(WINDOW);
        match source {
            Source::F32 if shift == 0 => Reading::F32,
            Source::F32 if stays_in_run || len <= 1 << shift => Reading::Shared,
            Source::F32 => Reading::Runs,
            Source::F16 => Reading::F16,
            Source::Bf16 if is_paired => Reading::Pairs,
            Source::Bf16 => Reading::Bf16,
            Source::Minifloat(_) | Source::Byte { .. } => unreachable!("only a load takes a source of one byte"),
        }
    }

    #[inline]
    fn step<W: Window>(&self, action: Action, place: &Place) -> Step {
        let (&Sweep { lines, len, writing, .. }, port) = (self.sweep, self.port(place));
        let mask = if matches!(place, Place::Port(_)) { usize::MAX } else { 0 };
        let pitch = if lines > 1 { port.pitch as usize } else { 0 };
        let manner = match (port.start.addr() | pitch | ((len >> port.shift) * port.size)) % 32 {
            _ if writing != Writing::Streamed || mask == 0 => Manner::Cached,
            0 => Manner::Streamed,
            16 => Manner::StreamedInHalves,
            _ => Manner::Cached,
        };
        Step { code: action.code::<W>(), manner, action, line: port.start, mask, port }
    }
}

fn unary(op: Unary) -> Action {
    match op {
        Unary::Square => Action::Square,
        Unary::Sqrt => Action::Sqrt,
        Unary::Neg => Action::Neg,
        Unary::Abs => Action::Abs,
        Unary::Round => Action::Round,
        Unary::Shorten => Action::Shorten,
        Unary::Function(op) => Action::Function(op),
    }
}

fn store(target: Target, is_paired: bool, is_last: bool) -> Action {
    match target {
        Target::F32 => Action::StoreF32,
        Target::F16 => Action::StoreF16,
        Target::Bf16 if is_paired => Action::StorePairs,
        Target::Bf16 => Action::StoreBf16,
        Target::Minifloat(encoder) => Action::StoreMinifloat { format: Narrower::new(encoder), is_last },
        Target::Byte { truncator, rounds } => Action::StoreByte { format: truncator, rounds },
        Target::Reduced { reducer, .. } => Action::Reduce { reducer, is_paired },
    }
}

impl Step {
    /// The address of an element of that size.
    #[inline(always)]
    pub fn elements(&self, first: usize, size: usize) -> *mut u8 {
        self.line.wrapping_add((first & self.mask) * size)
    }

    /// The address of the value that an element shares with others.
    #[inline(always)]
    pub fn shared(&self, element: usize) -> *const f32 {
        self.line.cast::<f32>().wrapping_add(element >> self.port.shift)
    }

    /// The address of an element that lies two to a byte, if these do.
    #[inline(always)]
    pub fn packed(&self, first: usize) -> Option<*mut u8> {
        (self.port.shift == 1).then(|| self.line.wrapping_add(first / 2))
    }
}

/// Windows of the steps' current lines, by their first elements. The last may overlap the one before it.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub first: usize,
    pub last: usize,
}

/// Has `run` go through each line. It may stop at a window and give that back, for the interpreter to do. So a loop
/// for one form of chain makes no call, which would cost it its registers.
pub(super) unsafe fn for_each_line<W: Window>(
    steps: &mut [Step],
    sweep: &Sweep<'_>,
    mut run: impl FnMut(&[Step], Stretch) -> Option<usize>,
) {
    let last = sweep.len - WINDOW;
    for line in 0..sweep.lines {
        if line > 0 {
            steps.iter_mut().for_each(|step| step.line = step.port.line(line));
        }
        let mut first = 0;
        while let Some(declined) = run(steps, Stretch { first, last }) {
            W::run(steps, declined);
            if declined == last {
                break;
            }
            first = last.min(declined + WINDOW);
        }
    }
}

/// Evaluates `$body` for each window of a stretch, and then gives `None`.
macro_rules! for_each_window {
    ($stretch:expr, $ahead:expr, |$first:ident| $body:expr) => {{
        use $crate::backend::cpu::chain::link::WINDOW;
        let (mut pacer, Stretch { first: mut $first, last }) = ($ahead.pacer(WINDOW), $stretch);
        loop {
            pacer.tick();
            $body;
            if $first == last {
                break None;
            }
            $first = last.min($first + WINDOW);
        }
    }};
}
pub(super) use for_each_window;

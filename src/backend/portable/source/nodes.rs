//! Each node of a kernel as an expression on bit patterns.

use super::{Dialect, template::Scope};
use crate::dtype::{DType, FloatFormat, Format};
use crate::error::List;
use crate::plan::Level;
use crate::program::{Domain, Kernel, Node, NodeId, Primitive, Reducer, Step, function};
use crate::scalar::{Conversion, Overflow, Rounding, cast_bits};

/// A word that a shader takes as an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Fixed(u32),
    /// Half of one of the job's scalars.
    Scalar {
        index: usize,
        shift: u32,
    },
}

/// Why a device cannot do some float arithmetic itself, if it cannot.
pub(crate) type Lacks<'a> = &'a dyn Fn(Primitive, DType) -> Option<&'static str>;

/// Whether an operation is more than work on bits.
fn is_float_arithmetic(op: Primitive, dtype: DType) -> bool {
    use Primitive::{Abs, Maximum, Minimum, Neg};
    let computes = matches!(op.signature().domain, Domain::Arithmetic | Domain::Float | Domain::Double);
    computes && dtype.is_float() && !matches!(op, Neg | Abs | Minimum | Maximum)
}

/// Whether `kernels/portable/ieee.wgsl` has it.
fn has_integer_form(op: Primitive, dtype: DType) -> bool {
    use Primitive::{Add, Ceil, Div, Floor, Mul, MulAdd, Round, Sqrt, Sub, Trunc};
    matches!(op, Add | Sub | Mul | Div | Sqrt | Floor | Ceil | Round | Trunc) || (op, dtype) == (MulAdd, DType::F32)
}

/// A bound on the turns that loops take in a node's code, in either dialect.
pub(crate) fn loop_turns(node: &Node) -> usize {
    match (&node.step, node.dtype.is_float(), width_of(node.dtype)) {
        (Step::Op(Primitive::Div), true, 32) => 5,
        (Step::Op(Primitive::Div | Primitive::Rem), _, 64) => 90,
        (Step::Op(Primitive::Sqrt | Primitive::Rem), true, n) => n as usize + 2,
        (Step::Reduce(..), ..) => 3,
        _ => 0,
    }
}

/// The width of the word that holds a value.
pub(super) fn width_of(dtype: DType) -> u32 {
    dtype.bits().max(32)
}

pub(super) struct Nodes<'a> {
    /// Formats and rounding are arguments, so that casts between types of the same widths get the same text.
    formats_are_arguments: bool,
    dialect: Dialect,
    lacks: Lacks<'a>,
    is_in_sequence: bool,
    pub values: Vec<Value>,
}

impl<'a> Nodes<'a> {
    pub fn new(formats_are_arguments: bool, dialect: Dialect, lacks: Lacks<'a>) -> Self {
        Self { formats_are_arguments, dialect, lacks, is_in_sequence: false, values: Vec::new() }
    }

    /// The declarations of each node, in order, of which the last is its own. The error is what the device lacks.
    pub fn scopes(&mut self, kernel: &Kernel) -> Result<Vec<Vec<Scope>>, String> {
        (0..kernel.nodes.len() as NodeId).map(|id| self.declare(kernel, id, &|id| format!("node_{id}"))).collect()
    }

    /// A sequence's steps are declared before it.
    fn declare(&mut self, kernel: &Kernel, id: NodeId, name: &dyn Fn(NodeId) -> String) -> Result<Vec<Scope>, String> {
        let (node, mut scopes) = (kernel.node(id), Vec::new());
        let (n, args) = (width_of(node.dtype), node.args.iter().map(|&arg| name(arg)).collect::<Vec<_>>());
        let scope = Scope::default().value("name", name(id)).value("n", n).value("Word", format_args!("Word_{n}"));
        let scope = match node.step {
            Step::Reduce(reducer, _) => self.reduction(scope, reducer, node.dtype, &args)?,
            Step::Op(op) if op.is_sequence() => {
                let steps = function::steps(op);
                let step_name = |step| if step == 0 { args[0].clone() } else { format!("{}_{step}", name(id)) };
                self.is_in_sequence = true;
                for step in 1..steps.nodes.len() as NodeId {
                    scopes.extend(self.declare(&steps, step, &step_name)?);
                }
                self.is_in_sequence = false;
                scope.value("expression", step_name(steps.outputs[0]))
            }
            _ => scope.value("expression", self.expression(kernel, node, &args)?),
        };
        scopes.push(scope);
        Ok(scopes)
    }

    /// Adds the `term` that an element gives, and how two partial results, `left` and `right`, are `combined`.
    fn reduction(&mut self, scope: Scope, reducer: Reducer, dtype: DType, args: &[String]) -> Result<Scope, String> {
        let op = match reducer {
            Reducer::Sum => Primitive::Add,
            Reducer::Max | Reducer::Amax => Primitive::Maximum,
            Reducer::Min => Primitive::Minimum,
        };
        let takes_magnitudes = reducer == Reducer::Amax && dtype.is_float();
        let term = if takes_magnitudes { self.operation(Primitive::Abs, dtype, args)? } else { args[0].clone() };
        let combined = self.operation(op, dtype, &["left".into(), "right".into()])?;
        Ok(scope.value("term", term).value("combined", combined).flag("ordered", is_float_arithmetic(op, dtype)))
    }

    fn operation(&mut self, op: Primitive, dtype: DType, args: &[String]) -> Result<String, String> {
        let (name, n) = (op.name(), width_of(dtype));
        if !is_float_arithmetic(op, dtype) {
            return Ok(format!("op_{name}_{n}({}, {})", List(args), self.kind(n, dtype)));
        }
        let (lack, is_wgsl) = ((self.lacks)(op, dtype), self.dialect == Dialect::Wgsl);
        // WGSL promises neither subnormals, nor a direction of rounding, nor a correct quotient. Its functions keep to
        // its own arithmetic all the same, since each would take thousands of integer instructions.
        if has_integer_form(op, dtype) && (lack.is_some() || (is_wgsl && !self.is_in_sequence)) {
            return Ok(format!("ieee_{name}_{n}({})", List(args)));
        }
        if let Some(reason) = lack {
            return Err(format!("`{name}` on {dtype}: {reason}"));
        }
        let result = format!("bits_{n}(float_{name}({}))", List(args.iter().map(|arg| format!("float_{n}({arg})"))));
        // A WGSL compiler may contract or reorder float arithmetic unless it is kept from seeing how results are used.
        Ok(if is_wgsl { format!("{result} ^ {}", self.argument(Value::Fixed(0))) } else { result })
    }

    fn expression(&mut self, kernel: &Kernel, node: &Node, args: &[String]) -> Result<String, String> {
        let operand = node.args.last().map_or(node.dtype, |&id| kernel.node(id).dtype);
        let n = width_of(operand);
        Ok(match node.step {
            Step::Input(i) if node.dtype == DType::Bool => format!("u32((raw_{i} & 0xffu) != 0u)"),
            Step::Input(i) if node.dtype.bits() < 32 => format!("raw_{i} & {:#x}u", node.dtype.canonical(u64::MAX)),
            Step::Input(i) => format!("raw_{i}"),
            Step::Scalar(index) => by_halves(n, |shift| self.argument(Value::Scalar { index, shift })),
            Step::Constant(bits) => self.word(n, bits),
            Step::Reinterpret => args[0].clone(),
            Step::Cast(conversion) => self.cast(&args[0], operand, node.dtype, conversion)?,
            Step::Op(op) => self.operation(op, operand, args)?,
            Step::Index(Level::Block) => "word_64(number - start)".into(),
            Step::Index(_) => "word_64(number)".into(),
            Step::Position(_) => return Err("`index` and stochastic rounding; use the CPU or CUDA".into()),
            Step::Noise => return Err(STOCHASTIC.into()),
            Step::Custom(_) => return Err("custom operations, which are CUDA code; run this on a CUDA device".into()),
            Step::Reduce(..) | Step::Shaped(..) => unreachable!("{:?} is not a function of one element", node.step),
        })
    }

    fn cast(&mut self, x: &str, from: DType, to: DType, conversion: Conversion) -> Result<String, &'static str> {
        let n = width_of(from).max(width_of(to));
        let x = if width_of(from) < n { format!("word_64({x})") } else { x.into() };
        let family = match (from.format(), to.format()) {
            (Format::Float(from), Format::Float(to)) if from.bias == to.bias && !self.formats_are_arguments => "code",
            _ => "float",
        };
        let exact = match from.format() {
            Format::Bool | Format::Int(_) => format!("decode_int_{n}({x}, {})", self.word(n, sign_bit(from))),
            Format::Float(float) => {
                format!("decode_{family}_{n}({x}, {}, {})", self.kind(n, from), self.float(n, float))
            }
            Format::Scale => format!("decode_scale_{n}({x})"),
        };
        let rounding = self.rounding(n, conversion.rounding)?;
        let special = |value: f64| cast_bits(value.to_bits(), DType::F64, to, conversion, 0);
        let result = match to.format() {
            Format::Bool => format!("encode_bool_{n}({exact})"),
            Format::Int(int) => {
                let wraps = from.is_integer() && conversion.overflow != Overflow::Saturate;
                let [most, least] = if wraps { [u64::MAX; 2] } else { [int.max(), int.min_magnitude()] };
                format!("encode_int_{n}({exact}, {}, {rounding})", self.words(n, [int.mask(), most, least]))
            }
            Format::Float(float) => {
                let (sign_bit, form) = (self.word(n, float.sign_bit()), self.float(n, float));
                let specials = self.words(n, [f64::NAN, f64::INFINITY, -0.0].map(special));
                format!("encode_{family}_{n}({exact}, {form}, Specials_{n}({sign_bit}, {specials}), {rounding})")
            }
            Format::Scale => {
                format!("encode_scale_{n}({exact}, {}, {rounding})", self.word(32, special(f64::INFINITY)))
            }
        };
        Ok(if width_of(to) < n { format!("low_64({result})") } else { result })
    }

    fn kind(&mut self, n: u32, dtype: DType) -> String {
        let top = if dtype.is_float() { dtype.format().extremes().1 } else { dtype.canonical(u64::MAX) };
        let odd_nan = match dtype.format() {
            Format::Float(float) if !float.has_negative_zero() => float.nan_code(),
            _ => u64::MAX,
        };
        format!("Kind_{n}({}, {})", dtype.is_float(), self.words(n, [sign_bit(dtype), top, odd_nan]))
    }

    fn float(&mut self, n: u32, float: FloatFormat) -> String {
        let counts = [float.mantissa_bits, float.min_exponent().unsigned_abs()].map(u64::from);
        format!("Float_{n}({}, {})", self.word(n, float.max_code()), self.words(32, counts))
    }

    fn rounding(&mut self, n: u32, rounding: Rounding) -> Result<String, &'static str> {
        let (always, half, never) = (0, 1 << (n - 1), u64::MAX);
        let fields = match rounding {
            Rounding::NearestEven => [half, half, 1],
            Rounding::NearestAway => [half - 1, half - 1, 0],
            Rounding::TowardZero => [never, never, 0],
            Rounding::Down => [never, always, 0],
            Rounding::Up => [always, never, 0],
            Rounding::Stochastic => return Err(STOCHASTIC),
        };
        Ok(format!("Rounding_{n}({})", self.words(n, fields)))
    }

    fn words<const COUNT: usize>(&mut self, n: u32, words: [u64; COUNT]) -> String {
        words.map(|bits| self.word(n, bits)).join(", ")
    }

    fn word(&mut self, n: u32, bits: u64) -> String {
        by_halves(n, |shift| match (bits >> shift) as u32 {
            half if self.formats_are_arguments => self.argument(Value::Fixed(half)),
            half => format!("{half:#x}u"),
        })
    }

    fn argument(&mut self, value: Value) -> String {
        // Formats get places of their own, or the text would depend on which of them happen to be equal.
        let known = self.values.iter().position(|&known| known == value && !self.formats_are_arguments);
        let place = known.unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        });
        format!("arguments.value_{place}")
    }
}

const STOCHASTIC: &str = "stochastic rounding; use the CPU or CUDA, or another rounding";

fn by_halves(n: u32, mut half: impl FnMut(u32) -> String) -> String {
    if n == 64 { format!("join({}, {})", half(0), half(32)) } else { half(0) }
}

/// 0 for a type that has no sign.
fn sign_bit(dtype: DType) -> u64 {
    match dtype.format() {
        Format::Int(int) => int.min_magnitude(),
        Format::Float(float) => float.sign_bit(),
        Format::Bool | Format::Scale => 0,
    }
}

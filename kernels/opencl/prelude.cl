// What the code in ../portable needs in order to read as OpenCL C 1.2, and float arithmetic.

#pragma OPENCL FP_CONTRACT OFF

// Each name is a type and, when it is called, a conversion.
typedef uint u32;
typedef int i32;
typedef uint Word_32;
typedef ulong Word_64;
typedef uint2 Pack_2;
typedef uint4 Pack_4;
typedef uint Shared;
typedef int Raised;
typedef uint Stack_32[16];
typedef ulong Stack_64[16];
#define u32(x) ((uint)(x))
#define i32(x) ((int)(x))
#define Word_32(x) ((uint)(x))
#define Word_64(x) ((ulong)(x))
#define Pack_2(a, b) ((uint2)(a, b))
#define Pack_4(a, b, c, d) ((uint4)(a, b, c, d))
#define Stack_32() {0}
#define Stack_64() {0}
#define join(low, high) ((ulong)(low) | (ulong)(high) << 32)

// For integers of any width. `?:` would leave branches in the code.
#undef select
#define select(if_false, if_true, condition) ((if_false) ^ (((if_false) ^ (if_true)) & -(int)(condition)))
#define countLeadingZeros clz
#define countOneBits popcount
#define workgroupBarrier() barrier(CLK_LOCAL_MEM_FENCE)
// A thread stores a word only if it owns all of it, and uses only its own bits of one that it loads.
#define atomicLoad(cell) (*(volatile global uint *)(cell))
#define atomicStore(cell, value) (*(cell) = (value))
#define atomicAnd atomic_and
#define atomicOr atomic_or
#define atomicMax atomic_max
typedef struct { int exchanged; } Exchange;
#define atomicCompareExchangeWeak(cell, seen, wanted) ((Exchange){atomic_cmpxchg(cell, seen, wanted) == (seen)})

#define float_32 as_float
#define bits_32 as_uint
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define float_64 as_double
#define bits_64 as_ulong
#endif

#define float_add(a, b) ((a) + (b))
#define float_sub(a, b) ((a) - (b))
#define float_mul(a, b) ((a) * (b))
#define float_div(a, b) ((a) / (b))
#define float_rem fmod
#define float_mul_add fma
#define float_floor floor
#define float_ceil ceil
#define float_round rint
#define float_trunc trunc
#define float_sqrt sqrt
#define float_exp exp
#define float_log log
#define float_pow pow
#define float_sin sin
#define float_cos cos
#define float_tanh tanh
#define float_erf erf
#define float_erfc erfc

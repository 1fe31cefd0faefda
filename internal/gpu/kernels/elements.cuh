// Element types and their arithmetic, with the bits of internal/data/kernel.
//
// Halves are converted in plain C++ and not with the GPU's instructions, so that the test
// driver runs the very code that ships. The kernels are bound by memory either way.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

struct Float16 { u16 bits; };
struct BFloat16 { u16 bits; };

// The values of kernel.Op.
enum Op { SUM = 1, PROD, MIN, MAX, AVG, AND, OR, XOR };

#define INLINE static __device__ __forceinline__

template <class To, class From> INLINE To same_bits(From from) {
	To to;
	memcpy(&to, &from, sizeof to);
	return to;
}

// widen gives the type that an element is accumulated in.

template <class T> INLINE T widen(T value) { return value; }

INLINE float widen(BFloat16 value) { return same_bits<float>(u32(value.bits) << 16); }

// The difference between the exponent biases of float32 and float16, in float32's exponent field.
#define REBIAS ((127u - 15u) << 23)

INLINE float widen(Float16 value) {
	u32 sign = u32(value.bits & 0x8000) << 16, magnitude = value.bits & 0x7FFF;
	u32 subnormal = same_bits<u32>(float(magnitude) * 0x1p-24f);
	u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 2 * REBIAS : REBIAS);
	return same_bits<float>(sign | (magnitude < 0x0400 ? subnormal : normal));
}

// narrow stores an accumulated value: rounded to nearest even, and with the one canonical NaN.

template <class T> INLINE void narrow(T &out, T value) { out = value; }

INLINE void narrow(float &out, float value) {
	u32 bits = same_bits<u32>(value);
	out = same_bits<float>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000u : bits);
}

INLINE void narrow(double &out, double value) {
	u64 bits = same_bits<u64>(value);
	out = same_bits<double>(bits << 1 > 0x7FF0000000000000ull << 1 ? 0x7FF8000000000000ull : bits);
}

INLINE void narrow(BFloat16 &out, float value) {
	u32 bits = same_bits<u32>(value);
	out.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(Float16 &out, float value) {
	u32 bits = same_bits<u32>(value), magnitude = bits & 0x7FFFFFFF;
	// Adding 0.5 leaves float32 with the spacing of float16's subnormals.
	u32 subnormal = same_bits<u32>(same_bits<float>(magnitude) + 0.5f) & 0xFFFF;
	u32 normal = (magnitude - REBIAS + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
	u32 rounded = magnitude < 0x38800000 ? subnormal : magnitude < 0x47800000 ? normal : 0x7C00;
	out.bits = value != value ? 0x7E00 : (bits >> 16 & 0x8000) | rounded;
}

// Equal floats differ at most in the sign of zero, which OR makes negative and AND positive.
template <Op op, class Bits, class T> INLINE T combine_floats(T a, T b) {
	Bits x = same_bits<Bits>(a), y = same_bits<Bits>(b);
	switch (op) {
	case PROD: return a * b;
	case MIN: return a == b ? same_bits<T>(x | y) : a < b || a != a ? a : b;
	case MAX: return a == b ? same_bits<T>(x & y) : a > b || a != a ? a : b;
	default: return a + b;
	}
}

template <Op op> INLINE float combine(float a, float b) { return combine_floats<op, u32>(a, b); }
template <Op op> INLINE double combine(double a, double b) { return combine_floats<op, u64>(a, b); }

// Integers wrap, which C++ promises only for unsigned types.
template <Op op, class T> INLINE T combine(T a, T b) {
	switch (op) {
	case PROD: return T(u64(a) * u64(b));
	case MIN: return a < b ? a : b;
	case MAX: return a > b ? a : b;
	case AND: return a & b;
	case OR: return a | b;
	case XOR: return a ^ b;
	default: return T(u64(a) + u64(b));
	}
}

INLINE float divide(float sum, i64 divisor) { return sum / float(divisor); }
INLINE double divide(double sum, i64 divisor) { return sum / double(divisor); }
template <class T> INLINE T divide(T sum, i64 divisor) { return T(i64(sum) / divisor); }

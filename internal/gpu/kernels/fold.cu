// dst[i] = (a[i] op b[i]) / divisor, or a[i] / divisor when b is null.
//
// There is one kernel for each combination of element types. The operation is an argument:
// all threads take the same branch, and the module stays small enough to compile at start-up.
// Every argument has 64 bits, because cu copies 8 bytes for each.

#include "elements.cuh"

// N elements that move in one load or store.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T lane[N]; };

template <class T, int N> INLINE bool is_aligned(const T *p) { return u64(p) % sizeof(Pack<T, N>) == 0; }

template <Op op, int N, class Sum, class B> INLINE void combine_lanes(Sum (&sum)[N], const Pack<B, N> &b) {
#pragma unroll
	for (int i = 0; i < N; i++) sum[i] = combine<op>(sum[i], widen(b.lane[i]));
}

template <int N, class Out, class A, class B>
INLINE void fold_pack(Out *dst, const A *a, const B *b, u64 index, u64 op, i64 divisor) {
	decltype(widen(*a)) sum[N];
	Pack<A, N> left = *reinterpret_cast<const Pack<A, N> *>(a + index);
#pragma unroll
	for (int i = 0; i < N; i++) sum[i] = widen(left.lane[i]);

	if (b) {
		Pack<B, N> right = *reinterpret_cast<const Pack<B, N> *>(b + index);
		switch (op) {
		case PROD: combine_lanes<PROD>(sum, right); break;
		case MIN: combine_lanes<MIN>(sum, right); break;
		case MAX: combine_lanes<MAX>(sum, right); break;
		case AND: combine_lanes<AND>(sum, right); break;
		case OR: combine_lanes<OR>(sum, right); break;
		case XOR: combine_lanes<XOR>(sum, right); break;
		default: combine_lanes<SUM>(sum, right);
		}
	}
	if (op == AVG && divisor > 1) {
#pragma unroll
		for (int i = 0; i < N; i++) sum[i] = divide(sum[i], divisor);
	}

	Pack<Out, N> out;
#pragma unroll
	for (int i = 0; i < N; i++) narrow(out.lane[i], sum[i]);
	*reinterpret_cast<Pack<Out, N> *>(dst + index) = out;
}

template <class Out, class A, class B>
INLINE void fold(Out *dst, const A *a, const B *b, u64 count, u64 op, i64 divisor) {
	constexpr int N = 16 / (sizeof(A) > sizeof(Out) ? sizeof(A) : sizeof(Out)); // B is never wider than A
	u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
	bool aligned = is_aligned<Out, N>(dst) && is_aligned<A, N>(a) && is_aligned<B, N>(b);
	u64 packed = aligned ? count - count % N : 0;
#pragma unroll 1
	for (u64 i = thread * N; i < packed; i += threads * N) fold_pack<N>(dst, a, b, i, op, divisor);
#pragma unroll 1
	for (u64 i = packed + thread; i < count; i += threads) fold_pack<1>(dst, a, b, i, op, divisor);
}

// The names of kernel.DType.
namespace dtype {
typedef float float32;
typedef double float64;
typedef Float16 float16;
typedef BFloat16 bfloat16;
typedef signed char int8;
typedef unsigned char uint8;
typedef short int16;
typedef int int32;
typedef i64 int64;
}

// The test driver defines this to list the kernels.
#ifndef ANNOUNCE
#define ANNOUNCE(name)
#endif

#define KERNEL(A, B, Out)                                                                     \
	extern "C" __global__ void fold_##A##_##B##_##Out(                                        \
	    dtype::Out *dst, const dtype::A *a, const dtype::B *b, u64 count, u64 op, i64 divisor) { \
		fold(dst, a, b, count, op, divisor);                                                  \
	}                                                                                         \
	ANNOUNCE(fold_##A##_##B##_##Out)

KERNEL(float32, float32, float32)
KERNEL(float64, float64, float64)
KERNEL(int8, int8, int8)
KERNEL(uint8, uint8, uint8)
KERNEL(int16, int16, int16)
KERNEL(int32, int32, int32)
KERNEL(int64, int64, int64)

#define HALF_KERNELS(half)          \
	KERNEL(half, half, half)        \
	KERNEL(half, half, float32)     \
	KERNEL(float32, half, float32)  \
	KERNEL(float32, half, half)     \
	KERNEL(float32, float32, half)

HALF_KERNELS(float16)
HALF_KERNELS(bfloat16)

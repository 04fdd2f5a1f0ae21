// The kernels for AVX-512 with VNNI. Only what follows the pragma uses those instructions.
#include <immintrin.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")
#endif

namespace kshot::avx512 {

constexpr int LANES = 16;
constexpr int VECTORS = 4;  // columns of a register tile, in vectors
using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

// sum += a.low * b.low + a.high * b.high. With the intrinsic, GCC copies the sums between registers.
inline void add_pairs(Ints& sum, Ints a, Ints b) { asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }  // b if either is NaN
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats sqrt(Floats a) { return _mm512_sqrt_ps(a); }
inline Ints nearest(Floats a) { return Ints(_mm512_cvtps_epi32(a)); }
inline Floats round(Floats a) { return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline Floats times_power_of_two(Floats a, Floats n) { return _mm512_scalef_ps(a, n); }
inline float sum_of(Floats a) { return _mm512_reduce_add_ps(a); }
inline float max_of(Floats a) { return _mm512_reduce_max_ps(a); }
inline unsigned bits_of(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
inline Floats where(unsigned bits, Floats yes, Floats no) { return _mm512_mask_blend_ps(__mmask16(bits), no, yes); }

inline Floats load_first(const float* p, int n) { return _mm512_maskz_loadu_ps(__mmask16((1u << n) - 1), p); }
inline void store_first(float* p, Floats a, int n) { _mm512_mask_storeu_ps(p, __mmask16((1u << n) - 1), a); }
inline void store_int16(Word* p, Ints a) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtepi32_epi16(__m512i(a)));
}

// low = a0 b0 a1 b1 ..., and high the same from the second halves.
inline void zip(Ints a, Ints b, Ints& low, Ints& high) {
    const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    low = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
    high = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order + 8), __m512i(b)));
}

#include "table.h"

}  // namespace kshot::avx512

#ifdef __clang__
#pragma clang attribute pop
#endif

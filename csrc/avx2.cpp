// The kernels for AVX2 with FMA. The primitives mean what they do in avx512.cpp.
#include <immintrin.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace kshot::avx2 {

constexpr int LANES = 8;
constexpr int VECTORS = 2;
using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

inline void add_pairs(Ints& sum, Ints a, Ints b) {
    Ints product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
}

inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats sqrt(Floats a) { return _mm256_sqrt_ps(a); }
inline Ints nearest(Floats a) { return Ints(_mm256_cvtps_epi32(a)); }
inline Floats round(Floats a) { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline Floats times_power_of_two(Floats a, Floats n) {
    return Floats(_mm256_add_epi32(__m256i(a), _mm256_slli_epi32(_mm256_cvtps_epi32(n), 23)));
}
inline float sum_of(Floats a) {
    a += Floats(_mm256_permute2f128_ps(a, a, 1));
    a += Floats(_mm256_permute_ps(a, 0x4e));
    return a[0] + a[1];
}
inline float max_of(Floats a) {
    a = max(a, _mm256_permute2f128_ps(a, a, 1));
    a = max(a, _mm256_permute_ps(a, 0x4e));
    return std::max(float(a[0]), float(a[1]));
}
inline unsigned bits_of(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
inline Floats where(unsigned bits, Floats yes, Floats no) {
    return (Ints{1, 2, 4, 8, 16, 32, 64, 128} & int(bits)) ? yes : no;
}

inline __m256i first_lanes(int n) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < n); }
inline Floats load_first(const float* p, int n) { return _mm256_maskload_ps(p, first_lanes(n)); }
inline void store_first(float* p, Floats a, int n) { _mm256_maskstore_ps(p, first_lanes(n), a); }
inline void store_int16(Word* p, Ints a) {
    const __m128i low = _mm256_castsi256_si128(__m256i(a)), high = _mm256_extracti128_si256(__m256i(a), 1);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm_packs_epi32(low, high));
}

inline void zip(Ints a, Ints b, Ints& low, Ints& high) {
    const __m256i x = _mm256_unpacklo_epi32(__m256i(a), __m256i(b)), y = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
    low = Ints(_mm256_permute2x128_si256(x, y, 0x20));
    high = Ints(_mm256_permute2x128_si256(x, y, 0x31));
}

#include "table.h"

}  // namespace kshot::avx2

#ifdef __clang__
#pragma clang attribute pop
#endif

// Vector arithmetic on top of an instruction set's primitives.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int PANEL = VECTORS * LANES;  // columns of a register tile
constexpr float LOG2E = 1.44269504089f;
constexpr float LOWEST = -1e30f;  // not -infinity, whose difference with itself is NaN
constexpr float TINY = 1e-30f;    // keeps a reciprocal finite

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

template <class Vector = Floats>
INLINE Vector load(const void* p) {
    Vector x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

template <class Vector>
INLINE void store(void* p, Vector x) {
    std::memcpy(p, &x, sizeof x);
}

// The vector at p[i] of an array of n values, with zeros past its end.
INLINE Floats load(const float* p, Index i, Index n) {
    return i + LANES <= n ? load(p + i) : i < n ? load_first(p + i, n - i) : Floats{};
}

INLINE void store(float* p, Index i, Index n, Floats x) {
    if (i + LANES <= n) store(p + i, x);
    else if (i < n) store_first(p + i, x, n - i);
}

// Asks for n values that will be needed soon. The address may be past an array's end.
INLINE void fetch(const float* p, Index n) {
    for (Index i = 0; i < n; i += 64 / sizeof(float)) __builtin_prefetch(p + i, 0, 2);
}

// 2^x up to x = 100, to a relative error of 2e-7. NaN stays NaN, and x is held above -100 so that nothing is subnormal.
INLINE Floats exp2(Floats x) {
    x = max(splat(-100), x);
    const Floats whole = round(x), f = x - whole;
    const Floats p =
        (((1.3276472e-3f * f + 9.6755413e-3f) * f + 5.5507133e-2f) * f + 2.4022120e-1f) * f + 6.9314697e-1f;
    return times_power_of_two(p * f + 1.0f, whole);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp2(min(splat(100), x * -LOG2E))); }

template <Activation kind>
INLINE Floats activate(Floats x) {
    if constexpr (kind == Activation::gelu) {  // erfc as in Abramowitz and Stegun, 7.1.26: within 1.5e-7
        const Floats t = 1.0f / (1.0f + 0.231641888f * abs(x));
        const Floats p = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
        const Floats tail = 0.5f * t * p * exp2(x * x * (-0.5f * LOG2E));
        return x * (x < 0 ? tail : 1.0f - tail);
    }
    if constexpr (kind == Activation::gelu_tanh) return x * sigmoid(x * (1.595769122f + 0.0713548163f * x * x));
    if constexpr (kind == Activation::relu) return max(Floats{}, x);
    if constexpr (kind == Activation::silu) return x * sigmoid(x);
    if constexpr (kind == Activation::tanh) return 2.0f * sigmoid(2.0f * x) - 1.0f;
    return x;
}

// Transposes a square block of words. Strides count words.
INLINE void transpose(const Word* from, Index from_stride, Word* to, Index to_stride) {
    Ints x[LANES], y[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) x[i] = load<Ints>(from + i * from_stride);
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); ++round) {
        UNROLL for (int i = 0; i < LANES / 2; ++i) zip(x[i], x[i + LANES / 2], y[2 * i], y[2 * i + 1]);
        UNROLL for (int i = 0; i < LANES; ++i) x[i] = y[i];
    }
    UNROLL for (int i = 0; i < LANES; ++i) store(to + i * to_stride, x[i]);
}

// Up to eight vectors, each reduced to one number by `join`. That of x[i] is in lane i * SPREAD.
constexpr int SPREAD = LANES / 8;
template <int N, class Join>
INLINE Floats reduce_each(const Floats (&x)[N], Join join) {
    const auto fold = [join](Floats a, Floats b) {
        Ints low, high;
        zip(Ints(a), Ints(b), low, high);
        return join(Floats(low), Floats(high));
    };
    Floats y[8];
    UNROLL for (int i = 0; i < 8; ++i) y[i] = x[i % N];
    UNROLL for (int half = 4; half; half /= 2)
        UNROLL for (int i = 0; i < half; ++i) y[i] = fold(y[i], y[i + half]);
    return SPREAD == 1 ? y[0] : fold(y[0], y[0]);
}

template <int N>
INLINE Floats sums_of(const Floats (&x)[N]) {
    return reduce_each(x, [&](Floats a, Floats b) { return a + b; });
}

template <int N>
INLINE Floats maxima_of(const Floats (&x)[N]) {
    return reduce_each(x, [&](Floats a, Floats b) { return max(a, b); });
}

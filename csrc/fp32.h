// The fp32 format. Its functions mean what they do in int16.h, with nothing rounded and every scale 1.

constexpr int PER_WORD = 1;
using Words = Floats;

INLINE void multiply_add(Words& sum, Words a, Words b) { sum += a * b; }
INLINE Floats to_float(Words x) { return x; }
INLINE void encode(Word* out, Floats x) { store(out, x); }

INLINE float encode_run(const float* x, int n, Word* out) {
    for (int i = 0; i < n; i += LANES) store(out + i, load(x, i, n));
    return 1;
}

inline Floats encode_across(const float* x, Index stride, int n, int lanes, Word* out, Index out_stride) {
    for (int i = 0; i < n; ++i) {
        __builtin_prefetch(x + i * stride + LANES, 0, 2);
        store(out + i * out_stride, load(x + i * stride, 0, lanes));
    }
    return splat(1);
}

INLINE float value_scale(float) { return 1; }

// What is not finite becomes 0, or it would reach the queries that give it a weight of 0.
INLINE void encode_beside(Word* out, int, Floats x) { store(out, abs(x) < INF ? x : Floats{}); }

INLINE Floats weight_scale(Floats, Floats, int) { return splat(1); }

// The int16 format. Each run of up to RUN values is scaled so that no value passes 32,767 and its L2 norm is at most
// 46,000. By Cauchy-Schwarz, the dot product of two such runs then fits an int32, rounding included.
// A run of zeros gets the scale 0, and a run with NaN or infinity gets NaN.

constexpr int PER_WORD = 2;  // values
using Words = Ints;

INLINE void multiply_add(Words& sum, Words a, Words b) { add_pairs(sum, a, b); }
INLINE Floats to_float(Words x) { return __builtin_convertvector(x, Floats); }

// Stores values that are scaled already.
INLINE void encode(Word* out, Floats x) { store_int16(out, nearest(x)); }

constexpr float LARGEST = 32767, LONGEST = 46000;
constexpr float SQUARABLE = 1e15f;  // a run whose peak is within this factor of 1 can be squared as it is

// Quantises n contiguous values, with zeros up to a whole vector. Gives their scale.
INLINE float encode_run(const float* x, int n, Word* out) {
    Floats peaks = splat(TINY), squares = {};
    for (int i = 0; i < n; i += LANES) {
        const Floats value = load(x, i, n);
        peaks = max(abs(value), peaks);
        squares += value * value;
    }
    const float peak = max_of(peaks);
    float norm = std::sqrt(sum_of(squares));
    if (peak < 1 / SQUARABLE || peak > SQUARABLE) {
        squares = Floats{};
        for (int i = 0; i < n; i += LANES) squares += (load(x, i, n) / peak) * (load(x, i, n) / peak);
        norm = std::sqrt(sum_of(squares)) * peak;
    }
    const float scale = std::max(norm * (1 / LONGEST), peak * (1 / LARGEST)), factor = 1 / scale;
    for (int i = 0; i < n; i += LANES) encode(out + i / 2, load(x, i, n) * factor);
    return norm == 0 ? 0 : scale;
}

// Quantises `lanes` neighbouring runs whose n values are `stride` apart, into out[word][lane]. Gives their scales.
inline Floats encode_across(const float* x, Index stride, int n, int lanes, Word* out, Index out_stride) {
    Floats values[RUN + 1], peak = splat(TINY), squares = {};
    for (int i = 0; i < n; ++i) {
        __builtin_prefetch(x + i * stride + LANES, 0, 2);
        values[i] = load(x + i * stride, 0, lanes);
        peak = max(abs(values[i]), peak);
    }
    values[n] = Floats{};
    const Floats unit = 1.0f / peak;
    for (int i = 0; i < n; ++i) squares += (values[i] * unit) * (values[i] * unit);
    const Floats factor = min(splat(LARGEST), LONGEST / sqrt(squares)) / peak;
    for (int i = 0; i < n; i += 2) {
        const Bits low = Bits(nearest(values[i] * factor)), high = Bits(nearest(values[i + 1] * factor));
        store(out + i / 2 * out_stride, (low & 0xffff) | high << 16);
    }
    return squares == 0 ? Floats{} : 1.0f / factor;
}

// The scale of one of attention's values, from its largest element.
INLINE float value_scale(float peak) { return peak * (1 / LARGEST); }

// Puts scaled values into half of each word; the other half is a neighbouring slot's.
INLINE void encode_beside(Word* out, int place, Floats x) {
    const int shift = 16 * place;
    store(out, (load<Bits>(out) & (0xffff0000u >> shift)) | (Bits(nearest(x)) & 0xffff) << shift);
}

// The scale of `count` attention weights. Rounded up, they sum to at most 65,535, which times 32,767 fits an int32.
INLINE Floats weight_scale(Floats sum, Floats largest, int count) {
    return max(largest * (1 / LARGEST), sum * (1.0f / (65535 - count)));
}

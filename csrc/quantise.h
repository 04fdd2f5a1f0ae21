// fp32 to int16. Each run of up to RUN values is scaled so that no value passes 32,767 and its L2 norm is at most
// 46,000. By Cauchy-Schwarz, the dot product of two such runs then fits an int32, rounding included.
// A run of zeros gets the scale 0, and a run with NaN or infinity gets NaN.

constexpr float LARGEST = 32767, LONGEST = 46000;
constexpr float TINY = 1e-30f;  // keeps the reciprocal of a run's peak finite
constexpr float SQUARABLE = 1e15f;  // a run whose peak is within this factor of 1 can be squared as it is

// Quantises n contiguous values, with zeros up to a whole vector. Gives their scale.
INLINE float quantise_run(const float* x, int n, Word* out) {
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
    for (int i = 0; i < n; i += LANES) store_int16(out + i / 2, nearest(load(x, i, n) * factor));
    return norm == 0 ? 0 : scale;
}

// Quantises `lanes` neighbouring runs whose n values are `stride` apart, into out[pair][lane]. Gives their scales.
inline Floats quantise_across(const float* x, Index stride, int n, int lanes, Word* out, Index out_stride) {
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

// The sizes of a product's shared axis.
struct Depth {
    Index values, runs, words;  // words of a row, in whole vectors
    explicit Depth(Index n) : values(n), runs(ceil_div(n, RUN)), words(ceil_div(n, 2 * LANES) * LANES) {}
    int length(Index run) const { return std::min<Index>(RUN, values - run * RUN); }
    int steps(Index run) const { return (length(run) + 1) / 2; }

    // A panel of PANEL outputs is [words][PANEL] pairs, then [runs][PANEL] scales, then [PANEL] biases.
    Index scales_at() const { return words * PANEL; }
    Index bias_at() const { return (words + runs) * PANEL; }
    Index panel_words() const { return bias_at() + PANEL; }
};

// A gated panel holds half as many outputs: their gates, then their values.
inline int panel_outputs(bool gated) { return gated ? PANEL / 2 : PANEL; }

INLINE Floats balanced(const Weights& weights, Index row, Index i) {
    const Index n = weights.matrix.cols;
    return (load(weights.matrix.row(row), i, n) - load(weights.balance.shift, i, n)) * load(weights.balance.stretch, i, n);
}

// Columns past the last output get zero weights and a bias of -infinity, so that softmax ignores them.
inline void pack_panel(const Weights& weights, Index panel, Word* out) {
    const Matrix& w = weights.matrix;
    const Depth depth(w.cols);
    const int width = panel_outputs(weights.gated);
    for (int column = 0; column < PANEL; column += LANES) {
        const Index output = panel * width + column % width;
        const int lanes = std::clamp<Index>(weights.outputs() - output, 0, LANES);
        const Index row = lanes ? output + column / width * weights.outputs() : 0;
        const Floats bias = weights.bias ? load(weights.bias + row, 0, lanes) : Floats{};
        store(out + depth.bias_at() + column, where((1u << lanes) - 1, bias, splat(-INF)));
        for (Index run = 0; run < depth.runs; ++run) {
            const int n = depth.length(run);
            Word* pairs = out + run * RUN_WORDS * PANEL + column;
            Floats scales = {};
            if (w.col_stride != 1) {
                scales = quantise_across(w.row(row) + run * RUN * w.col_stride, w.col_stride, n, lanes, pairs, PANEL);
            } else {
                alignas(64) Word rows[LANES][RUN_WORDS];
                alignas(64) float copy[RUN];
                if (lanes < LANES || n < RUN) std::memset(rows, 0, sizeof rows);
                for (int lane = 0; lane < lanes; ++lane) {
                    const float* x = w.row(row + lane) + run * RUN;
                    fetch(x + 4 * w.row_stride, n);
                    if (weights.balance.shift) {
                        for (int i = 0; i < n; i += LANES) store(copy + i, balanced(weights, row + lane, run * RUN + i));
                        x = copy;
                    }
                    scales[lane] = quantise_run(x, n, rows[lane]);
                }
                for (int i = 0; i < depth.steps(run); i += LANES) transpose(rows[0] + i, RUN_WORDS, pairs + i * PANEL, PANEL);
            }
            store(out + depth.scales_at() + run * PANEL + column, scales);
        }
    }
}

inline Packed pack(const Weights& weights, int threads) {
    const Index panels = ceil_div(weights.outputs(), panel_outputs(weights.gated));
    const Index words = Depth(weights.matrix.cols).panel_words();
    Packed packed{&kernels, weights.outputs(), weights.matrix.cols, weights.gated, Buffer<Word>(panels * words)};
#pragma omp parallel for num_threads(threads)
    for (Index panel = 0; panel < panels; ++panel) pack_panel(weights, panel, packed.panels.data() + panel * words);
    return packed;
}

// One run of TILE rows of activations.
struct alignas(64) TileRun {
    Word pairs[TILE][RUN_WORDS];
    float scales[TILE];
};

// Quantises x into out[tile][run]. All the threads of a team call it together.
inline void quantise_rows(const Matrix& x, TileRun* out) {
    const Depth depth(x.cols);
    if (x.col_stride == 1) {
#pragma omp for
        for (Index row = 0; row < x.rows; ++row)
            for (Index run = 0; run < depth.runs; ++run) {
                fetch(x.row(row) + (run + 2) * RUN, RUN);
                TileRun& to = out[row / TILE * depth.runs + run];
                to.scales[row % TILE] = quantise_run(x.row(row) + run * RUN, depth.length(run), to.pairs[row % TILE]);
            }
        return;
    }
#pragma omp for collapse(2)
    for (Index run = 0; run < depth.runs; ++run)
        for (Index first = 0; first < x.rows; first += LANES) {
            alignas(64) Word columns[RUN_WORDS][LANES], rows[LANES][RUN_WORDS];
            const int lanes = std::min<Index>(LANES, x.rows - first), n = depth.length(run);
            if (n < RUN) std::memset(columns, 0, sizeof columns);
            const float* from = x.row(first) + run * RUN * x.col_stride;
            const Floats scales = quantise_across(from, x.col_stride, n, lanes, columns[0], LANES);
            for (int i = 0; i < RUN_WORDS; i += LANES) transpose(columns[i], LANES, rows[0] + i, RUN_WORDS);
            for (Index row = first; row < first + lanes; ++row) {
                TileRun& to = out[row / TILE * depth.runs + run];
                std::memcpy(to.pairs[row % TILE], rows[row - first], sizeof rows[0]);
                to.scales[row % TILE] = scales[row - first];
            }
        }
}

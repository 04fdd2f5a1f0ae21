// How a product's two factors are laid out for the register tile: weights in panels, and rows in tiles.

// The sizes of a product's shared axis.
struct Depth {
    Index values, runs, words;  // words of a row, in whole vectors
    explicit Depth(Index n) : values(n), runs(ceil_div(n, RUN)), words(ceil_div(n, PER_WORD * LANES) * LANES) {}
    int length(Index run) const { return std::min<Index>(RUN, values - run * RUN); }
    int steps(Index run) const { return ceil_div(length(run), PER_WORD); }

    // A panel of PANEL outputs is [words][PANEL] values, then [runs][PANEL] scales, then [PANEL] biases.
    Index scales_at() const { return words * PANEL; }
    Index bias_at() const { return (words + runs) * PANEL; }
    Index panel_words() const { return bias_at() + PANEL; }
};

// A gated panel holds half as many outputs: their gates, then their values.
inline int panel_outputs(bool gated) { return gated ? PANEL / 2 : PANEL; }

INLINE Floats balanced(const Weights& weights, Index row, Index i) {
    const Index n = weights.matrix.cols;
    const Floats x = load(weights.matrix.row(row), i, n);
    return weights.balance.shift ? (x - load(weights.balance.shift, i, n)) * load(weights.balance.stretch, i, n) : x;
}

inline Index panel_count(const Weights& weights) { return ceil_div(weights.outputs(), panel_outputs(weights.gated)); }

// Asks for one of `parts` parts of what `pack_panel` will read.
INLINE void fetch_panel(const Weights& weights, Index panel, Index part, Index parts) {
    const Matrix& w = weights.matrix;
    const int width = panel_outputs(weights.gated);
    const Index begin = w.cols * part / parts, end = w.cols * (part + 1) / parts;
    for (Index row = panel * width; row < w.rows; row += weights.outputs())
        if (w.col_stride == 1) fetch(w.row(row) + begin * width, (end - begin) * width);
        else for (Index i = begin; i < end; ++i) fetch(w.row(row) + i * w.col_stride, width);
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
            Word* words = out + run * RUN_WORDS * PANEL + column;
            Floats scales = {};
            if (w.col_stride != 1) {
                scales = encode_across(w.row(row) + run * RUN * w.col_stride, w.col_stride, n, lanes, words, PANEL);
            } else {
                alignas(64) Word rows[LANES][RUN_WORDS];
                alignas(64) float copy[RUN];
                if (lanes < LANES || n < RUN) std::memset(rows, 0, sizeof rows);
                for (int lane = 0; lane < lanes; ++lane) {
                    const float* x = w.row(row + lane) + run * RUN;
                    fetch(x + 4 * w.row_stride, n);
                    if (weights.balance.shift) {
                        for (int i = 0; i < n; i += LANES)
                            store(copy + i, balanced(weights, row + lane, run * RUN + i));
                        x = copy;
                    }
                    scales[lane] = encode_run(x, n, rows[lane]);
                }
                for (int i = 0; i < depth.steps(run); i += LANES)
                    transpose(rows[0] + i, RUN_WORDS, words + i * PANEL, PANEL);
            }
            store(out + depth.scales_at() + run * PANEL + column, scales);
        }
    }
}

inline Packed pack(const Weights& weights, int threads) {
    const Index panels = panel_count(weights), words = Depth(weights.matrix.cols).panel_words();
    Packed packed{&kernels, Buffer<Word>(panels * words)};
#pragma omp parallel for num_threads(threads)
    for (Index panel = 0; panel < panels; ++panel) pack_panel(weights, panel, packed.panels.data() + panel * words);
    return packed;
}

// One run of TILE rows of activations.
struct alignas(64) TileRun {
    Word words[TILE][RUN_WORDS];
    float scales[TILE];
};

// Encodes x into out[tile][run]. All the threads of a team call it together.
inline void encode_rows(const Matrix& x, TileRun* out) {
    const Depth depth(x.cols);
    if (x.col_stride == 1) {
#pragma omp for
        for (Index row = 0; row < x.rows; ++row)
            for (Index run = 0; run < depth.runs; ++run) {
                fetch(x.row(row) + (run + 2) * RUN, RUN);
                TileRun& to = out[row / TILE * depth.runs + run];
                to.scales[row % TILE] = encode_run(x.row(row) + run * RUN, depth.length(run), to.words[row % TILE]);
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
            const Floats scales = encode_across(from, x.col_stride, n, lanes, columns[0], LANES);
            for (int i = 0; i < RUN_WORDS; i += LANES) transpose(columns[i], LANES, rows[0] + i, RUN_WORDS);
            for (Index row = first; row < first + lanes; ++row) {
                TileRun& to = out[row / TILE * depth.runs + run];
                std::memcpy(to.words[row % TILE], rows[row - first], sizeof rows[0]);
                to.scales[row % TILE] = scales[row - first];
            }
        }
}

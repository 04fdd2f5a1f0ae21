// The matrix product. A thread keeps one panel of weights in its L2 cache and runs the rows past it a tile at a time,
// fetching the next panel meanwhile. Each finished tile goes to a sink, which is where ops are fused.

using Tile = Floats[TILE][VECTORS];

constexpr Index BLOCK_BYTES = 4 << 20;  // of encoded rows that pass one panel, so that they stay in the L3 cache

// out = bias + rows . panel, while `upcoming` is fetched at `pace` bytes a step.
template <int ROWS>
__attribute__((noinline)) void multiply_tile(const TileRun* rows, const Word* panel, const Depth& depth, Tile& out,
                                             const char* upcoming, Index pace) {
    UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int v = 0; v < VECTORS; ++v) out[r][v] = load(panel + depth.bias_at() + v * LANES);
    for (Index run = 0; run < depth.runs; ++run) {
        Words sums[ROWS][VECTORS] = {};
        const Word* columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) columns[v] = panel + run * RUN_WORDS * PANEL + v * LANES;
        const char* next_rows = reinterpret_cast<const char*>(rows + run + 1);
        add_products(sums, rows[run].words[0], RUN_WORDS, columns, PANEL, depth.steps(run), [&](int step) {
            __builtin_prefetch(upcoming += pace, 0, 2);
            __builtin_prefetch(next_rows + step * 25, 0, 3);
        });
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            const Floats scales = load(panel + depth.scales_at() + run * PANEL + v * LANES);
            UNROLL for (int r = 0; r < ROWS; ++r) out[r][v] += to_float(sums[r][v]) * scales * rows[run].scales[r];
        }
    }
}

// The calling thread's working memory, which its team shares.
struct Scratch {
    Buffer<TileRun> rows;
    Buffer<Word> panels;
};
inline Scratch& scratch() {
    static thread_local Scratch memory;
    return memory;
}

// Calls sink.expect(first row, rows, panel) before each tile of x . weights, and sink.take(..., tile) with it.
// Weights that were not packed beforehand are packed a panel at a time, and never leave the cache.
template <class Sink>
void multiply(const Matrix& x, const Weights& weights, const Sink& sink, int threads) {
    if (!x.rows) return;
    const Depth depth(x.cols);
    const Index tiles = ceil_div(x.rows, TILE), count = panel_count(weights), words = depth.panel_words();
    const Index to_fit = ceil_div(tiles * depth.runs * sizeof(TileRun), BLOCK_BYTES);
    const Index to_share = count % threads ? ceil_div(8 * threads, count) : 1;
    const Index blocks = std::min(tiles, std::max(to_fit, to_share));
    TileRun* rows = scratch().rows.reserve(tiles * depth.runs + 1);
    const bool stored = weights.packed;
    Word* panels = stored ? weights.packed->panels.data() : scratch().panels.reserve(threads * words);
#pragma omp parallel num_threads(threads)
    {
        encode_rows(x, rows);
#pragma omp for schedule(static) nowait
        for (Index item = 0; item < blocks * count; ++item) {
            const Index block = item / count, index = item % count;
            const Index begin = tiles * block / blocks, end = tiles * (block + 1) / blocks;
            Word* panel = panels + (stored ? index : omp_get_thread_num()) * words;
            if (!stored) pack_panel(weights, index, panel);
            const bool more = stored && index + 1 < count;
            const Index pace = more ? std::min<Index>(64, ceil_div(PANEL * sizeof(Word), end - begin)) : 0;
            const char* upcoming = reinterpret_cast<const char*>(more ? panel + words : panel);
            for (Index tile = begin; tile < end; ++tile, upcoming += pace * depth.words) {
                const int height = std::min<Index>(TILE, x.rows - tile * TILE);
                Tile out;
                if (!stored) fetch_panel(weights, index + 1, tile - begin, end - begin);
                sink.expect(tile * TILE, height, index);
                with_rows(height, [&](auto ROWS) {
                    multiply_tile<ROWS>(rows + tile * depth.runs, panel, depth, out, upcoming, pace);
                });
                sink.take(tile * TILE, height, index, out);
            }
        }
    }
}

// out = activation(tile) + residual
template <Activation activation>
struct Output {
    const Matrix& out;
    const Matrix* residual;
    bool gated;

    INLINE void expect(Index first, int rows, Index panel) const {
        const int width = panel_outputs(gated);
        for (Index row = first; row < first + rows; ++row)
            for (Index column = panel * width; column < (panel + 1) * width; column += 16) {
                __builtin_prefetch(out.row(row) + column, 1, 2);
                if (residual) __builtin_prefetch(residual->row(row) + column, 0, 2);
            }
    }

    INLINE void take(Index first, int rows, Index panel, const Tile& tile) const {
        const int width = panel_outputs(gated);
        for (int r = 0; r < rows; ++r)
            for (int v = 0; v < width / LANES; ++v) {
                const Index column = panel * width + v * LANES;
                Floats y = activate<activation>(tile[r][v]);
                if (gated) y *= tile[r][v + VECTORS / 2];
                if (residual) y += load(residual->row(first + r), column, out.cols);
                store(out.row(first + r), column, out.cols, y);
            }
    }
};

template <Activation candidate = Activation::none>
void linear(const Matrix& x, const Weights& weights, Activation activation, const Matrix* residual, const Matrix& out,
            int threads) {
    if (activation == candidate)
        multiply(x, weights, Output<candidate>{out, residual, weights.gated}, threads);
    else if constexpr (candidate != Activation::tanh)
        linear<Activation(static_cast<int>(candidate) + 1)>(x, weights, activation, residual, out, threads);
}

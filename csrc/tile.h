// The register tile, on which all products run.

constexpr int RUN_WORDS = RUN / PER_WORD;

// sums[r][v] += a[r][i] . b[v][i * stride] for i < steps. Rows of `a` are `a_stride` apart.
// `prefetch(i)` runs at each step, to spread memory traffic over the arithmetic.
template <int ROWS, class Prefetch>
INLINE void add_products(Words (&sums)[ROWS][VECTORS], const Word* a, Index a_stride, const Word* const (&b)[VECTORS],
                         Index stride, int steps, Prefetch prefetch) {
    for (int i = 0; i < steps; ++i) {
        Words columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) columns[v] = load<Words>(b[v] + i * stride);
        prefetch(i);
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Words word = Words(a[r * a_stride + i] + Ints{});
            UNROLL for (int v = 0; v < VECTORS; ++v) multiply_add(sums[r][v], word, columns[v]);
        }
    }
}

// Calls `body` with `rows`, from 1 to TILE, as a constant.
template <int ROWS = TILE, class Body>
INLINE void with_rows(int rows, Body body) {
    if (rows == ROWS) body(std::integral_constant<int, ROWS>());
    else if constexpr (ROWS > 1) with_rows<ROWS - 1>(rows, body);
}

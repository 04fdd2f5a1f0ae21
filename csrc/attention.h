// Attention over the prefix tree, on an int16 KV cache. Both products run on the register tile, and softmax is
// online, in fp32, over groups of pages.

constexpr int GROUP = 8;                      // pages whose attention weights share a scale
constexpr int PAGE_VECTORS = PAGE / LANES;    // vectors that cover a page's slots
constexpr int TILE_PAGES = PANEL / PAGE;      // pages that a register tile covers
constexpr float HEAVIEST = 65535 - GROUP * PAGE;  // weights that sum to this, rounded up, times 32,767 fit an int32

// One head's page is keys [width / 2][PAGE], paired along the head; values [PAGE / 2][width], paired across slots;
// then a scale for each key, and one for each value.
struct PageLayout {
    int width;
    explicit PageLayout(Index dim) : width(ceil_div(dim, PANEL) * PANEL) {}
    int values_at() const { return width * PAGE / 2; }
    int key_scales_at() const { return width * PAGE; }
    int value_scales_at() const { return key_scales_at() + PAGE; }
    int words() const { return value_scales_at() + PAGE; }
};

inline Index page_words(Index dim) { return PageLayout(dim).words(); }

inline void store_kv(const Heads& k, const Heads& v, const std::int32_t* slots, const Cache& cache, int threads) {
    const PageLayout layout(k.dim);
    const int dim = k.dim;
#pragma omp parallel num_threads(threads) if (k.rows > 4)
    {
        // Two slots share each word of values, so a head belongs to one thread.
        const Index thread = omp_get_thread_num(), team = omp_get_num_threads();
        for (Index row = 0; row < k.rows; ++row)
            for (Index head = k.heads * thread / team; head < k.heads * (thread + 1) / team; ++head) {
                Word* page = cache.at(slots[row] / PAGE, head);
                const int slot = slots[row] % PAGE, shift = slot % 2 * 16;
                fetch(k.at(row + 2, head), dim);
                fetch(v.at(row + 2, head), dim);
                alignas(64) Word key[RUN_WORDS];
                store(page + layout.key_scales_at() + slot, quantise_run(k.at(row, head), dim, key));
                for (int i = 0; i < (dim + 1) / 2; ++i) page[i * PAGE + slot] = key[i];

                const float* value = v.at(row, head);
                Floats peaks = splat(TINY);
                for (int i = 0; i < dim; i += LANES) peaks = max(abs(load(value, i, dim)), peaks);
                const float scale = max_of(peaks) * (1 / LARGEST), factor = 1 / scale;
                Word* pairs = page + layout.values_at() + slot / 2 * layout.width;
                Floats poison = {};  // NaN if any value is not finite
                for (int i = 0; i < dim; i += LANES) {
                    const Floats x = load(value, i, dim);
                    poison += x * 0.0f;
                    const Bits other = load<Bits>(pairs + i) & (0xffff0000u >> shift);
                    store(pairs + i, other | (Bits(nearest(x * factor)) & 0xffff) << shift);
                }
                store(page + layout.value_scales_at() + slot, scale + sum_of(poison));
            }
    }
}

// The slots of one page that each query of a tile sees, as bits.
struct Sight {
    std::uint16_t rows[TILE];
};

// One head's attention for a tile of queries, so far.
struct Attention {
    alignas(64) Word queries[TILE][RUN_WORDS];
    Floats mixed[TILE][RUN / LANES], total[TILE];  // both relative to 2^top
    float scales[TILE], top[TILE];
};

using Logits = Floats[GROUP * PAGE_VECTORS];

// Turns one query's logits (base 2, -infinity where hidden) into int16 weights on the stored values. Gives their scale.
INLINE float weigh(Attention& state, int row, Logits& logits, Floats peak, const Word* const* pages, int count,
                   const PageLayout& layout, Word* weights) {
    const float top = std::max(state.top[row], max_of(peak));
    if (top > state.top[row]) {
        const Floats fade = exp2(splat(state.top[row] - top));
        state.total[row] *= fade;
        for (int i = 0; i < layout.width / LANES; ++i) state.mixed[row][i] *= fade;
        state.top[row] = top;
    }
    Floats total = state.total[row], sum = {}, largest = splat(TINY);
    for (int i = 0; i < count * PAGE_VECTORS; ++i) {
        const Ints hidden = logits[i] == -INF;
        const Floats p = exp2(logits[i] - top);
        const Floats scales = load(pages[i / PAGE_VECTORS] + layout.value_scales_at() + i % PAGE_VECTORS * LANES);
        total += p;
        logits[i] = hidden ? Floats{} : p * scales;
        sum += logits[i];
        largest = max(logits[i], largest);
    }
    state.total[row] = total;
    const float scale = std::max(sum_of(sum) * (1 / HEAVIEST), max_of(largest) * (1 / LARGEST)), factor = 1 / scale;
    for (int i = 0; i < count * PAGE_VECTORS; ++i) store_int16(weights + i * LANES / 2, nearest(logits[i] * factor));
    return scale;
}

// Adds `count` pages for the queries from `first` on. `pages` goes on for another GROUP, which are fetched meanwhile.
template <int ROWS>
__attribute__((noinline)) void attend_group(Attention& state, int first, const Word* const* pages, const Sight* sights,
                                            int count, int dim) {
    const PageLayout layout(dim);
    constexpr bool shared = ROWS == TILE;  // then the pages are in the L2 cache, and otherwise in memory
    Logits logits[ROWS];
    Floats peaks[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) peaks[r] = splat(LOWEST);
    for (int start = 0; start < count; start += TILE_PAGES) {
        Ints sums[ROWS][VECTORS] = {};
        const Word* keys[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v)
            keys[v] = pages[std::min(start + v / PAGE_VECTORS, count - 1)] + v % PAGE_VECTORS * LANES;
        add_products(sums, state.queries[first], keys, PAGE, (dim + 1) / 2, [&](int step) {
            if (!shared)
                UNROLL for (int v = 0; v < VECTORS; v += PAGE_VECTORS)
                    __builtin_prefetch(keys[v] + layout.values_at() + step * PAGE, 0, 2);
        });
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            const Sight& sight = sights[std::min(start + v / PAGE_VECTORS, count - 1)];
            const Floats scales = load(keys[v] + layout.key_scales_at());
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const Floats seen = to_float(sums[r][v]) * scales * state.scales[first + r];
                const Floats logit = where(sight.rows[first + r] >> v % PAGE_VECTORS * LANES, seen, splat(-INF));
                logits[r][start * PAGE_VECTORS + v] = logit;
                peaks[r] = max(logit, peaks[r]);
            }
        }
    }

    alignas(64) Word weights[ROWS][RUN_WORDS];
    float scales[ROWS];
    for (int r = 0; r < ROWS; ++r) scales[r] = weigh(state, first + r, logits[r], peaks[r], pages, count, layout, weights[r]);

    for (int column = 0; column < layout.width; column += PANEL) {
        Ints sums[ROWS][VECTORS] = {};
        for (int page = 0; page < count; ++page) {
            const Word* values[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v) values[v] = pages[page] + layout.values_at() + column + v * LANES;
            const Word* upcoming = pages[page + GROUP] + column * PAGE / 2;
            add_products(sums, weights[0] + page * PAGE / 2, values, layout.width, PAGE / 2, [&](int step) {
                if (!shared)
                    UNROLL for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(upcoming + step * PANEL + i, 0, 2);
            });
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int v = 0; v < VECTORS; ++v)
                state.mixed[first + r][column / LANES + v] += to_float(sums[r][v]) * scales[r];
    }
}

inline void attend_tile(const Heads& q, Index tile, Index head, const Cache& cache, const Plan& plan,
                        const Sight* sights, float scale, const Heads& out) {
    const int rows = std::min<Index>(TILE, q.rows - tile * TILE), dim = q.dim;
    const Index kv_head = head / (q.heads / cache.heads), end = plan.offsets[tile + 1];
    Attention state;
    for (int r = 0; r < rows; ++r) {
        fetch(q.at((tile + 1) * TILE + r, head), dim);
        fetch(out.at(tile * TILE + r, head), dim);
        state.scales[r] = quantise_run(q.at(tile * TILE + r, head), dim, state.queries[r]) * scale * LOG2E;
        state.top[r] = LOWEST;
        state.total[r] = Floats{};
        for (int i = 0; i < PageLayout(dim).width / LANES; ++i) state.mixed[r][i] = Floats{};
    }
    for (Index start = plan.offsets[tile]; start < end; start += GROUP) {
        const int count = std::min<Index>(GROUP, end - start);
        const Word* pages[2 * GROUP];
        for (int i = 0; i < 2 * GROUP; ++i) pages[i] = cache.at(plan.pages[std::min(start + i, end - 1)], kv_head);
        // While decoding, most pages belong to one row: the others are left out.
        unsigned seeing = 0;
        for (int i = 0; i < count; ++i)
            for (int r = 0; r < TILE; ++r) seeing |= (sights[start + i].rows[r] != 0) << r;
        if (!seeing) continue;
        const int first = __builtin_ctz(seeing), stop = 32 - __builtin_clz(seeing);
        with_rows(stop - first, [&](auto ROWS) { attend_group<ROWS>(state, first, pages, sights + start, count, dim); });
    }
    for (int r = 0; r < rows; ++r) {
        const float unit = 1 / sum_of(state.total[r]);
        for (int i = 0; i < dim; i += LANES) store(out.at(tile * TILE + r, head), i, dim, state.mixed[r][i / LANES] * unit);
    }
}

inline void attend(const Heads& q, const Cache& cache, const Plan& plan, float scale, const Heads& out, int threads) {
    const Index tiles = ceil_div(q.rows, TILE);
    std::vector<Sight> sights(plan.offsets[tiles]);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (Index tile = 0; tile < tiles; ++tile)
            for (Index entry = plan.offsets[tile]; entry < plan.offsets[tile + 1]; ++entry)
                for (int lane = 0; lane < PAGE; lane += LANES) {
                    const Index slot = Index(plan.pages[entry]) * PAGE + lane;
                    const Ints first = load<Ints>(plan.first + slot), stop = load<Ints>(plan.stop + slot);
                    for (Index row = tile * TILE; row < std::min(q.rows, (tile + 1) * TILE); ++row) {
                        const int place = plan.places[row];
                        sights[entry].rows[row % TILE] |= bits_of((first <= place) & (stop > place)) << lane;
                    }
                }
        // Head by head, so that a shared prefix stays in the L2 cache; heads that share keys go together.
        const Index group = q.heads / cache.heads;
#pragma omp for collapse(3) schedule(static) nowait
        for (Index kv_head = 0; kv_head < cache.heads; ++kv_head)
            for (Index tile = 0; tile < tiles; ++tile)
                for (Index member = 0; member < group; ++member)
                    attend_tile(q, tile, kv_head * group + member, cache, plan, sights.data(), scale, out);
    }
}

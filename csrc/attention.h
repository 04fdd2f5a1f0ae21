// Attention over the prefix tree, on a paged KV cache. Both products run on the register tile, and softmax is online,
// in fp32, over groups of pages.

constexpr int GROUP = 8;                    // pages whose attention weights share a scale
constexpr int PAGE_VECTORS = PAGE / LANES;  // vectors that cover a page's slots
constexpr int TILE_PAGES = PANEL / PAGE;    // pages that a register tile covers
constexpr int PAGE_STEPS = PAGE / PER_WORD;

// One head's page is keys [width / PER_WORD][PAGE], with words along the head; values [PAGE_STEPS][width], with words
// across slots; then a scale for each key, and one for each value.
struct PageLayout {
    int width;
    explicit PageLayout(Index dim) : width(ceil_div(dim, PANEL) * PANEL) {}
    int values_at() const { return width * PAGE_STEPS; }
    int key_scales_at() const { return 2 * values_at(); }
    int value_scales_at() const { return key_scales_at() + PAGE; }
    int words() const { return value_scales_at() + PAGE; }
};

inline Index page_words(Index dim) { return PageLayout(dim).words(); }

// Stores one head's keys and values for COUNT rows, in neighbouring slots of a page.
template <int COUNT>
INLINE void store_slots(const Heads& k, const Heads& v, Index first, Index head, Word* page, int slot) {
    const int dim = k.dim, steps = ceil_div(dim, PER_WORD);
    const PageLayout layout(dim);
    alignas(64) Word keys[COUNT][RUN_WORDS];
    for (int r = 0; r < COUNT; ++r) {
        fetch(k.at(first + r, head + 1), dim);
        fetch(v.at(first + r, head + 1), dim);
        if (steps % LANES) store(keys[r] + steps / LANES * LANES, Ints{});
        store(page + layout.key_scales_at() + slot + r, encode_run(k.at(first + r, head), dim, keys[r]));
    }
    if constexpr (COUNT == LANES)
        for (int i = 0; i < steps; i += LANES) transpose(keys[0] + i, RUN_WORDS, page + i * PAGE + slot, PAGE);
    else
        for (int i = 0; i < steps; ++i) page[i * PAGE + slot] = keys[0][i];

    for (int r = 0; r < COUNT; ++r, ++slot) {
        const float* value = v.at(first + r, head);
        Floats peaks = splat(TINY), poison = {};  // NaN if any element is not finite
        for (int i = 0; i < dim; i += LANES) {
            peaks = max(abs(load(value, i, dim)), peaks);
            poison += load(value, i, dim) * 0.0f;
        }
        const float scale = value_scale(max_of(peaks)), factor = 1 / scale;
        Word* words = page + layout.values_at() + slot / PER_WORD * layout.width;
        for (int i = 0; i < dim; i += LANES) encode_beside(words + i, slot % PER_WORD, load(value, i, dim) * factor);
        store(page + layout.value_scales_at() + slot, bits_of(poison != poison) ? NAN : scale);
    }
}

inline void store_kv(const Heads& k, const Heads& v, const std::int32_t* slots, const Cache& cache, int threads) {
#pragma omp parallel num_threads(threads) if (k.rows > 4)
    {
        // Slots may share a word of values, so a head belongs to one thread.
        const Index thread = omp_get_thread_num(), team = omp_get_num_threads();
        for (Index row = 0; row < k.rows;) {
            bool together = row + LANES <= k.rows && slots[row] % LANES == 0;
            for (int i = 1; together && i < LANES; ++i) together = slots[row + i] == slots[row] + i;
            for (Index head = k.heads * thread / team; head < k.heads * (thread + 1) / team; ++head) {
                Word* page = cache.at(slots[row] / PAGE, head);
                if (together) store_slots<LANES>(k, v, row, head, page, slots[row] % PAGE);
                else store_slots<1>(k, v, row, head, page, slots[row] % PAGE);
            }
            row += together ? LANES : 1;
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
    float scales[TILE], top[TILE];                 // a product times its scale is a logit in base 2
};

// What a group of pages is to some neighbouring queries of a tile.
template <int ROWS>
struct Group {
    static constexpr bool FETCHES = ROWS < TILE;  // pages that few queries see are seldom in a cache

    Attention& state;
    int first;                 // query
    const Word* const* pages;  // `count` of them, then as many that come next, which are fetched meanwhile
    int count;
    PageLayout layout;

    Floats products[ROWS][GROUP * PAGE_VECTORS];  // -infinity where hidden
    Floats peaks[ROWS];
    alignas(64) Word weights[ROWS][GROUP * PAGE_STEPS];
    Floats fades, scales;  // as `reduce_each` lays rows out: the factors on what was mixed before, and on `weights`

    Group(Attention& state, int first, const Word* const* pages, int count, int dim)
        : state(state), first(first), pages(pages), count(count), layout(dim) {}

    INLINE void match(const Sight* sights, int steps) {
        UNROLL for (int r = 0; r < ROWS; ++r) peaks[r] = splat(-INF);
        for (int start = 0; start < count; start += TILE_PAGES) {
            Words sums[ROWS][VECTORS] = {};
            const Word* keys[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v)
                keys[v] = pages[std::min(start + v / PAGE_VECTORS, count - 1)] + v % PAGE_VECTORS * LANES;
            const int values_at = layout.values_at();
            add_products(sums, state.queries[first], RUN_WORDS, keys, PAGE, steps, [&](int step) {
                if (FETCHES)
                    UNROLL for (int v = 0; v < VECTORS; v += PAGE_VECTORS)
                        __builtin_prefetch(keys[v] + values_at + step * PAGE, 0, 2);
            });
            UNROLL for (int v = 0; v < VECTORS; ++v) {
                const Sight& sight = sights[std::min(start + v / PAGE_VECTORS, count - 1)];
                const Floats key_scales = load(keys[v] + layout.key_scales_at());
                UNROLL for (int r = 0; r < ROWS; ++r) {
                    const unsigned seen = sight.rows[first + r] >> v % PAGE_VECTORS * LANES;
                    const Floats product = where(seen, to_float(sums[r][v]) * key_scales, splat(-INF));
                    products[r][start * PAGE_VECTORS + v] = product;
                    peaks[r] = max(product, peaks[r]);
                }
            }
        }
    }

    // Turns the products into weights on the stored values. Rows are reduced together, so that none waits for another.
    INLINE void weigh() {
        const Floats best = maxima_of(peaks);
        Floats totals[ROWS], sums[ROWS], largest[ROWS], rises = {};
        float tops[ROWS], steepness[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) {
            steepness[r] = state.scales[first + r];
            tops[r] = std::max(state.top[first + r], best[r * SPREAD] * steepness[r]);
            rises = where(1u << r * SPREAD, splat(state.top[first + r] - tops[r]), rises);
            state.top[first + r] = tops[r];
        }
        fades = exp2(rises);
        UNROLL for (int r = 0; r < ROWS; ++r) totals[r] = sums[r] = Floats{}, largest[r] = splat(TINY);
        for (int i = 0; i < count * PAGE_VECTORS; ++i) {
            const Word* page = pages[i / PAGE_VECTORS];
            const Floats value_scales = load(page + layout.value_scales_at() + i % PAGE_VECTORS * LANES);
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const Floats p = exp2(products[r][i] * steepness[r] - tops[r]);
                const Floats weight = products[r][i] == -INF ? Floats{} : p * value_scales;
                products[r][i] = weight;
                totals[r] += p;
                sums[r] += weight;
                largest[r] = max(weight, largest[r]);
            }
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
            state.total[first + r] = state.total[first + r] * fades[r * SPREAD] + totals[r];
        scales = weight_scale(sums_of(sums), maxima_of(largest), GROUP * PAGE);
        const Floats factors = 1.0f / scales;
        for (int i = 0; i < count * PAGE_VECTORS; ++i)
            UNROLL for (int r = 0; r < ROWS; ++r)
                encode(weights[r] + i * LANES / PER_WORD, products[r][i] * factors[r * SPREAD]);
    }

    INLINE void mix() {
        for (int column = 0; column < layout.width; column += PANEL) {
            Words sums[ROWS][VECTORS] = {};
            for (int page = 0; page < count; ++page) {
                const Word* values[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; ++v)
                    values[v] = pages[page] + layout.values_at() + column + v * LANES;
                const Word *upcoming = pages[page + count], *factors = weights[0] + page * PAGE_STEPS;
                if (FETCHES)
                    for (int i = 0; i < 2; ++i) __builtin_prefetch(upcoming + layout.key_scales_at() + i * PAGE, 0, 2);
                add_products(sums, factors, GROUP * PAGE_STEPS, values, layout.width, PAGE_STEPS, [&](int step) {
                    if (FETCHES)
                        UNROLL for (int i = 0; i < PANEL; i += 16)
                            __builtin_prefetch(upcoming + column * PAGE_STEPS + step * PANEL + i, 0, 2);
                });
            }
            UNROLL for (int r = 0; r < ROWS; ++r)
                UNROLL for (int v = 0; v < VECTORS; ++v) {
                    Floats& mixed = state.mixed[first + r][column / LANES + v];
                    mixed = mixed * fades[r * SPREAD] + to_float(sums[r][v]) * scales[r * SPREAD];
                }
        }
    }
};

template <int ROWS>
__attribute__((noinline)) void attend_group(Attention& state, int first, const Word* const* pages, const Sight* sights,
                                            int count, int dim) {
    Group<ROWS> group(state, first, pages, count, dim);
    group.match(sights, ceil_div(dim, PER_WORD));
    group.weigh();
    group.mix();
}

inline void attend_tile(const Heads& q, Index tile, Index head, const Cache& cache, const Plan& plan,
                        const Sight* sights, float scale, const Heads& out) {
    const int rows = std::min<Index>(TILE, q.rows - tile * TILE), dim = q.dim;
    const Index kv_head = head / (q.heads / cache.heads), end = plan.offsets[tile + 1];
    const Index last = plan.offsets[ceil_div(q.rows, TILE)] - 1;
    Attention state;
    for (int r = 0; r < rows; ++r) {
        fetch(q.at((tile + 1) * TILE + r, head), dim);
        fetch(out.at(tile * TILE + r, head), dim);
        // Above 0, so that a hidden key's -infinity stays that.
        const float unit = encode_run(q.at(tile * TILE + r, head), dim, state.queries[r]);
        state.scales[r] = std::max(unit * scale * LOG2E, TINY);
        state.top[r] = LOWEST;
        state.total[r] = Floats{};
        for (int i = 0; i < PageLayout(dim).width / LANES; ++i) state.mixed[r][i] = Floats{};
    }
    for (Index start = plan.offsets[tile]; start < end; start += GROUP) {
        const int count = std::min<Index>(GROUP, end - start);
        const Word* pages[2 * GROUP];
        for (int i = 0; i < 2 * count; ++i) pages[i] = cache.at(plan.pages[std::min(start + i, last)], kv_head);
        // While decoding, most pages belong to one row: the others are left out.
        unsigned seeing = 0;
        for (int i = 0; i < count; ++i)
            for (int r = 0; r < TILE; ++r) seeing |= (sights[start + i].rows[r] != 0) << r;
        if (!seeing) continue;
        const int first = __builtin_ctz(seeing), stop = 32 - __builtin_clz(seeing);
        with_rows(stop - first,
                  [&](auto ROWS) { attend_group<ROWS>(state, first, pages, sights + start, count, dim); });
    }
    for (int r = 0; r < rows; ++r) {
        const float unit = 1 / sum_of(state.total[r]);
        for (int i = 0; i < dim; i += LANES)
            store(out.at(tile * TILE + r, head), i, dim, state.mixed[r][i / LANES] * unit);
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

// Label scoring: the vocabulary product, reduced tile by tile to a log-sum-exp and the two largest logits.

// What one thread has seen of one row's logits, lane by lane.
struct Running {
    Floats top, second, total;  // total = sum of exp(logit - top)
    Ints column;                // of lane 0 in the vector that held `top`
};

struct Softmax {
    Running* running;  // [thread][row]
    Index height;

    INLINE void expect(Index, int, Index) const {}

    INLINE void take(Index first, int rows, Index panel, const Tile& tile) const {
        Running* mine = running + omp_get_thread_num() * height + first;
        for (int r = 0; r < rows; ++r) {
            Running now = mine[r];
            UNROLL for (int v = 0; v < VECTORS; ++v) {
                const Floats logits = tile[r][v];
                now.column = logits > now.top ? int(panel * PANEL + v * LANES) + Ints{} : now.column;
                now.second = max(min(logits, now.top), now.second);
                now.top = max(logits, now.top);
            }
            now.total *= exp2((mine[r].top - now.top) * LOG2E);
            UNROLL for (int v = 0; v < VECTORS; ++v) now.total += exp2((tile[r][v] - now.top) * LOG2E);
            mine[r] = now;
        }
    }
};

// Joins one row's lanes and threads into `out`, and gives its log-sum-exp.
inline float finish_row(const Softmax& softmax, Index row, int threads, const Scored& out) {
    float top = LOWEST, second = LOWEST;
    Index best = 0;
    for (int thread = 0; thread < threads; ++thread) {
        const Running& seen = softmax.running[thread * softmax.height + row];
        for (int lane = 0; lane < LANES; ++lane) {
            const float logit = seen.top[lane];
            const Index column = seen.column[lane] + lane;
            second = std::max({second, float(seen.second[lane]), std::min(logit, top)});
            if (logit > top || (logit == top && column < best)) top = logit, best = column;
        }
    }
    Floats total = {};
    for (int thread = 0; thread < threads; ++thread) {
        const Running& seen = softmax.running[thread * softmax.height + row];
        total += seen.total * exp2((seen.top - top) * LOG2E);
    }
    out.best[row] = best;
    out.best_logprob[row] = -std::log(sum_of(total));
    out.margin[row] = top - second;
    return top - out.best_logprob[row];
}

// The targets' own logits are computed in fp32.
inline void score(const Matrix& hidden, const Weights& weights, const Targets& targets, const Scored& out,
                  int threads) {
    const Buffer<Running> running(threads * hidden.rows);
    for (Index i = 0; i < threads * hidden.rows; ++i)
        running.data()[i] = Running{splat(LOWEST), splat(LOWEST), Floats{}, Ints{}};
    const Softmax softmax{running.data(), hidden.rows};
    multiply(hidden, weights, softmax, threads);

    std::vector<float> totals(hidden.rows);
    for (Index row = 0; row < hidden.rows; ++row) totals[row] = finish_row(softmax, row, threads, out);
#pragma omp parallel for num_threads(threads) if (targets.count > 64)
    for (Index t = 0; t < targets.count; ++t) {
        const Index row = targets.rows[t], token = targets.tokens[t], n = hidden.cols;
        Floats sum = {};
        for (Index i = 0; i < n; i += LANES) sum += load(hidden.row(row), i, n) * balanced(weights, token, i);
        const float logprob = sum_of(sum) + (weights.bias ? load<float>(weights.bias + token) : 0) - totals[row];
        out.targets[t] = logprob > 0 ? 0 : logprob;
    }
}

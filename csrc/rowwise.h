// Ops that treat each row alone, in fp32.

constexpr Index WORTH_THREADS = 1 << 14;  // values

inline void norm(const Matrix& x, const float* weight, const float* bias, float eps, bool rms, const Matrix& out,
                 int threads) {
    const Index n = x.cols;
#pragma omp parallel for num_threads(threads) if (x.rows * n > WORTH_THREADS)
    for (Index row = 0; row < x.rows; ++row) {
        const float* values = x.row(row);
        Floats sum = {}, squares = {};
        if (!rms)
            for (Index i = 0; i < n; i += LANES) sum += load(values, i, n);
        const float mean = sum_of(sum) / n;
        for (Index i = 0; i < n; i += LANES) {
            Floats deviation = load(values, i, n) - mean;
            if (i + LANES > n) deviation = where((1u << (n - i)) - 1, deviation, Floats{});
            squares += deviation * deviation;
        }
        const float unit = 1 / std::sqrt(sum_of(squares) / n + eps);
        for (Index i = 0; i < n; i += LANES) {
            const Floats y = (load(values, i, n) - mean) * unit * load(weight, i, n);
            store(out.row(row), i, n, bias ? y + load(bias, i, n) : y);
        }
    }
}

// Rotary positions, in place.
inline void rotate(const Heads& x, const Matrix& cos, const Matrix& sin, int threads) {
    const Index n = cos.cols;
#pragma omp parallel for num_threads(threads) if (x.rows * x.heads * n > WORTH_THREADS)
    for (Index row = 0; row < x.rows; ++row)
        for (Index head = 0; head < x.heads; ++head)
            for (Index i = 0; i < n; i += LANES) {
                float *first = x.at(row, head), *second = first + n;
                const Floats a = load(first, i, n), b = load(second, i, n);
                const Floats c = load(cos.row(row), i, n), s = load(sin.row(row), i, n);
                store(first, i, n, a * c - b * s);
                store(second, i, n, b * c + a * s);
            }
}

// The kernels' interface. It knows no Python type and checks nothing: bindings.cpp does that.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

namespace kshot {

using Index = std::int64_t;
using Word = std::int32_t;  // two int16 values, or one float

constexpr int RUN = 256;  // values that share a scale; also the widest attention head
constexpr int TILE = 6;   // rows of a register tile
constexpr int PAGE = 16;  // slots of a KV page
constexpr float INF = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Uninitialised memory, aligned to a cache line; large blocks ask for huge pages.
template <class T>
class Buffer {
public:
    Buffer() = default;
    explicit Buffer(Index count) : count_(count) {
        constexpr Index HUGE_PAGE = 2 << 20;
        const Index bytes = std::max<Index>(count, 1) * sizeof(T);
        void* memory;
        if (posix_memalign(&memory, bytes < HUGE_PAGE ? 64 : HUGE_PAGE, bytes)) throw std::bad_alloc();
        if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
        data_.reset(static_cast<T*>(memory));
    }
    T* data() const { return data_.get(); }
    // Room for `count` values, whose contents are lost if it has to grow.
    T* reserve(Index count) {
        if (count > count_) *this = Buffer(count);
        return data();
    }

private:
    struct Free {
        void operator()(T* p) const { std::free(p); }
    };
    std::unique_ptr<T, Free> data_;
    Index count_ = 0;
};

// Strides count floats. One of the two is 1.
struct Matrix {
    float* data;
    Index rows, cols, row_stride, col_stride;
    float* row(Index r) const { return data + r * row_stride; }
};

// [rows, heads, dim], contiguous in dim.
struct Heads {
    float* data;
    Index rows, heads, dim, row_stride, head_stride;
    float* at(Index r, Index h) const { return data + r * row_stride + h * head_stride; }
};

struct Balance {
    const float *shift = nullptr, *stretch = nullptr;  // [in]
};

// Weights as panels, laid out for one instruction set and format (see layout.h).
struct Packed {
    const struct Kernels* owner;
    Buffer<Word> panels;
};

// A layer's fp32 parameters. With a balance, each row of the matrix stands for (row - shift) * stretch.
struct Weights {
    Matrix matrix;  // [out, in]
    const float* bias;
    Balance balance;
    bool gated;
    const Packed* packed = nullptr;  // the same, if they were packed beforehand
    Index outputs() const { return gated ? matrix.rows / 2 : matrix.rows; }
};

enum class Activation { none, gelu, gelu_tanh, relu, silu, tanh };

// One layer's keys and values: [pages, heads, Kernels::page_words(dim)].
struct Cache {
    Word* data;
    Index pages, heads, words;
    Word* at(Index page, Index head) const { return data + (page * heads + head) * words; }
};

// As in kernels/plan.py.
struct Plan {
    const std::int32_t *places, *first, *stop, *offsets, *pages;
};

struct Targets {
    const std::int32_t *rows, *tokens;
    Index count;
};

// As `Scored` in kernels/twins.py.
struct Scored {
    float* targets;
    std::int64_t* best;
    float *best_logprob, *margin;
};

// The kernels of one instruction set and number format.
struct Kernels {
    Packed (*pack)(const Weights&, int threads);
    void (*linear)(const Matrix& x, const Weights&, Activation, const Matrix* residual, const Matrix& out, int threads);
    void (*score)(const Matrix& hidden, const Weights&, const Targets&, const Scored&, int threads);
    Index (*page_words)(Index dim);
    void (*store)(const Heads& k, const Heads& v, const std::int32_t* slots, const Cache&, int threads);
    void (*attend)(const Heads& q, const Cache&, const Plan&, float scale, const Heads& out, int threads);
    void (*norm)(const Matrix& x, const float* weight, const float* bias, float eps, bool rms, const Matrix& out,
                 int threads);
    void (*rotate)(const Heads& x, const Matrix& cos, const Matrix& sin, int threads);
};

// clang-format off
namespace avx512::int16 { extern const Kernels kernels; }
namespace avx512::fp32 { extern const Kernels kernels; }
namespace avx2::int16 { extern const Kernels kernels; }
namespace avx2::fp32 { extern const Kernels kernels; }
// clang-format on

}  // namespace kshot

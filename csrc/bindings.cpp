// kshot.kernels._native: each function checks its arguments, releases the GIL and calls a kernel.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "arrays.h"
#include "pool.h"

namespace py = pybind11;

namespace kshot {
namespace {

// The instruction sets that this processor has, the fastest first.
std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        names.push_back("avx512_vnni");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
    return names;
}

Activation activation_named(const std::string& name) {
    static const std::map<std::string, Activation> known = {
        {"none", Activation::none}, {"gelu", Activation::gelu}, {"gelu_tanh", Activation::gelu_tanh},
        {"relu", Activation::relu}, {"silu", Activation::silu}, {"tanh", Activation::tanh}};
    require(known.count(name), "activation", "is unknown");
    return known.at(name);
}

template <class Kernel, class... Arguments>
auto run(Kernel kernel, int threads, const Arguments&... arguments) {
    require(0 < threads && threads <= 4096, "threads", "is out of range");
    py::gil_scoped_release unlocked;
    return kernel(arguments..., threads);
}

class Binding {
public:
    explicit Binding(const std::string& name) : kernels(name == "avx2" ? avx2::kernels : avx512::kernels) {
        const auto names = instruction_sets();
        require(std::count(names.begin(), names.end(), name), name.c_str(), "is not available on this processor");
    }

    Packed pack(const Array& weight, const MaybeArray& bias, const MaybeArray& balance, bool gated, int threads) const {
        const Matrix w = (balance ? matrix : factor)(weight, "weight", ANY, ANY);
        require(w.rows > 0 && !(gated && w.rows % 2), "weight", "has the wrong shape");
        const Balance by = balance ? balance_of(*balance, w.cols) : Balance{};
        return run(kernels.pack, threads, Weights{w, optional_vector(bias, "bias", w.rows), by, gated});
    }

    void linear(const Array& x, const Packed& packed, const std::string& activation, const MaybeArray& residual,
                const Array& out, int threads) const {
        const Matrix rows = factor(x, "x", ANY, own(packed).inputs);
        const Matrix added = residual ? matrix(*residual, "residual", rows.rows, packed.outputs) : Matrix{};
        run(kernels.linear, threads, rows, packed, activation_named(activation), residual ? &added : nullptr,
            matrix(writable(out, "out"), "out", rows.rows, packed.outputs));
    }

    void matmul(const Array& x, const Array& weight, const MaybeArray& bias, const Array& out, int threads) const {
        const Matrix rows = factor(x, "x", ANY, ANY), w = factor(weight, "weight", ANY, rows.cols);
        run(kernels.matmul, threads, rows, Weights{w, optional_vector(bias, "bias", w.rows), Balance{}, false},
            matrix(writable(out, "out"), "out", rows.rows, w.rows));
    }

    py::tuple score(const Packed& packed, const Array& hidden, const Array& weight, const Array& balance,
                    const Array& rows, const Array& tokens, int threads) const {
        require(!own(packed).gated, "packed", "is gated");
        const Matrix h = matrix(hidden, "hidden", ANY, packed.inputs);
        const Weights weights{matrix(weight, "weight", packed.outputs, h.cols), nullptr,
                              balance_of(balance, h.cols), false};
        const Targets targets{indices(rows, "rows", ANY, h.rows), indices(tokens, "tokens", rows.size(), packed.outputs),
                              rows.size()};
        py::array_t<float> logprobs(targets.count), best_logprob(h.rows), margin(h.rows);
        py::array_t<std::int64_t> best(h.rows);
        run(kernels.score, threads, h, packed, weights, targets,
            Scored{logprobs.mutable_data(), best.mutable_data(), best_logprob.mutable_data(), margin.mutable_data()});
        return py::make_tuple(logprobs, best, best_logprob, margin);
    }

    Index page_words(Index dim) const {
        require(0 < dim && dim <= RUN, "dim", "is out of range");
        return kernels.page_words(dim);
    }

    void store(const Array& k, const Array& v, const Array& slots, const Array& cache, int threads) const {
        const Heads keys = heads(k, "k", ANY, ANY, ANY), values = heads(v, "v", keys.rows, keys.heads, keys.dim);
        const Cache pages = cache_of(writable(cache, "cache"), keys.heads, page_words(keys.dim));
        run(kernels.store, threads, keys, values, indices(slots, "slots", keys.rows, pages.pages * PAGE), pages);
    }

    void attend(const Array& q, const Array& cache, const Array& places, const Array& first, const Array& stop,
                const Array& offsets, const Array& pages, float scale, const Array& out, int threads) const {
        const Heads queries = heads(q, "q", ANY, ANY, ANY);
        const Cache stored = cache_of(cache, ANY, page_words(queries.dim));
        require(stored.heads > 0 && queries.heads % stored.heads == 0, "cache", "has the wrong shape");
        const Plan plan{vector<std::int32_t>(places, "places", queries.rows), vector<std::int32_t>(first, "first", ANY),
                        vector<std::int32_t>(stop, "stop", first.size()),
                        indices(offsets, "offsets", ceil_div(queries.rows, TILE) + 1, pages.size() + 1),
                        indices(pages, "pages", ANY, std::min<Index>(stored.pages, first.size() / PAGE))};
        require(std::is_sorted(plan.offsets, plan.offsets + offsets.size()), "offsets", "is not ascending");
        run(kernels.attend, threads, queries, stored, plan, scale,
            heads(writable(out, "out"), "out", queries.rows, queries.heads, queries.dim));
    }

    void norm(const Array& x, const Array& weight, const MaybeArray& bias, float eps, bool rms, const Array& out,
              int threads) const {
        const Matrix rows = matrix(x, "x", ANY, ANY);
        run(kernels.norm, threads, rows, vector<float>(weight, "weight", rows.cols),
            optional_vector(bias, "bias", rows.cols), eps, rms, matrix(writable(out, "out"), "out", rows.rows, rows.cols));
    }

    void rotate(const Array& x, const Array& cos, const Array& sin, int threads) const {
        const Heads rows = heads(writable(x, "x"), "x", ANY, ANY, ANY);
        const Matrix cosines = matrix(cos, "cos", rows.rows, ANY);
        require(2 * cosines.cols <= rows.dim, "cos", "has the wrong shape");
        run(kernels.rotate, threads, rows, cosines, matrix(sin, "sin", rows.rows, cosines.cols));
    }

private:
    const Packed& own(const Packed& packed) const {
        require(packed.owner == &kernels, "packed", "was made for another instruction set");
        return packed;
    }

    const Kernels& kernels;
};

}  // namespace
}  // namespace kshot

PYBIND11_MODULE(_native, module) {
    using kshot::Binding;
    module.def("instruction_sets", &kshot::instruction_sets);
    module.def("empty", &kshot::Pool::array);
    py::class_<kshot::Packed>(module, "Packed").def_readonly("outputs", &kshot::Packed::outputs);
    py::class_<Binding>(module, "Kernels")
        .def(py::init<const std::string&>())
        .def_property_readonly("tile", [](const Binding&) { return kshot::TILE; })
        .def("pack", &Binding::pack)
        .def("linear", &Binding::linear)
        .def("matmul", &Binding::matmul)
        .def("score", &Binding::score)
        .def("page_words", &Binding::page_words)
        .def("store", &Binding::store)
        .def("attend", &Binding::attend)
        .def("norm", &Binding::norm)
        .def("rotate", &Binding::rotate);
}

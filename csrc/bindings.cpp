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

const Kernels& kernels_for(const std::string& name, const std::string& format) {
    const auto names = instruction_sets();
    require(std::count(names.begin(), names.end(), name), name.c_str(), "is not available on this processor");
    require(format == "int16" || format == "fp32", "format", "is unknown");
    if (name == "avx2") return format == "int16" ? avx2::int16::kernels : avx2::fp32::kernels;
    return format == "int16" ? avx512::int16::kernels : avx512::fp32::kernels;
}

// Checked weights, with the arrays that they point into.
struct Layer {
    Layer(const Array& weight, const MaybeArray& bias, const MaybeArray& balance, bool gated)
        : arrays{weight, bias, balance} {
        const Matrix w = (balance ? matrix : factor)(weight, "weight", ANY, ANY);
        require(w.rows > 0 && !(gated && w.rows % 2), "weight", "has the wrong shape");
        weights = {w, optional_vector(bias, "bias", w.rows), balance ? balance_of(*balance, w.cols) : Balance{}, gated};
    }
    MaybeArray arrays[3];
    Weights weights;
    std::unique_ptr<Packed> packed;
};

class Binding {
public:
    Binding(const std::string& name, const std::string& format) : kernels(kernels_for(name, format)) {}

    Layer packed(const Array& weight, const MaybeArray& bias, const MaybeArray& balance, bool gated,
                 int threads) const {
        Layer layer(weight, bias, balance, gated);
        layer.packed = std::make_unique<Packed>(run(kernels.pack, threads, layer.weights));
        layer.weights.packed = layer.packed.get();
        return layer;
    }

    void linear(const Array& x, const Layer& layer, const std::string& activation, const MaybeArray& residual,
                const Array& out, int threads) const {
        const Weights& weights = own(layer);
        const Matrix rows = factor(x, "x", ANY, weights.matrix.cols);
        const Matrix added = residual ? matrix(*residual, "residual", rows.rows, weights.outputs()) : Matrix{};
        run(kernels.linear, threads, rows, weights, activation_named(activation), residual ? &added : nullptr,
            matrix(writable(out, "out"), "out", rows.rows, weights.outputs()));
    }

    py::tuple score(const Array& hidden, const Layer& layer, const Array& rows, const Array& tokens,
                    int threads) const {
        const Weights& weights = own(layer);
        require(!weights.gated, "layer", "is gated");
        require(weights.matrix.col_stride == 1, "weight", "has the wrong strides");
        const Matrix h = matrix(hidden, "hidden", ANY, weights.matrix.cols);
        const Targets targets{indices(rows, "rows", ANY, h.rows),
                              indices(tokens, "tokens", rows.size(), weights.outputs()), rows.size()};
        py::array_t<float> logprobs(targets.count), best_logprob(h.rows), margin(h.rows);
        py::array_t<std::int64_t> best(h.rows);
        run(kernels.score, threads, h, weights, targets,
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
            optional_vector(bias, "bias", rows.cols), eps, rms,
            matrix(writable(out, "out"), "out", rows.rows, rows.cols));
    }

    void rotate(const Array& x, const Array& cos, const Array& sin, int threads) const {
        const Heads rows = heads(writable(x, "x"), "x", ANY, ANY, ANY);
        const Matrix cosines = matrix(cos, "cos", rows.rows, ANY);
        require(2 * cosines.cols <= rows.dim, "cos", "has the wrong shape");
        run(kernels.rotate, threads, rows, cosines, matrix(sin, "sin", rows.rows, cosines.cols));
    }

private:
    const Weights& own(const Layer& layer) const {
        require(!layer.packed || layer.packed->owner == &kernels, "layer", "was packed for other kernels");
        return layer.weights;
    }

    const Kernels& kernels;
};

}  // namespace
}  // namespace kshot

PYBIND11_MODULE(_native, module) {
    using kshot::Binding;
    module.def("instruction_sets", &kshot::instruction_sets);
    module.def("empty", &kshot::Pool::array);
    py::class_<kshot::Layer>(module, "Layer")
        .def(py::init<const kshot::Array&, const kshot::MaybeArray&, const kshot::MaybeArray&, bool>())
        .def_property_readonly("outputs", [](const kshot::Layer& layer) { return layer.weights.outputs(); });
    py::class_<Binding>(module, "Kernels")
        .def(py::init<const std::string&, const std::string&>())
        .def_property_readonly("tile", [](const Binding&) { return kshot::TILE; })
        .def("packed", &Binding::packed)
        .def("linear", &Binding::linear)
        .def("score", &Binding::score)
        .def("page_words", &Binding::page_words)
        .def("store", &Binding::store)
        .def("attend", &Binding::attend)
        .def("norm", &Binding::norm)
        .def("rotate", &Binding::rotate);
}

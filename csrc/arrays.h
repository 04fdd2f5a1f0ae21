// Checked views of NumPy arrays. Nothing is converted or copied: an array of the wrong kind is a ValueError.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <string>

#include "kernels.h"

namespace kshot {

using Array = pybind11::array;
using MaybeArray = std::optional<Array>;

constexpr Index ANY = -1;

inline void require(bool condition, const char* name, const char* problem) {
    if (!condition) throw pybind11::value_error(std::string(name) + " " + problem);
}

// An axis of one element has no stride to speak of.
inline Index stride(const Array& array, int axis) {
    return array.shape(axis) > 1 && array.size() ? array.strides(axis) / array.itemsize() : 1;
}

template <class T>
T* checked(const Array& array, const char* name, std::initializer_list<Index> shape) {
    require(array.dtype().equal(pybind11::dtype::of<T>()), name, "has the wrong type");
    require(array.ndim() == Index(shape.size()), name, "has the wrong number of axes");
    // Floats are only read as unaligned vectors, so a checkpoint's misaligned tensors can stay where they are mapped.
    require(std::is_same_v<T, float> || reinterpret_cast<std::uintptr_t>(array.data()) % sizeof(T) == 0, name,
            "is misaligned");
    int axis = 0;
    for (const Index size : shape) {
        require(size == ANY || array.shape(axis) == size, name, "has the wrong shape");
        require(stride(array, axis) > 0 && array.strides(axis) % Index(sizeof(T)) == 0, name, "has the wrong strides");
        ++axis;
    }
    return static_cast<T*>(const_cast<void*>(array.data()));
}

inline const Array& writable(const Array& array, const char* name) {
    require(array.writeable(), name, "is read-only");
    return array;
}

template <class T>
const T* vector(const Array& array, const char* name, Index size) {
    const T* data = checked<T>(array, name, {size});
    require(stride(array, 0) == 1, name, "has the wrong strides");
    return data;
}

inline const float* optional_vector(const MaybeArray& array, const char* name, Index size) {
    return array ? vector<float>(*array, name, size) : nullptr;
}

inline const std::int32_t* indices(const Array& array, const char* name, Index size, Index bound) {
    const std::int32_t* data = vector<std::int32_t>(array, name, size);
    const auto inside = [bound](Index i) { return 0 <= i && i < bound; };
    require(std::all_of(data, data + array.size(), inside), name, "has an index out of range");
    return data;
}

// Contiguous along either axis.
inline Matrix factor(const Array& array, const char* name, Index rows, Index cols) {
    float* data = checked<float>(array, name, {rows, cols});
    const Matrix view{data, array.shape(0), array.shape(1), stride(array, 0), stride(array, 1)};
    require(view.row_stride == 1 || view.col_stride == 1, name, "has the wrong strides");
    require(view.cols > 0, name, "has no columns");
    return view;
}

// Contiguous along each row.
inline Matrix matrix(const Array& array, const char* name, Index rows, Index cols) {
    const Matrix view = factor(array, name, rows, cols);
    require(view.col_stride == 1, name, "has the wrong strides");
    return view;
}

// [2, width]: the shift, then the stretch.
inline Balance balance_of(const Array& array, Index width) {
    const Matrix rows = matrix(array, "balance", 2, width);
    return {rows.row(0), rows.row(1)};
}

inline Heads heads(const Array& array, const char* name, Index rows, Index count, Index dim) {
    float* data = checked<float>(array, name, {rows, count, dim});
    require(stride(array, 2) == 1, name, "has the wrong strides");
    require(array.shape(1) > 0 && array.shape(2) > 0 && array.shape(2) <= RUN, name, "has the wrong shape");
    return {data, array.shape(0), array.shape(1), array.shape(2), stride(array, 0), stride(array, 1)};
}

inline Cache cache_of(const Array& array, Index count, Index words) {
    Word* data = checked<Word>(array, "cache", {ANY, count, words});
    require(array.flags() & Array::c_style, "cache", "has the wrong strides");
    return {data, array.shape(0), array.shape(1), words};
}

}  // namespace kshot

// Recycles the arrays that ops give back. malloc would return each to the system, and fault the next one in.
#pragma once

#include <pybind11/numpy.h>

#include "kernels.h"

namespace kshot {

// Used only under the GIL.
class Pool {
public:
    // An uninitialised [rows, cols] array, whose memory comes back here when it dies.
    static pybind11::array_t<float> array(Index rows, Index cols) {
        if (rows < 0 || cols < 0 || (cols && rows > MOST_FLOATS / cols))
            throw pybind11::value_error("the shape is out of range");
        if (rows * cols < SMALLEST || rows * cols > KEPT_FLOATS) return pybind11::array_t<float>({rows, cols});
        Index size = SMALLEST;
        while (size < rows * cols) size *= 2;
        auto& idle = instance().idle_;
        const auto latest =
            std::find_if(idle.rbegin(), idle.rend(), [size](auto& block) { return block->size == size; });
        std::unique_ptr<Block> block;
        if (latest == idle.rend()) {
            block.reset(new Block{size, Buffer<float>(size)});
        } else {
            block = std::move(*latest);
            idle.erase(std::next(latest).base());
        }
        const pybind11::capsule owner(block.get(),
                                      [](void* given) { instance().take_back(static_cast<Block*>(given)); });
        return pybind11::array_t<float>({rows, cols}, block.release()->memory.data(), owner);
    }

private:
    static constexpr Index SMALLEST = 1 << 13, KEPT_FLOATS = 1 << 25, MOST_FLOATS = Index(1) << 40;

    struct Block {
        Index size;
        Buffer<float> memory;
    };

    static Pool& instance() {
        static Pool pool;
        return pool;
    }

    void take_back(Block* block) {
        idle_.emplace_back(block);
        Index total = 0;
        for (const auto& each : idle_) total += each->size;
        for (; total > KEPT_FLOATS; idle_.erase(idle_.begin())) total -= idle_.front()->size;
    }

    std::vector<std::unique_ptr<Block>> idle_;  // the least recently used first
};

}  // namespace kshot

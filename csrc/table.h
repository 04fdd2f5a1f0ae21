// Every kernel, written once. Each instruction set's file includes this inside its namespace, after its primitives.

// clang-format off
#include "vector.h"
#include "quantise.h"
#include "matmul.h"
#include "score.h"
#include "attention.h"
#include "rowwise.h"
// clang-format on

const Kernels kernels = {pack, linear<>, matmul, score, page_words, store_kv, attend, norm, rotate};

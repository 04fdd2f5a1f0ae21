// The kernels that multiply, for the number format that was included before.

// clang-format off
#include "tile.h"
#include "layout.h"
#include "matmul.h"
#include "score.h"
#include "attention.h"
// clang-format on

const Kernels kernels = {pack, linear<>, score, page_words, store_kv, attend, norm, rotate};

// Every kernel, written once. Each instruction set's file includes this inside its namespace, after its primitives.

// clang-format off
#include "vector.h"
#include "rowwise.h"

namespace int16 {
#include "int16.h"
#include "products.h"
}

namespace fp32 {
#include "fp32.h"
#include "products.h"
}
// clang-format on

// All kernels, for the instruction set that this file is compiled with.
#include "attention.h"
#include "integer_attention.h"
#include "matmul.h"
#include "pointwise.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace lorgnette {
const Level LEVEL = {NAME(LEVEL), kLanes, pack<float>, pack<uint16_t>, to_half, linear, norm, rotate, attention,
                     integer_attention};
}

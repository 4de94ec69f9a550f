// Transposes narrow elements, a square of vectors at a time.
#pragma once

#include "tensor/plan.h"

// Whether the source is contiguous `across`, the target `along`, and both are long enough.
bool transpose_fits(int64_t width, const struct axis *across, const struct axis *along);
void transpose(char *to, const char *from, const struct axis *across, const struct axis *along);

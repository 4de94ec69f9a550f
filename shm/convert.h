// Conversion between dtypes, with torch's results.
#pragma once

#include "tensor/dtype.h"

// Steps are in bytes.
void convert(tensord_dtype to_dtype, char *to, int64_t to_step, tensord_dtype from_dtype,
             const char *from, int64_t from_step, int64_t count);

// Whether an integer or boolean dtype holds each of these contiguous real values exactly.
bool convert_fits(tensord_dtype to_dtype, tensord_dtype from_dtype, const char *from, int64_t count,
                  long double *misfit);

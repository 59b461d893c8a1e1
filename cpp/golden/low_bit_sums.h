// What quantised communication does to a value: each rank's term makes one such trip, and their sum another.
#pragma once

#include "common/formats.h"
#include "golden/matrix.h"

namespace mc2 {

// `scales` has one element for each column.
Matrix through_int8(Matrix values, const Matrix& scales);

// Each run of 128 columns is stretched to fill the format.
Matrix through_fp8(Matrix values, const Format& format);

}  // namespace mc2

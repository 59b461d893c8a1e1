// One rank's call of the aclnn symbol that its manifest describes.
#pragma once

#include "common/manifest.h"
#include "runner/cann.h"

namespace mc2 {

// Reads the inputs, calls the symbol and writes the outputs. `communicators` has each group's HCCL name.
void call_operator(const Cann& cann, const Manifest& manifest,
                   const std::map<std::string, std::string>& communicators);

}  // namespace mc2

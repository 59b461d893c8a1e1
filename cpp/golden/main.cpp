// mc2_golden: computes every rank's outputs of a saved case, in double precision.
#include <cstdio>
#include <exception>

#include "golden/case.h"

int main(int count, char** arguments) {
    try {
        mc2::compute(mc2::Folders::from_arguments(count, arguments));
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}

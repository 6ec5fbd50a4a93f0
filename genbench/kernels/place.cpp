// Copying a tensor so that each thread is the first to write its own share, which puts that on its NUMA node.

#include "team.h"

extern "C" void place(char* to, const char* from, int64_t bytes, const Threads* threads) {
#pragma omp parallel num_threads(threads->count)
    {
        const Pin pin(*threads);
        const Range own = part_of(bytes, omp_get_thread_num(), omp_get_num_threads());
        memcpy(to + own.first, from + own.first, own.size());
    }
}

// Sharing work among the threads of a parallel region.
#pragma once

#include <omp.h>

#include "vectors.h"

struct Range {
    int64_t first, end;
};

// One thread's handle. Who does a piece never changes its result.
class Team {
  public:
    // How many of a thread's pieces are taken, in this phase and the next.
    struct alignas(CACHE_LINE) Taken {
        int64_t by_phase[2];
    };
    const int64_t me = omp_get_thread_num(), size = omp_get_num_threads();

    // `taken` has an entry for each thread. There must be a barrier before the first `share`.
    explicit Team(Taken* taken) : taken(taken) { taken[me] = {}; }

    static INLINE void barrier() {
#pragma omp barrier
    }

    Range part(int64_t count, int64_t thread) const { return {count * thread / size, count * (thread + 1) / size}; }

    // A thread does its own run of pieces, so that it reads memory in order, and then helps its neighbours: virtual
    // cores, and performance and efficiency cores, are seldom equally fast. It returns when all pieces are done.
    template <class Work>
    INLINE void share(int64_t count, Work work) {
        for (int64_t step = 0; step < lesser<int64_t>(size, 1 + NEIGHBOURS); step++) {
            const int64_t owner = (me + step) % size;
            const Range run = part(count, owner);
            int64_t* counter = &taken[owner].by_phase[phase];
            for (int64_t piece; (piece = run.first + __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)) < run.end;)
                work(piece);
        }
        phase ^= 1;
        taken[me].by_phase[phase] = 0;
        barrier();
    }

  private:
    // Each look at a neighbour is a cache miss.
    static constexpr int64_t NEIGHBOURS = 3;
    Taken* const taken;
    int phase = 0;
};

// Sharing work among threads, each of which keeps to its own cores.
#pragma once

#include <omp.h>
#include <sched.h>

#include "vectors.h"

struct Range {
    int64_t first, end;
    int64_t size() const { return end - first; }
};

INLINE Range part_of(int64_t count, int64_t part, int64_t parts) {
    return {count * part / parts, count * (part + 1) / parts};
}

// kernels/cpu.py mirrors it.
struct Threads {
    int64_t count;
    // A cpu_set_t for each, or null to let them roam.
    const void* cpus;
};

// A thread that stays put keeps its caches, and stays on the NUMA node that holds its weights.
class Pin {
#ifdef __linux__
    cpu_set_t before;
    bool undoes = false;

  public:
    explicit Pin(const Threads& threads) {
        static thread_local cpu_set_t current;
        // With OMP_PROC_BIND, the user has placed them.
        if (!threads.cpus || omp_get_proc_bind()) return;
        const cpu_set_t* wanted = (const cpu_set_t*)threads.cpus + omp_get_thread_num();
        // The caller's thread is let go again, since the threads and programs that it starts inherit its cores.
        if (omp_get_thread_num() == 0) undoes = !sched_getaffinity(0, sizeof before, &before);
        else if (CPU_EQUAL(&current, wanted)) return;
        sched_setaffinity(0, sizeof current, &(current = *wanted));
    }
    ~Pin() {
        if (undoes) sched_setaffinity(0, sizeof before, &before);
    }
#else
  public:
    explicit Pin(const Threads&) {}
#endif
};

// One thread's handle. Who does a piece never changes its result.
class Team {
  public:
    // How many of a thread's pieces are taken, in this phase and the next.
    struct alignas(CACHE_LINE) Taken {
        int64_t by_phase[2];
    };
    const int64_t me, size;

    // Every thread calls `work(team)`. `taken` has an entry for each.
    template <class Work>
    static INLINE void run(const Threads& threads, Taken* taken, Work work) {
        memset(taken, 0, threads.count * sizeof(Taken));
#pragma omp parallel num_threads(threads.count)
        {
            const Pin pin(threads);
            work(Team(omp_get_thread_num(), omp_get_num_threads(), taken, nullptr));
        }
    }

    // Only the caller runs, and the others join it for each `share`. In between, a library can use them.
    static Team led_by_caller(const Threads& threads, Taken* taken) { return Team(0, threads.count, taken, &threads); }

    static INLINE void barrier() {
#pragma omp barrier
    }

    Range part(int64_t count, int64_t thread) const { return part_of(count, thread, size); }

    // A thread does its own run of pieces, so that it reads memory in order, and then helps its neighbours: virtual
    // cores, and performance and efficiency cores, are seldom equally fast. It returns when all pieces are done.
    template <class Count, class Work>
    INLINE void share_runs(Count count_of, Work work) {
        auto do_run = [&](int64_t owner, int64_t* counter) {
            const int64_t count = count_of(owner);
            for (int64_t piece; (piece = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)) < count;) work(owner, piece);
        };
        do_runs(&do_run, [](void* run, int64_t owner, int64_t* counter) { (*(decltype(do_run)*)run)(owner, counter); });
    }

    // The same, for one list of pieces.
    template <class Work>
    INLINE void share(int64_t count, Work work) {
        share_runs([&](int64_t owner) { return part(count, owner).size(); },
                   [&](int64_t owner, int64_t piece) { work(part(count, owner).first + piece); });
    }

  private:
    // Each look at a neighbour is a cache miss.
    static constexpr int64_t NEIGHBOURS = 3;
    Taken* const taken;
    const Threads* const waiting;
    int phase = 0;

    Team(int64_t me, int64_t size, Taken* taken, const Threads* waiting)
        : me(me), size(size), taken(taken), waiting(waiting) {}

    NOT_INLINE void do_runs(void* run, void (*call)(void*, int64_t, int64_t*)) {
        auto start_at = [&](int64_t first) {
            for (int64_t step = 0; step < lesser(size, 1 + NEIGHBOURS); step++)
                call(run, (first + step) % size, &taken[(first + step) % size].by_phase[phase]);
        };
        if (waiting)
            return Team::run(*waiting, taken, [&](const Team& joined) {
                // OpenMP may start fewer threads than were asked for.
                for (int64_t first = joined.me; first < size; first += joined.size) start_at(first);
            });
        start_at(me);
        phase ^= 1;
        taken[me].by_phase[phase] = 0;
        barrier();
    }
};

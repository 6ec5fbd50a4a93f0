// The most that a CPU's cores can read, and compute with no memory in the way.

#include "team.h"

namespace {

// Threads take pieces as they come free, as in a decode step. With fixed shares, the slowest would set the pace.
constexpr int64_t PIECE_BYTES = 2 << 20, PIECE_STEPS = 1 << 15, AHEAD = 1024;
// Enough independent sums to hide an instruction's latency on every unit.
constexpr int SUMS = REGISTERS > 16 ? 16 : 12;

template <class Vector>
INLINE void keep(Vector value) {
    [[maybe_unused]] volatile Vector kept = value;
}

template <int STREAMS>
void read_piece(const char* from) {
    constexpr int64_t LENGTH = PIECE_BYTES / STREAMS;
    Ints seen = {};
    for (int64_t at = 0; at < LENGTH; at += CACHE_LINE)
        for_unrolled (int stream = 0; stream < STREAMS; stream++) {
            const char* line = from + stream * LENGTH + at;
            prefetch<CACHE_LINE>(line, AHEAD);
            for_unrolled (int part = 0; part < CACHE_LINE; part += sizeof seen) seen ^= read<Ints>(line + part);
        }
    keep(seen);
}

// Returns the operations done, if `add` makes `products` in each lane.
template <class Vector, class Add>
int64_t repeat(const Threads& threads, Team::Taken* taken, int64_t count, int products, Vector a, Add add) {
    Team::run(threads, taken, [&](Team team) {
        team.share(count, [&](int64_t) {
            Vector totals[SUMS] = {}, x = a, y = in_register(a);
            for (int64_t step = 0; step < PIECE_STEPS; step++)
                for_unrolled (int i = 0; i < SUMS; i++) totals[i] = add(totals[i], x = in_register(x), y);
            for_unrolled (int i = 0; i < SUMS; i++) keep(totals[i]);
        });
    });
    return 2 * count * PIECE_STEPS * SUMS * LANES * products;
}

}  // namespace

// Each thread writes the part that it will read, which puts that on its NUMA node. No two pages are alike, or a
// hypervisor could merge them.
extern "C" void fill(const Threads* threads, Team::Taken* taken, int64_t* buffer, int64_t bytes) {
    constexpr int64_t WORDS = PIECE_BYTES / sizeof *buffer;
    Team::run(*threads, taken, [&](Team team) {
        const Range mine = team.part(bytes / PIECE_BYTES, team.me);
        for (int64_t at = mine.first * WORDS; at < mine.end * WORDS; at++) buffer[at] = at;
    });
}

// Returns the bytes read.
extern "C" int64_t read_all(const Threads* threads, Team::Taken* taken, const char* buffer, int64_t bytes,
                            int64_t streams) {
    const auto read = streams == 1 ? read_piece<1> : streams == 4 ? read_piece<4> : read_piece<8>;
    Team::run(*threads, taken, [&](Team team) {
        team.share(bytes / PIECE_BYTES, [&](int64_t piece) { read(buffer + piece * PIECE_BYTES); });
    });
    return bytes / PIECE_BYTES * PIECE_BYTES;
}

extern "C" int64_t multiply_float32(const Threads* threads, Team::Taken* taken, int64_t count) {
    return repeat(*threads, taken, count, 1, spread(0.7f), [](Floats t, Floats a, Floats b) { return t + a * b; });
}

#ifdef BFLOAT16_PAIRS
extern "C" int64_t multiply_bfloat16(const Threads* threads, Team::Taken* taken, int64_t count) {
    return repeat(*threads, taken, count, 2, paired(spread(0.7f), spread(0.3f)),
                  [](Floats t, Floats a, Floats b) { return add_pairs(t, a, b); });
}
#endif

// In the quickest form, which on AVX2 only int4's weights allow.
extern "C" int64_t multiply_int8(const Threads* threads, Team::Taken* taken, int64_t count) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    return repeat(*threads, taken, count, 8, spread(0x07030D05),
                  [](Ints t, Ints a, Ints b) -> Ints { return vmmlaq_s32(t, (int8x16_t)a, (int8x16_t)b); });
#else
    return repeat(*threads, taken, count, 4, spread(0x07030D05),
                  [](Ints t, Ints a, Ints b) { return add_nibbles(t, a, b); });
#endif
}

// One new token's attention over a stretch of the cache, for all the query heads that share a KV head.
#pragma once

#include "activations.h"
#include "formats.h"

constexpr int HEAD_VECTORS = HEAD_WIDTH / LANES, POSITION_BYTES = HEAD_WIDTH * sizeof(Stored);
// Positions that stay in the first-level cache while every head visits them.
constexpr int POSITIONS = 32;
// Heads that share each load of the cache: as many as the registers hold sums for.
constexpr int HEADS_AT_ONCE = LANES == 16 ? 4 : 3;
constexpr float NOTHING = -__builtin_inff();

using Query = float[HEAD_WIDTH];
using Scores = float[POSITIONS];

// A softmax that is not yet divided by its total, so that stretches can be joined.
struct Attended {
    Floats values[HEAD_VECTORS];
    float peak, total;
};

template <int HEADS>
INLINE void score(const Query* queries, const Stored* keys, int filled, Scores* scores, const Stored* wanted_next) {
    for (int first = 0; first < filled; first += 4) {
        prefetch<4 * POSITION_BYTES>(wanted_next + first * HEAD_WIDTH, 0);
        Floats totals[HEADS][4] = {};
        for (int at = 0; at < HEAD_WIDTH; at += LANES) {
            for_unrolled (int i = 0; i < 4; i++) {
                const Floats key = in_register(load(keys + lesser(first + i, filled - 1) * HEAD_WIDTH + at));
                for_unrolled (int head = 0; head < HEADS; head++) totals[head][i] += key * load(queries[head] + at);
            }
        }
        for_unrolled (int head = 0; head < HEADS; head++) write(scores[head] + first, sums(totals[head]));
    }
}

// Turns the scores into shares, and rescales what came before to the new peak.
INLINE void soften(float* scores, int filled, float cap, Attended& out) {
    if (cap)
        for (int at = 0; at < filled; at += LANES) store(scores + at, soft_cap(load(scores + at), cap));
    for (int at = filled; at < POSITIONS; at++) scores[at] = NOTHING;
    Floats peaks = spread(out.peak), totals = {};
    for_unrolled (int at = 0; at < POSITIONS; at += LANES) peaks = greater(peaks, load(scores + at));
    const float peak = largest(peaks);
    for_unrolled (int at = 0; at < POSITIONS; at += LANES) {
        store(scores + at, exponential(load(scores + at) - peak));
        totals += load(scores + at);
    }
    if (peak > out.peak) {
        const Floats shrink = exponential(spread(out.peak - peak));
        for (Floats& each : out.values) each *= shrink;
        out.total *= shrink[0];
        out.peak = peak;
    }
    out.total += sum(totals);
}

template <int HEADS>
INLINE void mix(const Scores* shares, const Stored* values, int filled, Attended* out, const Stored* wanted_next) {
    constexpr int WIDE = HEAD_VECTORS % 4 == 0 ? 4 : HEAD_VECTORS % 2 == 0 ? 2 : 1;
    for (int first = 0; first < HEAD_VECTORS; first += WIDE) {
        Floats totals[HEADS][WIDE] = {};
        for (int at = 0; at < filled; at++) {
            prefetch<WIDE * LANES * sizeof(Stored)>(wanted_next + at * HEAD_WIDTH + first * LANES, 0);
            for_unrolled (int v = 0; v < WIDE; v++) {
                const Floats value = in_register(load(values + at * HEAD_WIDTH + (first + v) * LANES));
                for_unrolled (int head = 0; head < HEADS; head++) totals[head][v] += value * shares[head][at];
            }
        }
        for_unrolled (int head = 0; head < HEADS; head++)
            for_unrolled (int v = 0; v < WIDE; v++) out[head].values[first + v] += totals[head][v];
    }
}

template <int LEFT>
INLINE void attend_to_block(const Query* queries, const Stored* keys, const Stored* values, int filled, float cap,
                            Attended* out) {
    constexpr int HEADS = LEFT < HEADS_AT_ONCE ? LEFT : HEADS_AT_ONCE;
    Scores scores[HEADS];
    score<HEADS>(queries, keys, filled, scores, values);
    for (int head = 0; head < HEADS; head++) soften(scores[head], filled, cap, out[head]);
    mix<HEADS>(scores, values, filled, out, keys + POSITIONS * HEAD_WIDTH);
    if constexpr (LEFT > HEADS) attend_to_block<LEFT - HEADS>(queries + HEADS, keys, values, filled, cap, out + HEADS);
}

// The queries are already scaled. `cap` is the scores' soft cap, or 0.
inline void attend(const Query* queries, const Stored* keys, const Stored* values, int64_t count, float cap,
                   Attended* out) {
    for (int head = 0; head < HEADS_PER_KV; head++) out[head] = {{}, NOTHING, 0};
    for (int64_t at = 0; at < count; at += POSITIONS)
        attend_to_block<HEADS_PER_KV>(queries, keys + at * HEAD_WIDTH, values + at * HEAD_WIDTH,
                                      lesser<int64_t>(POSITIONS, count - at), cap, out);
}

// One vector of a head's output, from its stretches, which lie HEADS_PER_KV apart.
INLINE Floats joined(const Attended* parts, int64_t stretches, int v) {
    if (stretches == 1) return parts->values[v] / parts->total;
    float peak = parts->peak;
    for (int64_t i = 1; i < stretches; i++) peak = greater(peak, parts[i * HEADS_PER_KV].peak);
    Floats mixed = {}, total = {};
    for (int64_t i = 0; i < stretches; i++, parts += HEADS_PER_KV) {
        const Floats share = exponential(spread(parts->peak - peak));
        mixed += parts->values[v] * share;
        total += parts->total * share;
    }
    return mixed / total;
}

// Causal attention for a few bands of queries that share a KV head. A lane is a query, so the softmax needs no sum
// across lanes, and the scores never leave the first-level cache.
#pragma once

#include "activations.h"
#include "blocks.h"

class PromptAttention : Bands {
    static constexpr int KEYS = 64, WORDS = (HEAD_WIDTH + D::STEP - 1) / D::STEP * LANES;
    // Lower than any score, but finite: a window may hide a whole block from a query.
    static constexpr float LOWEST = -1e30f, HIDDEN = -__builtin_inff();
    // Smaller shares would make denormal products, which are slow.
    static constexpr float NEGLIGIBLE = -50;

    Floats queries[MOST][WORDS], scores[MOST][KEYS], mixed[MOST][HEAD_WIDTH], peaks[MOST], totals[MOST];
    Ints positions[MOST];
    // A word holds neighbours in a key, and in the values the same column of neighbouring positions.
    alignas(CACHE_LINE) Input keys[KEYS][WORDS * PER_WORD], values[KEYS / PER_WORD][HEAD_WIDTH * PER_WORD];

    // Past `filled`, it repeats the last.
    INLINE void read_block(const Stored* their_keys, const Stored* their_values, int filled, int padded) {
        auto row = [&](const Stored* from, int key) { return from + lesser(key, filled - 1) * HEAD_WIDTH; };
        for (int key = 0; key < padded; key++) {
            prefetch<HEAD_WIDTH * sizeof(Stored)>(their_keys + (KEYS + key) * HEAD_WIDTH, 0);
            prefetch<HEAD_WIDTH * sizeof(Stored)>(their_values + (KEYS + key) * HEAD_WIDTH, 0);
            if constexpr (std::is_same_v<Input, Stored>)
                memcpy(keys[key], row(their_keys, key), HEAD_WIDTH * sizeof(Input));
            else
                for (int at = 0; at < HEAD_WIDTH; at += LANES) write(keys[key] + at, load(row(their_keys, key) + at));
            for (int at = 0; at < HEAD_WIDTH && key % PER_WORD == 0; at += LANES)
                write(values[key / PER_WORD] + at * PER_WORD,
                      D::word(load(row(their_values, key) + at), load(row(their_values, key + PER_WORD - 1) + at)));
        }
    }

    // Turns a band's scores into words of shares. Returns what that makes of the shares before them.
    INLINE Floats soften(int band, int count) {
        Floats *own = scores[band], peak = peaks[band], total = {};
        for (int key = 0; key < count; key += 2) peak = greater(peak, greater(own[key], own[key + 1]));
        auto share = [&](Floats score) { return score - peak < NEGLIGIBLE ? Floats{} : exponential(score - peak); };
        for (int key = 0; key < count; key += PER_WORD) {
            const Floats first = share(own[key]), last = PER_WORD > 1 ? share(own[key + 1]) : Floats{};
            own[key / PER_WORD] = D::word(first, last);
            total += first + last;
        }
        const Floats shrink = share(peaks[band]);
        peaks[band] = peak;
        totals[band] = totals[band] * shrink + total;
        return shrink;
    }

    template <int BANDS>
    NOT_INLINE void attend_to_block(int first, int count, bool masks, int window, float cap) {
        const Input* rows[OUTPUTS];
        for (int key = 0; key < count; key += OUTPUTS) {
            Floats sums[OUTPUTS][BANDS] = {};
            for_unrolled (int o = 0; o < OUTPUTS; o++) rows[o] = keys[key + o];
            add(sums, rows, 1, queries[0], WORDS, {0, WORDS});
            for_unrolled (int o = 0; o < OUTPUTS; o++)
                for_unrolled (int b = 0; b < BANDS; b++) scores[b][key + o] = sums[o][b];
        }
        Floats shrinks[BANDS];
        for (int b = 0; b < BANDS; b++) {
            for (int key = 0; cap && key < count; key++) scores[b][key] = soft_cap(scores[b][key], cap);
            for (int key = 0; masks && key < count; key++) {
                const Ints back = positions[b] - (first + key);
                scores[b][key] = (back >= 0) & (back < window) ? scores[b][key] : spread(HIDDEN);
            }
            shrinks[b] = soften(b, count);
        }
        for (int at = 0; at < HEAD_WIDTH; at += OUTPUTS) {
            Floats sums[OUTPUTS][BANDS];
            for_unrolled (int o = 0; o < OUTPUTS; o++) {
                rows[o] = values[0] + (at + o) * PER_WORD;
                for_unrolled (int b = 0; b < BANDS; b++) sums[o][b] = mixed[b][at + o] * shrinks[b];
            }
            add(sums, rows, HEAD_WIDTH, scores[0], KEYS, {0, count / PER_WORD});
            for_unrolled (int o = 0; o < OUTPUTS; o++)
                for_unrolled (int b = 0; b < BANDS; b++) mixed[b][at + o] = sums[o][b];
        }
    }

  public:
    static constexpr int QUERIES = MOST * LANES;

    // `query(index, to)` writes a scaled query and returns its position, which never falls. `output(index)` is where
    // its result goes. `window` and `cap` are 0 for none.
    template <class Query, class Output>
    INLINE void run(int count, Query query, Output output, const Stored* all_keys, const Stored* all_values,
                    int64_t window, float cap) {
        const int bands = pieces(count, LANES), reach = window ? lesser<int64_t>(window, INT32_MAX) : INT32_MAX;
        for (int index = 0; index < bands * LANES; index++) {
            float head[WORDS * PER_WORD] = {};
            positions[index / LANES][index % LANES] = query(lesser(index, count - 1), head);
            for (int at = 0; at < WORDS * PER_WORD; at += LANES)
                store(place(queries[index / LANES], index % LANES, at), load(head + at));
        }
        for (int b = 0; b < bands; b++) {
            finish(queries[b], WORDS);
            peaks[b] = spread(LOWEST), totals[b] = Floats{};
            memset(mixed[b], 0, sizeof mixed[b]);
        }
        if (WORDS * PER_WORD > HEAD_WIDTH) memset(keys, 0, sizeof keys);
        const int earliest = positions[0][0], latest = positions[bands - 1][LANES - 1];
        for (int first = greater(0, earliest + 1 - reach); first <= latest; first += KEYS) {
            const int filled = lesser(KEYS, latest + 1 - first), padded = pieces(filled, OUTPUTS) * OUTPUTS;
            const bool masks = first + padded - 1 > earliest || latest - first >= reach;
            read_block(all_keys + (int64_t)first * HEAD_WIDTH, all_values + (int64_t)first * HEAD_WIDTH, filled,
                       padded);
            with_constant<MOST>(bands, [&](auto some) { attend_to_block<some>(first, padded, masks, reach, cap); });
        }
        for (int b = 0; b < bands; b++) {
            const Floats inverse = 1 / totals[b];
            for (Floats& each : mixed[b]) each *= inverse;
            finish(mixed[b], HEAD_WIDTH);
        }
        for (int index = 0; index < count; index++)
            for (int at = 0; at < HEAD_WIDTH; at += LANES)
                store(output(index) + at, mixed[index / LANES][at + index % LANES]);
    }
};

// The weight formats. Each says how a row of inputs is prepared, and multiplies a few rows by a few tiles.
// A tile is the weights of one vector of outputs.
// models/integer.py writes the two integer layouts.
#pragma once

#include "vectors.h"

// Of the tensors that torch holds: unquantized weights, biases, norms and the KV cache.
using Stored = DTYPE;

struct Matrix {
    const void* weights;
    const float* scales;
    const Stored* bias;
    int64_t outputs, inputs;
};

// Rows of inputs that share each load of the weights: as many as the registers hold sums for.
constexpr int ROWS_AT_ONCE = REGISTERS / 8, MOST_TILES = 4;

// One of the passes that rows make over the same tiles. A single pass fetches just ahead of itself. Of several, only
// the first would keep the memory busy that way, so each fetches its share of the tiles that come next.
struct Pass {
    int64_t start, shift;
    Pass(int64_t index, int64_t count, int64_t tile_bytes)
        : start(count == 1 ? 1024 : tile_bytes + tile_bytes * index / count), shift(63 - __builtin_clzll(count)) {}
    INLINE int64_t ahead_of(int64_t at) const { return start + (at >> shift); }
};

#define for_each(row, t)                          \
    for_unrolled (int row = 0; row < ROWS; row++) \
        for_unrolled (int t = 0; t < TILES; t++)

template <class Weight>
struct Dot {
    using Input = float;
    static constexpr int STEP = LANES;
    template <class T>
    static INLINE Floats get(const T* from) {
        return load(from);
    }
    static INLINE Floats add(Floats total, Floats a, Floats b) { return total + a * b; }
    static INLINE Floats word(Floats only, Floats) { return only; }
};
#ifdef BFLOAT16_PAIRS
template <>
struct Dot<bfloat16> {
    using Input = bfloat16;
    static constexpr int STEP = 2 * LANES;
    static INLINE Floats get(const bfloat16* from) { return read<Floats>(from); }
    static INLINE Floats add(Floats total, Floats a, Floats b) { return add_pairs(total, a, b); }
    static INLINE Floats word(Floats first, Floats second) { return paired(first, second); }
};
#endif

// torch's own layout, [outputs][inputs], read in place. The inputs are a multiple of 32.
struct Plain {
    using Input = Dot<Stored>::Input;
    static int64_t length(int64_t inputs) { return inputs; }

    static int64_t tile_bytes(const Matrix& matrix) { return LANES * matrix.inputs * sizeof(Stored); }

    static void look_up(const Matrix& table, int64_t row, float* to) {
        const Stored* from = (const Stored*)table.weights + row * table.inputs;
        for (int64_t at = 0; at < table.inputs; at += LANES) store(to + at, load(from + at));
    }

    // `place` says where each Input goes.
    template <class Place, class Values>
    static INLINE void prepare(Place place, int64_t inputs, Values values) {
        for (int64_t at = 0; at < inputs; at += LANES) store(place(at), values(at));
    }

    template <int ROWS, int TILES>
    static NOT_INLINE void multiply(const Matrix& matrix, const int64_t* tiles, const Input* x, Pass pass,
                                    Floats (*out)[MOST_TILES]) {
        using D = Dot<Stored>;
        const int64_t inputs = matrix.inputs;
        for (int lane = 0; lane < LANES; lane++) {
            const Stored* w[TILES];
            for_unrolled (int t = 0; t < TILES; t++)
                w[t] = (const Stored*)matrix.weights + lesser(tiles[t] * LANES + lane, matrix.outputs - 1) * inputs;
            Floats totals[ROWS][MOST_TILES] = {};
            for (int64_t at = 0; at < inputs; at += D::STEP) {
                for_unrolled (int t = 0; t < TILES; t++) {
                    prefetch<D::STEP * sizeof(Stored)>(w[t] - lane * inputs,
                                                       pass.ahead_of((lane * inputs + at) * sizeof(Stored)));
                    const Floats weights = in_register(D::get(w[t] + at));
                    for_unrolled (int row = 0; row < ROWS; row++)
                        totals[row][t] = D::add(totals[row][t], weights, D::get(x + row * inputs + at));
                }
            }
            for_unrolled (int row = 0; row < ROWS; row++) {
                const Four four = sums(totals[row]);
                for_unrolled (int t = 0; t < TILES; t++) write((float*)&out[row][t] + lane, four[t]);
            }
        }
    }
};

// Inputs become int8 as they arrive, with a scale for each group. A lane of the weights holds four inputs of one
// output, so a matmul needs no sum across lanes, and a tile is read in order.
struct Integers {
    static constexpr int GROUP = 32;
    struct Input {
        int8_t codes[GROUP];
        float scale, total;
        // Takes back what raising the weights adds.
        int32_t start;
    };
    static int64_t length(int64_t inputs) { return pieces(inputs, GROUP); }

    template <class Place, class Values>
    static INLINE void prepare(Place place, int64_t inputs, Values values) {
        for (int64_t at = 0; at < inputs; at += GROUP) {
            Input* const to = place(at / GROUP);
            Floats group[GROUP / LANES];
            // Compared as integers, a NaN is the largest, and so reaches the output through the scale.
            Ints magnitudes = {}, code_sums = {};
            for_unrolled (int i = 0; i < GROUP / LANES; i++) {
                group[i] = values(at + i * LANES);
                magnitudes = greater(magnitudes, (Ints)group[i] & 0x7FFFFFFF);
            }
            const int32_t bits = largest(magnitudes);
            const float magnitude = read<float>(&bits), inverse = magnitude > 1e-30f ? 127 / magnitude : 0;
            for_unrolled (int i = 0; i < GROUP / LANES; i++) {
                Ints codes = rounded(group[i] * inverse);
                write(to->codes + i * LANES, __builtin_convertvector(codes, Bytes));
                code_sums += codes;
            }
            const int32_t code_sum = sum(code_sums);
            to->scale = magnitude / 127;
            to->total = to->scale * code_sum;
            to->start = -RAISE * code_sum;
        }
    }

    static INLINE Ints four_codes(const Input& x, int quad) { return spread(read<int32_t>(x.codes + 4 * quad)); }

    // A group of one tile, with a byte for each weight. Only int4 has scales and offsets for each group.
    struct Unpacked {
        Ints quads[GROUP / 4];
        Floats scales, offsets;
    };
};

// [tile][inputs / 4][output in the tile][4], with a scale for each output.
struct Int8 : Integers {
    static constexpr int GROUP_BYTES = GROUP * LANES;
    static int64_t tile_bytes(const Matrix& matrix) { return length(matrix.inputs) * GROUP_BYTES; }

    static void look_up(const Matrix& table, int64_t row, float* to) {
        const int8_t* from = (const int8_t*)table.weights + row / LANES * tile_bytes(table) + row % LANES * 4;
        for (int64_t at = 0; at < table.inputs; at++) to[at] = from[at / 4 * sizeof(Ints) + at % 4] * table.scales[row];
    }

    static INLINE Ints raised(const char* from) { return read<Ints>(from) ^ (int32_t)(RAISE * 0x01010101u); }
    static INLINE void unpack(const char* group, Unpacked& to) {
        for_unrolled (int quad = 0; quad < GROUP / 4; quad++) to.quads[quad] = raised(group + quad * sizeof(Ints));
    }

    template <int ROWS, int TILES>
    static NOT_INLINE void multiply(const Matrix& matrix, const int64_t* tiles, const Input* x, Pass pass,
                                    Floats (*out)[MOST_TILES]) {
        const int64_t groups = length(matrix.inputs);
        const char* w[TILES];
        for_unrolled (int t = 0; t < TILES; t++) w[t] = (const char*)matrix.weights + tiles[t] * tile_bytes(matrix);
        Floats totals[ROWS][TILES] = {};
        for (int64_t group = 0, at = 0; group < groups; group++, x++) {
            Ints exact[ROWS][TILES];
            for_each (row, t) exact[row][t] = spread(x[row * groups].start);
            for (int quad = 0; quad < GROUP / 4; quad++, at += sizeof(Ints)) {
                for_unrolled (int t = 0; t < TILES; t++) {
                    prefetch<sizeof(Ints)>(w[t], pass.ahead_of(at));
                    const Ints weights = in_register(raised(w[t] + at));
                    for_unrolled (int row = 0; row < ROWS; row++)
                        exact[row][t] = add_bytes(exact[row][t], weights, four_codes(x[row * groups], quad));
                }
            }
            for_each (row, t) totals[row][t] += to_floats(exact[row][t]) * x[row * groups].scale;
        }
        for_each (row, t) out[row][t] = totals[row][t] * load(matrix.scales + tiles[t] * LANES);
    }
};

// [tile][group], each of which is [4][output in the tile][4] bytes, then the outputs' scales, then their offsets.
// A byte holds an input of the group's first half in its low bits, and the one 16 later in its high bits.
struct Int4 : Integers {
    static constexpr int CODE_BYTES = GROUP / 2 * LANES;
    static constexpr int GROUP_BYTES = CODE_BYTES + 2 * LANES * sizeof(float16);
    static int64_t tile_bytes(const Matrix& matrix) { return length(matrix.inputs) * GROUP_BYTES; }

    static INLINE void unpack(const char* group, Unpacked& to) {
        for_unrolled (int quad = 0; quad < 4; quad++) {
            const Ints both = read<Ints>(group + quad * sizeof(Ints));
            to.quads[quad] = both & 0x0F0F0F0F;
            to.quads[quad + 4] = both >> 4 & 0x0F0F0F0F;
        }
        to.scales = load((const float16*)(group + CODE_BYTES));
        to.offsets = load((const float16*)(group + CODE_BYTES) + LANES);
    }

    template <int ROWS, int TILES>
    static NOT_INLINE void multiply(const Matrix& matrix, const int64_t* tiles, const Input* x, Pass pass,
                                    Floats (*out)[MOST_TILES]) {
        const int64_t groups = length(matrix.inputs);
        const char* w[TILES];
        for_unrolled (int t = 0; t < TILES; t++) w[t] = (const char*)matrix.weights + tiles[t] * tile_bytes(matrix);
        Floats totals[ROWS][TILES] = {};
        for (int64_t group = 0, at = 0; group < groups; group++, x++, at += GROUP_BYTES) {
            Ints exact[ROWS][TILES] = {};
            for (int quad = 0; quad < 4; quad++) {
                for_unrolled (int t = 0; t < TILES; t++) {
                    prefetch<sizeof(Ints)>(w[t], pass.ahead_of(at + quad * sizeof(Ints)));
                    const Ints both = read<Ints>(w[t] + at + quad * sizeof(Ints));
                    const Ints low = both & 0x0F0F0F0F, high = both >> 4 & 0x0F0F0F0F;
                    for_unrolled (int row = 0; row < ROWS; row++) {
                        exact[row][t] = add_nibbles(exact[row][t], low, four_codes(x[row * groups], quad));
                        exact[row][t] = add_nibbles(exact[row][t], high, four_codes(x[row * groups], quad + 4));
                    }
                }
            }
            for_unrolled (int t = 0; t < TILES; t++) {
                const float16* factors = (const float16*)(w[t] + at + CODE_BYTES);
                prefetch<GROUP_BYTES - CODE_BYTES>(w[t], pass.ahead_of(at + CODE_BYTES));
                const Floats scales = load(factors), offsets = load(factors + LANES);
                for_unrolled (int row = 0; row < ROWS; row++) {
                    totals[row][t] += to_floats(finish_nibbles(exact[row][t])) * (scales * x[row * groups].scale);
                    totals[row][t] += offsets * x[row * groups].total;
                }
            }
        }
        for_each (row, t) out[row][t] = totals[row][t];
    }
};

// Products for many rows, where arithmetic is the limit and not memory. They too read the weights where they lie.
#pragma once

#include "formats.h"
#include "team.h"

// A band is LANES rows of inputs, stored so that a vector holds one word of each. A word is a float or two bfloat16s.
// A product then spreads a weight over the lanes, so the weights need no copy in another order.
struct Bands {
    using D = Dot<Stored>;
    using Input = D::Input;
    static constexpr int PER_WORD = D::STEP / LANES;
    // The registers hold sums for so many outputs by so many bands.
    static constexpr int OUTPUTS = LANES < 16 ? 4 : 8, MOST = 3;

    // Where a row's inputs go, until `finish` turns the band's squares.
    static INLINE Input* place(Floats* band, int row, int64_t at) {
        return (Input*)(band + (uint64_t)at / D::STEP * LANES + row) + (uint64_t)at % D::STEP;
    }
    static INLINE void finish(Floats* band, int64_t words) {
        for (int64_t at = 0; at < words; at += LANES) transpose(band + at);
    }

    // Adds the products of some words. An output's words lie `step` apart, and the bands `stride` apart.
    template <int BANDS>
    static INLINE void add(Floats (&totals)[OUTPUTS][BANDS], const Input* const (&weights)[OUTPUTS], int64_t step,
                           const Floats* bands, int64_t stride, Range words) {
        _Pragma("GCC unroll 2") for (int64_t at = words.first; at < words.end; at++) {
            Floats x[BANDS];
            for_unrolled (int b = 0; b < BANDS; b++) x[b] = in_register(bands[b * stride + at]);
            for_unrolled (int o = 0; o < OUTPUTS; o++) {
                const Floats weight = spread(read<float>(weights[o] + at * step * PER_WORD));
                for_unrolled (int b = 0; b < BANDS; b++) totals[o][b] = D::add(totals[o][b], weight, x[b]);
            }
        }
    }

    // Calls `run(first, count)` for the bands, a few at a time, with the count as a constant.
    template <class Run>
    static INLINE void in_turns(int64_t bands, Run run) {
        for (int64_t turn = 0, turns = pieces(bands, MOST); turn < turns; turn++) {
            const Range own = part_of(bands, turn, turns);
            with_constant<MOST>(own.size(), [&](auto count) { run(own.first, count); });
        }
    }
};

// The most rows and tiles of one piece. Its results stay in the second-level cache.
constexpr int64_t PIECE_ROWS = 192, PIECE_TILES = 16;
// The spare row keeps the tiles in different sets of the cache.
using Results = Floats[PIECE_TILES][PIECE_ROWS + 1];

template <class Format>
struct Blocks;

template <>
struct Blocks<Plain> : Bands {
    static constexpr int64_t TILES = PIECE_TILES, ROWS_TOGETHER = LANES;
    // A piece's inputs pass in stretches that fit the second-level cache beside its results.
    static constexpr int64_t CACHED_WORDS = 1 << 16, MOST_WORDS = 1024, LINE_WORDS = CACHE_LINE / 4;

    // The band of these rows. `values_of(row)` gives a function from a column to a vector.
    template <class Rows>
    static INLINE void prepare(void* to, int64_t, Range rows, int64_t inputs, Rows values_of) {
        Floats* band = (Floats*)to + rows.first / LANES * inputs / PER_WORD;
        for (int row = 0; row < LANES; row++)
            Plain::prepare([&](int64_t at) { return place(band, row, at); }, inputs,
                           values_of(lesser(rows.first + row, rows.end - 1)));
        finish(band, inputs / PER_WORD);
    }

    static NOT_INLINE void multiply(const Matrix& matrix, Range tiles, const void* x, int64_t, Range rows,
                                    Results& out) {
        const int64_t words = matrix.inputs / PER_WORD, bands = pieces(rows.size(), LANES);
        const int64_t stretches = pieces(words, lesser(MOST_WORDS, CACHED_WORDS / (bands * LANES)));
        const int64_t outputs = tiles.size() * LANES;
        auto row_of = [&](int64_t output, int64_t word) {
            output = lesser(tiles.first * LANES + output, matrix.outputs - 1);
            return (const Stored*)matrix.weights + output * matrix.inputs + word * PER_WORD;
        };
        for (int64_t stretch = 0; stretch < stretches; stretch++) {
            const Range lines = part_of(words / LINE_WORDS, stretch, stretches);
            const int64_t first = lines.first * LINE_WORDS, count = lines.size() * LINE_WORDS;
            const Floats* inputs = (const Floats*)x + rows.first / LANES * words + first;
            for (int64_t output = 0; output < outputs; output += OUTPUTS) {
                const Stored* next = output + OUTPUTS < outputs ? row_of(output + OUTPUTS, first)
                                     : stretch + 1 < stretches  ? row_of(0, first + count)
                                                                : row_of(outputs, 0);
                const Input* weights[OUTPUTS];
                alignas(CACHE_LINE) Input widened[OUTPUTS][MOST_WORDS + LINE_WORDS];
                for (int o = 0; o < OUTPUTS; o++) {
                    const Stored* from = row_of(output + o, first);
                    weights[o] = std::is_same_v<Input, Stored> ? (const Input*)from : widened[o];
                    if constexpr (!std::is_same_v<Input, Stored>)
                        for (int64_t at = 0; at < count; at += LANES) store(widened[o] + at, load(from + at));
                }
                in_turns(bands, [&](int64_t band, auto some) {
                    pass<some>(weights, next, matrix.inputs, inputs + band * words, words, count, stretch > 0,
                               out[output / LANES] + band * LANES + output % LANES);
                });
            }
        }
        for (int64_t tile = 0; tile < tiles.size(); tile++) finish(out[tile], bands * LANES);
    }

    template <int BANDS>
    static NOT_INLINE void pass(const Input* const (&weights)[OUTPUTS], const Stored* next, int64_t inputs,
                                const Floats* bands, int64_t stride, int64_t count, bool adds, Floats* out) {
        Floats totals[OUTPUTS][BANDS];
        for_unrolled (int o = 0; o < OUTPUTS; o++)
            for_unrolled (int b = 0; b < BANDS; b++) totals[o][b] = adds ? out[b * LANES + o] : Floats{};
        for (int64_t at = 0; at < count; at += LINE_WORDS) {
            for_unrolled (int o = 0; o < OUTPUTS; o++) prefetch<1>(next + o * inputs + at * PER_WORD, 0);
            add(totals, weights, 1, bands, stride, {at, at + LINE_WORDS});
        }
        for_unrolled (int o = 0; o < OUTPUTS; o++)
            for_unrolled (int b = 0; b < BANDS; b++) out[b * LANES + o] = totals[o][b];
    }
};

// A panel of the weights is unpacked into the first-level cache, and all the rows pass by it.
template <class Format>
struct Blocks {
    using Input = Integers::Input;
    static constexpr bool NIBBLES = std::is_same_v<Format, Int4>;
    static constexpr int64_t TILES = REGISTERS / 8, ROWS_TOGETHER = 1;
#ifdef TWO_ROWS_AT_ONCE
    static constexpr int MOST_ROWS = 4;
#else
    static constexpr int MOST_ROWS = 3;
#endif
    static constexpr int64_t GROUPS = 128 / LANES, QUADS = Integers::GROUP / 4;
    using Panel = Integers::Unpacked[GROUPS][TILES];

    // As [panel][row][group in the panel].
    template <class Rows>
    static INLINE void prepare(void* to, int64_t all_rows, Range rows, int64_t inputs, Rows values_of) {
        auto place = [&](uint64_t at) {
            return (Input*)to + (at / GROUPS * all_rows + rows.first) * GROUPS + at % GROUPS;
        };
        Integers::prepare(place, inputs, values_of(rows.first));
    }

    static NOT_INLINE void multiply(const Matrix& matrix, Range tiles, const void* x, int64_t all_rows, Range rows,
                                    Results& out) {
        const int64_t groups = Format::length(matrix.inputs), tile_bytes = Format::tile_bytes(matrix);
        const char* const weights = (const char*)matrix.weights + tiles.first * tile_bytes;
        const int64_t turns = pieces(rows.size(), MOST_ROWS);
        for (int64_t first = 0; first < groups; first += GROUPS) {
            const int64_t count = lesser(GROUPS, groups - first);
            Panel panel;
            for (int64_t group = 0; group < count; group++)
                for_unrolled (int t = 0; t < TILES; t++) {
                    const int64_t tile = lesser<int64_t>(t, tiles.size() - 1);
                    Format::unpack(weights + tile * tile_bytes + (first + group) * Format::GROUP_BYTES,
                                   panel[group][t]);
                }
            // Each group of each turn fetches its share of the next panel.
            const int64_t lines = pieces(GROUPS * Format::GROUP_BYTES, CACHE_LINE);
            Ahead ahead{weights + (first + count < groups ? (first + count) * Format::GROUP_BYTES : TILES * tile_bytes),
                        tile_bytes, lines, pieces(lines, turns * count)};
            const Input* inputs = (const Input*)x + first * all_rows + rows.first * GROUPS;
            for (int64_t row = 0; row < rows.size(); row += MOST_ROWS)
                with_constant<MOST_ROWS>(lesser<int64_t>(MOST_ROWS, rows.size() - row), [&](auto some) {
                    pass<some>(panel, count, inputs + row * GROUPS, ahead, first > 0, out, row);
                });
        }
        if constexpr (!NIBBLES)
            for (int64_t tile = 0; tile < tiles.size(); tile++) {
                const Floats scales = load(matrix.scales + (tiles.first + tile) * LANES);
                for (int64_t row = 0; row < rows.size(); row++) out[tile][row] *= scales;
            }
    }

    struct Ahead {
        const char* next;
        int64_t tile_bytes, lines_left, at_once;
        INLINE void fetch() {
            for (int64_t i = 0; i < at_once && lines_left; i++, lines_left--, next += CACHE_LINE)
                for_unrolled (int t = 0; t < TILES; t++) prefetch<1>(next + t * tile_bytes, 0);
        }
    };

    template <int ROWS>
    static NOT_INLINE void pass(const Panel& panel, int64_t count, const Input* x, Ahead& ahead, bool adds,
                                Results& out, int64_t first_row) {
        Floats totals[ROWS][TILES];
        for_each (row, t) totals[row][t] = adds ? out[t][first_row + row] : Floats{};
        for (int64_t group = 0; group < count; group++, x++) {
            ahead.fetch();
            Ints exact[ROWS][TILES];
            for_each (row, t) exact[row][t] = NIBBLES || !RAISE ? Ints{} : spread(x[row * GROUPS].start);
            add_group(exact, panel[group], x);
            for_each (row, t) {
                const Input& own = x[row * GROUPS];
                const Integers::Unpacked& w = panel[group][t];
                if constexpr (NIBBLES) {
                    totals[row][t] += to_floats(finish_nibbles(exact[row][t])) * (w.scales * own.scale);
                    totals[row][t] += w.offsets * own.total;
                } else totals[row][t] += to_floats(exact[row][t]) * own.scale;
            }
        }
        for_each (row, t) out[t][first_row + row] = totals[row][t];
    }

    template <int ROWS>
    static INLINE void add_group(Ints (&exact)[ROWS][TILES], const Integers::Unpacked* w, const Input* x) {
#ifdef TWO_ROWS_AT_ONCE
        if constexpr (ROWS % 2 == 0) {
            for (int quad = 0; quad < QUADS; quad += 2)
                for_each (row, t)
                    if (row % 2)
                        add_two_rows(exact[row - 1][t], exact[row][t], w[t].quads[quad], w[t].quads[quad + 1],
                                     x[(row - 1) * GROUPS].codes + 4 * quad, x[row * GROUPS].codes + 4 * quad);
            for_each (row, t)
                if (row % 2) part_rows(exact[row - 1][t], exact[row][t]);
            return;
        }
#endif
        for_unrolled (int quad = 0; quad < QUADS; quad++) {
            Ints codes[ROWS];
            for_unrolled (int row = 0; row < ROWS; row++)
                codes[row] = in_register(Integers::four_codes(x[row * GROUPS], quad));
            for_unrolled (int t = 0; t < TILES; t++) {
                const Ints weights = in_register(w[t].quads[quad]);
                for_unrolled (int row = 0; row < ROWS; row++)
                    exact[row][t] =
                        in_register((NIBBLES ? add_nibbles : add_bytes)(exact[row][t], weights, codes[row]));
            }
        }
    }
};
